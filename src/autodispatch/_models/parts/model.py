"""What every public object with weights has, and the one way in to those weights."""

import os
import weakref
from typing import Any

import numpy as np

from autodispatch._graph.trace import current_trace, refusal
from autodispatch._models.parts.part import Part
from autodispatch._models.parts.trainee import Trainee
from autodispatch._routes.places import Array


class Model:
    _trainee: Trainee

    def _own(self, part: Part) -> None:
        part.owner, self._trainee = weakref.ref(self), Trainee([part], apart=True)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._trainee.dtype

    @property
    def params(self) -> Array:
        """A read-only snapshot of the flat parameters. Assign to it to change them."""
        params = self._trainee.params()
        params.flags.writeable = False
        return params

    @params.setter
    def params(self, values: Any) -> None:
        if current_trace.get() is not None:
            raise refusal(
                "the body of a function runs only when it is defined, so assign outside it"
            )
        self._trainee.assign(values)

    def save(self, path: str | os.PathLike[str], optimizer: Any = None) -> None:
        """Write the model, and an optimizer's state if given, to a safetensors file."""
        from autodispatch._interop.files.contents import save_model

        save_model(self, path, optimizer)


def trainee_of(model: Model) -> Trainee:
    return model._trainee
