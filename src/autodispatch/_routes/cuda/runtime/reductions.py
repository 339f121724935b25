"""Sums and maxima along an axis, for the `cupy` route.

CuPy's own go to CUB or to one block, as its settings and the shape decide. These are one kernel,
spread over the grid, whose order of addition depends on the length of the axis alone.
"""

from functools import cache
from math import prod

import cupy
import numpy as np

from autodispatch._ir.sizes import ceil_div
from autodispatch._routes.cuda.codegen.expressions import C_TYPES, PRELUDE
from autodispatch._routes.cuda.runtime.launching import load
from autodispatch._routes.places import Array

NAME = "reduce_axis"
_THREADS, _MOST_BLOCKS = 256, 1 << 16
#: The most terms that one thread takes. Two launches reduce 16,384, and three two million.
_TERMS = 128
_COMBINE = {"sum": "total + term", "max": "larger(total, term)"}


@cache
def source(op: str, dtype: str) -> str:
    """From (outer, length, inner) to (outer, parts, inner). Parts interleave, so reads coalesce."""
    return f"""{PRELUDE}
using T = {C_TYPES[dtype]};
extern "C" __global__ void {NAME}(T* __restrict__ out, const T* __restrict__ in, long long count,
                                  long long length, long long parts, long long inner) {{
  const long long stride = parts * inner, size = length * inner;
  long long i = blockIdx.x * blockDim.x + threadIdx.x;
  for (; i < count; i += gridDim.x * blockDim.x) {{
    const T* terms = in + i / stride * size;
    T total = terms[i % stride];
    for (long long k = i % stride + stride; k < size; k += stride) {{
      const T term = terms[k];
      total = {_COMBINE[op]};
    }}
    out[i] = total;
  }}
}}
"""


def reduce(op: str, array: Array, axis: int) -> Array:
    """A new array, in which the axis, which must not be empty, has length 1."""
    counts_flags = op == "sum" and array.dtype == np.bool_
    array = cupy.ascontiguousarray(array, np.int64 if counts_flags else None)
    kernel = load(source(op, array.dtype.name), NAME, array.device.id)
    before, (length, *after) = array.shape[:axis], array.shape[axis:]
    while True:
        parts = ceil_div(length, _TERMS)
        out = cupy.empty((*before, parts, *after), array.dtype)
        n_blocks = min(ceil_div(out.size, _THREADS), _MOST_BLOCKS)
        kernel((n_blocks,), (_THREADS,), (out, array, out.size, length, parts, prod(after)))
        if parts == 1:
            return out
        array, length = out, parts
