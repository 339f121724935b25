"""The one walk of a graph that everything else uses. It does not recurse, so any depth will do."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def postorder(
    roots: Iterable[T],
    children: Callable[[T], Iterable[T]],
    skip: Callable[[T], bool] | None = None,
) -> list[T]:
    """Each node once, after its children. A node to `skip` is neither listed nor entered."""
    order: list[T] = []
    seen: set[T] = set()
    path: list[T] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in seen and not (skip and skip(node)):
                seen.add(node)
                path.append(node)
                pending.append(iter(children(node)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order
