"""A `NeuralODE` in a file."""

from typing import Any

from autodispatch._interop.files.entries import Entry, Fields
from autodispatch._interop.files.saving import Saving
from autodispatch._models.ode.model import NeuralODE
from autodispatch._models.parts.model import Model

_OPTIONS = "solver", "rtol", "atol", "dt", "max_steps", "time_input"


def describe(ode: NeuralODE, saving: Saving) -> Fields:
    ode._solver()  # Refuses options that have been assigned into disagreement.
    return {"net": saving.place(ode.net), **{name: getattr(ode, name) for name in _OPTIONS}}


def read(entry: Entry) -> NeuralODE:
    return with_options(entry.object("net", Model), entry)


def with_options(net: Any, entry: Entry) -> NeuralODE:
    return NeuralODE(net, **{name: entry[name] for name in _OPTIONS})
