"""Each elementwise activation and its derivative, as PyTorch defines them by default.

All stay finite for huge finite z, and give NaN for NaN.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from autodispatch._spec.expr import (
    Expr,
    cos,
    erfc,
    exp,
    expm1,
    log1p,
    maximum,
    minimum,
    sin,
    step,
    tanh,
    where,
)

#: Not elementwise, so the chain's passes treat it apart.
SOFTMAX = "softmax"
SOFTPLUS_LINEAR_FROM = 20


@dataclass(frozen=True)
class Activation:
    """y = value(z, a) and dy/dz = slope(z, y, a).

    `a` is a run-time number, for an activation that has a `default` for it. A slope written in
    terms of y alone costs no memory; one that needs z is saved by the forward pass.
    """

    value: Callable[[Expr, Expr], Expr]
    slope: Callable[[Expr, Expr, Expr], Expr] | None
    default: float | None = None


def sigmoid(z: Expr) -> Expr:
    return 1 / (1 + exp(-z))


def softplus(z: Expr) -> Expr:
    return maximum(z, 0) + log1p(exp(-abs(z)))


def _normal_cdf(z: Expr) -> Expr:
    return 0.5 * erfc(z * -math.sqrt(0.5))


def _normal_pdf(z: Expr) -> Expr:
    return exp(-0.5 * z * z) * (1 / math.sqrt(2 * math.pi))


ACTIVATIONS = {
    "identity": Activation(lambda z, a: z, None),
    "relu": Activation(lambda z, a: maximum(z, 0), lambda z, y, a: step(y)),
    "leaky_relu": Activation(
        lambda z, a: where(z > 0, z, a * z),
        lambda z, y, a: where(z > 0, 1, where(z <= 0, a, z)),
        default=0.01,
    ),
    "elu": Activation(
        lambda z, a: where(z > 0, z, a * expm1(minimum(z, 0))),
        lambda z, y, a: where(z > 0, 1, y + a),
        default=1.0,
    ),
    "tanh": Activation(lambda z, a: tanh(z), lambda z, y, a: 1 - y * y),
    "sigmoid": Activation(lambda z, a: sigmoid(z), lambda z, y, a: y * (1 - y)),
    "softplus": Activation(
        lambda z, a: where(z > SOFTPLUS_LINEAR_FROM, z, softplus(z)),
        lambda z, y, a: where(y > SOFTPLUS_LINEAR_FROM, 1, -expm1(-y)),
    ),
    "silu": Activation(
        lambda z, a: z * sigmoid(z),
        lambda z, y, a: (gate := sigmoid(z)) + y * (1 - gate),
    ),
    "gelu": Activation(
        lambda z, a: z * _normal_cdf(z),
        lambda z, y, a: _normal_cdf(z) + z * _normal_pdf(z),
    ),
    "sin": Activation(lambda z, a: sin(z), lambda z, y, a: cos(z)),
}
