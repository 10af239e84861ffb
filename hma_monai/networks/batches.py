"""Running a network over many cached images."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..core.distributed import gather, my_share, rank
from ..core.errors import InputError
from ..core.memory import keep_freed_memory
from ..core.prefetch import map_ahead, prefetched
from ..transforms.filters import as_float

_LARGEST_BATCH = 256
_GPU_BATCH_PIXELS = 256 * 224**2
_CPU_BATCH_PIXELS = 4 * 224**2  # few enough for the cache, and enough to outweigh Python
Function = Callable[[Tensor], Tensor]


class Images(Protocol):
    def __len__(self) -> int:
        """How many there are."""

    def __getitem__(self, rows: np.ndarray, /) -> Tensor:
        """(rows, channels, height, width), of uint8 or float32."""


def map_images(
    function: Function, images: Images, device: torch.device, progress: str | None = None, thread_safe: bool = False
) -> Tensor:
    """`function` of each image, concatenated on the CPU. The ranks share the work and all get the result.

    Args:
        thread_safe: lets each CPU core take batches of its own, which is faster than sharing every product.
    """
    if device.type == "cpu":
        keep_freed_memory()
    batches = image_batches(images, device)
    count, result = sum(map(len, batches)), torch.empty(0)
    if thread_safe and device.type == "cpu" and 1 < torch.get_num_threads() <= len(batches) // 2:
        outputs = _one_batch_per_core(lambda rows: _apply(function, images[rows], device), batches)
    else:
        outputs = (_apply(function, pixels, device) for pixels in prefetched(images.__getitem__, batches))
    with tqdm(total=count, desc=progress, unit="image", delay=1, disable=not progress or rank() > 0) as bar:
        for index, output in enumerate(outputs):
            if index == 0:
                result = torch.empty(count, *output.shape[1:], dtype=output.dtype)
            result[index * len(batches[0]) :][: len(output)] = output
            bar.update(len(output))
    parts = [part for part in gather(result) if len(part)]
    return torch.cat(parts) if len(parts) > 1 else parts[0] if parts else result


def image_batches(images: Images, device: torch.device) -> list[np.ndarray]:
    """The row numbers of this rank's batches."""
    rows = np.arange(len(images))[my_share(len(images))]
    if len(rows) < 2:
        return [rows] * len(rows)
    pixels = _CPU_BATCH_PIXELS if device.type == "cpu" else _GPU_BATCH_PIXELS
    size = min(math.ceil(pixels / images[rows[:1]].shape[2:].numel()), _LARGEST_BATCH)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


@torch.no_grad()
def _apply(function: Function, pixels: Tensor, device: torch.device) -> Tensor:
    """A batch that the GPU cannot hold is halved."""
    try:
        return function(as_float(pixels.to(device)))
    except torch.OutOfMemoryError as error:
        if len(pixels) == 1:
            raise InputError(f"One image does not fit the memory of {device}. Try a smaller image_size.") from error
    return torch.cat([_apply(function, half, device) for half in pixels.chunk(2)])


def _one_batch_per_core(work: Callable[[np.ndarray], Tensor], batches: list[np.ndarray]) -> Iterator[Tensor]:
    cores = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            yield from map_ahead(pool, work, batches, 2 * cores)
    finally:
        torch.set_num_threads(cores)  # the workers have also set the default for threads to come
