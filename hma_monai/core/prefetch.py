"""Loading ahead of the consumer."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")
_THREADS = 2


def prefetched(load: Callable[[K], T], keys: Iterable[K]) -> Iterator[T]:
    """`map(load, keys)`, with the next results being made in threads.

    Copying from a memory map releases the GIL, so threads suffice. Unlike DataLoader's workers they need no
    shared memory, and do not outlive a killed run.
    """
    with ThreadPoolExecutor(_THREADS) as pool:
        yield from map_ahead(pool, load, keys, _THREADS)


def map_ahead(pool: Executor, load: Callable[[K], T], keys: Iterable[K], ahead: int) -> Iterator[T]:
    """`pool.map(load, keys)`, but at most `ahead` results wait in memory for their turn."""
    pending: deque[Future[T]] = deque()
    for key in keys:
        pending.append(pool.submit(load, key))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
