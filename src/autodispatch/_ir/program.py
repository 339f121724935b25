"""The small language in which every operation is written, and which every back end runs.

For each member of an ensemble, a back end runs `Program.body` on blocks of rows of its own
choosing, adds up the blocks' gradients and totals in a fixed order, and then runs
`Program.finish` once, as if on a single row.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from autodispatch._ir.expr import INDEX, Expr, Value, as_expr, nodes

Access = Literal["read", "write", "update"]


@dataclass(frozen=True, eq=False)
class Operand:
    """An argument: a C-contiguous array, seen as (slots, rows, width).

    The slot is the member unless a statement names another. An axis of length 1 broadcasts.
    A "write" operand is written in full and its old content is ignored. One that is `kept` stays
    where the route runs; the rest travel to and from the caller. One with `values` is always those.
    """

    name: str
    dtype: str
    width: int
    access: Access
    per_row: bool
    kept: bool = False
    values: Any = None

    def view(self, start: int = 0, width: int | None = None) -> View:
        return View(self.dtype, self.width - start if width is None else width, self, start)

    def scalars(self) -> list[View]:
        return [self.view(start, 1) for start in range(self.width)]

    @property
    def n_slots(self) -> Extent:
        return Extent(INDEX, 1, self, 0)

    @property
    def n_rows(self) -> Extent:
        return Extent(INDEX, 1, self, 1)


@dataclass(frozen=True, eq=False)
class Extent(Expr):
    """The length of an operand's first or second axis."""

    operand: Operand
    axis: int


@dataclass(frozen=True, eq=False)
class View(Expr):
    """Part of the member's vector in an operand: the same for all rows. `finish` may assign it."""

    operand: Operand
    start: int

    def columns(self, start: int, width: int) -> View:
        return View(self.dtype, width, self.operand, self.start + start)


@dataclass(frozen=True, eq=False)
class Tile(Expr):
    """A variable in scratch memory, or, with a `parent`, some of that variable's features."""

    parent: Tile | None = None
    start: int = 0

    @property
    def root(self) -> Tile:
        return self if self.parent is None else self.parent

    def columns(self, start: int, width: int) -> Tile:
        if width == self.width:
            return self
        return Tile(self.dtype, width, self.root, self.start + start)


@dataclass(frozen=True, eq=False)
class Symbol(Expr):
    """A value that the back end supplies: one of those below, a product, a counter or a total."""

    name: str


@dataclass(frozen=True, eq=False)
class Feature(Expr):
    """0, 1, ..., width - 1."""


ROW = Symbol(INDEX, 1, "row")
MEMBER = Symbol(INDEX, 1, "member")
#: `Problem.batch_rows`.
BATCH = Symbol(INDEX, 1, "batch")
#: Which run of a repeating program this is.
ITERATION = Symbol(INDEX, 1, "iteration")


@dataclass(frozen=True)
class MatrixLayout:
    """Where a layer lies in a vector: W (n_in, n_out) by rows at `start`, then any bias."""

    start: int
    n_in: int
    n_out: int
    bias: bool

    @property
    def size(self) -> int:
        return self.n_in * self.n_out

    @property
    def bias_start(self) -> int:
        return self.start + self.size

    @property
    def stop(self) -> int:
        return self.bias_start + self.bias * self.n_out


@dataclass(frozen=True)
class Matrix(MatrixLayout):
    """A layer in the member's vector of an operand: of weights, or of the gradient."""

    operand: Operand


@dataclass(frozen=True, eq=False)
class Reduction:
    """target = the sum, or the maximum, of `value` over its features."""

    target: Tile
    op: Literal["sum", "max"]
    value: Expr


@dataclass(frozen=True, eq=False)
class Map:
    """One pass over `width` features, each of which is evaluated before it is assigned.

    So a formula may read what a target holds at its own feature, and at no other.
    """

    width: int
    assignments: dict[Tile | View, Expr]
    reductions: tuple[Reduction, ...] = ()

    @property
    def formulas(self) -> list[Expr]:
        return [*self.assignments.values(), *(each.value for each in self.reductions)]


