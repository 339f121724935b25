"""Raw kernels compute what CUDA would, and their mistakes become CUDA's errors."""

import math

import cupy as cp
import numpy as np
import pytest
from samples import CUDA_ERRORS, MODULE, add_one, launch, settled_zeros

AFFINE = np.dtype([("scale", "f4"), ("shift", "f8"), ("n", "i8")], align=True)


def row_sums(x, n_rows, threads=128):
    out = cp.empty(n_rows, "d")
    affine = np.array([(2, 0.5, 512)], AFFINE)
    launch("row_sums", x, out, affine, blocks=n_rows, threads=threads, shared_bytes=16)
    return out.get()


def assert_faults(name, *arguments, match, **geometry):
    launch(name, *arguments, **geometry)
    with pytest.raises(CUDA_ERRORS, match=match):
        cp.cuda.Device().synchronize()


def test_barriers_shuffles_vectors_and_structs():
    x = np.arange(3 * 512, dtype="f").reshape(3, 512)
    expected = 2 * x.sum(1) + 0.5
    x[1, 300], expected[1] = -1, np.nan
    np.testing.assert_array_equal(row_sums(cp.asarray(x), 3), expected)


def test_math_functions():
    x, out = 0.25, cp.empty(10, "f")
    launch("functions", out, np.float32(x), threads=10)
    unary = (math.exp, math.expm1, math.log1p, math.tanh, math.erfc, math.sin)
    expected = [*(function(x) for function in unary), 2, -x, x * x + x, 0]
    np.testing.assert_allclose(out.get(), expected, rtol=1e-6)


def test_templates_by_name_expression():
    code = "template <int n> __global__ void put(int* x) { *x = n; }"
    x = cp.empty(1, "i")
    cp.RawModule(code=code, name_expressions=["put<7>"]).get_function("put<7>")((1,), (1,), (x,))
    assert x.item() == 7


def test_bad_source_raises_cupys_own_exception():
    with pytest.raises(cp.cuda.compiler.CompileException, match="nonsense"):
        cp.RawKernel('extern "C" __global__ void f() { nonsense; }', "f").compile()


def test_shared_memory_is_nan_in_every_block():
    out = cp.empty(3, "f")
    launch("read_fresh_shared", out, blocks=3, shared_bytes=4)
    assert out.get().all()


def test_large_shared_memory_needs_opting_in():
    with pytest.raises(CUDA_ERRORS, match="INVALID_VALUE"):
        launch("write_shared", np.int32(0), shared_bytes=64 << 10)
    MODULE.get_function("write_shared").max_dynamic_shared_size_bytes = 99 << 10
    launch("write_shared", np.int32(16_000), shared_bytes=64 << 10)
    cp.cuda.Device().synchronize()
    with pytest.raises(CUDA_ERRORS, match="INVALID_VALUE"):
        MODULE.get_function("write_shared").max_dynamic_shared_size_bytes = 100 << 10


def test_launch_bounds_are_enforced():
    with pytest.raises(CUDA_ERRORS, match="INVALID_VALUE"):
        row_sums(cp.zeros(1024, "f"), 1, threads=256)


def test_misaligned_vector_load():
    with pytest.raises(CUDA_ERRORS, match="Misaligned"):
        row_sums(cp.zeros(513, "f")[1:], 1)


def test_shared_memory_overrun():
    assert_faults("write_shared", np.int32(4), shared_bytes=16, match="IllegalAddress")


def test_divergent_barrier():
    assert_faults("divergent_barrier", threads=64, match="LaunchFailure")


def test_pageable_pointer(capfd):
    host = np.zeros(4, "f")
    assert_faults("add_one", np.uintp(host.ctypes.data), np.int32(4), match="IllegalAddress")
    assert "pageable host memory" in capfd.readouterr().err


@pytest.mark.parametrize("inside_struct", [False, True])
def test_other_devices_pointer(inside_struct):
    with cp.cuda.Device(1):
        x = settled_zeros()
        add_one(x)
        assert x.get().all()
    name = "write_through" if inside_struct else "add_one"
    assert_faults(name, np.uintp(x.data.ptr), np.int32(4), match="IllegalAddress")
