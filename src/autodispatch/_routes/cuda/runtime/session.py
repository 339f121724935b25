"""Puts all our work on one device in one order, whichever threads and streams ask for it.

Work goes on the caller's stream, behind an event that marks the end of the work before it. So
what we keep on a device can be shared by all calls, and freed at any time.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np

from autodispatch._routes.cuda.runtime import device, faults
from autodispatch._routes.places import Array

MAILBOX_BYTES = 1 << 20
_CONSTANTS_KEPT = 64
#: A `cupy.cuda.MemoryPointer`, which keeps its memory alive.
Pointer = Any


class Mailbox:
    """Pinned memory with a twin on the device, so that a call's small operands are one copy."""

    def __init__(self, on_device: Pointer) -> None:
        pinned = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(MAILBOX_BYTES), 0)
        self.host, self.host_address = np.frombuffer(pinned, np.uint8, MAILBOX_BYTES), pinned.ptr
        self.device = on_device
        #: Whether a copy may still be under way.
        self.in_use = False


class Station:
    """What we keep on one device. `stream` is that of the caller who holds it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.lock = threading.RLock()
        self.done = cupy.cuda.Event(disable_timing=True)
        #: Runs nothing. Graphs are captured on it, and the pool files our memory under it, and so
        #: never hands that memory to a stream that knows nothing of our order.
        self.private = cupy.cuda.Stream(non_blocking=True)
        self.stream: Any = None
        self.thread = 0
        self._mailbox: Mailbox | None = None
        self._scratch: Pointer = None
        self._constants: dict[bytes, Pointer] = {}

    def allocate(self, n_bytes: int) -> Pointer:
        with self.private:
            return cupy.cuda.alloc(n_bytes)

    def scratch(self, n_bytes: int) -> Pointer:
        """Memory for the length of one call, at the same address until a call needs more."""
        if self._scratch is None or self._scratch.mem.size < n_bytes:
            self._scratch = None
            self._scratch = self.allocate(n_bytes)
        return self._scratch

    def mailbox(self) -> Mailbox:
        if self._mailbox is None:
            self._mailbox = Mailbox(self.allocate(MAILBOX_BYTES))
        if self._mailbox.in_use:
            self.wait()
        self._mailbox.in_use = True
        return self._mailbox

    def constant(self, array: Array) -> Pointer:
        """A small host array's values on the device. They are uploaded only if they are new."""
        key = array.tobytes()
        if (pointer := self._constants.get(key)) is None:
            if len(self._constants) >= _CONSTANTS_KEPT:
                self._constants.clear()
            pointer = self.allocate(array.nbytes)
            self.upload(pointer, array)
            self._constants[key] = pointer
        return pointer

    def upload(self, target: Pointer, array: Array) -> None:
        """The array may change as soon as this returns."""
        address = array.ctypes.data
        target.copy_from_host_async(address, array.nbytes, self.stream)
        # The driver has already read pageable memory, but reads pinned memory later.
        if array.nbytes and cupy.cuda.pinned_memory.is_memory_pinned(address):
            self.stream.synchronize()

    def download(self, array: Array, source: Pointer) -> None:
        """The array is complete after the next `wait`."""
        source.copy_to_host_async(array.ctypes.data, array.nbytes, self.stream)

    def wait(self) -> None:
        self.stream.synchronize()
        if self._mailbox is not None:
            self._mailbox.in_use = False


_stations: dict[int, Station] = {}


def on_device(number: int) -> Any:
    """A context that makes a device current, if this process may touch one."""
    if faults.set_aside.get(faults.GPU) == device.FORKED:
        raise faults.DeviceLost(device.FORKED)
    return cupy.cuda.Device(number)


@contextmanager
def session(number: int) -> Iterator[Station]:
    with faults.translating, on_device(number):
        if (station := _stations.get(number)) is None:
            device.note_start()
            station = _stations.setdefault(number, Station(number))
        with station.lock:
            # The per-thread default stream is one object, but another stream in each thread.
            stream, thread = cupy.cuda.get_current_stream(), threading.get_ident()
            if stream is not station.stream or thread != station.thread:
                stream.wait_event(station.done)
                station.stream, station.thread = stream, thread
            try:
                yield station
            finally:
                station.done.record(stream)
