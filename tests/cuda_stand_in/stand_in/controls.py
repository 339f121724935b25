"""What a test can read from the stand-in, and do to it."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from .library import as_dict, driver

ILLEGAL_ADDRESS = 700


def counts() -> dict[str, int]:
    """Return what the process has asked of the device so far; the README lists the keys."""
    return as_dict(driver().stand_in_counts().contents)


@contextmanager
def counting() -> Iterator[dict[str, int]]:
    """Yield a dict that, once the block ends, holds the counts of that block alone.

    Its `peak_bytes` is how far device memory rose above its level at the start of the block.
    """
    live = driver().stand_in_counts().contents
    earlier_peak, live.peak_bytes = live.peak_bytes, live.used_bytes
    before = counts()
    seen: dict[str, int] = {}
    try:
        yield seen
    finally:
        seen.update({name: count - before[name] for name, count in counts().items()})
        live.peak_bytes = max(live.peak_bytes, earlier_peak)


def last_matmul() -> dict[str, int]:
    """Return the `compute_type`, `math_mode` and `algorithm` of the last cuBLAS product."""
    return as_dict(driver().stand_in_last_matmul().contents)


def limit_memory(n_bytes: int | None) -> None:
    """Refuse allocations that would take a device's total over `n_bytes`; None lifts the limit.

    Blocks cached in CuPy's pool count as in use, and CuPy can still hand them out.
    """
    driver().stand_in_limit_memory(ctypes.c_size_t(-1 if n_bytes is None else n_bytes))


def fail(code: int = ILLEGAL_ADDRESS, *, at_launch: int | None = None) -> None:
    """Make `code` the sticky error: now, or when the `at_launch`-th next kernel runs.

    Kernels count from 1, and include cuBLAS products and those in a replayed graph. The launch
    itself succeeds, as on a device, and the error comes out of the first wait for it.
    """
    if at_launch is None:
        driver().stand_in_fail_now(code)
    elif at_launch < 1:
        raise ValueError(f"at_launch is {at_launch}, but the next launch is number 1")
    else:
        driver().stand_in_fail_at_launch(code, ctypes.c_long(at_launch))


@contextmanager
def reading_pageable_late() -> Iterator[None]:
    """Copies read pageable memory when they run, as a device that shares the host's memory may."""
    driver().stand_in_read_pageable_late(True)
    try:
        yield
    finally:
        driver().stand_in_read_pageable_late(False)


def corrupt_kernels(name_contains: str = "") -> None:
    """Make raw kernels with such a name yield wrong numbers; CuPy's own stay right.

    After each launch, 1 is added to the first element of every `float*` and `double*` parameter
    that is not a pointer to const.
    """
    driver().stand_in_corrupt_kernels(name_contains.encode())


def corrupt_matmul() -> None:
    """Make every element of every cuBLAS product too large by 1."""
    driver().stand_in_corrupt_matmul()


def clear_faults() -> None:
    """Undo every fault, even a sticky error, which no real driver can."""
    driver().stand_in_clear_faults()
