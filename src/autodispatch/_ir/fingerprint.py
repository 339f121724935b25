"""Digests that are equal exactly when the code to generate is, in any process."""

import hashlib
from dataclasses import is_dataclass
from functools import lru_cache
from typing import Any

from autodispatch._ir.expr import Expr, nodes
from autodispatch._ir.program import Program

#: Run-time data, and what only pricing and the moving of operands read.
_NOT_CODE = frozenset({"values", "kept", "access", "share"})


class Transcript:
    """Writes down each object once, and refers to it by its number from then on."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.numbers: dict[object, str] = {}

    def spell(self, item: Any) -> str:
        if isinstance(item, int | float | str | None):
            return repr(item)
        if isinstance(item, dict):
            item = list(item.items())
        if isinstance(item, list | tuple):
            return f"({','.join(map(self.spell, item))})"
        if item not in self.numbers:
            new = nodes([item], self.numbers.__contains__) if isinstance(item, Expr) else [item]
            for each in new:
                self.name(each, self.describe(each))
        return self.numbers[item]

    def describe(self, item: Any) -> str:
        if not is_dataclass(item):
            raise TypeError(f"{item!r} is no part of a program")
        fields = (name for name in item.__dataclass_fields__ if name not in _NOT_CODE)
        return type(item).__name__ + self.spell([getattr(item, name) for name in fields])

    def name(self, item: object, description: str) -> None:
        self.numbers[item] = f"#{len(self.lines)}"
        self.lines.append(description)

    def digest(self) -> str:
        return hashlib.sha256("\n".join(self.lines).encode()).hexdigest()[:32]


@lru_cache(maxsize=512)
def fingerprint(program: Program) -> str:
    transcript = Transcript()
    transcript.spell(program)
    return transcript.digest()
