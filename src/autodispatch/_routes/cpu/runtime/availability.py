"""Whether this process can run native code, and the one warning if it must do without."""

import warnings

from autodispatch._errors import DispatchWarning
from autodispatch._routes.machine import target
from autodispatch._routes.protocol import CompileFailed

_failure: str | None = None
_warned = False


def known_failure() -> str | None:
    """Why no kernel can run, as far as is known with nothing compiled."""
    return _failure or target().failure


def failure() -> str | None:
    """As `known_failure`, once the code that all kernels share has been loaded."""
    global _failure
    if known_failure() is None:
        from autodispatch._routes.cpu.runtime.native import runtime

        try:
            runtime()
        except CompileFailed as error:
            _failure = str(error)
    return known_failure()


def warn_of(reason: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"{reason}; the numpy route runs such calls without native code, and more slowly. "
            f"`autodispatch doctor` says how to mend that",
            DispatchWarning,
            stacklevel=2,
        )
