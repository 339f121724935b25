"""What a chain and an ensemble share: the weights, and the calls that only read them."""

import os
import threading
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, Self

import numpy as np

from autodispatch._dispatch.call import Call
from autodispatch._dispatch.residency import Resident
from autodispatch._dispatch.settings import current_settings
from autodispatch._models import checks, columns
from autodispatch._models.batch import Layout, Rows, Shape, check_penalty
from autodispatch._models.caution import warn
from autodispatch._models.centring import exact_dtype
from autodispatch._models.decisions import Prepared, decisions_for
from autodispatch._models.layers import Layers
from autodispatch._models.penalty import Penalty
from autodispatch._routes import places
from autodispatch._routes.cpu.abi import SlotKind
from autodispatch._routes.cpu.shortcuts import Like
from autodispatch._routes.places import Array, Place
from autodispatch._routes.protocol import Route
from autodispatch._spec.problem import Problem
from autodispatch._spec.structure import Structure
from autodispatch._spec.tasks import Evaluate, Forward, Gradient, Jacobian, Vjp
from autodispatch._spec.training import Blend

Weights = tuple[tuple[Array, Array | None], ...]
#: What `_adopt` makes of the layers and the parameters, and so no pickle holds.
_DERIVED = frozenset(
    {"_structure", "_blueprints", "_members", "_dtype", "_params_shape", "_n_weights"}
    | {"_signature", "_constants", "_weights", "_prepared", "_shortcuts", "_writer", "_warned"}
)


class Writer:
    """Held while a model changes. Its thread may take it again, as a fit's callback does."""

    def __init__(self) -> None:
        self._lock, self._pid = threading.RLock(), os.getpid()

    def __enter__(self) -> None:
        if self._lock.acquire(blocking=False):
            return
        if self._pid == os.getpid():
            raise RuntimeError(
                "another thread is changing this model; wait for it, or train a copy()"
            )
        # The thread that held it did not come through a fork.
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


@lru_cache(maxsize=256)
def _signature(structure: Structure, members: Shape) -> str:
    """What an optimizer's state fits. Saved files hold this text, so it must not change."""
    layers = " ".join(
        f"{layer.n_out}:{layer.activation}{'' if layer.bias else ':no-bias'}"
        for layer in structure.layers
    )
    chain = f"{structure.dtype} {structure.n_in} {layers}"
    return f"{members[0]} x {chain}" if members else chain


