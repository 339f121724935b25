"""What a route is asked to do: a task, which fixes the code, at a size, which does not."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import ClassVar, NamedTuple

from autodispatch._spec.builder import Builder
from autodispatch._spec.program import Operand, Program
from autodispatch._spec.structure import Structure

ITEMSIZE = {"float32": 4, "float64": 8, "int64": 8, "bool": 4}


@dataclass(frozen=True)
class Task(ABC):
    """Everything that a kernel is specialised on. Its `repr` names the kernel in caches."""

    #: The public name of the operation, as `trace` and `explain` give it.
    op: ClassVar[str]
    #: Operands that are kept where the route runs. The rest travel to and from the caller.
    kept: ClassVar[frozenset[str]] = frozenset({"weights", "penalty"})

    @property
    @abstractmethod
    def dtype(self) -> str: ...

    @abstractmethod
    def write(self, p: Builder) -> None:
        """Declare the operands and write the statements."""

    @cached_property
    def program(self) -> Program:
        return _program(self)


@dataclass(frozen=True)
class ChainTask(Task):
    structure: Structure

    @property
    def dtype(self) -> str:
        return self.structure.dtype


@dataclass(frozen=True)
class VectorTask(Task):
    """A task on the weights alone, whatever layers they make."""

    n_params: int
    n_weights: int
    precision: str

    @property
    def dtype(self) -> str:
        return self.precision


@lru_cache(maxsize=512)
def _program(task: Task) -> Program:
    builder = Builder(task.dtype)
    task.write(builder)
    return builder.build()


class Problem(NamedTuple):
    """A task at a size.

    `steps` is how many iterations or solver steps to price; it does not change the plan.
    `extents` gives (name, slots, rows) for each operand that departs from the default of `shape`.
    """

    task: Task
    rows: int
    members: int = 1
    steps: int = 1
    extents: tuple[tuple[str, int, int], ...] = ()

    def shape(self, operand: Operand) -> tuple[int, int, int]:
        """By default all members read the same rows, and each has its own of everything else."""
        for name, slots, rows in self.extents:
            if name == operand.name:
                return slots, rows, operand.width
        if not operand.per_row:
            return self.members, 1, operand.width
        return 1 if operand.access == "read" else self.members, self.rows, operand.width

    def strides(self, operand: Operand) -> tuple[int, int]:
        """Elements from one slot, and one row, to the next: 0 along an axis that broadcasts."""
        slots, rows, width = self.shape(operand)
        return rows * width * (slots > 1), width * (rows > 1)

    def n_bytes(self, operand: Operand) -> int:
        return prod(self.shape(operand)) * ITEMSIZE[operand.dtype]
