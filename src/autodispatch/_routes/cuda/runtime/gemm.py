"""Matrix products straight on cuBLAS.

CuPy's `matmul` copies transposed and strided batches, cannot add to its output, and obeys
CUPY_TF32. The calls here do none of that: cuBLAS's default mode keeps full float32 precision.
"""

import cupy
import numpy as np

from autodispatch._routes.cuda.runtime import faults
from autodispatch._routes.places import Array

#: Zero and one in each dtype, and so the addresses that cuBLAS reads them from.
_SCALARS = {char: np.array([0, 1], char) for char in "fd"}
_ADDRESSES = {char: (a.ctypes.data, a.ctypes.data + a.itemsize) for char, a in _SCALARS.items()}


def _as_operand(array: Array) -> tuple[Array, bool, int]:
    """The array or a copy, whether its columns are the contiguous lines, and the lines' stride."""
    _, n_rows, n_columns = array.shape
    down, across = (stride // array.itemsize for stride in array.strides[1:])
    if (across == 1 or n_columns == 1) and (down >= n_columns or n_rows == 1):
        return array, False, max(down, n_columns)
    if (down == 1 or n_rows == 1) and (across >= n_rows or n_columns == 1):
        return array, True, max(across, n_rows)
    return array.copy(), False, n_columns


def _batch_stride(array: Array) -> int:
    return int(array.strides[0] // array.itemsize) if len(array) > 1 else 0


def multiply_into(out: Array, a: Array, b: Array, overwrite: bool) -> None:
    """out = a b, or out += a b, for stacks of matrices. A stack of one broadcasts."""
    try:
        from cupy_backends.cuda.libs import cublas

        handle = cupy.cuda.device.get_cublas_handle()
    except ImportError as error:
        raise faults.RouteFailed(f"cuBLAS does not load ({error})") from error
    (a, a_transposed, a_leading), (b, b_transposed, b_leading) = _as_operand(a), _as_operand(b)
    n_batches, n_rows, n_columns = out.shape
    zero, one = _ADDRESSES[out.dtype.char]
    # cuBLAS sees each matrix transposed, and so is asked for out' = b' a'.
    head = handle, int(b_transposed), int(a_transposed), n_columns, n_rows, a.shape[2], one
    left, right = (b.data.ptr, b_leading), (a.data.ptr, a_leading)
    result = zero if overwrite else one, out.data.ptr, n_columns
    name = "sgemm" if out.dtype == np.float32 else "dgemm"
    if n_batches == 1:
        getattr(cublas, name)(*head, *left, *right, *result)
    else:
        left_step, right_step, step = map(_batch_stride, (b, a, out))
        batched = getattr(cublas, f"{name}StridedBatched")
        batched(*head, *left, left_step, *right, right_step, *result, step, n_batches)
