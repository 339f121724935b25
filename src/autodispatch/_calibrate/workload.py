"""A case as the public call that a user would make."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from autodispatch._calibrate.functions import AnyScenario, FunctionScenario
from autodispatch._dispatch.cost.measurement import Scenario
from autodispatch._dispatch.settings import untraced
from autodispatch._models.ensemble.ensemble import Ensemble
from autodispatch._models.nn.chain import Chain, mlp
from autodispatch._models.train.optimizers import Adam
from autodispatch._routes import places
from autodispatch._routes.places import Array, Place

_ODE_TIMES = np.array([0.0, 2.0, 4.0])


@lru_cache(maxsize=2)
def _noise(dtype: str) -> Array:
    return np.random.default_rng(0).uniform(-1, 1, 1 << 18).astype(dtype)


def _rows(n_rows: int, width: int, dtype: str, place: Place) -> Array:
    noise, size = _noise(dtype), n_rows * width
    flat = noise[:size].copy() if size <= len(noise) else np.resize(noise, size)
    return places.move(flat.reshape(n_rows, width), place)


@lru_cache(maxsize=8)
def _chain(widths: tuple[int, ...], activation: str, dtype: str) -> Chain:
    return mlp(widths, activation, dtype=dtype, seed=0)


def _solve(case: Scenario, place: Place) -> Callable[[], object]:
    """Every row starts alike, so that all take the steps that `with_steps` counted."""
    from autodispatch._models.ode.model import NeuralODE

    u0 = np.repeat(_rows(1, case.widths[-1], case.dtype, None), case.batch, axis=0)
    ode = NeuralODE(_chain(case.widths, case.activation, case.dtype).copy())
    return partial(ode, places.move(u0, place), _ODE_TIMES)


def with_steps(case: Scenario) -> Scenario:
    """The case with the number of steps that its solve takes, if it is one."""
    if case.op != "ode":
        return case
    from autodispatch._models.ode.model import NeuralODE

    ode = NeuralODE(_chain(case.widths, case.activation, case.dtype))
    with untraced("numpy"):
        steps = ode._attempts(_rows(1, case.widths[-1], case.dtype, None), _ODE_TIMES)
    return case._replace(steps=steps)


def _function_call(case: FunctionScenario, place: Place) -> Callable[[], object]:
    function, x = case.function.copy(), _rows(case.batch, case.widths[0], case.dtype, place)
    if case.op in ("forward", "jacobian"):
        return partial(function if case.op == "forward" else function.jacobian, x)
    if case.op == "vjp":
        return partial(function.vjp, x, _rows(case.batch, 1, case.dtype, place)[:, 0])
    mean = function.mean(x)
    if case.op == "step":
        return partial(mean.step, Adam(1e-6), function)
    return partial(mean.value_and_grad, function)


def public_call(case: AnyScenario, place: Place) -> Callable[[], object]:
    """With its data at `place`."""
    if isinstance(case, FunctionScenario):
        return _function_call(case, place)
    if case.op == "ode":
        return _solve(case, place)
    chain = _chain(case.widths, case.activation, case.dtype)
    model = chain.copy() if case.members == 1 else Ensemble([chain] * case.members)
    if case.members > 1:  # Members that are all alike would be warned of.
        model.params = model.params * np.linspace(0.9, 1, case.members)[:, None]
    x = _rows(case.batch, case.widths[0], case.dtype, place)
    if case.op in ("forward", "jacobian"):
        return partial(model if case.op == "forward" else model.jacobian, x)
    y = _rows(case.batch, case.widths[-1], case.dtype, place)
    if case.op == "step":
        return partial(model.step, x, y, Adam(1e-6))
    return partial(model.vjp if case.op == "vjp" else model.value_and_grad, x, y)
