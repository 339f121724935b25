"""Keeps a worker of joblib or Dask from taking cores that the other workers are using."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from autodispatch._dispatch import environment
from autodispatch._routes.machine import usable_cores


def _is_unbounded_worker() -> bool:
    """Loky and Dask give each process its cores in OMP_NUM_THREADS. Nothing does so for threads."""
    from joblib.parallel import get_active_backend

    told = "OMP_NUM_THREADS" in os.environ
    if get_active_backend()[0].nesting_level:
        return not told or threading.current_thread() is not threading.main_thread()
    if told or "distributed" not in sys.modules:
        return False
    try:
        sys.modules["distributed"].get_worker()
    except ValueError:
        return False
    return True


class _Workers:
    """A process has one bound on threads: the first worker in sets it, and the last lifts it."""

    def __init__(self) -> None:
        self.lock, self.n_inside, self.threads_before = threading.Lock(), 0, 1

    def __enter__(self) -> None:
        with self.lock:
            if not self.n_inside:
                self.threads_before = environment.current().machine.threads
                if self.threads_before > 1:
                    environment.set_threads(1)
            self.n_inside += 1

    def __exit__(self, *exception: object) -> None:
        with self.lock:
            self.n_inside -= 1
            if not self.n_inside and (before := self.threads_before) > 1:
                environment.set_threads(before if before < usable_cores() else None)


_workers = _Workers()


@contextmanager
def fair_share_of_cores() -> Iterator[None]:
    """Use one thread in this block, if it runs in a worker that was given no cores of its own."""
    if _is_unbounded_worker():
        with _workers:
            yield
    else:
        yield


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_workers, "lock", threading.Lock()))
