"""Executes a program with one array operation for all the rows and members of a chunk."""

from types import ModuleType
from typing import Any

import numpy as np

from autodispatch._routes.arrays.script import Evaluator, Script
from autodispatch._routes.places import Array
from autodispatch._spec.expr import Expr
from autodispatch._spec.problem import Problem
from autodispatch._spec.program import (
    BATCH,
    ITERATION,
    MEMBER,
    ROW,
    Accumulate,
    Block,
    Case,
    Extent,
    Feature,
    Location,
    Map,
    Matrix,
    Operand,
    Product,
    Read,
    Repeat,
    Statement,
    Tile,
    Total,
    View,
    When,
    While,
    Write,
)


class Interpreter:
    """One call of a plan, on arrays of the module `xp`, which all lie on one device.

    A tile is an array of shape (members, rows, width), where the first two axes may be 1. It is
    never changed in place, so tiles may share memory with each other and with the caller.
    """

    def __init__(
        self, script: Script, problem: Problem, xp: ModuleType, arrays: tuple[Array, ...]
    ) -> None:
        self.script, self.program, self.problem, self.xp = script, script.program, problem, xp
        self.arrays = {
            operand: array.reshape(problem.shape(operand))
            for operand, array in zip(self.program.operands, arrays, strict=True)
        }
        self.values: dict[Expr, Array] = {BATCH: np.int64(problem.rows)}
        self.rows = self.members = slice(0)
        self.started: set[Matrix] = set()

    def run(self, workspace_bytes: int, first: int = 0, stop: int = 1) -> None:
        """Run iterations `first` to `stop`, in chunks whose tiles fit in the workspace."""
        capacity = max(1, workspace_bytes // self.script.bytes_per_row)
        n_members = self.problem.members
        chunk_members = max(1, capacity // max(1, self.problem.rows))
        for iteration in range(first, stop):
            self.values[ITERATION] = np.int64(iteration)
            for member in range(0, n_members, chunk_members):
                self.members = slice(member, min(member + chunk_members, n_members))
                self._run_members(capacity)
            for one, other in self.program.swaps:
                self.arrays[one], self.arrays[other] = self.arrays[other], self.arrays[one]

    def _run_members(self, chunk_rows: int) -> None:
        program = self.program
        first, n_rows = map(int, self._evaluate(self.script.row_range))
        self.started.clear()
        self.values.update(dict.fromkeys(program.totals, np.float64(0)))
        for row in range(first, first + n_rows, chunk_rows):
            self.rows = slice(row, min(row + chunk_rows, first + n_rows))
            self._execute(program.body)
        if program.gradient is not None and not self.started:
            self._vectors(program.gradient).fill(0)
        self.rows = slice(0, 1)
        self._execute(program.finish)

    def _execute(self, block: Block) -> None:
        for statement in block:
            match statement:
                case Map():
                    self._map(statement, self._formulas(statement))
                case Product():
                    self._product(statement)
                case Accumulate():
                    self._accumulate(statement)
                case Read(tile, location):
                    self._read(tile, location, self._formulas(statement))
                case Write():
                    self._write(statement, self._formulas(statement))
                case Total(result):
                    terms = self._spread(self._formulas(statement)[0], 1)
                    self.values[result] = terms.sum(axis=1, keepdims=True) + self.values[result]
                case When(body=body):
                    # To look at a condition on a GPU would be to wait for the GPU.
                    if self.xp is not np or self._formulas(statement)[0].any():
                        self._execute(body)
                case While(body=body):
                    while self._formulas(statement)[0].any():
                        self._execute(body)
                case Repeat(counter, count, body):
                    for index in range(count):
                        self.values[counter] = np.int64(index)
                        self._execute(body)
                case Case(counter, index, body):
                    if self.values[counter] == index:
                        self._execute(body)
            for tile in self.script.deaths.get(statement, ()):
                self.values.pop(tile, None)

    def _formulas(self, statement: Statement) -> list[Array]:
        return self._evaluate(self.script.evaluators[statement])

    def _evaluate(self, evaluator: Evaluator) -> list[Array]:
        return evaluator(*map(self._leaf, evaluator.leaves))

    def _leaf(self, leaf: Expr) -> Array:
        if (value := self.values.get(leaf)) is not None:
            return value
        match leaf:
            case Tile(start=start, width=width):
                return self.values[leaf.root][..., start : start + width]
            case View(operand=operand, start=start, width=width):
                return self._vectors(operand)[..., start : start + width]
            case Extent(operand=operand, axis=axis):
                return np.int64(self.arrays[operand].shape[axis])
            case Feature(width=width):
                return self.xp.arange(width).reshape(1, 1, -1)
        if leaf is ROW:
            return self.xp.arange(self.rows.start, self.rows.stop).reshape(1, -1, 1)
        return self.xp.arange(self.members.start, self.members.stop).reshape(-1, 1, 1)

    def _vectors(self, operand: Operand | None) -> Array:
        if operand is None:
            raise TypeError("the program uses weights or a gradient that it did not declare")
        array = self.arrays[operand]
        return array if len(array) == 1 else array[self.members]

    def _as_tile(self, value: Array, width: int) -> Array:
        if not value.ndim:
            return self.xp.full((1, 1, width), value, value.dtype)
        if value.shape[2] == width:
            return value
        return self.xp.broadcast_to(value, (*value.shape[:2], width))

    def _spread(self, value: Array, width: int) -> Array:
        """A tile with all its rows spelt out."""
        value, n_rows = self._as_tile(value, width), self.rows.stop - self.rows.start
        if value.shape[1] == n_rows:
            return value
        return self.xp.broadcast_to(value, (len(value), n_rows, width))

    def _map(self, statement: Map, values: list[Array]) -> None:
        assignments = statement.assignments
        for reduction, value in zip(statement.reductions, values[len(assignments) :], strict=True):
            reduce = getattr(self._as_tile(value, statement.width), reduction.op)
            self.values[reduction.target] = reduce(axis=2, keepdims=True)
        for (target, formula), value in zip(assignments.items(), values, strict=False):
            if isinstance(target, View):
                self._leaf(target)[...] = value
            elif target.parent is not None:
                self._assign_columns(target, self._as_tile(value, target.width))
            else:
                changes = isinstance(formula, View) and formula.operand.access != "read"
                self.values[target] = self._as_tile(
                    value.copy() if changes else value, target.width
                )

    def _assign_columns(self, target: Tile, value: Array) -> None:
        root, n_rows = target.root, self.rows.stop - self.rows.start
        n_members = self.members.stop - self.members.start
        whole = self.xp.empty((n_members, n_rows, root.width), root.dtype)
        if root in self.values:
            whole[...] = self.values[root]
        whole[..., target.start : target.start + target.width] = value
        self.values[root] = whole

    def _layer(self, operand: Operand | None, matrix: Matrix) -> tuple[Array, Array]:
        vectors = self._vectors(operand)
        w = vectors[:, 0, matrix.start : matrix.bias_start]
        b = vectors[:, :, matrix.bias_start : matrix.stop]
        return w.reshape(len(w), matrix.n_in, matrix.n_out), b

    def _product(self, statement: Product) -> None:
        w, b = self._layer(self.program.weights, statement.matrix)
        z = self._leaf(statement.source) @ (w.swapaxes(1, 2) if statement.transposed else w)
        if statement.matrix.bias and not statement.transposed:
            z += b
        self.values[statement.result] = z
        self._map(statement.epilogue, self._formulas(statement))
        del self.values[statement.result]

    def _accumulate(self, statement: Accumulate) -> None:
        matrix = statement.matrix
        source = self._spread(self._leaf(statement.source), matrix.n_in).swapaxes(1, 2)
        delta = self._spread(self._leaf(statement.delta), matrix.n_out)
        dw, db = self._layer(self.program.gradient, matrix)
        if matrix not in self.started:
            self.started.add(matrix)
            db.fill(0)
            if len(dw) == 1:
                self.xp.dot(source[0], delta[0], out=dw[0])
            else:
                dw[...] = source @ delta
        else:
            dw += source @ delta
        if matrix.bias:
            db += delta.sum(axis=1, keepdims=True)

    def _index(self, location: Location, indices: list[Array], width: int) -> tuple[Any, ...]:
        """Slices where the location allows them, and otherwise an index per member and row."""
        slot, row, column = indices
        columns = slice(int(column), int(column) + width)
        lengths = self.arrays[location.operand].shape
        spans = (
            _span(lengths[0], slot, self.members if location.slot is MEMBER else None),
            _span(lengths[1], row, self.rows if location.row is ROW else None),
        )
        if None not in spans:
            return (*spans, columns)
        gathered = (
            self._as_tile(index if length > 1 else 0 * index, 1)[..., 0]
            for length, index in zip(lengths, (slot, row), strict=False)
        )
        return (*gathered, columns)

    def _read(self, tile: Tile, location: Location, indices: list[Array]) -> None:
        value = self.arrays[location.operand][self._index(location, indices, tile.width)]
        self.values[tile] = value if location.operand.access == "read" else value.copy()

    def _write(self, statement: Write, values: list[Array]) -> None:
        array = self.arrays[statement.location.operand]
        value, index = values[0], self._index(statement.location, values[1:4], statement.tile.width)
        array[index] = (
            value if statement.mask is None else self.xp.where(values[4], value, array[index])
        )


def _span(length: int, index: Array, own: slice | None) -> slice | None:
    """The slice of an axis that `index` amounts to, if it is one."""
    if length == 1:
        return slice(None)
    return slice(int(index), int(index) + 1) if own is None and not index.ndim else own
