"""Clocks and memory gauges. Unix only."""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")


def wall_clock() -> float:
    """The time once a GPU has finished what it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def cpu_clock() -> float:
    """With one thread this is CPU time, which other programs do not disturb; otherwise the wall clock."""
    return time.process_time() if torch.get_num_threads() == 1 and not torch.cuda.is_available() else wall_clock()


def timed(work: Callable[[], T], clock: Callable[[], float] = wall_clock) -> tuple[T, float]:
    start = clock()
    return work(), clock() - start


def seconds(work: Callable[[], object]) -> float:
    return timed(work)[1]


@contextmanager
def shown(title: str, images: int = 0) -> Iterator[None]:
    """Print the block's wall time, and its CPU time with that of worker processes."""
    wall, cpu = wall_clock(), sum(os.times()[:4])
    yield
    wall, cpu = wall_clock() - wall, sum(os.times()[:4]) - cpu
    rate = f", {images / wall:,.0f} images/s, {1000 * cpu / images:.1f} ms of CPU each" if images else ""
    print(f"{title:48}{wall:6.2f} s, CPU {cpu:.2f} s{rate}", flush=True)


def peak_megabytes(usage: resource.struct_rusage | None = None) -> float:
    """Of this process, or of the one whose `usage` is given."""
    usage = usage or resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def in_own_process(work: Callable[[], T], start: str = "fork") -> T:
    """So that one step's peak memory does not hide the next one's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        return pool.submit(work).result()
