"""Where our files live, who can write to them, and how to write one whole."""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path


def home() -> Path:
    """The folder for profiles and compiled kernels. It may not exist, or be writable."""
    if folder := os.environ.get("AUTODISPATCH_HOME"):
        return Path(folder).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("autodispatch")


def make_folder(folder: Path) -> None:
    """With its parents. Whatever the umask, only we can write to those that are new."""
    if not folder.parent.exists() and folder.parent != folder:
        make_folder(folder.parent)
    folder.mkdir(0o755, exist_ok=True)


def others_can_write(path: Path, status: os.stat_result) -> bool:
    """Whether anyone but this user and root can. Windows does not say, and is trusted."""
    if sys.platform == "win32":
        return False
    if status.st_uid not in (os.geteuid(), 0) or status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _group_is_private(path, status)


def _group_is_private(path: Path, status: os.stat_result) -> bool:
    """Many systems give each user a group of one, and a umask that lets it write."""
    import grp
    import pwd

    try:
        group, owner = grp.getgrgid(status.st_gid), pwd.getpwuid(status.st_uid).pw_name
        # With an access list, the group's bits stand for everyone on it.
        listed = hasattr(os, "listxattr") and "system.posix_acl_access" in os.listxattr(path)
    except (KeyError, OSError):
        return False
    # Containers put their users in root's group without listing them.
    return group.gr_name == owner != "root" and set(group.gr_mem) <= {owner} and not listed


def write_atomically(path: str | os.PathLike[str], content: bytes, *, mode: int = 0o666) -> None:
    """Replace the file at `path` with `content`, keeping its permissions, or leave it as it was.

    A new file has `mode`, less the umask. A FIFO or a device is written to, and stays what it is.
    """
    named = os.path.expanduser(path)
    target = Path(os.path.realpath(named))
    try:
        if os.path.exists(named) and not target.is_file():
            with open(named, "wb") as stream:
                stream.write(content)
        else:
            _replace(target, content, mode)
    except OSError as error:
        if error.errno is None:  # Not the system's, but a signal handler's TimeoutError or such.
            raise
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None


def _replace(target: Path, content: bytes, mode: int) -> None:
    draft = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            with suppress(OSError):  # There is no such file yet, or no permissions to be had.
                draft.chmod(target.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        if draft.exists():
            draft.unlink()
