"""Time and memory for a PACS export as it grows: its headers, decoding, and the search for copies.

The files are generated 64² chest phantoms, which all look alike; one in a hundred is a copy of another patient's.
Making and deleting 50,000 of them takes minutes.
"""

import os
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from hma_monai.data.copies import find_copies
from hma_monai.data.datasets import load_manifest
from hma_monai.data.drawing import draw_chest
from hma_monai.transforms.pipeline import Pipeline, cached_pixels

from .generated import write_export_film
from .measuring import in_own_process, peak_megabytes, shown

SIDE = 64


def write_export(folder: Path, files: int) -> None:
    """Beside a sheet that has a row for each study."""
    for row in range(files):
        random = np.random.default_rng(row - 50 * (row % 100 == 99))
        film = draw_chest(["Edema"] if random.random() < 0.3 else [], 1, SIDE, True, random)[0]
        write_export_film(
            folder, row, 4095 * film, WindowCenter=2048, WindowWidth=4096, ViewPosition="PA", PatientSex="F"
        )
    studies = range(files // 2)
    sheet = {"Accession Number": [f"A{study}" for study in studies], "Edema": [study % 2 for study in studies]}
    pd.DataFrame(sheet).to_csv(folder / "labels.csv", index=False)


def measure(folder: Path, cache_dir: Path) -> None:
    before = peak_megabytes()
    with shown("  in all"):
        with shown("  files, headers and sheet"):
            manifest = load_manifest(folder)
        with shown("  pixel cache"):
            manifest, pixels = cached_pixels(manifest, Pipeline(), SIDE, cache_dir)
        with shown("  copies of training images"):
            test, training = (pixels.select(manifest.splits == split).signatures() for split in ("test", "train"))
            found = find_copies(test, training)
    print(f"  peak memory {peak_megabytes():,.0f} MB, of which {peak_megabytes() - before:,.0f} MB after the imports")
    known = {row.tobytes() for row in training}
    planted = np.array([row.tobytes() in known for row in test])
    print(f"  found {(found[planted] >= 0).sum()} of {planted.sum()} copies, and {(found[~planted] >= 0).sum()} others")


def dicom(*sizes: int) -> None:
    """`sizes` are numbers of files; by default 5,000 and 50,000."""
    import scipy.spatial  # noqa: F401 (so that no size pays for the import)

    for files in sizes or (5_000, 50_000):
        with TemporaryDirectory() as scratch:
            folder, os.environ["XDG_CACHE_HOME"] = Path(scratch) / "export", scratch
            in_own_process(partial(write_export, folder, files))
            for state in ("empty", "filled"):
                print(f"{files:,} files, caches {state}", flush=True)
                in_own_process(partial(measure, folder, Path(scratch) / "hma-monai"))
