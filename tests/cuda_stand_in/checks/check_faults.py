"""Each injected fault surfaces through CuPy as the real one would."""

import os

import cupy as cp
import numpy as np
import pytest
import stand_in
from samples import CUDA_ERRORS, add_one, settled_zeros


def test_out_of_memory():
    stand_in.limit_memory(stand_in.counts()["used_bytes"] + (1 << 20))
    with pytest.raises(cp.cuda.memory.OutOfMemoryError):
        cp.empty(8 << 20, "b")
    stand_in.limit_memory(None)
    with stand_in.counting() as seen:
        cp.empty(8 << 20, "b")
    assert seen["peak_bytes"] == 8 << 20


def test_a_sticky_error_stays():
    x = settled_zeros()
    stand_in.fail()
    for attempt in (x.get, lambda: add_one(x), x.get):
        with pytest.raises(CUDA_ERRORS) as raised:
            attempt()
        assert raised.value.status == 700


def test_a_planned_error_surfaces_at_the_next_wait():
    x = settled_zeros()
    stand_in.fail(719, at_launch=2)
    add_one(x)
    assert x.get()[0] == 1
    add_one(x)
    with pytest.raises(CUDA_ERRORS, match="LaunchFailure"):
        x.get()


@pytest.mark.parametrize(("name", "first"), [("add", 2), ("another", 1)])
def test_wrong_kernel(name, first):
    x = settled_zeros()
    stand_in.corrupt_kernels(name)
    add_one(x)
    assert x.get().tolist() == [first, 1, 1, 1]


def test_wrong_matmul():
    identity = cp.asarray(np.eye(2))
    stand_in.corrupt_matmul()
    np.testing.assert_array_equal((identity @ identity).get(), np.eye(2) + 1)


def test_forked_child():
    x = settled_zeros()
    if (pid := os.fork()) == 0:
        try:
            x.get()
        except CUDA_ERRORS as error:
            os._exit(error.status)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3  # cudaErrorInitializationError
