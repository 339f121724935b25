"""A C function for each shape of product.

Each keeps many independent sums, so a compiler can vectorise it without reordering any of them.
"""

from autodispatch._interop.exports.c.source import Source
from autodispatch._ir.problem import ITEMSIZE
from autodispatch._ir.program import Matrix

#: The sums of one sweep down a matrix: eight of AVX2's sixteen registers.
_SUMS_BYTES = 256
#: The partial sums of a dot product.
_N_LANES = 16

_OPENING = "void {name}(const {T} *w, const {T} *x, {T} *y) {{\n"
_SWEEP = """\
  for (int first = {start}; first < {stop}; first += {width}) {{{{
    {{T}} sum[{width}];
    for (int j = 0; j < {width}; j++) sum[j] = {bias};
    for (int i = 0; i < {{n_in}}; i++) {{{{
      const {{T}} *const row = w + i * {{n_out}} + first;
      for (int j = 0; j < {width}; j++) sum[j] += x[i] * row[j];
    }}}}
    for (int j = 0; j < {width}; j++) y[first + j] = sum[j];
  }}}}
"""
_EACH_ROW = """\
  for (int i = 0; i < {n_in}; i++) {{
    const {T} *const row = w + i * {n_out};
    {T} sum = 0;
"""
_IN_LANES = """\
    {T} lanes[{n_lanes}] = {{0}};
    for (int first = 0; first < {n_whole}; first += {n_lanes})
      for (int j = 0; j < {n_lanes}; j++) lanes[j] += x[first + j] * row[first + j];
    for (int j = 0; j < {n_lanes}; j++) sum += lanes[j];
"""
_THE_REST = "    for (int j = {n_whole}; j < {n_out}; j++) sum += x[j] * row[j];\n"


def product(source: Source, matrix: Matrix, transposed: bool) -> str:
    """The name of a function (w, x, y) that sets y = x W + b, or x W' if `transposed`."""
    n_in, n_out, dtype = matrix.n_in, matrix.n_out, matrix.operand.dtype
    group = _N_LANES if transposed else _SUMS_BYTES // ITEMSIZE[dtype]
    n_whole = n_out - n_out % group
    if transposed:
        kind, sums = "transposed", _IN_LANES * (n_whole > 0) + _THE_REST * (n_whole < n_out)
        body = _EACH_ROW + sums + "    y[i] = sum;\n  }}\n"
    else:
        kind, bias = ("affine", f"w[{matrix.size} + first + j]") if matrix.bias else ("linear", "0")
        body = "".join(
            _SWEEP.format(start=start, stop=stop, width=min(group, stop - start), bias=bias)
            for start, stop in ((0, n_whole), (n_whole, n_out))
            if start < stop
        )
    sizes = {"n_in": n_in, "n_out": n_out, "n_whole": n_whole, "n_lanes": _N_LANES}
    return source.helper(f"{kind}_{n_in}x{n_out}", dtype, _OPENING + body + "}}", **sizes)
