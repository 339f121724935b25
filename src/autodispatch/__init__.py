"""Small dense neural networks, each call sent to the CPU or GPU route predicted fastest.

The names below and `autodispatch.sklearn` are the public API. Everything else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from autodispatch._calibrate.calibration import calibrate
    from autodispatch._dispatch.cost import CostModel
    from autodispatch._dispatch.measurement import Measurement
    from autodispatch._dispatch.profile import Profile
    from autodispatch._interop.files import load, load_optimizer
    from autodispatch._interop.onnx_import import from_onnx
    from autodispatch._interop.sklearn_import import from_sklearn
    from autodispatch._interop.torch_import import from_torch
    from autodispatch._models.ode import NeuralODE

#: Imported on first use, so that a program that only runs a chain starts sooner.
_LAZY = {
    "calibrate": "_calibrate.calibration",
    "CostModel": "_dispatch.cost",
    "Measurement": "_dispatch.measurement",
    "Profile": "_dispatch.profile",
    "load": "_interop.files",
    "load_optimizer": "_interop.files",
    "from_onnx": "_interop.onnx_import",
    "from_sklearn": "_interop.sklearn_import",
    "from_torch": "_interop.torch_import",
    "NeuralODE": "_models.ode",
}
__version__ = "0.2.0"
__all__ = [
    "ELU",
    "LBFGS",
    "SGD",
    "Adam",
    "AdamW",
    "Chain",
    "CostModel",
    "Decision",
    "Dense",
    "DispatchWarning",
    "DivergenceError",
    "Ensemble",
    "History",
    "LeakyReLU",
    "Measurement",
    "NeuralODE",
    "Penalty",
    "Profile",
    "RouteError",
    "Scale",
    "SolverError",
    "calibrate",
    "explain",
    "from_onnx",
    "from_sklearn",
    "from_torch",
    "load",
    "load_optimizer",
    "mlp",
    "routes",
    "set_threads",
    "set_workspace",
    "trace",
    "use",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
