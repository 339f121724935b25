"""Small dense neural networks, each call sent to the CPU or GPU route predicted fastest.

The names below and `autodispatch.sklearn` are the public API. Everything else is private.
"""

from autodispatch._dispatch.decision import Decision
from autodispatch._dispatch.environment import set_threads, set_workspace
from autodispatch._dispatch.settings import trace, use
from autodispatch._errors import DispatchWarning, DivergenceError, RouteError, SolverError
from autodispatch._models.chain import Chain, mlp
from autodispatch._models.ensemble import Ensemble
from autodispatch._models.explain import explain, routes
from autodispatch._models.layers import ELU, Dense, LeakyReLU, Scale
from autodispatch._models.lbfgs import LBFGS
from autodispatch._models.monitor import History
from autodispatch._models.optimizers import SGD, Adam, AdamW
from autodispatch._models.penalty import Penalty

__version__ = "0.1.0"
__all__ = [
    "ELU",
    "LBFGS",
    "SGD",
    "Adam",
    "AdamW",
    "Chain",
    "Decision",
    "Dense",
    "DispatchWarning",
    "DivergenceError",
    "Ensemble",
    "History",
    "LeakyReLU",
    "Penalty",
    "RouteError",
    "Scale",
    "SolverError",
    "explain",
    "mlp",
    "routes",
    "set_threads",
    "set_workspace",
    "trace",
    "use",
]
