"""The breadth-first search that the analyses share."""

from collections.abc import Callable, Hashable, Iterable
from math import inf
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)


def reachable(
    starts: Iterable[Item], step: Callable[[Item], Iterable[Item]], limit: float = inf
) -> dict[Item, Item | None]:
    """The starts and all that repeated steps lead to, nearest first, each with the item that led to it.

    The search takes no further step once it has found `limit` items besides the starts.
    """
    found: dict[Item, Item | None] = dict.fromkeys(starts)
    queue = list(found)
    limit += len(queue)
    for item in queue:
        if len(queue) >= limit:
            break
        for other in step(item):
            if other not in found:
                found[other] = item
                queue.append(other)
    return found
