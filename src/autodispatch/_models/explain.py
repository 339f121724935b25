"""Which route a call would take, and why."""

from typing import Any

from autodispatch._dispatch import environment
from autodispatch._dispatch.decision import Decision
from autodispatch._dispatch.pricing import quote
from autodispatch._dispatch.settings import current_settings
from autodispatch._errors import RouteError
from autodispatch._models import checks
from autodispatch._models.network import Network
from autodispatch._routes.protocol import Device
from autodispatch._routes.registry import ROUTES
from autodispatch._spec.catalogue import standard_problem


def routes() -> list[str]:
    """The names of the routes that work in this process."""
    return [name for name, route in ROUTES.items() if route.unavailable() is None]


def explain(model: Any, batch: int, op: str = "forward", *, data_on: Device = "cpu") -> Decision:
    """The route for `op` on `batch` rows that lie on the "cpu" or the "gpu"."""
    if not isinstance(model, Network):
        raise TypeError(f"explain takes a Chain, an Ensemble or a NeuralODE, not {model!r}")
    checks.one_of(data_on, "data_on", ("cpu", "gpu"))
    rows = checks.whole(batch, "batch", 0)
    problem = standard_problem(op, model._structure, rows, len(model._blueprints))
    here = environment.current()
    quoted = quote(problem, data_on, current_settings().choice or here.choice, here)
    if not quoted.prices:
        raise RouteError(f"no route can run this: {quoted.out}")
    question = f"{op} of {model!r} on {rows:,} rows"
    return Decision(question, next(iter(quoted.prices)), quoted.prices, quoted.parts, quoted.out)
