"""Turns statements into code: the part that does not depend on which way the lanes run."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from autodispatch._routes.census import is_slow
from autodispatch._routes.cpu.abi import Frame, Header, OperandWord
from autodispatch._routes.cpu.code import BIT, BYTE, I32, Index, Int, Pointer, Type, Value, word
from autodispatch._routes.cpu.elementary import Expander
from autodispatch._routes.cpu.geometry import Scratch
from autodispatch._routes.cpu.printer import Printer
from autodispatch._routes.cpu.simd import TYPES, Simd, is_vector
from autodispatch._spec.expr import Apply, Constant, Expr, nodes
from autodispatch._spec.problem import ITEMSIZE
from autodispatch._spec.program import (
    BATCH,
    ITERATION,
    MEMBER,
    Accumulate,
    Block,
    Case,
    Extent,
    Location,
    Map,
    Operand,
    Product,
    Program,
    Read,
    Reduction,
    Repeat,
    Symbol,
    Tile,
    Total,
    When,
    While,
    Write,
)


class Context:
    """A function's view of the call that it is part of."""

    def __init__(self, simd: Simd, program: Program, frame: Pointer) -> None:
        self.simd, self.program, self.frame = simd, program, frame
        self.header = frame.follow(Frame.HEADER)
        self.symbols: dict[Expr, Value] = {
            BATCH: self.header[Header.ROWS].value,
            MEMBER: frame[Frame.MEMBER].value,
            ITERATION: frame[Frame.ITERATION].value,
        }

    def word_of(self, operand: Operand, which: int) -> Int:
        first = Header.OPERANDS + len(OperandWord) * self.program.operands.index(operand)
        return self.header[first + which]

    def data(self, operand: Operand) -> Pointer:
        position = Frame.OPERANDS + self.program.operands.index(operand)
        return self.frame.follow(position, TYPES[operand.dtype])

    def vector(self, operand: Operand | None) -> Pointer:
        """The member's own vector in an operand."""
        if operand is None:
            raise TypeError("the program uses weights or a gradient that it did not declare")
        stride = self.word_of(operand, OperandWord.SLOT_STRIDE)
        return self.data(operand) + self.frame[Frame.MEMBER] * stride

    def leave_if_cancelled(self) -> None:
        """After Ctrl-C no one will look at the results."""
        code = self.simd.code
        with code.when((self.header + Header.CANCELLED).watch().differs(0)):
            code.builder.ret_void()

    def uniform(self, leaf: Expr) -> Value:
        """An extent, or a symbol that is the same for all rows."""
        if isinstance(leaf, Extent):
            return self.word_of(leaf.operand, leaf.axis).value
        return self.symbols[leaf]


@dataclass(frozen=True)
class Spot:
    """Where in a block a vector lies. `count` is its number of features, if it is not full."""

    row: Index = 0
    feature: Index = 0
    count: int | None = None


