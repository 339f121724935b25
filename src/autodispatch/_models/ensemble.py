"""Chains of one structure, packed so that they share every call."""

from collections.abc import Iterable, Iterator
from operator import index
from typing import Any

import numpy as np

from autodispatch._errors import DivergenceError
from autodispatch._models import columns, sharing
from autodispatch._models.batch import Layout
from autodispatch._models.chain import Chain, rebuild
from autodispatch._models.doubts import doubt_clones, report_frozen
from autodispatch._models.lbfgs import LBFGS
from autodispatch._models.memberwise import fit_in_turn
from autodispatch._models.monitor import Callback, History
from autodispatch._models.optimizers import Optimizer
from autodispatch._models.penalty import Penalty
from autodispatch._models.recipe import Data, Recipe
from autodispatch._models.stepping import step
from autodispatch._models.trainable import Trainable
from autodispatch._routes.places import Array
from autodispatch._spec.tasks import Evaluate, Gradient


class Ensemble(Trainable):
    """Copies of same-shaped chains. Each call is `Chain`'s, with a first axis of members.

    All members see the same `x`, `y` and `weight`, unless `per_member=True` says that those have
    the members axis too.
    """

    def __init__(self, chains: Iterable[Chain]) -> None:
        members = list(chains) if isinstance(chains, Iterable) else []
        if not members or not all(isinstance(chain, Chain) for chain in members):
            kind = ValueError if isinstance(chains, Iterable) and not members else TypeError
            raise kind(f"an Ensemble takes a list of one or more Chains, not {chains!r}")
        structure = members[0]._structure
        for position, chain in enumerate(members):
            if chain._structure != structure:
                raise ValueError(
                    f"chain {position} is {chain!r} but chain 0 is {members[0]!r}; give all the "
                    f"same widths, activations, biases, Scale layers and dtype"
                )
        vectors = np.stack([chain._weights.on(None) for chain in members])
        self._adopt(structure, [chain._blueprints[0] for chain in members], vectors)
        self._columns = columns.shared([chain._columns for chain in members])

    def __repr__(self) -> str:
        return f"Ensemble({len(self)} x {self._structure}, {self._dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        return regroup, (list(self), type(self)), self.__getstate__()

    def __len__(self) -> int:
        return len(self._blueprints)

    def __getitem__(self, member: int) -> Chain:
        """A copy of one member."""
        if not -len(self) <= index(member) < len(self):
            raise IndexError(f"there is no member {member} among {len(self)}")
        return self._member(member, self._weights.on(None))

    def __iter__(self) -> Iterator[Chain]:
        vectors = self._weights.on(None)
        return (self._member(member, vectors) for member in range(len(self)))

    def _member(self, member: int, vectors: Array) -> Chain:
        params = vectors[member, : self._structure.n_params]
        chain = rebuild(self._blueprints[member], self._dtype.name, params)
        chain._columns = self._columns
        return chain

    @property
    def diverged(self) -> list[int]:
        """The members frozen because training turned non-finite. Assigning `params` thaws them."""
        return list(self._diverged)

    def __call__(self, x: Any, out: Any = None, *, per_member: bool = False) -> Array:
        return self._forward(x, out, bool(per_member))

    def loss(
        self,
        x: Any,
        y: Any,
        *,
        loss: str = "mse",
        weight: Any = None,
        penalty: Penalty | None = None,
        per_member: bool = False,
    ) -> Array:
        return self._evaluate(Evaluate, bool(per_member), x, y, weight, loss, penalty)[0]

    def value_and_grad(
        self,
        x: Any,
        y: Any,
        *,
        loss: str = "mse",
        weight: Any = None,
        penalty: Penalty | None = None,
        per_member: bool = False,
    ) -> tuple[Array, Array]:
        return self._evaluate(Gradient, bool(per_member), x, y, weight, loss, penalty)

    def vjp(
        self, x: Any, cotangent: Any, *, wrt: str = "both", per_member: bool = False
    ) -> tuple[Array, Array]:
        """`cotangent` has the output's shape, or, if `x` is shared, may be shared too."""
        return self._vjp(x, cotangent, wrt, bool(per_member))

    def jacobian(self, x: Any, *, per_member: bool = False) -> Array:
        return self._jacobian(x, bool(per_member))

    def step(
        self,
        x: Any,
        y: Any,
        optimizer: Optimizer,
        *,
        loss: str = "mse",
        weight: Any = None,
        penalty: Penalty | None = None,
        per_member: bool = False,
    ) -> Array:
        """The loss of a member that has diverged is NaN."""
        per_member, frozen = bool(per_member), self._diverged
        if isinstance(optimizer, Optimizer) and optimizer._state is None:
            x = self._input(x)
            doubt_clones(self, optimizer, *self._bind(x, y, loss, weight, penalty, per_member))
        losses = step(self, optimizer, per_member, x, y, weight, loss, penalty)
        if self._diverged:
            report_frozen(self, frozen)
        return losses

    def fit(
        self,
        x: Any,
        y: Any,
        *,
        optimizer: Optimizer | LBFGS | None = None,
        epochs: int = 100,
        batch_size: int | str | None = "auto",
        loss: str = "mse",
        weight: Any = None,
        penalty: Penalty | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        validation: tuple[Any, ...] | None = None,
        patience: int | None = None,
        callback: Callback | None = None,
        progress: bool | None = None,
        per_member: bool = False,
        n_jobs: int | None = None,
    ) -> History:
        """Train every member as `Chain.fit` would, on the same shuffles.

        Patience is per member. A member that stops or diverges has NaN in the rest of its
        history. Validation data has a members axis if `per_member` and its x has as many axes.

        `n_jobs` shares the members among joblib's workers (-1: all of them), for the same result
        to rounding, and takes no `callback`. With `LBFGS()` the members train in turn: a callback
        gets NaN for all the others, and returning True ends only that turn.
        """
        x, validation, names = self._by_name(x, validation)
        own_validation = (
            bool(per_member)
            and isinstance(validation, tuple | list)
            and len(validation) > 0
            and np.ndim(validation[0]) == np.ndim(x)
        )
        recipe = Recipe(
            data=Data((x, y, weight), bool(per_member)),
            validation=None if validation is None else Data(validation, own_validation),
            loss=loss,
            penalty=penalty,
            epochs=epochs,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            patience=patience,
        )
        self._doubt(optimizer, *self._bind(x, y, loss, weight, penalty, bool(per_member)))
        with self._learning(names):
            if n_jobs is not None and sharing.is_parallel(n_jobs, callback):
                history = sharing.fit_shared(self, recipe, optimizer, n_jobs, progress)
            elif isinstance(optimizer, LBFGS):
                history = fit_in_turn(self, recipe, optimizer, callback, progress)
            else:
                return recipe.run(self, optimizer, callback, progress)
        if len(history.diverged) == len(self):
            raise DivergenceError(
                f"training turned non-finite in all {len(self)} members, which keep finite "
                f"weights; lower lr, set clip_norm, or rescale the data"
            )
        return history

    def _doubt(self, optimizer: Any, layout: Layout, operands: list[Array]) -> None:
        """Warn here, and so once, of a fit that may be cut up among members or workers."""
        layout.doubt_targets(operands)
        doubt_clones(self, optimizer, layout, operands)


def regroup(chains: list[Chain], kind: type[Ensemble]) -> Ensemble:
    """An ensemble from its members. Pickles name this function, so it must stay where it is."""
    ensemble = object.__new__(kind)  # A subclass's constructor may take anything.
    Ensemble.__init__(ensemble, chains)
    return ensemble
