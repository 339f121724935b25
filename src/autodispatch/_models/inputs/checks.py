"""Turns what a caller passes into arrays and numbers, or says what is wrong with it."""

import math
import sys
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from autodispatch._models.inputs import frames
from autodispatch._routes import places
from autodispatch._routes.places import Array

Dtype = np.dtype[Any]
FLOAT64, INT64 = np.dtype("float64"), np.dtype("int64")
_DLPACK_CUDA = (2, 13)


def real_array(value: Any, name: str) -> Array:
    """`value` as a NumPy or CuPy array of real numbers, in its own dtype."""
    array = value if type(value) is np.ndarray else _convert(value, name)
    if array.dtype.kind == "O":
        array = _unboxed(array)
    if array.dtype.kind not in "fiub":
        raise TypeError(
            f"{name} must hold real numbers, but has dtype {array.dtype}; "
            f"encode or convert its values first"
        )
    return array


def _unboxed(array: Array) -> Array:
    """An array of objects as float64, if each is a number or stands for a missing one."""
    missing, kinds = frames.missing_types(), set(map(type, array.flat))
    if not all(issubclass(kind, (Real, np.bool_, *missing)) for kind in kinds):
        return array
    if not kinds.isdisjoint(missing):
        numbers = (math.nan if type(item) in missing else item for item in array.flat)
        return np.fromiter(numbers, FLOAT64, array.size).reshape(array.shape)
    return array.astype(FLOAT64)


def _convert(value: Any, name: str) -> Array:
    kind = type(value)
    if not isinstance(value, list | tuple | np.ndarray) and _is_on_gpu(value):
        return places.from_foreign(value)
    if hasattr(kind, "toarray"):
        raise TypeError(f"{name} is a sparse {kind.__name__}; pass {name}.toarray()")
    if isinstance(value, np.ndarray) and hasattr(kind, "mask") and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked values; fill them, and mask targets with weight=0")
    try:
        return np.asarray(value) if isinstance(value, list | tuple) else frames.as_array(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged; give all its rows one length ({error})") from None


def _is_on_gpu(value: Any) -> bool:
    if hasattr(type(value), "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _DLPACK_CUDA
    return hasattr(value, "__cuda_array_interface__")


def floats(value: Any, dtype: Dtype, name: str) -> Array:
    """`value` as a C-contiguous array of `dtype`, where it lies."""
    if type(value) is np.ndarray and value.dtype.kind == "f":
        return np.asarray(value, dtype, "C")
    return places.contiguous(real_array(value, name), dtype)


def host_floats(value: Any, dtype: Dtype, name: str) -> Array:
    return places.move(floats(value, dtype, name), None)


def indices(
    array: Array,
    length: int | None,
    complain: Callable[[Any, int], ValueError],
    ignored: Callable[[], Array] | None = None,
) -> Array:
    """Whole numbers, below any `length`, as int64. `complain(value, place)` names one that is not.

    One that is `ignored` becomes -1, which gives NaN. So does any on a GPU, since to look at
    those would mean waiting.
    """
    on_host = isinstance(array, np.ndarray)
    if array.dtype.kind != "f":
        whole = places.contiguous(array, INT64)
        if not (on_host and length and array.size) or whole.view(np.uint64).max() < length:
            return whole
    valid = (array == np.floor(array)) & (abs(array) < 2.0**63)
    if length is not None:
        valid = valid & (array >= 0) & (array < length)
    if on_host and not (passed := valid if ignored is None else valid | ignored()).all():
        place = int(np.argmin(passed))
        raise complain(array.ravel()[place], place)
    return places.contiguous(np.where(valid, array, np.int64(-1)), INT64)


def read_only(array: Array) -> Array:
    """A copy that cannot be written to."""
    snapshot = np.array(array)
    snapshot.flags.writeable = False
    return snapshot


def float_dtype(dtype: Any) -> Dtype:
    try:
        name = "None" if dtype is None else np.dtype(dtype).name
    except TypeError:
        name = ""
    if name not in ("float32", "float64"):
        raise ValueError(f"dtype is {dtype!r}; use 'float32' or 'float64'")
    return np.dtype(name)


def whole(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def number(value: Any, name: str, least: float = 0.0, below: float = math.inf) -> float:
    """A finite number in [least, below)."""
    if isinstance(value, bool) or not isinstance(value, (float, Real)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    result = float(value)
    if not (math.isfinite(result) and least <= result < below):
        bounds = f" and at least {least:g}" if least > -math.inf else ""
        bounds += f" and below {below:g}" if below < math.inf else ""
        raise ValueError(f"{name} must be finite{bounds}, not {value}")
    return result


def positive(value: Any, name: str) -> float:
    if number(value, name) == 0:
        raise ValueError(f"{name} must be above 0, not {value}")
    return float(value)


def positive_or_none(value: Any, name: str) -> float | None:
    return None if value is None else positive(value, name)


def one_of(value: Any, name: str, choices: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")
    return sys.intern(str(value))  # The native entry knows a name by its identity.


def finite(
    array: Array,
    name: str,
    row_axes: slice,
    ignored: Array | None = None,
    or_else: str = "give a missing target weight 0",
) -> None:
    """Refuse an array with a value that is not finite, naming its place along `row_axes`."""
    good = np.isfinite(array) if ignored is None else np.isfinite(array) | ignored
    if not good.all():
        where = tuple(int(i) for i in np.unravel_index(int(good.argmin()), good.shape))
        row = where[row_axes] or (0,)
        raise ValueError(
            f"{name} has a NaN or infinite value in row {row[0] if len(row) == 1 else row}; "
            f"drop or fill that row, or {or_else}"
        )


def out_array(out: Any, shape: tuple[int, ...], dtype: Dtype, x: Array, original: Any) -> Array:
    """Check that `out` can take the result for `x`, which was made from `original`."""
    if not isinstance(out, np.ndarray):
        if not _is_on_gpu(out):
            raise TypeError(f"out must be a NumPy or CuPy array, not {type(out).__name__}")
        out = places.from_foreign(out)
    if out.shape != shape or out.dtype != dtype:
        raise ValueError(
            f"out has shape {out.shape} and dtype {out.dtype}; "
            f"make it {shape} and {dtype}, as the result is"
        )
    if places.place_of(out) != places.place_of(x):
        raise ValueError("out is not on the device that x is on; allocate it there")
    if not (out.flags.c_contiguous and getattr(out.flags, "writeable", True)):
        raise ValueError("out must be writable and C-contiguous; allocate it with empty()")
    if np.may_share_memory(out, original if type(original) is type(out) else x):
        raise ValueError("out overlaps x; give it memory of its own")
    return out
