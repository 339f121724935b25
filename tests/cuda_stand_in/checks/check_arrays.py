"""CuPy's own operations agree with NumPy."""

import cupy as cp
import cupyx
import numpy as np
import pytest
import stand_in

rng = np.random.default_rng(0)
A, B = rng.normal(size=(6, 5)).astype("f"), rng.normal(size=(5, 7)).astype("f")
ROWS = np.array([3, 0, 1])


def scatter(xp, a):
    a[xp.asarray(ROWS)] = 2
    return a


OPERATIONS = {
    "ufuncs": lambda xp, a: xp.where(xp.isfinite(a), xp.tanh(a), 0),
    "copies": lambda xp, a: xp.concatenate([xp.ascontiguousarray(a.T), a.T]).astype("d"),
    "take": lambda xp, a: a[xp.asarray(ROWS)],
    "scatter": scatter,
    "reductions": lambda xp, a: a.sum(0).max(),
    "creation": lambda xp, a: xp.arange(4) + xp.zeros(4, int),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(name):
    operation = OPERATIONS[name]
    actual = operation(cp, cp.asarray(A)).get()
    np.testing.assert_allclose(actual, operation(np, A.copy()), atol=1e-6)


def test_user_defined_kernels():
    double = cp.ElementwiseKernel("T x", "T y", "y = 2 * x", "twice")
    norm = cp.ReductionKernel("T x", "T y", "x * x", "a + b", "y = sqrt(a)", "0", "length")
    actual = norm(double(cp.asarray(A)), axis=1).get()
    np.testing.assert_allclose(actual, 2 * np.linalg.norm(A, axis=1), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["f", "d"])
@pytest.mark.parametrize(
    "shapes",
    [
        ((6, 5), (5, 7)),
        ((6, 5), (5,)),
        ((5,), (5, 7)),
        ((3, 6, 5), (3, 5, 7)),
        ((3, 6, 5), (5, 7)),
        ((2, 1, 6, 5), (3, 5, 7)),
    ],
)
def test_matmul(shapes, dtype):
    a, b = (rng.normal(size=shape).astype(dtype) for shape in shapes)
    out = cp.empty((a @ b).shape, dtype)
    cp.matmul(cp.asarray(a), cp.asarray(b), out=out)
    np.testing.assert_allclose(out.get(), a @ b, atol=50 * np.finfo(dtype).eps)


def test_transposed_matmul():
    a, b = cp.asarray(A), cp.asarray(B)
    np.testing.assert_allclose(cp.dot(b.T, a.T).get(), B.T @ A.T, atol=1e-5)


def test_tf32_is_off_by_default():
    with stand_in.counting() as seen:
        cp.asarray(A) @ cp.asarray(B)
    assert (seen["matmul"], seen["tf32_matmul"]) == (1, 0)
    assert stand_in.last_matmul()["math_mode"] == 0


def test_fresh_memory_is_nan():
    with cp.cuda.using_allocator(None):
        assert np.isnan(cp.empty(3, "f").get()).all()


def test_strided_copy():
    pinned, runtime = cupyx.zeros_pinned((6, 2), "f"), cp.cuda.runtime
    a = cp.asarray(A)
    runtime.memcpy2DAsync(pinned.ctypes.data, 8, a.data.ptr, 20, 8, 6, runtime.memcpyDefault, 0)
    cp.cuda.Stream.null.synchronize()
    np.testing.assert_array_equal(pinned, A[:, :2])


def test_exchange_protocols_share_memory():
    a = cp.asarray(A)

    class Foreign:
        __cuda_array_interface__ = a.__cuda_array_interface__

    with stand_in.counting() as seen:
        views = cp.from_dlpack(a), cp.asarray(Foreign())
    assert {view.data.ptr for view in views} == {a.data.ptr}
    assert seen["h2d"] == seen["d2h"] == 0


def test_device_describes_itself():
    device = cp.cuda.Device()
    assert b"stand-in" in cp.cuda.runtime.getDeviceProperties(0)["name"]
    assert device.compute_capability == "86"
    assert device.attributes["MultiProcessorCount"] == 4
    assert device.attributes["MaxSharedMemoryPerBlockOptin"] == 99 * 1024
    assert 0 < device.mem_info[0] <= device.mem_info[1]
    assert cp.cuda.runtime.driverGetVersion() == cp.cuda.runtime.runtimeGetVersion() == 12090
