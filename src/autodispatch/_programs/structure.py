"""The shape of a chain, which is what kernels are specialised on, and its layout in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

from autodispatch._graph.graph import Footprint
from autodispatch._ir.program import MatrixLayout
from autodispatch._programs.activations import ACTIVATIONS, Formula

#: How many numbers of each dtype it takes for their sum to be any float64.
CENTRE_PIECES = {"float32": 3, "float64": 1}

Kind = Literal["Dense", "LayerNorm", "Dropout", "Residual", "Scale", "Clip"]


class Layer(NamedTuple):
    """Only a Residual has `inner` layers."""

    n_in: int
    n_out: int
    activation: str | Formula = "identity"
    bias: bool = False
    kind: Kind = "Dense"
    inner: tuple[Layer, ...] = ()

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """That of its W or its gain."""
        return (self.n_in, self.n_out) if self.kind == "Dense" else (self.n_out,)

    @property
    def n_params(self) -> int:
        n_rows = {"Dense": self.n_in, "LayerNorm": 1}.get(self.kind, 0)
        return (n_rows + self.bias) * self.n_out

    @property
    def has_slope(self) -> bool:
        return isinstance(self.activation, str) and ACTIVATIONS.get(self.activation) is not None


class Placed(NamedTuple):
    """A layer, which is or lies in the chain's `entry`, and its spans of the weights."""

    layer: Layer
    entry: int
    params: range
    slope: range
    constants: range

    @property
    def bias_start(self) -> int:
        return self.params.stop - self.layer.bias * self.layer.n_out


def _depth_first(layers: Iterable[Layer]) -> Iterator[Layer]:
    for layer in layers:
        yield layer
        yield from _depth_first(layer.inner)


@dataclass(frozen=True)
class Structure:
    """A chain without its numbers. `frozen` lists the layers that do not train.

    The numbers are one vector, called the weights: the parameters, and after them the constants
    that training leaves alone. Those are the activations' slopes, and then each layer's own:

        LayerNorm        eps
        Dropout          p, 1 / (1 - p)
        Clip             low, high
        Scale            mul, add
        a leading Scale  mul, rest, the pieces of centre, and whether to round x to float32
    """

    layers: tuple[Layer, ...]
    dtype: str
    frozen: tuple[int, ...] = field(default=(), kw_only=True)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Of numbers alone: a string's hash differs in a process that this is pickled to."""
        return hash(self.widths)

    @staticmethod
    def mlp(widths: Sequence[int], activation: str, dtype: str) -> Structure:
        names = [activation] * (len(widths) - 2) + ["identity"]
        layers = (Layer(widths[i], widths[i + 1], name, True) for i, name in enumerate(names))
        return Structure(tuple(layers), dtype)

    def is_like(self, other: Structure) -> bool:
        """Whatever is frozen."""
        return (self.layers, self.dtype) == (other.layers, other.dtype)

    @cached_property
    def placed(self) -> tuple[Placed, ...]:
        """Every layer, with a Residual just before its own."""
        pairs = [(each, i) for i, top in enumerate(self.layers) for each in _depth_first([top])]
        sizes = [layer.n_params for layer, _ in pairs] + [layer.has_slope for layer, _ in pairs]
        sizes += [self._n_constants(layer, i == 0) for i, (layer, _) in enumerate(pairs)]
        spans = [range(at - size, at) for size, at in zip(sizes, accumulate(sizes), strict=True)]
        return tuple(Placed(*pair, *spans[i :: len(pairs)]) for i, pair in enumerate(pairs))

    def _n_constants(self, layer: Layer, is_first: bool) -> int:
        if is_first and layer.kind == "Scale":
            return (2 + CENTRE_PIECES[self.dtype]) * layer.n_in + 1
        by_kind = {"LayerNorm": 1, "Dropout": 2, "Clip": 2 * layer.n_in, "Scale": 2 * layer.n_in}
        return by_kind.get(layer.kind, 0)

    @cached_property
    def weighted(self) -> tuple[Placed, ...]:
        return tuple(each for each in self.placed if each.params)

    @cached_property
    def dense(self) -> tuple[Layer, ...]:
        return tuple(each.layer for each in self.placed if each.layer.kind == "Dense")

    @cached_property
    def widths(self) -> tuple[int, ...]:
        return (self.n_in, *([layer.n_out for layer in self.dense] or [self.n_out]))

    @cached_property
    def n_in(self) -> int:
        return self.layers[0].n_in

    @cached_property
    def n_out(self) -> int:
        return self.layers[-1].n_out

    @cached_property
    def scales_input(self) -> bool:
        return self.layers[0].kind == "Scale"

    @cached_property
    def has_dropout(self) -> bool:
        return any(each.layer.kind == "Dropout" for each in self.placed)

    @cached_property
    def matrices(self) -> tuple[MatrixLayout, ...]:
        return tuple(
            MatrixLayout(params.start, layer.n_in, layer.n_out, layer.bias)
            for layer, _, params, *_ in self.placed
            if layer.kind == "Dense"
        )

    @cached_property
    def n_params(self) -> int:
        return self.placed[-1].params.stop

    @cached_property
    def n_weights(self) -> int:
        return self.placed[-1].constants.stop

    @cached_property
    def footprint(self) -> Footprint:
        matrices = tuple((matrix.start, matrix.size) for matrix in self.matrices)
        held = (each.params for each in self.weighted if each.entry in self.frozen)
        frozen = tuple((span.start, len(span)) for span in held)
        return Footprint(self.n_params, self.n_weights, 1, matrices, frozen)

    def __str__(self) -> str:
        layers = [each.layer for each in self.placed]
        names = (str(layer.activation) for layer in layers)
        shown = dict.fromkeys(name for name in names if name != "identity") or ["identity"]
        kinds = dict.fromkeys(each.kind for each in layers if each.kind not in ("Dense", "Scale"))
        return "+".join([f"{'-'.join(map(str, self.widths))}:{'/'.join(shown)}", *kinds])
