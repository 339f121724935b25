"""The versions of libraries that are slow to import."""

import os
import re
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

ABSENT = "absent"


@cache
def installed_version(package: str) -> str:
    """From the name of the folder beside the package, since `importlib.metadata` is slow too."""
    try:
        if (spec := find_spec(package)) is None or spec.origin is None:
            return ABSENT
        pattern = re.compile(rf"{package}-(.+)\.dist-info")
        with suppress(OSError):
            beside = os.listdir(Path(spec.origin).parent.parent)
            if len(found := [match[1] for match in map(pattern.fullmatch, beside) if match]) == 1:
                return found[0]
        return str(__import__(package).__version__)
    except Exception:  # A broken install fails in ways that cannot be listed.
        return ABSENT
