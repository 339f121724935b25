"""Counts and injected faults, for a program that `run.py` has put on the CUDA stand-in."""

from .controls import (
    clear_faults,
    corrupt_kernels,
    corrupt_matmul,
    counting,
    counts,
    fail,
    last_matmul,
    limit_memory,
    reading_pageable_late,
)
from .library import is_active

__all__ = [
    "clear_faults",
    "corrupt_kernels",
    "corrupt_matmul",
    "counting",
    "counts",
    "fail",
    "is_active",
    "last_matmul",
    "limit_memory",
    "reading_pageable_late",
]
