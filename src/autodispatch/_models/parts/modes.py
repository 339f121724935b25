"""Whether the body that is being traced is the one for training, in which Dropout acts."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Tracing:
    is_training: bool
    #: Whether the body would have been another in the other mode.
    matters: bool = False


_tracing: ContextVar[Tracing | None] = ContextVar("autodispatch.mode", default=None)


@contextmanager
def tracing(is_training: bool) -> Iterator[Tracing]:
    token = _tracing.set(mode := Tracing(is_training))
    try:
        yield mode
    finally:
        _tracing.reset(token)


def check_train(train: Any) -> None:
    if train is not None and not isinstance(train, bool | np.bool_):
        raise TypeError(f"train must be True, False or None, not {train!r}")


def drops(train: Any) -> bool:
    """For a call of a model that has Dropout, with this `train` argument."""
    check_train(train)
    if train is not None or (mode := _tracing.get()) is None:
        return bool(train)
    mode.matters = True
    return mode.is_training
