"""A chain's forward and backward passes, from which every operation is composed."""

from dataclasses import dataclass, field
from functools import partial

from autodispatch._spec.activations import ACTIVATIONS, SOFTMAX
from autodispatch._spec.builder import Builder
from autodispatch._spec.expr import INDEX, WIDE, Expr, as_expr, cast, exp, minimum, nodes, where
from autodispatch._spec.program import Tile, View
from autodispatch._spec.structure import Structure

#: The largest float64 that is also an int64.
_LARGEST_INDEX = 2.0**63 - 1024


@dataclass
class Record:
    """What a backward pass needs of a forward pass. A slope of None is 1."""

    inputs: list[Tile] = field(default_factory=list)
    slopes: list[Expr | None] = field(default_factory=list)
    probabilities: Tile | None = None


def exponentials(p: Builder, z: Tile) -> tuple[Expr, Tile, Tile]:
    """s = z - max z, exp(s), and the sum of those: the parts of a softmax that cannot overflow."""
    shifted = z - p.reduce("max", z)
    powers, value = Tile(z.dtype, z.width), exp(shifted)
    return shifted, powers, p.reduce("sum", value, assigning={powers: value})


class Passes:
    """Writes passes of one chain into a program, and declares its weights as the next operand."""

    def __init__(self, p: Builder, structure: Structure) -> None:
        self.p, self.structure = p, structure
        self.weights = p.weights = p.vector("weights", structure.n_weights)

    def scale(self, side: str, width: int | None = None) -> list[View]:
        """The constants of the "input" or "output" scale, for the first `width` features."""
        place = self.structure.constants[side]
        n = self.structure.n_in if side == "input" else self.structure.n_out
        return [self.weights.view(at, width or n) for at in range(place.start, place.stop, n)]

    def scale_input(self, x: Expr) -> Expr:
        """(x - centre) mul + rest, if there is a leading `Scale`, on the first `x.width` features.

        `x` may also be float64 or int64, and is rounded to the chain's dtype only afterwards.
        """
        if not self.structure.scales_input:
            return cast(x, self.p.dtype)
        dtype = WIDE if x.dtype == INDEX else x.dtype
        mul, rest, *centre = (cast(each, dtype) for each in self.scale("input", x.width))
        offset, *remainder = self._float_parts(x)
        for piece in centre:
            offset = offset - piece
        return cast(sum(remainder, offset) * mul + rest, self.p.dtype)

    def _float_parts(self, x: Expr) -> list[Expr]:
        """Floats that add up to `x`, or to `x` as a float32 if the `Scale` rounds its input."""
        if x.dtype == "float32":
            return [x]
        rounds = cast(self.weights.view(self.structure.constants["rounds"].start, 1), WIDE) > 0
        near = x if x.dtype == WIDE else minimum(cast(x, WIDE), _LARGEST_INDEX)
        parts = [where(rounds, cast(cast(near, "float32"), WIDE), near)]
        if x.dtype == INDEX:
            parts.append(where(rounds, 0, cast(x - cast(near, INDEX), WIDE)))
        return parts

    def forward(self, x: Expr, record: Record | None = None, *, logits: bool = False) -> Tile:
        """h = activation(h W + b) through the layers, from an input that is already scaled.

        With `logits`, the last activation is left out.
        """
        p, structure = self.p, self.structure
        names = [layer.activation for layer in structure.layers]
        softmax = names[-1] == SOFTMAX and not logits
        if softmax or logits:
            names[-1] = "identity"
        h = self._layers(x, names, record)
        if softmax:
            _, powers, total = exponentials(p, h)
            h = p.let(powers * (1 / total))
            if record is not None:
                record.probabilities = h
        if structure.scales_output:
            mul, add = self.scale("output")
            h = p.let(h * mul + add)
        return h

    def rehearse(self, x: Expr) -> Record:
        """A forward pass for its record alone, to which a linear last layer adds nothing."""
        record, last = Record(), self.structure.layers[-1]
        if last.activation != "identity":
            self.forward(x, record)
            return record
        record.inputs.append(
            self._layers(x, [each.activation for each in self.structure.layers[:-1]], record)
        )
        record.slopes.append(None)
        return record

    def _layers(self, x: Expr, names: list[str], record: Record | None) -> Tile:
        """The first `len(names)` layers, with those activations."""
        h = self.p.stored(x)
        for index, (name, matrix) in enumerate(zip(names, self.structure.matrices, strict=False)):
            activate = partial(self._activate, name, index, record is not None)
            y, *saved = self.p.multiply(h, matrix, activate)
            if record is not None:
                record.inputs.append(h)
                record.slopes.append(saved[0] if saved else self._slope(name, index, y, y))
            h = y
        return h

    def backward(self, record: Record, cotangent: Expr, *, dx: bool, dparams: bool) -> Tile:
        """delta = (delta W') * slope back through the layers, adding h' delta to the gradient.

        Returns the cotangent of the unscaled input if `dx`. Leaves `record` fit for another pass.
        """
        p, structure = self.p, self.structure
        if structure.scales_output:
            cotangent = cotangent * self.scale("output")[0]
        if (y := record.probabilities) is not None:
            cotangent = y * (cotangent - p.reduce("sum", cotangent * y))
        slopes = [self.scale("input")[0] if structure.scales_input else None, *record.slopes]
        delta = p.stored(_times(slopes[-1], cotangent)[0])
        for index, matrix in reversed(list(enumerate(structure.matrices))):
            if dparams:
                p.accumulate(matrix, record.inputs[index], delta)
            if index > 0 or dx:
                (delta,) = p.multiply(
                    delta, matrix, partial(_times, slopes[index]), transposed=True
                )
        return delta

    def _activate(self, name: str, index: int, recording: bool, z: Expr) -> list[Expr]:
        """[y], or [y, slope] if a backward pass cannot get the slope from y."""
        y = ACTIVATIONS[name].value(z, self._constant(index))
        probe = self._slope(name, index, z, Tile(z.dtype, z.width))
        if recording and probe is not None and z in nodes([probe]):
            return [each for each in (y, self._slope(name, index, z, y)) if each is not None]
        return [y]

    def _slope(self, name: str, index: int, z: Expr, y: Expr) -> Expr | None:
        slope = ACTIVATIONS[name].slope
        return None if slope is None else slope(z, y, self._constant(index))

    def _constant(self, index: int) -> Expr:
        place = self.structure.constants.get(index)
        return as_expr(0, self.p.dtype) if place is None else self.weights.view(place.start, 1)


def _times(slope: Expr | None, delta: Expr) -> list[Expr]:
    return [delta if slope is None else delta * slope]
