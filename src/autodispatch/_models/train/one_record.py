"""One record in a trace for a fit that is made of many calls."""

from collections.abc import Iterator
from contextlib import contextmanager

from autodispatch._dispatch.settings import current_settings, record, trace, untraced


@contextmanager
def traced_as_one_fit() -> Iterator[None]:
    """Of all the calls in this block, a trace gets the last that trained."""
    if not current_settings().tracing:
        yield
        return
    with untraced(), trace() as calls:
        yield
    for call in [call for call in calls if call.op != "forward"][-1:]:
        record(*call)
