"""A set of images with its labels and its pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ..core.distributed import on_main_rank
from ..core.files import write_csv
from ..data.cache import Pixels
from ..data.manifest import Manifest
from ..transforms.preprocessing import Preprocessing, cached_pixels

SKIPPED = "skipped.csv"


@dataclass(frozen=True, eq=False)
class ImageSet:
    manifest: Manifest
    pixels: Pixels

    def select(self, rows: np.ndarray) -> "ImageSet":
        """The given rows, or those where a mask is true."""
        return ImageSet(self.manifest.select(rows), self.pixels.select(rows))

    def split(self, name: str) -> "ImageSet":
        return self.select(self.manifest.splits == name)


def load_images(
    manifest: Manifest, preprocessing: Preprocessing, size: int, cache_dir: Path, skip_unreadable: bool = False
) -> ImageSet:
    return ImageSet(*cached_pixels(manifest, preprocessing, size, cache_dir, skip_unreadable))


def write_skipped(folder: Path, manifests: Sequence[Manifest]) -> list[str]:
    """List any images that were left out, and return a note about them. Every rank must call this."""
    rows = [(manifest.name, *entry) for manifest in manifests for entry in manifest.skipped.items()]
    if not rows:
        return []
    on_main_rank(lambda: write_csv(folder / SKIPPED, pd.DataFrame(rows, columns=["dataset", "image", "reason"])))
    return [f"Unreadable images that were left out: {len(rows):,}. They are listed in {SKIPPED}."]
