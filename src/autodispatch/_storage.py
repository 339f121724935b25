"""Where our files live, and how to write one so that no reader sees half of it."""

import os
from contextlib import suppress
from pathlib import Path


def home() -> Path:
    """The folder for profiles and compiled kernels. It may not exist, or be writable."""
    if folder := os.environ.get("AUTODISPATCH_HOME"):
        return Path(folder).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("autodispatch")


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Replace the file at `path` with `content`, keeping its permissions, or leave it as it was."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            with suppress(OSError):  # There is no such file yet, or no permissions to be had.
                draft.chmod(target.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if draft.exists():
            draft.unlink()