class Emitter(ABC):
    """Emits statements for the block of `n_rows` rows that starts at `first_row`."""

    def __init__(self, context: Context, layout: Scratch, scratch: Pointer) -> None:
        self.context, self.layout, self.scratch = context, layout, scratch.of(BYTE)
        self.simd, self.code, self.builder = context.simd, context.simd.code, context.simd.builder
        self.expand = Expander()
        self.element = TYPES[context.program.dtype]
        self.first_row, self.n_rows = self.code.integer(0), self.code.integer(1)
        #: Where the slab's sums go.
        self.totals = self.gradient = scratch
        operands = context.program.operands
        self.vectors = {each: context.vector(each) for each in operands if not each.per_row}

    def emit(self, block: Block) -> None:
        code, symbols = self.code, self.context.symbols
        for statement in block:
            match statement:
                case Map():
                    self.map(statement)
                case Product():
                    self._product_and_epilogue(statement)
                case Accumulate():
                    self.accumulate(statement)
                case Total(result, value):
                    total = self.totals + self.context.program.totals.index(result)
                    total.store(self.simd.add(total.load(), self.sum_over_rows(value)))
                case Read():
                    self.read(statement)
                case Write():
                    self.write(statement)
                case When(condition, body):
                    with code.when(self.any_row(condition)):
                        self.emit(body)
                case While(condition, body):
                    with code.forever() as proceed_if:
                        proceed_if(self.any_row(condition))
                        self.context.leave_if_cancelled()
                        self.emit(body)
                case Repeat(counter, count, body):
                    with code.each(0, count) as index:
                        symbols[counter] = index.value
                        self.emit(body)
                case Case(counter, index, body):
                    with code.when(Int(code, symbols[counter]).equals(index)):
                        self.emit(body)

    def _product_and_epilogue(self, statement: Product) -> None:
        """A cheap epilogue runs on the sums in registers.

        A long one would need those registers, and be repeated for every sum in the tile, so it
        runs as a loop of its own while the sums are still in the first-level cache.
        """
        epilogue, result = statement.epilogue, statement.result
        if not any(map(is_slow, nodes(epilogue.formulas))):
            self.product(statement, partial(self._apply_epilogue, epilogue, result))
            return
        holder = next(tile for tile in epilogue.assignments if isinstance(tile, Tile))
        self.product(statement, lambda spot, value: self.store(holder, spot, value))
        self.map(epilogue, {result: holder})

    def _apply_epilogue(self, epilogue: Map, result: Symbol, spot: Spot, value: Value) -> None:
        self.assign(epilogue, self.printer(spot, {result: value}), spot)

    def printer(
        self,
        spot: Spot,
        known: dict[Expr, Value] | None = None,
        aliases: dict[Expr, Tile] | None = None,
    ) -> Printer:
        renamed = aliases or {}
        return Printer(
            self.simd, self.expand, lambda leaf: self.load(renamed.get(leaf, leaf), spot), known
        )

    def per_row_values(
        self, statement: Map, spot: Spot, aliases: dict[Expr, Tile]
    ) -> dict[Expr, Value]:
        """The parts of the formulas that are the same for all features, ahead of their loop."""
        printer = self.printer(spot, aliases=aliases)
        shared = [node for node in nodes(map(self.expand, statement.formulas)) if node.width == 1]
        if statement.width > 1 and any(map(is_slow, nodes(statement.formulas))):
            for node in shared:
                if isinstance(node, Constant) and node.dtype.startswith("float") and node.value:
                    printer.known[node] = self.simd.splat(self.code.opaque(printer(node)))
        return {node: printer(node) for node in shared}

    def assign(self, statement: Map, printer: Printer, spot: Spot) -> list[Value]:
        """Do the assignments at one spot, and return the values that are to be reduced."""
        values = [printer(formula) for formula in statement.formulas]
        for target, value in zip(statement.assignments, values, strict=False):
            self.store(target, spot, value)
        return values[len(statement.assignments) :]

    def neutral(self, reduction: Reduction) -> Value:
        start = 0.0 if reduction.op == "sum" else float("-inf")
        return self.simd.splat(TYPES[reduction.target.dtype](start))

    def combine(self, reduction: Reduction, a: Value, b: Value) -> Value:
        if reduction.op == "sum":
            return self.simd.add(a, b)
        return self.builder.select(self.builder.fcmp_ordered("<", a, b), b, a)

    def tile_at(self, tile: Tile, feature: Index = 0, row: Index = 0) -> Pointer:
        origin = (self.scratch + self.layout.tiles[tile.root]).of(stored_type(tile))
        return origin + (feature + tile.start) * self.layout.stride + row

    def to_memory(self, target: Expr, value: Value) -> Value:
        """Flags are kept as 32-bit integers."""
        if target.dtype != "bool":
            return value
        return self.builder.sext(value, self.simd.vector(I32) if is_vector(value) else I32)

    def from_memory(self, source: Expr, value: Value) -> Value:
        if source.dtype != "bool":
            return value
        return self.builder.icmp_signed("<", value, value.type(None))

    def address(self, location: Location, printer: Printer) -> Value:
        """The address, or one for each row, as an integer."""
        operand, builder = location.operand, self.builder
        strides = (OperandWord.SLOT_STRIDE, OperandWord.ROW_STRIDE)
        steps: list[Index] = [*(self.context.word_of(operand, which) for which in strides), 1]
        address = self.context.data(operand).address.value
        for index, step in zip(location.indices, steps, strict=True):
            parts = [printer(index), word(step * ITEMSIZE[operand.dtype]), address]
            if any(map(is_vector, parts)):
                parts = [self.simd.splat(part) for part in parts]
            address = builder.add(builder.mul(parts[0], parts[1]), parts[2])
        return address

    def begin_slab(self, n_rows: Int) -> None:  # noqa: B027
        """Do whatever serves all the blocks of a slab of `n_rows`."""

    def end_slab(self) -> None:  # noqa: B027
        """Add to the gradient whatever has been held back."""

    @abstractmethod
    def load(self, leaf: Expr, spot: Spot) -> Value: ...

    @abstractmethod
    def store(self, target: Expr, spot: Spot, value: Value) -> None: ...

    @abstractmethod
    def map(self, statement: Map, aliases: dict[Expr, Tile] | None = None) -> None: ...

    @abstractmethod
    def product(self, statement: Product, finish: Callable[[Spot, Value], None]) -> None:
        """Form the product, and give each vector of it to `finish`, perhaps more than once."""

    @abstractmethod
    def accumulate(self, statement: Accumulate) -> None: ...

    @abstractmethod
    def read(self, statement: Read) -> None: ...

    @abstractmethod
    def write(self, statement: Write) -> None: ...

    @abstractmethod
    def any_row(self, condition: Expr) -> Value: ...

    @abstractmethod
    def sum_over_rows(self, value: Expr) -> Value: ...


def stored_type(tile: Expr) -> Type:
    return I32 if TYPES[tile.dtype] == BIT else TYPES[tile.dtype]


def n_operations(statement: Map) -> int:
    return sum(
        8 if is_slow(node) else 1 for node in nodes(statement.formulas) if isinstance(node, Apply)
    )
