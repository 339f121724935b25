"""Writes a `Program` one statement at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, TypeVar

import numpy as np

from autodispatch._ir.expr import INDEX, WIDE, Expr, Value, as_expr, cast
from autodispatch._ir.program import (
    BATCH,
    Access,
    Accumulate,
    Block,
    Case,
    Compound,
    ForRows,
    Gather,
    Location,
    Map,
    Matrix,
    Operand,
    Product,
    Program,
    Read,
    Reduction,
    Repeat,
    Slice,
    SumRows,
    Symbol,
    Tile,
    Total,
    View,
    When,
    While,
    Write,
    crosses_features,
)
from autodispatch._ir.validation import validate

Target = TypeVar("Target", bound=Tile | View)


class Builder:
    """Formulas are lazy: one that mentions a tile sees its value at the statement that uses it.

    A tile that carries a value from one trip of a loop to the next must be made before the loop.
    """

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.gradient: Operand | None = None
        self.repeats = False
        self.swaps: list[tuple[Operand, Operand]] = []
        self._operands: list[Operand] = []
        self._totals: list[Symbol] = []
        self._body: list[ForRows] = []
        self._finish: Block = []
        self.for_rows(BATCH)

    def for_rows(self, count: Expr, first: Value = 0, share: float = 1) -> None:
        """What follows runs on these rows, in place of the `BATCH` first. No tile carries over."""
        self.n_rows = count
        self._block: Block = []
        self._body.append(ForRows(as_expr(first, INDEX), count, share, self._block))

    def rows(
        self, name: str, width: int, access: Access = "read", dtype: str = "", kept: bool = False
    ) -> Operand:
        """Declare the next argument, with `width` values for each row."""
        return self._declare(Operand(name, dtype or self.dtype, width, access, True, kept))

    def vector(
        self, name: str, width: int, access: Access = "read", dtype: str = "", kept: bool = False
    ) -> Operand:
        """Declare the next argument, with `width` values for each member."""
        return self._declare(Operand(name, dtype or self.dtype, width, access, False, kept))

    def constants(self, values: np.ndarray[Any, Any]) -> Operand:
        """Declare the next argument, which is always `values`. They are no part of the code."""
        name = f"constants_{len(self._operands)}"
        return self._declare(
            Operand(name, values.dtype.name, values.size, "read", False, True, values)
        )

    def _declare(self, operand: Operand) -> Operand:
        self._operands.append(operand)
        return operand

    def let(self, value: Expr) -> Tile:
        """A new tile that holds `value`."""
        tile = Tile(value.dtype, value.width)
        self.assign({tile: value})
        return tile

    def stored(self, value: Expr) -> Tile:
        """`value` as a tile, without a copy if it is one."""
        return value if isinstance(value, Tile) else self.let(value)

    def full(self, width: int, value: float, dtype: str = "") -> Tile:
        tile = Tile(dtype or self.dtype, width)
        self.assign({tile: value})
        return tile

    def assign(self, assignments: Mapping[Target, Value], *reductions: Reduction) -> None:
        """Assign targets of one width all at once, and do `reductions` in the same pass."""
        (width,) = {each.width for each in (*assignments, *(r.value for r in reductions))}
        values: dict[Tile | View, Expr] = {
            target: as_expr(value, target.dtype) for target, value in assignments.items()
        }
        statement = Map(width, values, reductions)
        if crosses_features(statement):
            held = {target: Tile(target.dtype, width) for target in values}
            self.assign({held[target]: value for target, value in values.items()}, *reductions)
            self.assign(held)
        else:
            self._block.append(statement)

    def reduce(
        self,
        op: Literal["sum", "max"],
        value: Expr,
        assigning: Mapping[Target, Value] | None = None,
    ) -> Tile:
        """The sum or maximum of `value` over features, in one pass with any assignments."""
        result = Tile(value.dtype, 1)
        self.assign(assigning or {}, Reduction(result, op, value))
        return result

    def join(self, parts: Sequence[Expr]) -> Tile:
        """The parts side by side."""
        if len(parts) == 1:
            return self.stored(parts[0])
        tile, start = Tile(parts[0].dtype, sum(part.width for part in parts)), 0
        for part in parts:
            self.assign({tile.columns(start, part.width): part})
            start += part.width
        return tile

    def reserve(self, width: int, dtype: str) -> Tile:
        """A tile for a loop that follows to `store` into. One assignment begins its life."""
        tile = Tile(dtype, width)
        self.assign({tile.columns(0, 1): 0})
        return tile

    def store(self, whole: Tile, column: Expr, part: Tile) -> None:
        self._block.append(Slice(whole, part, column))

    def load(self, whole: Tile, column: Expr, width: int) -> Tile:
        part = Tile(whole.dtype, width)
        self._block.append(Slice(part, whole, column))
        return part

    def read(self, operand: Operand, width: int = 0, /, **indices: Value) -> Tile:
        tile = Tile(operand.dtype, width or operand.width)
        self._block.append(Read(tile, Location.of(operand, **indices)))
        return tile

    def write(
        self, operand: Operand, value: Expr, mask: Expr | None = None, **indices: Value
    ) -> None:
        tile = self.stored(as_expr(value, operand.dtype))
        self._block.append(Write(tile, Location.of(operand, **indices), mask))

    def multiply(
        self,
        source: Expr,
        matrix: Matrix,
        epilogue: Callable[[Expr], Sequence[Expr]] = lambda result: [result],
        *,
        transposed: bool = False,
    ) -> list[Tile]:
        """Tiles of `epilogue(source W + b)`, or of `epilogue(source W')`."""
        result = Symbol(self.dtype, matrix.n_in if transposed else matrix.n_out, "product")
        source, values = self.stored(source), epilogue(result)
        tiles = [Tile(self.dtype, result.width) for _ in values]
        after = Map(result.width, dict(zip(tiles, values, strict=True)))
        self._block.append(Product(matrix, transposed, source, result, after))
        return tiles

    def accumulate(self, matrix: Matrix, source: Expr, delta: Expr) -> None:
        self._block.append(Accumulate(matrix, self.stored(source), self.stored(delta)))

    def sum_rows(self, target: View, delta: Expr) -> None:
        self._block.append(SumRows(target, self.stored(delta)))

    def gather(self, source: Expr, table: View, width: int, op: Literal["sum", "max"]) -> Tile:
        target = Tile(source.dtype, width)
        self._block.append(Gather(target, self.stored(source), table, op))
        return target

    def total(self, value: Expr) -> Symbol:
        """The float64 sum of a per-row value over all rows, for use after `finish`."""
        result = Symbol(WIDE, 1, f"total_{len(self._totals)}")
        self._totals.append(result)
        self._block.append(Total(result, cast(value, WIDE)))
        return result

    def when(self, condition: Expr) -> AbstractContextManager[None]:
        return self._inside(When(condition, []))

    def while_any(self, condition: Expr) -> AbstractContextManager[None]:
        return self._inside(While(condition, []))

    def case(self, counter: Symbol, index: int) -> AbstractContextManager[None]:
        return self._inside(Case(counter, index, []))

    @contextmanager
    def repeat(self, count: int) -> Iterator[Symbol]:
        counter = Symbol(INDEX, 1, "counter")
        with self._inside(Repeat(counter, count, [])):
            yield counter

    @contextmanager
    def _inside(self, statement: Compound) -> Iterator[None]:
        outer, self._block = self._block, statement.body
        outer.append(statement)
        yield
        self._block = outer

    def finish(self) -> None:
        """What follows runs once per member, after all rows. No tile carries over."""
        self._block = self._finish

    def build(self) -> Program:
        program = Program(
            dtype=self.dtype,
            operands=tuple(self._operands),
            body=[each for each in self._body if each.body],
            finish=self._finish,
            gradient=self.gradient,
            totals=tuple(self._totals),
            repeats=self.repeats,
            swaps=tuple(self.swaps),
        )
        validate(program)
        return program
