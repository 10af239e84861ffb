"""Any number of files as a stream of decoded chunks, of which memory holds only one or two."""

import os
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..core.distributed import gather, my_share, rank
from ..core.errors import InputError
from ..core.memory import keep_freed_memory
from ..data.cache import Prepare
from ..data.folders import is_image
from ..data.images.reader import UnreadableImage
from ..data.inventory import passed_over_notes
from ..data.manifest import Manifest
from ..data.records import LeftOut
from ..data.workers import map_files
from ..metrics.predictions import Unit
from ..transforms.pipeline import ID, Pipeline, require_size
from .units import Units

_PIXELS_AT_ONCE = {"cpu": 256 * 224**2, "cuda": 1024 * 224**2}
_MOST_IMAGES = 1024


class LeftOutFiles(NamedTuple):
    """What only decoding them showed."""

    unreadable: dict[str, str]
    """Each with the reason."""
    passed_over: dict[str, str]
    """Each with what such files are called."""

    def add(self, more: "LeftOutFiles") -> None:
        self.unreadable.update(more.unreadable)
        self.passed_over.update(more.passed_over)


class Chunk(NamedTuple):
    images: Manifest
    """Those that could be read."""
    pixels: Tensor
    """(images, channels, size, size)."""
    left_out: LeftOutFiles


class Plan(NamedTuple):
    images: Manifest
    unit: Unit
    chunks: Sequence[np.ndarray]
    """The rows of each. The units keep their order, and none is parted."""

    @classmethod
    def of(cls, images: Manifest, unit: Unit, size: int, device: torch.device) -> Self:
        units = Units.of(images, unit)
        numbers = np.arange(len(images)) if units is None else units.numbers
        length = np.clip(_PIXELS_AT_ONCE.get(device.type, _PIXELS_AT_ONCE["cpu"]) // size**2, 1, _MOST_IMAGES)
        counts = np.bincount(numbers)
        starts = counts.cumsum() - counts
        cuts = starts[1:][np.diff(starts // length) > 0]
        return cls(images, unit, np.split(numbers.argsort(kind="stable"), cuts) if len(images) else [])

    def decode(self, preprocessing: Pipeline, size: int) -> Generator[Chunk, None, None]:
        """The next files are decoded on all cores while a chunk is in use. The ranks share that, and all get it."""
        shares, paths = [rows[my_share(len(rows))] for rows in self.chunks], self.images.paths()
        require_size(preprocessing, size, paths)
        keep_freed_memory()  # before the decoders are forked: each film would fault its megabytes in anew
        paths = [paths[row] for rows in shares for row in rows.tolist()]
        work, progress = partial(_pixels, preprocessing.preparer(size)), "" if rank() else "Predicting"
        with closing(map_files(work, paths, progress, may_fork=preprocessing.transform is None)) as decoded:
            for rows, share in zip(self.chunks, shares, strict=True):
                results = [result for part in gather(list(islice(decoded, len(share)))) for result in part]
                yield _chunk(self.images.select(rows), results, size)

    def outcome(self, left_out: LeftOutFiles, *, skip_unreadable: bool) -> Manifest:
        """The images that were predicted, with the other files listed. Raises if that is not good enough."""
        images = self.images.excluding(left_out.passed_over) if left_out.passed_over else self.images
        images = replace(images, passed_over=images.passed_over | left_out.passed_over)
        if not len(images):
            raise InputError(" ".join(["There is no image to predict.", *passed_over_notes(images.passed_over)]))
        return images.without(left_out.unreadable, allowed=skip_unreadable)


def without_spare_views(images: Manifest, unwanted: np.ndarray, unit: Unit) -> Manifest:
    """Without the `unwanted` images of units that have others. A unit without any keeps them, and so its row."""
    if not unwanted.any() or (units := Units.of(images, unit)) is None:
        return images
    spare = unwanted & (np.bincount(units.numbers, ~unwanted) > 0)[units.numbers]
    skipped = images.skipped | dict.fromkeys(images.images[spare].tolist(), LeftOut.LATERAL)
    return replace(images.select(~spare), skipped=skipped)


def _pixels(prepare: Prepare, path: str) -> np.ndarray:
    return np.ascontiguousarray(prepare(path)[0])


def _chunk(images: Manifest, results: list[np.ndarray | UnreadableImage], size: int) -> Chunk:
    names, arrays = images.images.tolist(), [result for result in results if isinstance(result, np.ndarray)]
    left_out = LeftOutFiles({}, {})
    for name, result in zip(names, results, strict=True):
        if isinstance(result, UnreadableImage):
            # Only a list of files can hold what was never meant as an image, such as a README.
            if os.access(file := Path(result.path), os.R_OK) and not is_image(file.parent, file.name):
                left_out.passed_over[name] = "files of other types"
            else:
                left_out.unreadable[name] = result.reason
        elif result.shape != (len(arrays[0]), size, size):
            raise InputError(
                f"'{ID}' must give every image one square shape, but gives {result.shape} for {name}. "
                "Add hma_monai.Preprocessd or a Resized to it."
            )
    readable = images.select(np.array([isinstance(result, np.ndarray) for result in results]))
    pixels = torch.from_numpy(np.stack(arrays)) if arrays else torch.empty(0)
    return Chunk(readable, pixels, left_out)
