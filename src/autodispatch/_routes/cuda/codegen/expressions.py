"""Prints formulas, and the lines around them, as CUDA C."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from autodispatch._ir.expr import FLAG, INDEX, TRANSCENDENTAL, Apply, Constant, Expr, arguments
from autodispatch._ir.ordering import postorder

C_TYPES = {"float32": "float", "float64": "double", INDEX: "long long", FLAG: "bool"}
PRELUDE = """\
#define INLINE __device__ __forceinline__

// Unlike fmax and fmin, these keep a NaN.
template <class T> INLINE T larger(T x, T y) { return x < y || y != y ? y : x; }
template <class T> INLINE T smaller(T x, T y) { return x > y || y != y ? y : x; }
template <class T> INLINE T unit_step(T x) { return x > 0 ? T(1) : x; }
INLINE float infinity() { return __int_as_float(0x7f800000); }
INLINE float not_a_number() { return __int_as_float(0x7fc00000); }
"""
_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "floor_divide": "/",
    "remainder": "%",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "right_shift": ">>",
}
_TEMPLATES = {"maximum": "larger", "minimum": "smaller", "step": "unit_step"}
#: A longer formula gets a name, so that lines stay readable.
_LONGEST_INLINE = 48


class Code:
    """Indented lines."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0

    def line(self, text: str = "") -> None:
        self._lines.append("  " * self._depth * bool(text) + text)

    @contextmanager
    def braces(self, before: str = "", after: str = "") -> Iterator[None]:
        self.line(f"{before} {{" if before else "{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line(f"}}{after}")

    def __str__(self) -> str:
        return "\n".join([*self._lines, ""])


def literal(value: float, dtype: str) -> str:
    if dtype == FLAG:
        return "true" if value else "false"
    if dtype == INDEX:
        return f"{int(value)}LL"
    rounded = np.dtype(dtype).type(value)
    if math.isfinite(rounded):
        return str(rounded) + "f" * (dtype == "float32")
    special = "not_a_number()" if math.isnan(rounded) else "-" * int(rounded < 0) + "infinity()"
    return special if dtype == "float32" else f"double({special})"


def _application(node: Apply, args: list[str]) -> str:
    op, ctype = node.op, C_TYPES[node.dtype]
    if op in _OPERATORS:
        return f"({args[0]} {_OPERATORS[op]} {args[1]})"
    if op in _TEMPLATES:
        return f"{_TEMPLATES[op]}<{ctype}>({', '.join(args)})"
    if op in TRANSCENDENTAL or op in ("sqrt", "floor", "copysign"):
        name = op.replace("arc", "a") + "f" * (node.dtype == "float32")
        return f"{name}({', '.join(map(_bare, args))})"
    match op:
        case "absolute":
            return f"{'llabs' if node.dtype == INDEX else 'fabs'}({_bare(args[0])})"
        case "negative":
            return f"(- {args[0]})"
        case "logical_not":
            return f"(!{args[0]})"
        case "where":
            return f"({args[0]} ? {args[1]} : {args[2]})"
        case "cast":
            return f"static_cast<{ctype}>({_bare(args[0])})"
    raise NotImplementedError(f"the primitive {op!r} has no CUDA form")


def _bare(text: str) -> str:
    """Without its outer parentheses. A formula that starts with one is wholly inside it."""
    return text[1:-1] if text.startswith("(") else text


def evaluate(
    code: Code, roots: Sequence[Expr], given: Callable[[Expr], str | None], *, named: bool = False
) -> list[str]:
    """Print what the roots share, and return an expression for each.

    `given` spells each leaf, and any other node that is not to be worked out. If the roots are
    `named`, all have been evaluated by the time that this returns.
    """
    texts: dict[Expr, str] = {}

    def to_work_out(node: Expr) -> tuple[Expr, ...]:
        if (text := given(node)) is not None:
            texts[node] = text
            return ()
        return arguments(node)

    order = postorder(roots, to_work_out)
    uses = Counter(
        [*roots, *(arg for node in order if node not in texts for arg in arguments(node))]
    )
    n_names, must_be_named = 0, set(roots if named else ())
    for node in order:
        if isinstance(node, Constant):
            texts[node] = literal(node.value, node.dtype)
            continue
        if node not in texts:
            if not isinstance(node, Apply):
                raise TypeError(f"{node} has no value here")
            texts[node] = _application(node, [texts[arg] for arg in node.args])
        text = texts[node]
        wants_name = uses[node] > 1 or len(text) > _LONGEST_INLINE or node in must_be_named
        if wants_name and not text.isidentifier():
            texts[node], n_names = f"v{n_names}", n_names + 1
            code.line(f"const {C_TYPES[node.dtype]} {texts[node]} = {_bare(text)};")
    return [_bare(texts[root]) for root in roots]
