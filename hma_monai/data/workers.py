"""Decoding many images on all cores."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from tqdm import tqdm

from ..core.errors import InputError
from ..core.prefetch import map_ahead
from .images.reader import UnreadableImage

T = TypeVar("T")
_MOST_PER_TASK = 32
_FEWEST_FOR_PROCESSES = 256


def map_files(
    work: Callable[[str], T], paths: Sequence[str], progress: str, may_fork: bool = True
) -> Generator[T | UnreadableImage, None, None]:
    """`work(path)` for each path in order, or the error for a file that cannot be read."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    step = max(1, min(_MOST_PER_TASK, len(paths) // (4 * cores)))
    tasks = (paths[start : start + step] for start in range(0, len(paths), step))
    pool = _pool(cores, len(paths)) if may_fork else ThreadPoolExecutor(cores)
    with pool, tqdm(total=len(paths), desc=progress, unit="image", delay=1, disable=not progress) as bar:
        try:
            for results in map_ahead(pool, partial(_attempt, work), tasks, 2 * cores):
                bar.update(len(results))
                yield from results
        except BrokenExecutor:
            raise InputError(
                f"A decoder crashed or ran out of memory at or soon after {paths[bar.n]}. "
                "Check those files, and run the same command again to continue."
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)


def _attempt(work: Callable[[str], T], paths: Sequence[str]) -> list[T | UnreadableImage]:
    results: list[T | UnreadableImage] = []
    for path in paths:
        try:
            results.append(work(path))
        except UnreadableImage as error:
            results.append(UnreadableImage(error.path, error.reason))  # without the traceback, which holds pixels
    return results


def _pool(cores: int, files: int) -> Executor:
    """DICOM's decoders and the field finder hold the GIL, so large jobs get processes.

    They are forked, as DataLoader's are: a spawned one would spend seconds importing the user's script and MONAI.
    """
    if files < _FEWEST_FOR_PROCESSES or sys.platform != "linux" or multiprocessing.current_process().daemon:
        return ThreadPoolExecutor(cores)
    return ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _follow_parent)


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it does: an orphan would hold the cache's lock for ever."""

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
