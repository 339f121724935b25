"""The optimizers: update rules, and the state that they keep for one model."""

import math
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from autodispatch._dispatch.call import Call
from autodispatch._dispatch.environment import Cache
from autodispatch._dispatch.residency import Resident
from autodispatch._dispatch.settings import current_settings
from autodispatch._errors import DivergenceError
from autodispatch._models import checks
from autodispatch._models.doubts import report_frozen
from autodispatch._models.hyperparameters import Hyperparameter, Tunable, decay_rates, rate
from autodispatch._models.network import Network
from autodispatch._models.parameters import Parameters
from autodispatch._routes import places
from autodispatch._routes.places import Array, Place
from autodispatch._routes.protocol import Plan, Route
from autodispatch._spec.problem import Problem
from autodispatch._spec.rules import RULES
from autodispatch._spec.training import DIVERGED, STATUS, STEPS, STOPPED, Update

_updates = Cache()
#: Any other attribute of an optimizer is a subclass's, and is pickled as it is.
_OWN = frozenset({"_hyperparameters", "_cached_settings", "_state", "_blank", "_owner"})


class State(NamedTuple):
    """`serves` describes the model that this fits. Both arrays have a row for each member."""

    serves: str
    moments: Resident
    steps: Array

    def clock(self) -> Array:
        """A new `clock` operand, in which every member is running."""
        clock = np.zeros((len(self.steps), 2), checks.INT64)
        clock[:, STEPS] = self.steps
        return clock


def ownership(model: Network | Parameters) -> tuple[Callable[[], object], object]:
    """How an optimizer remembers its model, without keeping it alive."""
    whole, part = model._identity
    return weakref.ref(whole), part


