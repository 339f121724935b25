"""Evaluates a statement's formulas on CuPy arrays, with one kernel for all those of one width."""

from collections.abc import Sequence
from math import prod
from typing import Any

import cupy

from autodispatch._ir.expr import Apply, Constant, Expr, nodes
from autodispatch._ir.program import Feature
from autodispatch._ir.sizes import ceil_div
from autodispatch._routes.arrays.formulas import Formulas
from autodispatch._routes.c_syntax import Code
from autodispatch._routes.cuda.codegen.expressions import C_TYPES, PRELUDE, evaluate
from autodispatch._routes.cuda.plan.rewrite import frontier, uniform_nodes
from autodispatch._routes.cuda.runtime.launching import load, structure
from autodispatch._routes.places import Array

NAME = "elementwise"
_THREADS, _MOST_BLOCKS = 256, 1 << 16


class Pass:
    """A kernel that reads `arrays`, each broadcast by its strides, and `scalars` from the host.

    Its source holds no sizes, so that layers and chains share it.
    """

    def __init__(self, roots: list[Expr]) -> None:
        self.roots = roots
        uniform = uniform_nodes(roots)
        inputs = frontier(roots, lambda node: node in uniform or not isinstance(node, Apply))
        inputs = [node for node in inputs if not isinstance(node, Constant | Feature)]
        self.arrays = [node for node in inputs if node not in uniform]
        self.scalars = [node for node in inputs if node in uniform]
        # A GPU divides 32-bit integers several times as fast.
        self.sources = self._source("unsigned"), self._source("long long")

    def _source(self, index_type: str) -> str:
        spelling = {node: f"s{i}" for i, node in enumerate(self.scalars)}
        for i, node in enumerate(self.arrays):
            spelling[node] = f"a{i}[sizes.strides[{i}].offset(m, r, c)]"
        parameters = [
            *(f"{C_TYPES[node.dtype]}* __restrict__ out{i}" for i, node in enumerate(self.roots)),
            *(f"const {C_TYPES[n.dtype]}* __restrict__ a{i}" for i, n in enumerate(self.arrays)),
            *(f"{C_TYPES[node.dtype]} s{i}" for i, node in enumerate(self.scalars)),
            "const Sizes sizes",
        ]

        def given(node: Expr) -> str | None:
            if isinstance(node, Feature):
                return "0LL" if node.width == 1 else "static_cast<long long>(c)"
            return spelling.get(node)

        code = Code()
        code.line(f"using Index = {index_type};")
        with code.braces("struct Strides", ";"):
            code.line("long long member, row, feature;")
            with code.braces("INLINE long long offset(Index m, Index r, Index c) const"):
                code.line("return m * member + r * row + c * feature;")
        with code.braces("struct Sizes", ";"):
            code.line("long long count, rows, width;")
            code.line(f"Strides strides[{len(self.arrays) + 1}];")
        with code.braces(f'extern "C" __global__ void {NAME}({", ".join(parameters)})'):
            code.line("const Index rows = sizes.rows, width = sizes.width;")
            code.line("Index i = blockIdx.x * blockDim.x + threadIdx.x;")
            with code.braces("for (; i < sizes.count; i += gridDim.x * blockDim.x)"):
                code.line("const Index m = i / width / rows, r = i / width % rows, c = i % width;")
                for i, value in enumerate(evaluate(code, self.roots, given)):
                    code.line(f"out{i}[i] = {value};")
        return f"{PRELUDE}\n{code}"

    def __call__(self, values: dict[Expr, Array]) -> None:
        arrays = [values[node] for node in self.arrays]
        members, rows = (max((a.shape[axis] for a in arrays), default=1) for axis in (0, 1))
        shape = members, rows, self.roots[0].width
        outputs = [cupy.empty(shape, root.dtype) for root in self.roots]
        count = prod(shape)
        strides = [
            stride // array.itemsize * (length > 1)
            for array in arrays
            for length, stride in zip(array.shape, array.strides, strict=True)
        ]
        # C++ has no empty arrays, so there is one spare entry.
        sizes = structure([count, *shape[1:], *strides, 0, 0, 0])
        scalars = [values[node] for node in self.scalars]
        kernel = load(self.sources[count >= 1 << 31], NAME, outputs[0].device.id)
        n_blocks = min(ceil_div(count, _THREADS), _MOST_BLOCKS)
        kernel((n_blocks,), (_THREADS,), (*outputs, *arrays, *scalars, sizes))
        values.update(zip(self.roots, outputs, strict=True))


class Elementwise:
    """An `Evaluator`. What the host can work out, it does, and so an index can stay a slice."""

    def __init__(self, roots: Sequence[Expr], disposable: Expr | None = None) -> None:
        self._roots = roots
        self.leaves = [n for n in nodes(roots) if not isinstance(n, Apply | Constant | Feature)]
        computed = [root for root in dict.fromkeys(roots) if root not in self.leaves]
        uniform = uniform_nodes(computed)
        on_device = [root for root in computed if root not in uniform]
        self._passes = [
            Pass([root for root in on_device if root.width == width])
            for width in dict.fromkeys(root.width for root in on_device)
        ]
        self._uniform = [root for root in computed if root in uniform]
        self._uniform += [node for each in self._passes for node in each.scalars]
        self._on_host = Formulas(self._uniform)

    def __call__(self, *leaves: Array) -> list[Array]:
        values: dict[Expr, Any] = dict(zip(self.leaves, leaves, strict=True))
        if self._uniform:
            scalars = self._on_host(*(values[leaf] for leaf in self._on_host.leaves))
            values.update(zip(self._uniform, (each[()] for each in scalars), strict=True))
        for each in self._passes:
            each(values)
        return [values[root] for root in self._roots]
