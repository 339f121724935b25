"""Recurrent cells in a file."""

from autodispatch._interop.files.entries import TENSORS, Entry, Fields
from autodispatch._interop.files.networks import DTYPES
from autodispatch._interop.files.saving import Saving
from autodispatch._models.function.cells import Cell

_NAMES = ("input.weight", "input.bias"), ("hidden.weight", "hidden.bias")


def describe(cell: Cell, saving: Saving) -> Fields:
    pairs = zip(_NAMES, cell.unflatten(saving.params(cell)), strict=True)
    tensors = {name: array for pair in pairs for name, array in zip(*pair, strict=True)}
    return {
        "dtype": cell.dtype.name,
        "n_in": cell.n_in,
        "n_hidden": cell.n_hidden,
        TENSORS: tensors,
    }


def read(cls: type[Cell], entry: Entry) -> Cell:
    dtype, sizes = (
        entry.word("dtype", DTYPES),
        [entry.whole(key, 1) for key in ("n_in", "n_hidden")],
    )
    width = cls._n_gates * sizes[1]
    weights = [
        (entry.tensor(w, dtype, (n_rows, width)), entry.tensor(b, dtype, (width,)))
        for (w, b), n_rows in zip(_NAMES, sizes, strict=True)
    ]
    cell = cls(sizes[0], sizes[1], dtype, seed=0)
    cell.weights = weights
    return cell
