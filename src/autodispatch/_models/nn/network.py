"""What a chain and an ensemble share."""

from contextlib import suppress
from itertools import product
from typing import Any, Self

import numpy as np

from autodispatch._dispatch.settings import untraced
from autodispatch._errors import DivergenceError
from autodispatch._graph.derivatives import KINK_WARNING
from autodispatch._graph.graph import Shape
from autodispatch._models.inputs import checks
from autodispatch._models.nn.calls import NetCalls, calls_for
from autodispatch._models.parts.blending import blend
from autodispatch._models.parts.net import Net
from autodispatch._models.supervised.model import Learner, LossLike
from autodispatch._models.train.optimizers import Optimizer, without_state
from autodispatch._models.train.penalty import Penalty
from autodispatch._routes.places import Array

Weights = tuple[tuple[Array, Array | None], ...]

_OPS = ("forward", "loss", "grad", "vjp", "jacobian", "hessian", "step", "update", "blend")
#: What `_adopt` sets, and so no pickle holds.
_DERIVED = frozenset({"_net", "_trainee", "_supervised", "_forward"})


class Network(Learner):
    _supervised: NetCalls

    def _adopt(self, net: Net) -> None:
        self._net, self._supervised = net, calls_for(net.structure, net.members)
        self._forward = self._supervised.forward
        self._own(net)

    @classmethod
    def _of(cls, net: Net) -> Self:
        model = object.__new__(cls)  # A subclass's constructor may take anything.
        model._adopt(net)
        return model

    def copy(self) -> Self:
        """An independent model with the same weights."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._adopt(self._net.copy())
        return twin

    __copy__ = copy

    def __getstate__(self) -> dict[str, Any]:
        """All that the layers and the parameters do not say, a subclass's attributes included."""
        net, rest = self._net, {k: v for k, v in vars(self).items() if k not in _DERIVED}
        return {**rest, "_columns": net.columns, "_diverged": net.diverged, "_token": net.token}

    def __setstate__(self, state: dict[str, Any]) -> None:
        net, state = self._net, dict(state)
        net.columns, net.diverged = state.pop("_columns", None), state.pop("_diverged", ())
        net.claim(state.pop("_token", net.token))
        vars(self).update(state)
        self._own(net)

    def unflatten(self, vector: Any) -> Weights:
        """Split anything with the layout of `params` into a (W, b) of views for each layer."""
        vector, structure = checks.real_array(vector, "the vector"), self._net.structure
        if vector.shape[-1:] != (structure.n_params,):
            raise ValueError(
                f"the vector has shape {vector.shape}; its last axis must hold the model's "
                f"{structure.n_params} parameters"
            )
        lead = vector.shape[:-1]
        return tuple(
            (
                vector[..., m.start : m.bias_start].reshape(*lead, m.n_in, m.n_out),
                vector[..., m.bias_start : m.stop] if m.bias else None,
            )
            for m in structure.matrices
        )

    def _hessian(self, x: Any, per_member: bool) -> Array:
        if (hessian := self._supervised.hessian).is_kinked:
            self._net.warn_once(KINK_WARNING)
        return hessian.call(self._net, per_member, x)

    def blend(self, source: Self, tau: float) -> None:
        """Move the parameters a fraction `tau` of the way to `source`'s, where they lie."""
        if not isinstance(source, Network):
            raise TypeError(f"source is {source!r}; pass a model of this one's structure")
        own, other = self._net, source._net
        if (other.structure, other.members) != (own.structure, own.members):
            raise ValueError(f"cannot blend {source!r} into {self!r}; their structures must match")
        blend(self._trainee, source._trainee, tau)
        if other.constants is not own.constants or other.columns != own.columns:
            own.doubt_blend(other)

    def prepare(
        self,
        batch: int,
        op: str = "forward",
        *,
        loss: LossLike = "mse",
        weight: Any = None,
        penalty: Penalty | None = None,
        optimizer: Optimizer | None = None,
        wrt: str = "both",
    ) -> None:
        """Compile and decide now, so that no later call of this kind on `batch` rows pauses.

        The keywords are those that the later calls will have. Nothing about the model changes.
        For "update" and "blend", which take no rows, any `batch` will do.
        """
        op, calls, rule = checks.one_of(op, "op", _OPS), self._supervised, without_state(optimizer)
        loss = loss if callable(loss) else calls.check_name(loss)
        shapes: list[Shape] = [(checks.whole(batch, "batch", 0),)]
        if batch == 1 and weight is None:
            shapes.append(())
        # A leading Scale has other kernels for float64 input.
        dtypes = {checks.FLOAT64, self.dtype} if calls.structure.scales_input else {self.dtype}
        # Only a call that repeats gets a native signature, or a graph on the GPU.
        for dtype, rows in product(dtypes, 2 * shapes):
            twin, x = self.copy(), np.zeros((*rows, calls.n_in), dtype)
            with untraced(), suppress(DivergenceError):
                if op == "forward":
                    calls.forward.call(self._net, False, x, None)
                elif op in ("jacobian", "hessian"):
                    getattr(calls, op).call(self._net, False, x)
                elif op == "vjp":
                    calls.vjp.call(self._net, False, x, np.zeros((*rows, calls.n_out)), wrt)
                elif op == "blend":
                    twin.blend(self, 0.5)
                elif op == "update":
                    without_state(rule).update(twin, np.ones_like(self.params))
                else:
                    twin._rehearse(op, x, weight, loss, penalty, rule)
