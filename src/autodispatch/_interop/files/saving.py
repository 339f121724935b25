"""The objects that go into one file, as they all were at one moment."""

from collections.abc import Iterable, Sequence
from itertools import starmap
from typing import Any

from autodispatch._models.parts.model import Model, trainee_of
from autodispatch._routes.places import Array

#: An object, and the name of an attribute of it that training replaces.
Changing = tuple[Any, str]


class Saving:
    def __init__(self, objects: Sequence[Any], changing: Iterable[Changing]) -> None:
        self.objects = objects
        self._places = {id(each): place for place, each in enumerate(objects)}
        # One call into C, as is the commit of an update, so that no thread can come between.
        values = [*starmap(getattr, pairs := [*changing])]
        keys = ((id(holder), name) for holder, name in pairs)
        self._values = dict(zip(keys, values, strict=True))

    def place(self, held: Any) -> int:
        """How one object's entry names another."""
        return self._places[id(held)]

    def value(self, holder: Any, name: str) -> Any:
        return self._values[id(holder), name]

    def params(self, model: Model) -> Array:
        trainee = trainee_of(model)
        return trainee.params([self.value(part, "resident") for part in trainee.parts])
