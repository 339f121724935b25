"""The part behind a chain or an ensemble: its layers and its columns, beside its weights."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, Self

from autodispatch._graph import layout
from autodispatch._graph.graph import Shape
from autodispatch._graph.tracing.traced import Traced, real
from autodispatch._models.inputs import checks, columns
from autodispatch._models.parts.centring import exact_dtype
from autodispatch._models.parts.layers import Layers
from autodispatch._models.parts.model import Model, trainee_of
from autodispatch._models.parts.part import Part
from autodispatch._programs.chains import Passage
from autodispatch._programs.structure import Structure
from autodispatch._routes import places
from autodispatch._routes.places import Array


@lru_cache(maxsize=256)
def _signature(structure: Structure, members: Shape) -> str:
    layers = " ".join(
        f"{layer.n_out}:{layer.activation}{'' if layer.bias else ':no-bias'}"
        for layer in structure.layers
    )
    chain = f"{structure.dtype} {structure.n_in} {layers}"
    return f"{members[0]} x {chain}" if members else chain


class Net(Part):
    """`blueprints` has each member's layers, without their weights."""

    #: The names of the features, if it was fitted on a table that had them.
    columns: tuple[str, ...] | None = None

    def __init__(self, structure: Structure, blueprints: Sequence[Layers], vector: Array) -> None:
        members = vector.shape[:-1]
        footprint = structure.footprint._replace(n_members=prod(members))
        super().__init__(footprint, _signature(structure, members), vector)
        self.structure, self.blueprints = structure, tuple(blueprints)

    def input(self, x: Any) -> Array:
        """`x` as an operand: its columns in order, and unrounded if a `Scale` meets it first."""
        if self.columns is not None:
            x = columns.in_order(x, self.columns)
        if not self.structure.scales_input:
            return checks.floats(x, self.dtype, "x")
        x = checks.real_array(x, "x")
        return places.contiguous(x, exact_dtype(x, self.dtype))

    def traced(self, given: Any, per_member: bool) -> Traced:
        """Its call in the body of a function."""
        structure, number, x = self.structure, self.position_in_trace(), real(given)
        if x.shape[-1:] != (structure.n_in,) or (per_member and x.shape[:-1][:1] != self.members):
            lead = f"{self.members[0]}, ..." if per_member else "..."
            raise ValueError(
                f"x has shape {x.shape} but {self!r} takes ({lead}, {structure.n_in}); a body is "
                f"written for one row, and net([a, b]) joins single numbers"
            )
        outputs = [
            Passage(structure, number, member)(row.node)
            for member in range(prod(self.members))
            for row in (x[member] if per_member else x).reshape(-1, structure.n_in)
        ]
        rows = x.shape[per_member:-1]
        return Traced(layout.join(*outputs), (*self.members, *rows, structure.n_out))

    def doubt_blend(self, source: Self) -> None:
        if self.constants.size and (self.constants != source.constants).any():
            self.warn_once(
                "blend moves only the parameters, and these models have different Scale layers or "
                "slopes, so this one will not come to equal its source; start it as source.copy()"
            )
        if self.columns and source.columns and self.columns != source.columns:
            self.warn_once(
                f"blend pairs features by position, but this model has the columns "
                f"{list(self.columns)} and its source {list(source.columns)}; fit both alike"
            )


def net_of(model: Model) -> Net:
    """That of a chain or an ensemble."""
    (net,) = trainee_of(model).parts
    if not isinstance(net, Net):
        raise TypeError(f"{model!r} is no Chain or Ensemble")
    return net
