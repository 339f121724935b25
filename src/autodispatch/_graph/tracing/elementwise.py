"""NumPy's operators and other elementwise functions, on traced arrays."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from autodispatch._graph.node import (
    FLOATS,
    REAL,
    Node,
    apply,
    broadcast,
    cast,
    constant,
    equal,
    is_nan,
    literal,
    values_of,
    where,
)
from autodispatch._graph.trace import refusal
from autodispatch._graph.tracing.traced import (
    FUNCTIONS,
    Traced,
    broadcast_together,
    common_dtype,
    implements,
    lift,
)
from autodispatch._ir.expr import FLAG, INDEX, WIDE

#: Up to this, a whole power is a few products, which are more exact than exp and log.
_LARGEST_PRODUCT_POWER = 64
Formula = Callable[..., Node]


def on_floats(formula: Formula, *args: Any) -> Traced:
    nodes, shape = broadcast_together([*map(lift, args)])
    return Traced(formula(*(cast(node, REAL) for node in nodes)), shape)


def _on_numbers(formula: Formula, *args: Any) -> Traced:
    """Integers stay integers, and flags become them."""
    values = [*map(lift, args)]
    (nodes, shape), dtype = broadcast_together(values), common_dtype(values)
    return Traced(
        formula(*(cast(node, INDEX if dtype == FLAG else dtype) for node in nodes)), shape
    )


def _as_numpy(name: str, formula: Formula, *args: Any) -> Traced:
    """NumPy says what it makes of flags alone: a flag, an integer or an error."""
    values = [*map(lift, args)]
    if common_dtype(values) != FLAG:
        return _on_numbers(formula, *values)
    try:
        gives_flag = getattr(np, name)(*[True] * len(values)).dtype == bool
    except TypeError:
        gives_flag = None
    # The sum of np.array([a, b]) counts its flags, but adding two such arrays is "or".
    if gives_flag is None or (name == "add" and all(each.is_element for each in values)):
        raise refusal(f"{name} does not take comparisons alone; write 1.0 * (x > 0) for a number")
    result = _on_numbers(formula, *values)
    return Traced(cast(result.node, FLAG), result.shape) if gives_flag else result


def _on_flags(formula: Formula, *args: Any) -> Traced:
    nodes, shape = broadcast_together([*map(lift, args)])
    return Traced(formula(*(cast(node, FLAG) for node in nodes)), shape)


def _on_bits(formula: Formula, *args: Any) -> Traced:
    if common_dtype([*map(lift, args)]) != FLAG:
        raise refusal("&, |, ^ and ~ take comparisons; write (x > 0) & (y > 0), with brackets")
    return _on_flags(formula, *args)


def _through_floats(formula: Formula) -> Formula:
    def widened(*nodes: Node) -> Node:
        if nodes[0].dtype in FLOATS:
            return formula(*nodes)
        result = formula(*(cast(node, WIDE) for node in nodes))
        # NumPy's integers give zero when they are divided by it.
        return cast(where(abs(result) < math.inf, result, 0), INDEX)

    return widened


def _floor_divide(x: Node, y: Node) -> Node:
    rest = apply("fmod", x, y)
    towards_zero = apply("floor", (x - rest) / y + 0.5)
    is_rounded_up = ~equal(rest, 0) & ((rest < 0) ^ (y < 0))
    return where(equal(y, 0), apply("floor", x / y), towards_zero - cast(is_rounded_up, x.dtype))


def _whole_power(x: Node, n: int) -> Node:
    if n < 2:
        return x if n else broadcast(literal(1, x.dtype), x.width)
    half = _whole_power(x, n // 2)
    squared = apply("square", half) if x.dtype in FLOATS else half * half
    return squared * x if n % 2 else squared


def _power(x: Node, exponent: Node) -> Node:
    values = values_of(exponent)
    n = float(values[0]) if values is not None and (values == values[0]).all() else math.nan
    if n.is_integer() and abs(n) <= _LARGEST_PRODUCT_POWER and (n >= 0 or x.dtype in FLOATS):
        whole = _whole_power(x, int(abs(n)))
        return whole if n >= 0 else 1 / whole
    if abs(n) == 0.5:
        return apply("sqrt", x) if n > 0 else 1 / apply("sqrt", x)
    if x.dtype in FLOATS:
        return apply("power", x, exponent)
    wide = apply("power", cast(x, WIDE), cast(exponent, WIDE))
    return cast(where(exponent < 0, wide, apply("floor", wide + 0.5)), REAL)


_FLOAT_FUNCTIONS = (
    *("divide", "sqrt", "exp", "expm1", "log", "log1p", "logaddexp", "sin", "cos", "tan"),
    *("sinh", "cosh", "tanh", "arctan", "arctan2", "hypot", "erf"),
)
_NUMBER_FUNCTIONS: dict[str, Formula] = {
    **{op: partial(apply, op) for op in ("add", "subtract", "multiply", "negative", "absolute")},
    **{op: partial(apply, op) for op in ("maximum", "minimum")},
    **{op: _through_floats(partial(apply, op)) for op in ("sign", "floor")},
    "positive": lambda x: x,
    "square": lambda x: _whole_power(x, 2),
    "power": _power,
    "remainder": _through_floats(partial(apply, "mod")),
    "floor_divide": _through_floats(_floor_divide),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": equal,
    "not_equal": lambda x, y: ~equal(x, y),
}
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}

FUNCTIONS.update({op: partial(on_floats, partial(apply, op)) for op in _FLOAT_FUNCTIONS})
FUNCTIONS.update({op: partial(_as_numpy, op, formula) for op, formula in _NUMBER_FUNCTIONS.items()})
FUNCTIONS.update({f"logical_{op}": partial(_on_flags, formula) for op, formula in _LOGIC.items()})
FUNCTIONS.update({f"bitwise_{op}": partial(_on_bits, formula) for op, formula in _LOGIC.items()})
FUNCTIONS.update(
    logical_not=partial(_on_flags, operator.invert),
    invert=partial(_on_bits, operator.invert),
    expit=partial(on_floats, partial(apply, "sigmoid")),
    reciprocal=partial(_on_numbers, _through_floats(lambda x: 1 / x)),
    isnan=partial(on_floats, is_nan),
    isfinite=partial(on_floats, lambda x: abs(x) < math.inf),
)


@implements("where")
def _where(condition: Any, *branches: Any) -> Traced:
    if len(branches) != 2:
        raise refusal("the length of np.where(condition) is not fixed; write np.where(c, a, b)")
    values = [*map(lift, branches)]
    (flag, *nodes), shape = broadcast_together([lift(condition), *values])
    dtype = common_dtype(values)
    return Traced(where(cast(flag, FLAG), *(cast(node, dtype) for node in nodes)), shape)


@implements("clip")
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    if common_dtype([lift(each) for each in (a, low, high) if each is not None]) != REAL:
        raised = a if low is None else np.maximum(lift(a), low)
        return raised if high is None else np.minimum(lift(raised), high)
    bounds = (-math.inf if low is None else low), (math.inf if high is None else high)
    return on_floats(partial(apply, "clip"), a, *bounds)


def _dtype_of(dtype: Any) -> str:
    kind = np.dtype(dtype).kind
    if kind not in "bif":
        raise refusal(f"a traced array cannot be {np.dtype(dtype)}; use float, int or bool")
    return {"b": FLAG, "i": INDEX, "f": REAL}[kind]


@implements("astype")
def _astype(a: Any, dtype: Any, copy: bool = True) -> Traced:
    """Any float is the function's own."""
    x = lift(a)
    return Traced(cast(x.node, _dtype_of(dtype)), x.shape)


def _filled(value: float, a: Any, dtype: Any = None, shape: Any = None) -> Traced:
    x = lift(a)
    values = np.full(x.shape if shape is None else shape, value)
    return Traced(constant(values, _dtype_of(dtype or x.dtype)), values.shape)


FUNCTIONS.update(zeros_like=partial(_filled, 0), ones_like=partial(_filled, 1))