@dataclass(frozen=True, eq=False)
class Product:
    """result = source W + b, or source W' if `transposed`; then `epilogue`, which reads result.

    The epilogue assigns fresh tiles of the result's dtype and has no reductions.
    """

    matrix: Matrix
    transposed: bool
    source: Tile
    result: Symbol
    epilogue: Map


@dataclass(frozen=True, eq=False)
class Accumulate:
    """Add source' delta to a matrix in the gradient, and delta's column sums to any bias."""

    matrix: Matrix
    source: Tile
    delta: Tile


@dataclass(frozen=True, eq=False)
class SumRows:
    """Add every row of `delta` to a view of the gradient."""

    target: View
    delta: Tile


@dataclass(frozen=True, eq=False)
class Gather:
    """target[c] = the sum, or the maximum, of source[table[c, j]] over j. Entry -1 is a zero."""

    target: Tile
    source: Tile
    table: View
    op: Literal["sum", "max"]

    @property
    def n_terms(self) -> int:
        return self.table.width // self.target.width


@dataclass(frozen=True, eq=False)
class Slice:
    """Copy a tile to a narrower one from `column` on, or into a wider one from there on.

    `column` depends on counters alone, and is in bounds. A wider target is changed in place: it
    must have been reserved, and nothing may read it until it is full.
    """

    target: Tile
    source: Tile
    column: Expr

    @property
    def width(self) -> int:
        return min(self.target.width, self.source.width)

    @property
    def stores(self) -> bool:
        return self.target.width > self.source.width


@dataclass(frozen=True, eq=False)
class Total:
    """Add `value` (float64, width 1) over all rows. `finish` finds the sum in `result`."""

    result: Symbol
    value: Expr


@dataclass(frozen=True, eq=False)
class Location:
    """For each row of a block, operand[slot, row, column:]. `column` is the same for all."""

    operand: Operand
    slot: Expr
    row: Expr
    column: Expr

    @staticmethod
    def of(operand: Operand, slot: Value = MEMBER, row: Value = ROW, column: Value = 0) -> Location:
        return Location(operand, *(as_expr(index, INDEX) for index in (slot, row, column)))

    @property
    def indices(self) -> list[Expr]:
        return [self.slot, self.row, self.column]


@dataclass(frozen=True, eq=False)
class Read:
    tile: Tile
    location: Location


@dataclass(frozen=True, eq=False)
class Write:
    """Store the tile, or those of its rows where `mask` holds. Every location is in bounds."""

    tile: Tile
    location: Location
    mask: Expr | None


@dataclass(frozen=True, eq=False)
class When:
    """A back end may skip `body` if `condition` holds for no row, and is free not to."""

    condition: Expr
    body: Block


@dataclass(frozen=True, eq=False)
class While:
    """Run `body` on all rows for as long as `condition` holds for any."""

    condition: Expr
    body: Block


@dataclass(frozen=True, eq=False)
class Repeat:
    counter: Symbol
    count: int
    body: Block


@dataclass(frozen=True, eq=False)
class Case:
    """Run `body` if the counter of an enclosing `Repeat` equals `index`."""

    counter: Symbol
    index: int
    body: Block


@dataclass(frozen=True, eq=False)
class ForRows:
    """Run `body` on the `count` rows from `first`, which are at most `Problem.rows` many.

    Those two depend on `BATCH`, `ITERATION` and extents alone. `share` is for pricing: about what
    fraction of `Problem.rows` they are.
    """

    first: Expr
    count: Expr
    share: float
    body: Block


Simple = Map | Product | Accumulate | SumRows | Gather | Slice | Total | Read | Write
Compound = When | While | Repeat | Case | ForRows
Statement = Simple | Compound
Block = list[Statement]


