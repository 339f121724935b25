"""The cache of compiled kernels on disk. Whatever goes wrong here costs only a compilation."""

import hashlib
import os
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

from autodispatch._errors import DispatchWarning
from autodispatch._storage import home, write_atomically

#: Room for a few thousand kernels. Beyond it, those unused for longest go.
CAPACITY_BYTES = 64 << 20
_SEAL_BYTES = hashlib.sha256().digest_size


def _path(key: str) -> Path:
    return home() / "kernels" / f"{key}.kernel"


def _seal(key: str, object_code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + object_code).digest()


def read(key: str) -> bytes | None:
    """The entry's code, unless it is missing or damaged."""
    try:
        content = _path(key).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home folder.
        return None
    object_code = content[_SEAL_BYTES:]
    if content[:_SEAL_BYTES] != _seal(key, object_code):
        return None
    with suppress(OSError):
        os.utime(_path(key))
    return object_code


def write(key: str, object_code: bytes) -> None:
    try:
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _seal(key, object_code) + object_code)
        _prune(path.parent)
    except (OSError, RuntimeError) as error:
        _warn_once(getattr(error, "strerror", None) or str(error))


@cache
def _warn_once(cause: str) -> None:
    warnings.warn(
        f"compiled kernels cannot be saved ({cause}), so each process will compile them again; "
        f"set AUTODISPATCH_HOME to a writable folder",
        DispatchWarning,
        stacklevel=2,
    )


def _prune(folder: Path) -> None:
    entries = []
    for path in folder.glob("*.kernel"):
        with suppress(FileNotFoundError):  # Another process may be pruning too.
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        kept += size
        if kept > CAPACITY_BYTES:
            path.unlink(missing_ok=True)
