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
#: Uploads are not waited for until they come to this much. Each counts as a page at least.
_UNREAD_BYTES, _PAGE_BYTES = 4 << 20, 4096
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
        #: A pool files our memory under this stream, and so never hands it to one that knows
        #: nothing of our order. It keeps behind all our work, for the sake of an allocator that
        #: frees in stream order, as `MemoryAsyncPool` does.
        self.private = cupy.cuda.Stream(non_blocking=True)
        self._allocated = cupy.cuda.Event(disable_timing=True)
        self.stream: Any = None
        self.thread = 0
        self._mailbox: Mailbox | None = None
        self._scratch: Pointer = None
        self._constants: dict[bytes, Pointer] = {}
        self._unread: list[Array] = []
        self._unread_bytes = 0

    def allocate(self, n_bytes: int) -> Pointer:
        self.private.use()  # To leave `with` would undo the caller's own `use()`.
        try:
            pointer = cupy.cuda.alloc(n_bytes)
        finally:
            self.stream.use()
        self._allocated.record(self.private)
        self.stream.wait_event(self._allocated)
        return pointer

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
        """The array may change as soon as this returns.

        The driver may read even pageable memory later, so it is given a copy, or waited for.
        """
        unread_bytes = self._unread_bytes + max(array.nbytes, _PAGE_BYTES)
        if unread_bytes <= _UNREAD_BYTES:
            self._unread.append(array := array.copy())
            self._unread_bytes = unread_bytes
        target.copy_from_host_async(array.ctypes.data, array.nbytes, self.stream)
        if unread_bytes > _UNREAD_BYTES:
            self._catch_up()

    def download(self, array: Array, source: Pointer) -> None:
        """The array is complete after the next `wait`."""
        source.copy_to_host_async(array.ctypes.data, array.nbytes, self.stream)

    def wait(self) -> None:
        self._catch_up()
        if self._mailbox is not None:
            self._mailbox.in_use = False

    def _catch_up(self) -> None:
        self.stream.synchronize()
        self._unread, self._unread_bytes = [], 0


_stations: dict[int, Station] = {}


@contextmanager
def on_device(number: int) -> Iterator[None]:
    """Makes a device current, if this process may touch one, and raises its errors as faults."""
    if faults.why_set_aside(faults.GPU, number) == device.FORKED:
        raise faults.DeviceLost(device.FORKED)
    with faults.Translating(number), cupy.cuda.Device(number):
        yield


@contextmanager
def session(number: int) -> Iterator[Station]:
    with on_device(number):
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
                station.private.wait_event(station.done)
