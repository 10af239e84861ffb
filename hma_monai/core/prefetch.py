"""Loading ahead of the consumer."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")


def prefetched(load: Callable[[K], T], keys: Iterable[K], ahead: int = 2) -> Iterator[T]:
    """`map(load, keys)`, with up to `ahead` results being made in threads.

    Copying from a memory map releases the GIL, so threads suffice. Unlike DataLoader's workers they need no
    shared memory, and do not outlive a killed run.
    """
    with ThreadPoolExecutor(ahead) as pool:
        pending: deque[Future[T]] = deque()
        for key in keys:
            pending.append(pool.submit(load, key))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