class Optimizer(Tunable):
    """An update rule with its hyperparameters. It keeps state from call to call, for one model."""

    _rule: ClassVar[str]
    lr = Hyperparameter(rate)
    weight_decay = Hyperparameter(checks.number)
    clip_norm = Hyperparameter(checks.positive_or_none)

    def __init__(self, **hyperparameters: Any) -> None:
        super().__init__(**hyperparameters)
        self._state: State | None = None
        #: The state before any update, from when it is first asked for until there is another.
        self._blank: State | None = None
        self._owner: tuple[Callable[[], object], object] | None = None

    def _rule_settings(self) -> list[Any]:
        """In the order that the rule's formula takes them."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """Plain data. What is loaded from it binds to the first model of its structure."""
        state = self._state
        return {
            "hyperparameters": dict(self._hyperparameters),
            "state": state and (state.serves, np.array(state.moments.on(None)), state.steps),
            "attributes": {name: value for name, value in vars(self).items() if name not in _OWN},
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Optimizer.__init__(self, **saved["hyperparameters"])
        vars(self).update(saved.get("attributes", {}))
        if saved["state"] is not None:
            serves, moments, steps = saved["state"]
            self._state = State(serves, Resident(places.copy(moments, None)), np.array(steps))

    def _without_state(self) -> Self:
        fresh = object.__new__(type(self))
        Optimizer.__init__(fresh, **self._hyperparameters)
        return fresh

    def _bind(self, model: Network | Parameters) -> State:
        """The state for `model`, fresh if there is none. Nothing changes until an update."""
        if self._state is not None and self._owner is not None:
            (owner, part), (reference, own_part) = model._identity, self._owner
            if reference() is not owner or own_part != part:
                raise ValueError(
                    "this optimizer holds the state of another model; make a new one for each model"
                )
        serves = model._signature
        if self._state is None:
            if self._blank is None or self._blank.serves != serves:
                shape = self._moments_shape(model)
                moments = Resident(np.zeros(shape, model._dtype))
                self._blank = State(serves, moments, np.zeros(shape[0], checks.INT64))
            return self._blank
        if self._state.serves != serves:
            raise ValueError(
                f"this optimizer holds state for {self._state.serves}, not {serves}; "
                f"make a new one for this model"
            )
        return self._state

    def _moments_shape(self, model: Network | Parameters) -> tuple[int, int]:
        *members, n_params = model._params_shape
        return math.prod(members), RULES[self._rule].n_moments * n_params

    def _settings(self, members: tuple[int, ...]) -> Array:
        n_members = math.prod(members)
        settings = self._cached_settings
        if settings is None or len(settings) != n_members:
            if np.shape(self.lr) not in ((), members):
                raise ValueError(
                    f"lr has {len(self.lr)} values but the model has {n_members} "
                    f"member(s); give one rate, or one for each member of an ensemble"
                )
            values = [self.clip_norm or math.inf, *self._rule_settings()]
            settings = vars(self)["_cached_settings"] = np.empty((n_members, len(values)))
            for column, value in enumerate(values):
                settings[:, column] = value
        return settings

    def _advance(
        self,
        model: Network | Parameters,
        plan: Plan,
        place: Place,
        arguments: list[Any],
        n_steps: int = 1,
        stopped: Array | None = None,
    ) -> None:
        """Run a plan whose operands begin as `training.State`, and publish what it commits.

        It works on new arrays, so that other threads see the model whole, before or after.
        """
        old, state = model._weights, self._bind(model)
        pairs = []
        for resident in (old, state.moments):
            array = resident.on(place)
            # The pair trade places after each step, so a second step would overwrite the first.
            first = array if n_steps == 1 else places.copy(array, place)
            pairs += [first, places.buffer(array.shape, array.dtype, place)]
        clock = state.clock()
        if stopped is not None:
            clock[stopped, STATUS] = STOPPED
        if model._diverged:
            clock[model._diverged, STATUS] = DIVERGED
        plan(*pairs, self._settings(model._params_shape[:-1]), clock, *arguments)

        last = n_steps % 2
        statuses = clock[:, STATUS].tolist()
        diverged = tuple(i for i, status in enumerate(statuses) if status == DIVERGED)
        failed = len(diverged) == len(statuses)
        owner = ownership(model)
        weights = Resident(pairs[last], old)
        state = State(state.serves, Resident(pairs[2 + last]), clock[:, STEPS])
        listed = diverged if len(model._params_shape) > 1 else ()
        # No calls from here on, not even of __setattr__, so that no signal can come between.
        own = self.__dict__
        if model._weights is old:
            model._weights, model._diverged = weights, listed
        else:  # A signal handler has assigned params, and has the last word.
            failed = False
        own["_state"], own["_owner"], own["_blank"] = state, owner, None
        if failed:
            raise DivergenceError(
                f"training turned non-finite after {int(state.steps.max())} steps, and the last "
                f"finite weights are kept; lower lr, set clip_norm, or check the data for NaN"
            )

    def update(self, model: Any, grad: Any) -> None:
        """Apply a gradient of your own: to a model, or in place to a plain float array."""
        target = model if isinstance(model, Network) else Parameters(model)
        shape = target._params_shape if isinstance(model, Network) else model.shape
        grad = checks.floats(grad, target._dtype, "grad")
        if grad.shape != shape:
            raise ValueError(f"grad has shape {grad.shape}; give it the parameters' shape, {shape}")
        place = places.place_of(grad)
        *members, n_params = target._params_shape
        sizes = n_params, target._n_weights, target._dtype.name, self._rule
        key = sizes, math.prod(members), place, current_settings()
        if (call := _updates.get(key)) is None:
            call = _updates.keep(key, Call(Problem(Update(*sizes), 0, math.prod(members)), place))

        def job(route: Route, at: Place) -> None:
            self._advance(
                target, call.plan(route), at, [grad if at is not None else places.move(grad, None)]
            )

        with target._writer:
            frozen = target._diverged
            call.run(job, [target._weights, self._bind(target).moments], writes=True)
        if isinstance(target, Parameters):
            target.write_back()
        elif target._diverged:
            report_frozen(target, frozen)


class SGD(Optimizer):
    """Stochastic gradient descent, as `torch.optim.SGD`."""

    _rule = "sgd"
    momentum = Hyperparameter(checks.number)
    nesterov = Hyperparameter(lambda value, name: bool(value))

    def __init__(
        self,
        lr: Any,
        momentum: float = 0,
        nesterov: bool = False,
        weight_decay: float = 0,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(
            lr=lr,
            momentum=momentum,
            nesterov=nesterov,
            weight_decay=weight_decay,
            clip_norm=clip_norm,
        )
        if nesterov and not momentum:
            raise ValueError("nesterov=True needs momentum above 0, such as momentum=0.9")

    def _rule_settings(self) -> list[Any]:
        return [self.lr, self.momentum, self.nesterov, self.weight_decay]


class Adam(Optimizer):
    """As `torch.optim.Adam`: `weight_decay` is added to the gradient."""

    _rule = "adam"
    betas = Hyperparameter(decay_rates)
    eps = Hyperparameter(checks.number)

    def __init__(
        self,
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, clip_norm=clip_norm
        )

    def _rule_settings(self) -> list[Any]:
        return [self.lr, *self.betas, self.eps, self.weight_decay, 0]


class AdamW(Adam):
    """As `torch.optim.AdamW`: `weight_decay` shrinks the weights directly."""

    def __init__(
        self,
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, clip_norm)

    def _rule_settings(self) -> list[Any]:
        return [self.lr, *self.betas, self.eps, 0, self.weight_decay]


def check_optimizer(optimizer: Any) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer is {optimizer!r}; pass an Adam(), AdamW() or SGD(lr). "
            f"LBFGS() is for fit only"
        )
    return optimizer
