"""The shape of a chain, which is what kernels are specialised on, and its layout in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from autodispatch._graph.graph import Footprint
from autodispatch._ir.program import MatrixLayout
from autodispatch._programs.activations import ACTIVATIONS

#: How many numbers of each dtype it takes for their sum to be any float64.
CENTRE_PIECES = {"float32": 3, "float64": 1}


class Layer(NamedTuple):
    n_in: int
    n_out: int
    activation: str
    bias: bool


@dataclass(frozen=True)
class Structure:
    """A chain without its numbers.

    The numbers are one vector, called the weights: the parameters, and after them the constants
    that training leaves alone. Those are the activations' slopes; for a leading `Scale`, `mul`,
    `rest`, the pieces of `centre`, and a flag that says to round the input to float32; and for a
    trailing one, `mul` and `add`.
    """

    layers: tuple[Layer, ...]
    dtype: str
    scales_input: bool = False
    scales_output: bool = False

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

    @cached_property
    def widths(self) -> tuple[int, ...]:
        return (self.n_in, *(layer.n_out for layer in self.layers))

    @cached_property
    def n_in(self) -> int:
        return self.layers[0].n_in

    @cached_property
    def n_out(self) -> int:
        return self.layers[-1].n_out

    @cached_property
    def matrices(self) -> tuple[MatrixLayout, ...]:
        matrices: list[MatrixLayout] = []
        for layer in self.layers:
            start = matrices[-1].stop if matrices else 0
            matrices.append(MatrixLayout(start, layer.n_in, layer.n_out, layer.bias))
        return tuple(matrices)

    @cached_property
    def n_params(self) -> int:
        return self.matrices[-1].stop

    @cached_property
    def constants(self) -> dict[int | str, slice]:
        """Where each constant lies: a slope by its layer's index, and a scale's by name."""
        sizes: dict[int | str, int] = {
            index: 1
            for index, layer in enumerate(self.layers)
            if ACTIVATIONS.get(layer.activation) is not None
        }
        if self.scales_input:
            sizes["input"] = (2 + CENTRE_PIECES[self.dtype]) * self.n_in
            sizes["rounds"] = 1
        if self.scales_output:
            sizes["output"] = 2 * self.n_out
        places, start = {}, self.n_params
        for owner, size in sizes.items():
            places[owner] = slice(start, start + size)
            start += size
        return places

    @cached_property
    def n_weights(self) -> int:
        return max((place.stop for place in self.constants.values()), default=self.n_params)

    @cached_property
    def footprint(self) -> Footprint:
        matrices = tuple((matrix.start, matrix.size) for matrix in self.matrices)
        return Footprint(self.n_params, self.n_weights, 1, matrices)

    def __str__(self) -> str:
        names = [layer.activation for layer in self.layers]
        shown = dict.fromkeys(name for name in names if name != "identity") or ["identity"]
        return f"{'-'.join(map(str, self.widths))}:{'/'.join(shown)}"