class Network:
    """`_members` is () for a chain and (n,) for an ensemble: the leading axes of every result."""

    #: The names of the features, if the model was fitted on a table that had them.
    _columns: tuple[str, ...] | None = None

    def _adopt(self, structure: Structure, blueprints: Sequence[Layers], vector: Array) -> None:
        members: Shape = vector.shape[:-1]
        self._structure, self._blueprints, self._members = structure, tuple(blueprints), members
        self._dtype = np.dtype(structure.dtype)
        self._params_shape, self._n_weights = (*members, structure.n_params), structure.n_weights
        self._signature = _signature(structure, members)
        self._constants = vector[..., structure.n_params :].copy()
        self._weights = Resident(self._vector(vector[..., : structure.n_params]))
        self._diverged: tuple[int, ...] = ()
        self._prepared = decisions_for(structure, members)
        self._shortcuts = self._prepared.shortcuts
        self._writer = Writer()
        self._warned: set[str] = set()

    def _warn_once(self, message: str) -> None:
        """For calls that are made in a loop."""
        if message not in self._warned:
            warn(message)
            self._warned.add(message)

    @property
    def _identity(self) -> tuple[object, object]:
        """What an optimizer is bound to: an object, and which part of it."""
        return self, None

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def params(self) -> Array:
        """A read-only snapshot of the flat parameters. Assign to it to change them."""
        return checks.read_only(self._weights.on(None)[..., : self._structure.n_params])

    @params.setter
    def params(self, values: Any) -> None:
        values = checks.host_floats(values, self._dtype, "params")
        if values.shape != self._params_shape:
            raise ValueError(
                f"params has shape {values.shape} but this model's has {self._params_shape}; "
                f"assign the flat layout that reading params gives"
            )
        with self._writer:
            self._weights, self._diverged = Resident(self._vector(values)), ()

    def _succeed(self, old: Resident, new: Resident) -> bool:
        """Publish weights that were computed from `old`, unless others have been assigned since.

        A signal handler can do that, as it runs in the thread that holds the writer's lock.
        """
        if stands := self._weights is old:
            self._weights = new
        return stands

    def _vector(self, params: Array) -> Array:
        """New weights on the host, with these parameters."""
        vector = places.buffer((*self._members, self._structure.n_weights), self._dtype, None)
        vector[..., : self._structure.n_params] = params
        vector[..., self._structure.n_params :] = self._constants
        return vector

    def unflatten(self, vector: Any) -> Weights:
        """Split anything with the layout of `params` into a (W, b) of views for each layer."""
        vector = checks.real_array(vector, "the vector")
        if vector.shape[-1:] != self._params_shape[-1:]:
            raise ValueError(
                f"the vector has shape {vector.shape}; its last axis must hold the model's "
                f"{self._structure.n_params} parameters"
            )
        lead = vector.shape[:-1]
        return tuple(
            (
                vector[..., m.start : m.bias_start].reshape(*lead, m.n_in, m.n_out),
                vector[..., m.bias_start : m.stop] if m.bias else None,
            )
            for m in self._structure.matrices
        )

    def copy(self) -> Self:
        """An independent model with the same weights."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _writer=Writer(), _warned=set())
        return twin

    __copy__ = copy

    def __getstate__(self) -> dict[str, Any]:
        """All that the layers and the parameters do not say, a subclass's attributes included."""
        return {name: value for name, value in vars(self).items() if name not in _DERIVED}

    def blend(self, source: Self, tau: float) -> None:
        """Move the parameters a fraction `tau` of the way to `source`'s, where they lie."""
        if not isinstance(source, Network):
            raise TypeError(f"source is {source!r}; pass a model of this one's structure")
        structure = self._structure
        if (source._structure, source._members) != (structure, self._members):
            raise ValueError(f"cannot blend {source!r} into {self!r}; their structures must match")
        if checks.number(tau, "tau") > 1:
            raise ValueError(f"tau is a fraction from 0 to 1, not {tau}")
        if source._constants is not self._constants or source._columns != self._columns:
            self._doubt_blend(source)
        homes = (each._weights.home for each in (source, self))
        home = next((place for place in homes if place is not None), None)
        key = Blend, home, current_settings()
        if (call := self._prepared.get(key)) is None:
            task = Blend(structure.n_params, structure.n_weights, structure.dtype)
            problem = Problem(task, 0, prod(self._members), extents=(("tau", 1, 1),))
            call = self._prepared.keep(key, Call(problem, home))
        with self._writer:
            old, other = self._weights, source._weights

            def job(route: Route, place: Place) -> Array:
                new = places.buffer((*self._members, structure.n_weights), self._dtype, place)
                call.plan(route)(old.on(place), other.on(place), np.array(tau, self._dtype), new)
                return new

            self._succeed(old, Resident(call.run(job, [old, other], writes=True), old))

    def _doubt_blend(self, source: Self) -> None:
        if self._constants.size and (self._constants != source._constants).any():
            self._warn_once(
                "blend moves only the parameters, and these models have different Scale layers or "
                "slopes, so this one will not come to equal its source; start it as source.copy()"
            )
        if self._columns and source._columns and self._columns != source._columns:
            self._warn_once(
                f"blend pairs features by position, but this model has the columns "
                f"{list(self._columns)} and its source {list(source._columns)}; fit both alike"
            )

    def _input(self, x: Any) -> Array:
        """`x` as an operand: its columns in order, and unrounded if a `Scale` meets it first."""
        if self._columns is not None and type(x) is not np.ndarray:
            x = columns.in_order(x, self._columns)
        if not self._structure.scales_input:
            return checks.floats(x, self._dtype, "x")
        x = checks.real_array(x, "x")
        return places.contiguous(x, exact_dtype(x, self._dtype))

    def _x_dtype(self, x: Array) -> str:
        """As a task names it."""
        return "" if x.dtype == self._dtype else str(x.dtype.name)

    def _rows(self, x: Shape, per_member: bool) -> Rows:
        return Rows.of(x, self._structure.n_in, self._members if per_member else ())

    def _prepare_map(
        self, task: type[Forward | Jacobian], x: Array, per_member: bool, *features: int
    ) -> Prepared:
        place = places.place_of(x)
        key = task, x.shape, x.dtype, per_member, place, current_settings()
        if (prepared := self._prepared.get(key)) is None:
            rows = self._rows(x.shape, per_member)
            specific, members = task(self._structure, x_dtype=self._x_dtype(x)), prod(self._members)
            problem = Problem(specific, rows.count, members, extents=(rows.extent("x"),))
            shape = (*self._members, *rows.shape, *features)
            prepared = self._prepared.keep(key, Prepared(Call(problem, place), shape))
        return prepared  # type: ignore[no-any-return]

    def _shortcut(self, op: object, *arguments: Any) -> tuple[Any, ...] | None:
        """The results, if a call like this has lately run on a kernel; otherwise None."""
        return self._shortcuts.enter(op, current_settings(), self._weights.host, *arguments)

    def _offer(
        self,
        prepared: Prepared,
        op: object,
        arguments: list[Any],
        *results: Any,
        names: Sequence[str] = (),
    ) -> None:
        """Make `_shortcut(op, *arguments)` give such results. Its arrays are the operands."""
        weights = Like((*self._members, self._n_weights), self._dtype)
        arguments = [op, current_settings(), weights, *arguments]
        self._prepared.offer(prepared, arguments, results, names)

    def _forward(self, x: Any, out: Any, per_member: bool) -> Array:
        array = self._input(x)
        if out is None and (done := self._shortcut(per_member, array, None)):
            return done[0]
        prepared = self._prepare_map(Forward, array, per_member, self._structure.n_out)
        if out is None:
            y = places.result(prepared.shape, self._dtype, prepared.call.place)
            prepared.call(self._weights, array, y)
            self._offer(prepared, per_member, [array, None], y)
            return y
        y = checks.out_array(out, prepared.shape, self._dtype, array, x)
        prepared.call(self._weights, array, y)
        written = Like(prepared.shape, self._dtype, SlotKind.OUT)
        self._offer(prepared, per_member, [array, written], None)
        return out

    def _jacobian(self, x: Any, per_member: bool) -> Array:
        x, structure = self._input(x), self._structure
        if done := self._shortcut(Jacobian, per_member, x):
            return done[0]
        prepared = self._prepare_map(Jacobian, x, per_member, structure.n_out, structure.n_in)
        jacobian = places.result(prepared.shape, self._dtype, prepared.call.place)
        prepared.call(self._weights, x, jacobian)
        self._offer(prepared, Jacobian, [per_member, x], jacobian)
        return jacobian

    def _vjp(self, x: Any, cotangent: Any, wrt: str, per_member: bool) -> tuple[Array, Array]:
        if done := self._shortcut(Vjp, wrt, per_member, x, cotangent):
            return done
        wrt = checks.one_of(wrt, "wrt", ("both", "x", "params"))
        x = self._input(x)
        place = places.place_of(x)
        cotangent = places.move(checks.floats(cotangent, self._dtype, "cotangent"), place)
        key = wrt, x.shape, x.dtype, cotangent.shape, per_member, place, current_settings()
        prepared = self._prepared.get(key) or self._prepared.keep(
            key, self._prepare_vjp(x, cotangent.shape, wrt, per_member)
        )
        dx = None if wrt == "params" else places.result(prepared.shape, self._dtype, place)
        dparams = None if wrt == "x" else places.result(self._params_shape, self._dtype, place)
        wanted = [each for each in (dx, dparams) if each is not None]
        prepared.call(self._weights, x, cotangent, *wanted)
        self._offer(prepared, Vjp, [wrt, per_member, x, cotangent], dx, dparams)
        return dx, dparams

    def _prepare_vjp(self, x: Array, cotangent: Shape, wrt: str, per_member: bool) -> Prepared:
        rows, place = self._rows(x.shape, per_member), places.place_of(x)
        structure, members = self._structure, prod(self._members)
        shared = (*rows.shape, structure.n_out)
        wanted = (*self._members, *shared)
        if cotangent != wanted and (rows.members or cotangent != shared):
            raise ValueError(
                f"cotangent has shape {cotangent}; give it the shape of the output, {wanted}"
            )
        extents = rows.extent("x"), ("cotangent", members if cotangent == wanted else 1, rows.count)
        task = Vjp(structure, dx=wrt != "params", dparams=wrt != "x", x_dtype=self._x_dtype(x))
        call = Call(Problem(task, rows.count, members, extents=extents), place)
        return Prepared(call, (*self._members, *rows.shape, structure.n_in))

    def _bind(
        self, x: Any, y: Any, loss: Any, weight: Any, penalty: Penalty | None, per_member: bool
    ) -> tuple[Layout, list[Array]]:
        """Check a batch, and give its layout and its operands."""
        x, y = self._input(x), checks.real_array(y, "y")
        weight = None if weight is None else checks.real_array(weight, "weight")
        check_penalty(penalty)
        weight_shape = None if weight is None else weight.shape
        kind = penalty and penalty._penalised
        key = x.shape, x.dtype, y.shape, str(loss), weight_shape, kind, per_member
        if (layout := self._prepared.get(key)) is None:
            rows = self._rows(x.shape, per_member)
            layout = Layout.of(rows, self._structure.n_out, y.shape, weight_shape, loss, penalty)
            if x_dtype := self._x_dtype(x):
                layout = layout.with_x(x_dtype, self._dtype)
            self._prepared.keep(key, layout)
        return layout, layout.operands(x, y, weight, penalty)

    def _objective(
        self,
        task: type[Evaluate],
        layout: Layout,
        operands: list[Array],
        penalty: Penalty | None = None,
    ) -> tuple[Any, ...]:
        """(loss,) or (loss, gradient). A shortcut needs the `penalty` behind the operands."""
        place = places.place_of(operands[0])
        key = task, layout, place, current_settings()
        if (prepared := self._prepared.get(key)) is None:
            specific, members = task(self._structure, layout.objective), prod(self._members)
            problem = Problem(specific, layout.rows.count, members, extents=layout.extents)
            prepared = self._prepared.keep(key, Prepared(Call(problem, place)))
        value = places.result(self._members, checks.FLOAT64, place)
        rest = [places.result(self._params_shape, self._dtype, place)] if task is Gradient else []
        prepared.call(self._weights, *operands, value, *rest)
        # A shortcut hands a NaN back to Python only if it is a float.
        hides_bad_labels = layout.objective.labels and self._members
        if not hides_bad_labels and (batch := layout.as_arguments(operands, penalty)):
            self._offer(prepared, task, batch, value if self._members else float, *rest)
        return self._as_loss(value), *rest

    def _evaluate(
        self,
        task: type[Evaluate],
        per_member: bool,
        x: Any,
        y: Any,
        weight: Any,
        loss: Any,
        penalty: Penalty | None,
    ) -> tuple[Any, ...]:
        if done := self._shortcut(task, per_member, x, y, weight, loss, penalty):
            return done
        return self._objective(task, *self._bind(x, y, loss, weight, penalty, per_member), penalty)

    def _as_loss(self, value: Array) -> Any:
        return float(value) if type(value) is np.ndarray and not self._members else value
