"""The profile that this process routes by, and the warnings that go with it."""

import os
import warnings
import zlib
from dataclasses import replace
from pathlib import Path

from autodispatch._dispatch.profile.document import Profile
from autodispatch._dispatch.profile.fingerprint import Fingerprint, hardware_key
from autodispatch._errors import DispatchWarning
from autodispatch._routes.cuda.runtime.device import GpuInfo
from autodispatch._routes.machine import MOST_THREADS, target, usable_cores
from autodispatch._routes.versions import ABSENT
from autodispatch._storage import home

_warned: set[str] = set()


def warn_once(message: str, topic: str | None = None) -> None:
    """Decisions are made again after every change of settings, but need saying only once."""
    if (topic := topic or message) not in _warned:
        _warned.add(topic)
        warnings.warn(message, DispatchWarning, stacklevel=2)


def profile_path() -> Path:
    if named := os.environ.get("AUTODISPATCH_PROFILE"):
        return Path(named).expanduser()
    return home() / f"profile-{zlib.crc32(hardware_key().encode()):08x}.json"


def installed_profile(found: GpuInfo | None) -> Profile | None:
    """The profile at `profile_path`, if there is one that suits this machine and its GPU."""
    path = None
    try:
        path = profile_path()
        profile, hint = examine(path, found)
    except (OSError, RuntimeError) as error:  # RuntimeError: the user has no home folder.
        if os.environ.get("AUTODISPATCH_PROFILE") or (path and os.path.lexists(path)):
            warn_once(f"the profile cannot be read ({error}). Built-in estimates are in use")
        return None
    except ValueError as error:
        warn_once(f"{error}. Built-in estimates are in use")
        return None
    if hint:
        warn_once(hint, topic=f"hint on {path}")
    return profile


def examine(path: Path, found: GpuInfo | None) -> tuple[Profile, str | None]:
    """A profile of this hardware, and any reason to calibrate again. Another's is a ValueError.

    A GPU that is hidden from this process, or not yet started, is no reason to doubt the rest.
    """
    profile = Profile.load(path)
    then, now = profile.fingerprint, Fingerprint.here(min(usable_cores(), MOST_THREADS), found)
    if target().failure:  # Only LLVM can tell the vectors, and its absence has its own warning.
        now = replace(now, vectors=then.vectors)
    for name, was in then.hardware.items():
        if was and (present := now.hardware[name]) and was != present:
            raise ValueError(
                f"{path} is another machine's profile: its {name} is {was!r}, but here it is "
                f"{present!r}. Run `autodispatch calibrate` to make one for this machine"
            )
    changes = [
        f"{library} {was} -> {now.versions[library]}"
        for library, was in then.versions.items()
        if now.versions.get(library, was) not in (was, ABSENT)
    ]
    if now.cores > then.cores:
        changes.append(f"cores {then.cores} -> {now.cores}")
    if not changes:
        return profile, None
    return profile, (
        f"{path} is still in use, but was measured before a change ({', '.join(changes)}); "
        f"run `autodispatch calibrate` to bring it up to date"
    )
