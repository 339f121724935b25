"""Checks that NumPy and CPython lay out their objects as the native entry reads them."""

import ctypes
import sys
from importlib import import_module
from typing import Any

import numpy as np

from autodispatch._routes.cpu.abi import ArrayFlag, ArrayWord

#: NumPy 2's NPY_ABI_VERSION, which fixes the order and the signatures of its table of C functions.
_NUMPY_ABI = 0x02000000
#: The places in that table of PyArray_GetNDArrayCVersion, PyArray_Type and PyArray_NewFromDescr.
_ABI_VERSION, _ARRAY_TYPE, _NEW_FROM_DESCR = 0, 2, 94


def array_constructor() -> int | None:
    """The address of PyArray_NewFromDescr, or None if native code must not touch arrays."""
    if sys.implementation.name != "cpython" or ctypes.sizeof(ctypes.c_void_p) != 8:
        return None
    try:
        table = _numpy_table()
    except (ImportError, AttributeError, ValueError):
        return None
    if ctypes.PYFUNCTYPE(ctypes.c_uint)(table[_ABI_VERSION])() != _NUMPY_ABI:
        return None
    if table[_ARRAY_TYPE] != id(np.ndarray) or not all(map(_reads_right, _samples())):
        return None
    return int(table[_NEW_FROM_DESCR])


def _numpy_table() -> Any:
    signature = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_void_p
    )
    capsule = import_module("numpy._core._multiarray_umath")._ARRAY_API
    return signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)


def _samples() -> list[np.ndarray[Any, Any]]:
    """Views, so that each has a base: a plain one, and one without each flag."""
    plain = np.zeros(31, np.float32)[1:].reshape(2, 3, 5)
    read_only = plain.view()
    read_only.flags.writeable = False
    return [plain, plain.T, read_only, np.zeros(17, np.uint8)[1:].view(np.float64)]


def _reads_right(array: np.ndarray[Any, Any]) -> bool:
    """Reads nothing outside the object, and follows no pointer until the rest has matched."""
    if np.ndarray.__basicsize__ < 8 * (max(*ArrayWord, ArrayWord.SHAPE + 1) + 1):
        return False

    def read(word: int, kind: Any = ctypes.c_size_t) -> Any:
        return kind.from_address(id(array) + 8 * word).value

    flags = read(ArrayWord.FLAGS, ctypes.c_int)
    return bool(
        read(ArrayWord.TYPE) == id(np.ndarray)
        and read(ArrayWord.DATA) == array.ctypes.data
        and read(ArrayWord.N_AXES, ctypes.c_int) == array.ndim
        and read(ArrayWord.BASE) == id(array.base)
        and read(ArrayWord.DTYPE) == id(array.dtype)
        and all(bool(flags & flag) == getattr(array.flags, flag.name.lower()) for flag in ArrayFlag)
        # The strides come next, and share the shape's memory. That shows the word to be a pointer.
        and read(ArrayWord.SHAPE + 1) == read(ArrayWord.SHAPE) + 8 * array.ndim
        and tuple((ctypes.c_int64 * array.ndim).from_address(read(ArrayWord.SHAPE))) == array.shape
    )
