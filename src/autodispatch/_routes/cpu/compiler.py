"""Compiles generated IR with Numba, keeps the object code on disk, and loads it.

A process that finds all its kernels on disk never imports Numba.
"""

import hashlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from autodispatch._routes.cpu import store
from autodispatch._routes.machine import target

#: Defines functions in an llvmlite module, starting the names of those it exports with a prefix.
Definer = Callable[[Any, str], None]

_PACKAGE = Path(__file__).parents[2]
#: The folders whose source decides what is generated.
_GENERATORS = "_spec", "_routes", "_routes/cpu", "_routes/cpu/codegen"
lock = threading.RLock()


class Library:
    """Machine code, which stays loaded for as long as this object lives."""

    def __init__(self, object_code: bytes, prefix: str) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(target().triple).create_target_machine()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()
        self._prefix = prefix

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(self._prefix + name))

    @cached_property
    def kernel(self) -> int:
        return self.address("kernel")


def load(description: str, definer: Callable[[], Definer], *sources: Path) -> Library:
    """The library that `description` names. Its generator may have more folders of `sources`."""
    folders = {*(_PACKAGE / name for name in _GENERATORS), *sources}
    versions = llvmlite.__version__, sys.implementation.cache_tag, object.__basicsize__
    facts = description, target(), versions, [_digest(folder) for folder in sorted(folders)]
    key = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    prefix = f"autodispatch_{key}_"
    with lock:
        if (object_code := store.read(key)) is None:
            object_code = _compile(definer(), prefix)
            store.write(key, object_code)
        return Library(object_code, prefix)


@cache
def _digest(folder: Path) -> str:
    sources = b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()


@contextmanager
def _ctrl_c_postponed() -> Iterator[None]:
    """LLVM hands over the object code in a ctypes callback, which would swallow the interrupt."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[tuple[Any, ...]] = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if received:
        handler(*received[0])


def _compile(define: Definer, prefix: str) -> bytes:
    """Object code for a Numba function that consists of one intrinsic, which emits our IR."""
    import numba
    from numba.extending import intrinsic

    libraries = []

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        define(builder.module, prefix)
        libraries.append(context.active_code_library)
        return context.get_dummy_value()

    body = intrinsic(lambda typing_context: (numba.void(), generate))
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    # What njit makes, but even under NUMBA_DISABLE_JIT: there is no Python to fall back on.
    function = numba.core.registry.CPUDispatcher(
        lambda: body(), targetoptions={"nopython": True, **options}
    )
    # The IR is already tiled and vectorised. Numba's optimising passes double the time to compile
    # it and leave its speed as it was. Only the holder of Numba's lock reads their setting.
    with numba.core.compiler_lock.global_compiler_lock, _ctrl_c_postponed():
        level, numba.config.OPT = numba.config.OPT, type(numba.config.OPT)(0)
        try:
            function.compile(numba.void())
        finally:
            numba.config.OPT = level
    _, _, (object_code, _) = libraries[0].serialize_using_object_code()
    return bytes(object_code)


if hasattr(os, "register_at_fork"):
    # A child must not inherit a compilation half done, and the locks that go with it.
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
