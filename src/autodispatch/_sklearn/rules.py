"""scikit-learn's update rules."""

from collections.abc import Sequence

from autodispatch._ir.expr import Expr, cast, sqrt, where
from autodispatch._programs.rules import Rule, one_minus_power


def _sgd(
    w: Expr, g: Expr, moments: Sequence[Expr], t: Expr, settings: Sequence[Expr]
) -> tuple[Expr, list[Expr]]:
    """v = momentum v - lr g. Unlike PyTorch's, v holds the rates of the steps that made it."""
    lr, momentum, nesterov = (cast(setting, w.dtype) for setting in settings)
    velocity = momentum * moments[0] - lr * g
    return w + where(nesterov > 0, momentum * velocity - lr * g, velocity), [velocity]


def _adam(
    w: Expr, g: Expr, moments: Sequence[Expr], t: Expr, settings: Sequence[Expr]
) -> tuple[Expr, list[Expr]]:
    """Kingma and Ba (2015), as at the end of their section 2: the rate takes both corrections."""
    lr, beta1, beta2, eps = settings

    def narrow(value: Expr) -> Expr:
        return cast(value, w.dtype)

    mean = narrow(beta1) * moments[0] + narrow(1 - beta1) * g
    square = narrow(beta2) * moments[1] + narrow(1 - beta2) * (g * g)
    rate = narrow(lr * sqrt(one_minus_power(beta2, t)) / one_minus_power(beta1, t))
    return w - rate * mean / (sqrt(square) + narrow(eps)), [mean, square]


SGD = Rule(_sgd, n_moments=1, n_settings=3)
ADAM = Rule(_adam, n_moments=2, n_settings=4)
