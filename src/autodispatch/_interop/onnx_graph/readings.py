"""The ways to see a file's inputs as rows. A file does not say which of its axes those are."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from autodispatch._graph.graph import Shape
from autodispatch._interop.batched.ports import STAND_INS, Axes, batch_axes
from autodispatch._interop.limits import quoted

_MAX_AXES = 8
_MAX_GUESSES = 6

#: A free axis is its name, which may be empty.
Declared = Sequence[int | str]


class Reading(NamedTuple):
    """Each input's shape, with stand-ins for its free lengths, and the axes that are rows."""

    shapes: Sequence[Shape]
    row_axes: Sequence[Axes]
    stand_ins: Shape = ()

    @property
    def batch(self) -> Shape:
        pairs = zip(self.shapes, self.row_axes, strict=True)
        return max((tuple(shape[axis] for axis in axes) for shape, axes in pairs), key=len)


def declared_shape(x: Any, lengths: Mapping[str, int]) -> Declared:
    if not x.type.tensor_type.HasField("shape"):
        return "", ""
    dims = x.type.tensor_type.shape.dim
    shape = [
        d.dim_value if d.dim_value > 0 else lengths.get(d.dim_param, d.dim_param) for d in dims
    ]
    if len(shape) > _MAX_AXES or len(_free_axes(shape)) > len(STAND_INS):
        raise ValueError(f"its input {quoted(x.name)} has too many axes: {quoted(shape)}")
    return shape


def matrix_lengths(nodes: Sequence[Any], tensors: Mapping[str, Any]) -> list[int]:
    """The lengths of the first matrices that the graph uses, of which a free width may be one."""
    matrices = (
        tensor
        for node in nodes
        for tensor in [*(tensors.get(name) for name in node.input), *(a.t for a in node.attribute)]
        if tensor is not None and len(tensor.dims) == 2
    )
    return list({n: None for tensor in matrices for n in tensor.dims if n > 0})[:_MAX_GUESSES]


def _free_axes(shape: Declared) -> Axes:
    return tuple(axis for axis, n in enumerate(shape) if not isinstance(n, int))


def _filled(shapes: Sequence[Declared]) -> tuple[list[Shape], Shape]:
    """With stand-ins, and those. Free axes of different inputs pair off by name, or in order."""
    named: dict[str, int] = {}
    filled, used = [], set[int]()
    for shape in shapes:
        lengths = {axis: named.get(str(shape[axis])) for axis in _free_axes(shape)}
        chosen: dict[int, int] = {}
        for axis, known in lengths.items():
            spare = (n for n in STAND_INS if n not in (*lengths.values(), *chosen.values()))
            chosen[axis] = known if known and known not in chosen.values() else next(spare)
            if shape[axis]:
                named.setdefault(str(shape[axis]), chosen[axis])
        filled.append(tuple(chosen.get(axis) or int(n) for axis, n in enumerate(shape)))
        used.update(chosen.values())
    return filled, tuple(n for n in STAND_INS if n in used)


def for_chain(shape: Declared, widths: Sequence[int]) -> Iterator[Reading]:
    """Leading axes of rows, then fixed axes of features.

    A dense layer accepts only one of these: it must take whole rows, one at a time.
    """

    def reading(shape: Declared, n_row_axes: int) -> Reading:
        shapes, stand_ins = _filled([shape])
        return Reading(shapes, [tuple(range(n_row_axes))], stand_ins)

    free = _free_axes(shape)
    if len(shape) - 1 in free:
        yield from (reading([*shape[:-1], width], len(shape) - 1) for width in widths)
    for n_row_axes in reversed(range(max(free, default=-1) + 1, len(shape))):
        if shape[n_row_axes] != 1:
            yield reading(shape, n_row_axes)
    yield reading(shape, len(shape))


def for_function(
    shapes: Sequence[Declared], widths: Sequence[int], is_recurrent: bool
) -> Iterator[Reading]:
    """The free axes are rows. If there are none, one fixed axis may be, or else there are none."""
    if not any(map(_free_axes, shapes)):
        fixed = _filled(shapes)[0]
        yield from (Reading(fixed, axes) for axes in batch_axes(fixed, is_recurrent))
        yield Reading(fixed, [()] * len(fixed))
        return
    open_ended = [len(shape) > 1 and not isinstance(shape[-1], int) for shape in shapes]
    guesses = [
        [[*s[:-1], width] if is_open else s for s, is_open in zip(shapes, open_ended, strict=True)]
        for width in (widths if any(open_ended) else ())
    ]
    for guess in [*guesses, shapes]:
        filled, stand_ins = _filled(guess)
        rows = [_free_axes(shape) for shape in guess]
        # All inputs number their rows alike, whichever way round their axes are.
        ordered = [
            tuple(sorted(axes, key=lambda axis, s=shape: STAND_INS.index(s[axis])))  # type: ignore[misc]
            for shape, axes in zip(filled, rows, strict=True)
        ]
        yield Reading(filled, ordered, stand_ins)
