"""What is known of the function that is being defined."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from autodispatch._graph.derivatives import Partials
from autodispatch._graph.graph import Footprint

#: Of a function that names none, and has no part with one.
DEFAULT_DTYPE = "float32"


@dataclass(eq=False)
class Trace:
    """`dtype` is empty until it is given, or a part settles it."""

    dtype: str = ""
    #: Whether `grad` keeps to forward mode, even where reverse mode looks cheaper.
    forward_only: bool = False
    used_reverse: bool = False
    #: The forward passes that `grad` has made. None until it is first used.
    partials: Partials | None = None
    parts: list[Any] = field(default_factory=list)
    footprints: list[Footprint] = field(default_factory=list)
    #: Random numbers that a row has drawn so far.
    n_drawn: int = 0
    warnings: list[str] = field(default_factory=list)
    #: The latest misuse of a traced value. NumPy hides some behind errors of its own.
    refusal: str = ""
    #: A mark for each loop whose body is being traced, from the outermost.
    loops: tuple[object, ...] = ()

    def position_of(self, part: object, footprint: Footprint, dtype: str) -> int:
        """Its number among the function's parts. A `dtype` that is empty fits any function."""
        for position, known in enumerate(self.parts):
            if known is part:
                return position
        if dtype and self.dtype and dtype != self.dtype:
            raise TypeError(
                f"{part!r} is {dtype}, but this function is {self.dtype}; give the function and "
                f"all its parts one dtype"
            )
        self.dtype = self.dtype or dtype
        self.parts.append(part)
        self.footprints.append(footprint)
        return len(self.parts) - 1

    def reserve_draws(self, count: int) -> int:
        self.n_drawn += count
        return self.n_drawn - count

    @contextmanager
    def in_loop(self) -> Iterator[None]:
        outer, self.loops = self.loops, (*self.loops, object())
        try:
            yield
        finally:
            self.loops = outer


current_trace: ContextVar[Trace | None] = ContextVar("autodispatch.trace", default=None)


def refusal(message: str) -> TypeError:
    if (trace := current_trace.get()) is not None:
        trace.refusal = message
    return TypeError(message)
