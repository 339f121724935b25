"""Replays a sequence of launches and copies as a CUDA graph, once it has come round again."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from autodispatch._routes.cuda.runtime.session import Station

#: A capture costs as much as some dozens of calls, so addresses that keep changing get few.
_MOST_GRAPHS, _MOST_REMEMBERED = 8, 64


class Graphs:
    """A graph keeps no memory alive, so each is filed under every address that it uses.

    It is replayed only for a call that holds memory at just those addresses.
    """

    def __init__(self) -> None:
        self._graphs: dict[Hashable, Any] = {}
        self._seen: set[Hashable] = set()

    def run(self, station: Station, addresses: Hashable, queue: Callable[[], None]) -> None:
        """Do what `queue` does. The first time that it runs, it may compile."""
        key = station.number, addresses
        if key in self._seen and key not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
            self._graphs[key] = _capture(station.private, queue)
        if (graph := self._graphs.get(key)) is not None:
            graph.launch(station.stream)
            return
        if len(self._seen) >= _MOST_REMEMBERED:
            self._seen.clear()
        queue()
        self._seen.add(key)


def _capture(stream: Any, queue: Callable[[], None]) -> Any:
    with stream:
        stream.begin_capture()
        try:
            queue()
        except BaseException:
            with suppress(RuntimeError):  # The first error is the one to report.
                stream.end_capture()
            raise
        return stream.end_capture()
