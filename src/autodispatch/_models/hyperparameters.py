"""An optimizer's settings: attributes that are checked whenever they are assigned."""

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, overload

import numpy as np

from autodispatch._models import checks
from autodispatch._routes.places import Array

T = TypeVar("T")


class Tunable:
    """`_cached_settings` is whatever was made of the hyperparameters, until one changes."""

    def __init__(self, **hyperparameters: Any) -> None:
        self._hyperparameters: dict[str, Any] = {}
        self._cached_settings: Array | None = None
        for name, value in hyperparameters.items():
            setattr(self, name, value)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in self._hyperparameters.items())
        return f"{type(self).__name__}({arguments})"


class Hyperparameter(Generic[T]):
    def __init__(self, check: Callable[[Any, str], T]) -> None:
        self._check = check

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, holder: None, owner: type) -> Self: ...
    @overload
    def __get__(self, holder: Tunable, owner: type) -> T: ...
    def __get__(self, holder: Tunable | None, owner: type) -> Any:
        return self if holder is None else holder._hyperparameters[self._name]

    def __set__(self, holder: Tunable, value: Any) -> None:
        holder._hyperparameters[self._name] = self._check(value, self._name)
        holder._cached_settings = None


def rate(value: Any, name: str) -> Any:
    """A number, or one for each member of an ensemble."""
    if isinstance(value, float) or not np.ndim(value):
        return checks.number(value.item() if isinstance(value, np.ndarray) else value, name)
    return checks.read_only([checks.number(each, name) for each in value])


def decay_rates(value: Any, name: str) -> tuple[float, float]:
    if np.shape(value) != (2,):
        raise ValueError(f"{name} must be two numbers, such as (0.9, 0.999), not {value!r}")
    first, second = (checks.number(value[i], f"{name}[{i}]", below=1) for i in range(2))
    return first, second
