"""A leading `Scale` subtracts first: its constants, and the dtype in which it meets its input."""

import numpy as np

from autodispatch._models.inputs.checks import FLOAT64, INT64, Dtype
from autodispatch._programs.structure import CENTRE_PIECES
from autodispatch._routes.places import Array

_EXACT_IN_FLOAT64 = 2**53


def centred(mul: Array, add: Array, dtype: str) -> Array:
    """The rows mul, rest and the pieces of centre: x mul + add = (x - centre) mul + rest.

    Each piece is a number of `dtype`. What they cannot hold is left in `rest`.
    """
    limits = np.finfo(dtype)
    with np.errstate(all="ignore"):
        centre = -add / mul
        fits = (abs(mul) >= limits.tiny) & (abs(centre) <= limits.max)
        left, pieces = np.where(fits, centre, 0), []
        for _ in range(CENTRE_PIECES[dtype]):
            # The kernels flush denormal numbers to zero.
            pieces.append(np.where(abs(left) >= limits.tiny, left.astype(dtype), 0))
            left = left - pieces[-1]
        return np.stack([mul, np.where(fits, -left * mul, add), *pieces])


def exact_dtype(x: Array, own: Dtype) -> Dtype:
    """The first of the chain's `own` dtype, float64 and int64 that holds `x` unrounded."""
    if x.dtype.kind in "iu" and x.dtype.itemsize == 8 and x.size:
        if not isinstance(x, np.ndarray):  # To look at a GPU's values would mean waiting.
            return INT64 if x.dtype.kind == "i" else FLOAT64
        least, most = int(x.min()), int(x.max())
        if max(-least, most) > _EXACT_IN_FLOAT64 and most < 2**63:
            return INT64
    return own if np.can_cast(x.dtype, own) else FLOAT64
