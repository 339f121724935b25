"""Checks on values that come from a profile's file, or that a user put in a `Measurement`."""

import reprlib
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

#: No call takes a picosecond or a decade, and within these no product of figures overflows.
SHORTEST_SECONDS, LONGEST_SECONDS = 1e-12, 1e9
#: Positive, so that no call is ever predicted to be free.
RATE_BOUNDS = 1e-40, 1e20
_LONGEST_TEXT = 256


def _refuse(name: str, value: object, wanted: str, *, kind_is_right: bool) -> Exception:
    error = ValueError if kind_is_right else TypeError
    return error(f"{name} is {reprlib.repr(value)}; it must be {wanted}")


def whole(value: Any, name: str, least: int, most: int) -> int:
    if isinstance(value, float) and value.is_integer():  # As tables and some JSON tools give them.
        value = int(value)
    is_whole = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
    if not (is_whole and least <= value <= most):
        wanted = f"a whole number from {least} to {most:,}"
        raise _refuse(name, value, wanted, kind_is_right=is_whole)
    return int(value)


def number(value: Any, name: str, least: float, most: float) -> float:
    is_real = type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))
    if not (is_real and least <= value <= most):
        raise _refuse(name, value, f"a number from {least:g} to {most:g}", kind_is_right=is_real)
    return float(value)


def seconds(value: Any, name: str) -> float:
    return number(value, name, SHORTEST_SECONDS, LONGEST_SECONDS)


def text(value: Any, name: str) -> str:
    """Printable, so that a report cannot carry a file's control codes to a terminal."""
    is_text = isinstance(value, str)
    if not (is_text and 0 < len(value) <= _LONGEST_TEXT and value.isprintable()):
        wanted = f"printable text of 1 to {_LONGEST_TEXT} characters"
        raise _refuse(name, value, wanted, kind_is_right=is_text)
    return str(value)


def one_of(value: Any, name: str, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise _refuse(name, value, f"one of {', '.join(choices)}", kind_is_right=True)
    return str(value)


def items(value: Any, name: str, most: int) -> list[Any]:
    if not (isinstance(value, list) and len(value) <= most):
        raise _refuse(name, value, f"a list of up to {most:,} items", kind_is_right=True)
    return value


def record(value: Any, name: str, *keys: str) -> dict[str, Any]:
    """A JSON object that has at least `keys`."""
    if not isinstance(value, dict):
        raise _refuse(name, value, "an object", kind_is_right=True)
    for key in keys:
        if key not in value:
            raise ValueError(f"{name} has no field {key!r}")
    return value
