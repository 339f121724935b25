"""pandas and polars tables as arrays, with NaN for what is missing and no Python object a cell."""

import sys
from typing import Any

import numpy as np

from autodispatch._routes.places import Array


def _is(value: Any, library: str, kind: str) -> bool:
    """Neither library is imported for this: a caller who holds a table has done so."""
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


def missing_types() -> tuple[type, ...]:
    """The types of the objects that stand for a missing number."""
    return (type(sys.modules["pandas"].NA),) if sys.modules.get("pandas") else ()


def as_array(value: Any) -> Array:
    """`np.asarray`, but by columns for a table of mixed dtypes, of which it would make objects."""
    if _is(value, "pandas", "DataFrame"):
        dtypes = set(value.dtypes)
        if len(dtypes) > 1 or not all(isinstance(dtype, np.dtype) for dtype in dtypes):
            return _side_by_side([column for _, column in value.items()])
    elif _is(value, "pandas", "Series"):
        if not isinstance(value.dtype, np.dtype) and value.dtype.kind in "fiub" and value.hasnans:
            return value.to_numpy(float, na_value=np.nan)
    elif _is(value, "polars", "DataFrame"):
        if value.width:
            return _side_by_side(value.get_columns())
    elif _is(value, "polars", "Series") and value.dtype.to_python() is bool and value.has_nulls():
        return np.asarray(value.cast(float))
    return np.asarray(value)


def _side_by_side(columns: list[Any]) -> Array:
    arrays = [as_array(column) for column in columns]
    for column, array in zip(columns, arrays, strict=True):
        if array.dtype.kind not in "fiubO":
            raise TypeError(
                f"the column {column.name!r} must hold real numbers, but has dtype "
                f"{column.dtype}; encode or convert its values first"
            )
    return np.stack(arrays).T
