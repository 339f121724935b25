"""The tables of 64-bit words through which Python, the launcher, kernels and workers talk."""

from enum import IntEnum
from typing import Any

import numpy as np

CACHE_LINE = 64
MOST_AXES = 6


class Header(IntEnum):
    """What a plan fixes. From OPERANDS on come an `OperandWord` group for each operand."""

    KERNEL = 0
    FORK = 1
    POOL = 2
    N_OPERANDS = 3
    RELEASES_GIL = 4
    CANCELLED = 5
    ROWS = 6
    MEMBERS = 7
    MEMBER_THREADS = 8
    SLABS = 9
    SLAB_THREADS = 10
    #: Workspace for each of the MEMBER_THREADS: SLABS of sums, then SLAB_THREADS of scratch.
    WORKSPACE_BYTES = 11
    #: The pthread key under which each calling thread keeps its stack for kernels.
    STACK_KEY = 12
    OPERANDS = 13


class OperandWord(IntEnum):
    SLOTS = 0
    ROWS = 1
    SLOT_STRIDE = 2
    ROW_STRIDE = 3


class Frame(IntEnum):
    """One call. A kernel copies it, and fills in the words from MEMBER on for its slabs."""

    HEADER = 0
    WORKSPACE = 1
    FIRST = 2
    STOP = 3
    MEMBER = 4
    ITERATION = 5
    FIRST_ROW = 6
    N_ROWS = 7
    #: The address of each operand's data.
    OPERANDS = 8


class Pool(IntEnum):
    """Words that different threads write lie on different cache lines."""

    #: The job's thread count in the high half, and its unclaimed tasks in the low half.
    CLAIM = 0
    TASK = 1
    FRAME = 2
    N_TASKS = 3
    N_DONE = 8
    BUSY = 16
    #: A workspace that no call is using, or 0. It begins with its size.
    SPARE = 17
    #: A line of `Worker` words for each thread.
    WORKERS = 24


class Worker(IntEnum):
    PARKED = 0
    LOCK = 1
    #: The system's number for the thread, and one more than the core that it is kept off.
    NATIVE_ID = 2
    AVOIDS = 3
    SIZE = CACHE_LINE // 8


class Door(IntEnum):
    """A kind of call that needs no Python. From SLOTS on: its arguments, then its results."""

    HEADER = 0
    ARRAY_TYPE = 1
    NEW_ARRAY = 2
    BYTE_DTYPE = 3
    N_ARGUMENTS = 4
    N_RESULTS = 5
    SLOTS = 6


class Slot(IntEnum):
    KIND = 0
    #: The object itself, or an array's dtype.
    OBJECT = 1
    #: An operand that comes with the object, or 0.
    CARRIED = 2
    #: Which of the plan's operands the array, the float or what is carried is.
    POSITION = 3
    N_BYTES = 4
    N_AXES = 5
    SHAPE = 6
    SIZE = SHAPE + MOST_AXES


class SlotKind(IntEnum):
    SAME = 0
    ARRAY = 1
    OUT = 2
    FLOAT = 3
    ALIGNED = 4


class ArrayWord(IntEnum):
    """NumPy's PyArrayObject, as `layouts.py` checks. N_AXES and FLAGS are ints."""

    DATA = object.__basicsize__ // 8
    TYPE = DATA - 1
    N_AXES = DATA + 1
    SHAPE = DATA + 2
    BASE = DATA + 4
    DTYPE = DATA + 5
    FLAGS = DATA + 6


class ArrayFlag(IntEnum):
    C_CONTIGUOUS = 0x1
    ALIGNED = 0x100
    WRITEABLE = 0x400


class Words(np.ndarray[Any, Any]):
    """A table for native code, which `keeps` alive whatever it holds the addresses of."""

    keeps: object
