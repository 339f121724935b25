"""Prints a program as a C function of one row."""

import math
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from autodispatch._interop.exports.c.products import product
from autodispatch._interop.exports.c.source import C_TYPES, Source, literal
from autodispatch._ir import program as ir
from autodispatch._ir.expr import INDEX, Expr, nodes
from autodispatch._ir.liveness import lifetimes, pack
from autodispatch._ir.problem import ITEMSIZE
from autodispatch._routes.c_syntax import Code
from autodispatch._routes.places import Array

#: For saved registers, the frame of a product, and the vectors that an optimiser spills. GCC 12
#: took up to 340 bytes for a Cortex-M4, and 810 at -O3 with AVX2, whose vectors others double.
_FRAME_BYTES = 2048
#: Without optimisation, each named scalar or pointer has a slot of its own.
_SLOT_BYTES = 8
_DECLARATION = re.compile(r"^ *(?:for \()?(?:const|float|double|long|int) ", re.MULTILINE)


def _sum(*terms: object) -> str:
    return " + ".join(str(term) for term in terms if term not in (0, "0", "0LL")) or "0"


class RowFunction:
    """Its parameters are the program's operands that have rows. The rest become tables.

    `weights` has each part's vector. With `n_members`, those and the results have a first axis
    for the members, and the program runs once for each.
    """

    def __init__(
        self,
        source: Source,
        name: str,
        program: ir.Program,
        weights: Sequence[Array],
        n_members: int = 1,
    ) -> None:
        self.name, self.parameters = name, [each for each in program.operands if each.per_row]
        self._source, self._code, self._n_members = source, Code(), n_members
        self._weights = {f"weights{i}": vector for i, vector in enumerate(weights)}
        self._block = [statement for rows in program.row_sets for statement in rows.body]
        self._names: dict[Expr, str] = {}
        self._scratch_bytes = 0

    @property
    def signature(self) -> str:
        declared = (
            f"{'const ' * (each.access == 'read')}{C_TYPES[each.dtype]} *{each.name}"
            for each in self.parameters
        )
        return f"void {self.name}({', '.join(declared)})"

    @property
    def stack_bytes(self) -> int:
        """A bound, once it is printed. What the functions of math.h use comes on top."""
        n_slots = len(_DECLARATION.findall(str(self._code)))
        return self._scratch_bytes + _SLOT_BYTES * n_slots + _FRAME_BYTES

    def print(self, *, static: bool = False) -> None:
        code = self._code
        simple = (statement for statement, _ in ir.walk(self._block))
        used = {each.location.operand for each in simple if isinstance(each, ir.Read | ir.Write)}
        with code.braces("static " * static + self.signature):
            self._declare_tiles()
            for unused in (each for each in self.parameters if each not in used):
                code.line(f"(void){unused.name};")
            with self._loop("member", self._n_members) if self._n_members > 1 else nullcontext():
                self._statements(self._block)
        self._source.functions.append(code)

    def _declare_tiles(self) -> None:
        """Tiles of one dtype share an array, and its space where their lives do not overlap."""
        tiles = [*lifetimes(self._block)]
        self._names |= {tile: f"t{i}" for i, tile in enumerate(tiles)}
        for dtype in dict.fromkeys(tile.dtype for tile in tiles):
            offsets, size = pack(self._block, partial(_width_if, dtype))
            ctype, array = C_TYPES[dtype], f"scratch_{dtype}"
            self._scratch_bytes += size * ITEMSIZE[dtype]
            self._code.line(f"{ctype} {array}[{size}];")
            for tile in (each for each in tiles if each.dtype == dtype):
                place = _sum(array, offsets[tile])
                self._code.line(f"{ctype} *const {self._names[tile]} = {place};")

    def _statements(self, block: ir.Block) -> None:
        for statement in block:
            match statement:
                case ir.Map():
                    self._map(statement)
                case ir.Product():
                    self._product(statement)
                case ir.Gather():
                    self._gather(statement)
                case ir.Read(tile, at):
                    self._copy(tile, at.operand, tile.width, at.column, stores=False)
                case ir.Write(tile, at, None):
                    self._copy(tile, at.operand, tile.width, at.column, stores=True)
                case ir.Slice(target, source, column):
                    part, whole = (source, target) if statement.stores else (target, source)
                    self._copy(part, whole, statement.width, column, stores=statement.stores)
                case ir.Repeat(counter, count, body):
                    self._names[counter] = f"step{len(self._names)}"
                    with self._loop(self._names[counter], count, C_TYPES[INDEX]):
                        self._statements(body)
                case _:
                    raise NotImplementedError(f"{type(statement).__name__} has no C form")

    def _loop(self, index: str, count: int, ctype: str = "int") -> AbstractContextManager[None]:
        return self._code.braces(f"for ({ctype} {index} = 0; {index} < {count}; {index}++)")

    def _map(self, statement: ir.Map) -> None:
        code, reductions = self._code, statement.reductions
        for each in reductions:
            self._begin(each.op, each.target, "0")
        with code.braces() if statement.width == 1 else self._loop("i", statement.width):
            # With several targets, one must not change before the others' formulas have read it.
            values = self._evaluate(statement.formulas, named=len(statement.formulas) > 1)
            for target, value in zip(statement.assignments, values, strict=False):
                code.line(f"{self._leaf(target)} = {value};")
            for each, term in zip(reductions, values[len(statement.assignments) :], strict=True):
                self._include(each.op, each.target, "0", term)

    def _begin(self, op: str, total: ir.Tile, index: str) -> None:
        neutral = literal(0 if op == "sum" else -math.inf, total.dtype)
        self._code.line(f"{self._element(total, index)} = {neutral};")

    def _include(self, op: str, total: ir.Tile, index: str, term: str) -> None:
        held = self._element(total, index)
        if op == "sum":
            self._code.line(f"{held} += {term};")
        else:
            self._code.line(f"{held} = {self._source.call('maximum', total.dtype, held, term)};")

    def _product(self, statement: ir.Product) -> None:
        """The product lands in the epilogue's first target, and the epilogue runs in place."""
        matrix, epilogue = statement.matrix, statement.epilogue
        first = next(iter(epilogue.assignments))
        w = _sum(*self._origin(matrix.operand), matrix.start)
        x, y = (_sum(*self._origin(each)) for each in (statement.source, first))
        self._code.line(f"{product(self._source, matrix, statement.transposed)}({w}, {x}, {y});")
        self._names[statement.result] = self._element(first, "i" if first.width > 1 else "0")
        if epilogue.formulas != [statement.result]:
            self._map(epilogue)

    def _gather(self, statement: ir.Gather) -> None:
        code, target, n_terms = self._code, statement.target, statement.n_terms
        term = f"at < 0 ? 0 : {self._element(statement.source, 'at')}"
        with self._loop("i", target.width):
            if n_terms == 1:
                code.line(f"const long long at = {self._element(statement.table, 'i')};")
                code.line(f"{self._element(target, 'i')} = {term};")
                return
            self._begin(statement.op, target, "i")
            with self._loop("j", n_terms):
                entry = self._element(statement.table, f"i * {n_terms} + j")
                code.line(f"const long long at = {entry};")
                self._include(statement.op, target, "i", term)

    def _copy(
        self, part: ir.Tile, whole: ir.Tile | ir.Operand, width: int, column: Expr, *, stores: bool
    ) -> None:
        with self._loop("i", width):
            (start,) = self._evaluate([column], named=len(nodes([column])) > 1)
            ends = self._element(part, "i"), self._element(whole, _sum(start, "i"))
            self._code.line("{} = {};".format(*(reversed(ends) if stores else ends)))

    def _evaluate(self, roots: Sequence[Expr], *, named: bool) -> list[str]:
        return self._source.evaluate(self._code, roots, self._leaf, named=named)

    def _leaf(self, node: Expr) -> str | None:
        match node:
            case ir.Tile() | ir.View():
                return self._element(node, "i" if node.width > 1 else "0")
            case ir.Feature():
                return "((long long)i)" if node.width > 1 else "0LL"
        return self._names.get(node)

    def _element(self, variable: ir.Tile | ir.View | ir.Operand, index: str) -> str:
        array, *offsets = self._origin(variable)
        return f"{array}[{_sum(*offsets, index)}]"

    def _origin(self, variable: ir.Tile | ir.View | ir.Operand) -> tuple[object, ...]:
        """An array, and the terms of the index at which the variable starts."""
        if isinstance(variable, ir.Tile):
            return self._names[variable.root], variable.start
        if isinstance(variable, ir.View):
            return *self._origin(variable.operand), variable.start
        if variable.values is not None:
            return (self._source.table("constants", variable.values),)
        member = f"member * {variable.width}" if self._n_members > 1 else 0
        if variable.per_row:
            return variable.name, 0 if variable.access == "read" else member
        return self._source.table("weights", self._weights[variable.name]), member


def _width_if(dtype: str, tile: ir.Tile) -> int:
    return tile.width if tile.dtype == dtype else 0
