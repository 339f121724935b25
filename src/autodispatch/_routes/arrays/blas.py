"""Holds BLAS to our bound on threads during a call, and leaves it as it was afterwards."""

import os
import sys
import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any


class _Limit:
    """BLAS has one setting for the process, so the first call in sets it and the last restores."""

    lock = threading.Lock()
    n_inside = 0
    limiter: Any = None

    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads

    def __enter__(self) -> None:
        with _Limit.lock:
            if not _Limit.n_inside:
                _Limit.limiter = _libraries()[0].limit(limits=self.n_threads)
            _Limit.n_inside += 1

    def __exit__(self, *exception: object) -> None:
        with _Limit.lock:
            _Limit.n_inside -= 1
            if not _Limit.n_inside:
                _Limit.limiter.restore_original_limits()


def _libraries() -> tuple[Any, int]:
    return _loaded("scipy.linalg" in sys.modules)


@cache
def _loaded(has_scipy: bool) -> tuple[Any, int]:
    """SciPy may bring a BLAS of its own."""
    from threadpoolctl import ThreadpoolController

    blas = ThreadpoolController().select(user_api="blas")
    return blas, max((library["num_threads"] for library in blas.info()), default=1)


def blas_threads(n_threads: int) -> AbstractContextManager[None]:
    if n_threads >= (os.cpu_count() or 1) or n_threads >= _libraries()[1]:
        return nullcontext()
    return _Limit(n_threads)


def one_blas_thread() -> AbstractContextManager[None]:
    """For work between kernels. BLAS's threads would spin on afterwards, on the kernels' cores."""
    return blas_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_Limit, "lock", threading.Lock()))
