"""The kernels of `kernels.cu`, and small helpers for launching them."""

from pathlib import Path

import cupy as cp
import numpy as np

MODULE = cp.RawModule(code=Path(__file__).with_name("kernels.cu").read_text())
CUDA_ERRORS = (cp.cuda.runtime.CUDARuntimeError, cp.cuda.driver.CUDADriverError)


def launch(name, *arguments, blocks=1, threads=1, shared_bytes=0):
    MODULE.get_function(name)((blocks,), (threads,), arguments, shared_mem=shared_bytes)


def add_one(x):
    launch("add_one", x, np.int32(x.size), threads=x.size)


def settled_zeros(n=4):
    x = cp.zeros(n, "f")
    cp.cuda.Device().synchronize()
    return x


def shift_is_right(*, with_barrier):
    out = cp.empty(64, "f")
    launch("shift", out, np.int32(with_barrier), threads=64)
    return out.get().tolist() == [0, *range(63)]
