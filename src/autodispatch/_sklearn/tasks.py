"""scikit-learn's update rules, and the tasks that train by them."""

from collections.abc import Sequence
from dataclasses import dataclass

from autodispatch._spec.builder import Builder
from autodispatch._spec.expr import WIDE, Expr, cast, sqrt, where
from autodispatch._spec.passes import Passes, Record
from autodispatch._spec.rules import Rule, one_minus_power
from autodispatch._spec.tasks import Gradient
from autodispatch._spec.training import Step, Update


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


_RULES = {
    "sgd": Rule(_sgd, n_moments=1, n_settings=3),
    "adam": Rule(_adam, n_moments=2, n_settings=4),
}


@dataclass(frozen=True)
class MlpStep(Step):
    rules = _RULES


@dataclass(frozen=True)
class MlpUpdate(Update):
    rules = _RULES


@dataclass(frozen=True)
class MlpSums(Gradient):
    """weights, x, y, [weight] -> loss, gradient, [dx]: weighted sums, with no penalty."""

    dx: bool = False

    def write(self, p: Builder) -> None:
        structure = self.structure
        chain, record = Passes(p, structure), Record()
        data = self.objective.declare(p, structure.n_in, structure.n_out)
        loss = p.vector("loss", 1, "write", WIDE)
        p.gradient = p.vector("gradient", structure.n_params, "write")
        z = chain.forward(p.read(data.x), record)
        total, cotangent = self.objective.mean_loss(p, z, data)
        pulled = chain.backward(record, cotangent, dx=self.dx, dparams=True)
        if self.dx:
            p.write(p.rows("dx", structure.n_in, "write"), pulled)
        p.finish()
        p.assign({loss.view(): total})
