"""The functions that verification draws. Calibration times none, so each is new to the model."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from autodispatch._dispatch.cost.measurement import Scenario
from autodispatch._graph.tracing.functions import logsumexp, normal
from autodispatch._graph.tracing.gradient import grad
from autodispatch._ir.problem import Problem
from autodispatch._models.ensemble.ensemble import Ensemble
from autodispatch._models.function.function import Function, function
from autodispatch._models.nn.chain import Chain, mlp
from autodispatch._models.parts.body import body_of
from autodispatch._models.parts.parameter import Parameter
from autodispatch._programs.catalogue import function_task

#: Makes the drawn `mlp` with these widths of input and output.
Maker = Callable[[int, int], Chain]
Formula = Callable[[Any], Any]


def _likelihood(net_with: Maker, n_in: int, n_out: int) -> Formula:
    """A Gaussian's, with a mean and a spread for each output."""
    net = net_with(n_in, 2 * n_out)

    def loss(x: Any) -> Any:
        mean, log_std = np.split(net(x), 2)
        return np.sum(log_std + 0.5 * ((x[0] - mean) * np.exp(-log_std)) ** 2)

    return loss


def _actor(net_with: Maker, n_in: int, n_out: int) -> Formula:
    """A noisy policy, judged by the lower of two critics."""
    actor, critics = net_with(n_in, n_out), Ensemble(net_with(n_in + n_out, 1) for _ in range(2))
    return lambda x: -critics(np.concatenate([x, np.tanh(actor(x) + normal(n_out))])).min()


def _residual(net_with: Maker, n_in: int, n_out: int) -> Formula:
    """Of an equation with first and second derivatives."""
    net = net_with(n_in, 1)

    def loss(x: Any) -> Any:
        u = net(x)[0]
        u_x = grad(u, x[0])
        return (grad(u, x[-1]) + u * u_x - 0.1 * grad(u_x, x[0])) ** 2

    return loss


def _mixture(net_with: Maker, n_in: int, n_out: int) -> Formula:
    """The likelihood of a mixture of Gaussians, which has no product of matrices."""
    centres = Parameter(np.linspace(-1, 1, n_out * n_in).reshape(n_out, n_in))
    return lambda x: -logsumexp(-np.sum((x - centres) ** 2, axis=1))


FORMULAS = {
    "likelihood": _likelihood,
    "actor": _actor,
    "residual": _residual,
    "mixture": _mixture,
}


@lru_cache(maxsize=64)
def _function(formula: str, widths: tuple[int, ...], dtype: str, activation: str) -> Function:
    rng = np.random.default_rng(0)

    def net_with(n_in: int, n_out: int) -> Chain:
        seed = int(rng.integers(1 << 30))
        return mlp([n_in, *widths[1:-1], n_out], activation, dtype=dtype, seed=seed)

    body = FORMULAS[formula](net_with, widths[0], widths[-1])
    return function(x=widths[0], dtype=dtype, seed=0)(body)


class FunctionScenario(NamedTuple):
    """A public call on a function from `widths[0]` numbers to one, built on `mlp`s of `widths`."""

    op: str
    formula: str
    widths: tuple[int, ...]
    batch: int
    dtype: str = "float32"
    activation: str = "relu"
    members: int = 1
    steps: int = 1

    @property
    def function(self) -> Function:
        return _function(self.formula, self.widths, self.dtype, self.activation)

    @property
    def problem(self) -> Problem:
        return Problem(function_task(self.op, body_of(self.function).graph), self.batch)

    def __str__(self) -> str:
        sizes = f"{'-'.join(map(str, self.widths))}:{self.activation}"
        return f"{self.op} of the {self.formula} on {sizes} in {self.dtype} on {self.batch:,} rows"


AnyScenario = Scenario | FunctionScenario