@dataclass(frozen=True, eq=False)
class Program:
    """A whole operation. Its plan is called with an array for each operand, in order.

    `body` is a `ForRows` for each set of rows, and no tile passes from one to the next. `gradient`
    is overwritten with the sum of everything that they accumulate.

    If it `repeats`, its plan takes two more arguments, `first` and `stop`, and runs it for each
    `ITERATION` in that range. After each run the operands of each pair in `swaps` trade places.
    """

    dtype: str
    operands: tuple[Operand, ...]
    body: Block
    finish: Block
    gradient: Operand | None
    totals: tuple[Symbol, ...]
    repeats: bool
    swaps: tuple[tuple[Operand, Operand], ...]

    @cached_property
    def row_sets(self) -> list[ForRows]:
        return [each for each in self.body if isinstance(each, ForRows)]

    @cached_property
    def named(self) -> dict[str, Operand]:
        return {operand.name: operand for operand in self.operands}

    @cached_property
    def n_weights(self) -> int:
        """The length of all the vectors that products read."""
        products = (each for each, _ in walk(self.body) if isinstance(each, Product))
        return sum(operand.width for operand in {each.matrix.operand for each in products})

    def arrange(self, arrays: dict[str, Any]) -> list[Any]:
        """A plan's arguments, from arrays by their operands' names."""
        return [arrays[each.name] if each.values is None else each.values for each in self.operands]


def formulas(statement: Statement) -> list[Expr]:
    """What a statement evaluates, leaving out the statements nested in it."""
    match statement:
        case Map():
            return statement.formulas
        case Product():
            return [statement.source, *statement.epilogue.formulas]
        case Accumulate():
            return [statement.source, statement.delta]
        case SumRows():
            return [statement.delta]
        case Gather():
            return [statement.source, statement.table]
        case Slice():
            return [statement.source, statement.column]
        case Total():
            return [statement.value]
        case Read():
            return statement.location.indices
        case Write(tile, location, mask):
            return [tile, *location.indices, *([] if mask is None else [mask])]
        case When() | While():
            return [statement.condition]
        case ForRows():
            return [statement.first, statement.count]
        case Repeat() | Case():
            return []


def targets(statement: Statement) -> list[Tile | View]:
    """What a statement assigns, leaving out the statements nested in it."""
    match statement:
        case Map():
            return [*statement.assignments, *(each.target for each in statement.reductions)]
        case Product():
            return targets(statement.epilogue)
        case Read():
            return [statement.tile]
        case Gather() | Slice():
            return [statement.target]
        case _:
            return []


def walk(block: Block, runs: float = 1.0) -> Iterator[tuple[Simple, float]]:
    """Each simple statement, and how often it runs for each of a problem's rows and steps.

    A `When` is taken to hold. The trips of a `While` are what `Problem.steps` counts.
    """
    for statement in block:
        match statement:
            case Repeat(counter, count, body):
                for inner in body:
                    once = isinstance(inner, Case) and inner.counter is counter
                    yield from walk([inner], runs if once else runs * count)
            case ForRows(share=share, body=body):
                yield from walk(body, runs * share)
            case When() | While() | Case():
                yield from walk(statement.body, runs)
            case _:
                yield statement, runs


def overlap(one: Tile | View, other: Tile | View) -> bool:
    """Whether two variables have any memory in common."""
    homes = (each.root if isinstance(each, Tile) else each.operand for each in (one, other))
    return next(homes) is next(homes) and -one.width < one.start - other.start < other.width


def crosses_features(statement: Map) -> bool:
    """Whether one feature of the pass would read what another is assigned."""
    variables = (node for node in nodes(statement.formulas) if isinstance(node, Tile | View))
    return statement.width > 1 and any(
        overlap(read, target) and (read.start, read.width) != (target.start, target.width)
        for read in variables
        for target in statement.assignments
    )
