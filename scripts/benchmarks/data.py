"""How fast tables load, the pixel cache builds and opens, and fundus fields are found. All inputs are generated."""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from hma_monai.data.assembly import build_manifest
from hma_monai.data.datasets import list_images, load_manifest
from hma_monai.data.drawing import draw_chest, draw_fundus
from hma_monai.data.images.reader import as_picture
from hma_monai.data.names import CHEXPERT_LABELS
from hma_monai.data.policy import TablePolicy
from hma_monai.data.tables.collection import Collection, read_collection
from hma_monai.data.tables.sources import Source
from hma_monai.transforms.pipeline import Pipeline, cached_pixels
from hma_monai.transforms.preprocessing import square

from .generated import write_film
from .measuring import in_own_process, peak_megabytes, shown

CHEXPERT_ROWS, REPEATS = 223_414, 30
DECODED = (
    ("jpg", 390, 320, "chest_xray", 2048),
    ("png", 1024, 1024, "chest_xray", 256),
    ("dcm", 2500, 2048, "chest_xray", 256),
    ("jpg", 3888, 2592, "fundus", 256),
)
"""Extension, width, height, modality and the number of files."""


def write_chexpert(folder: Path, rows: int) -> None:
    """Four images a patient, in two studies."""
    random = np.random.default_rng(0)
    study = "CheXpert-v1.0-small/train/patient{:05d}/study{}/view{}_frontal.jpg"
    table: dict[str, Any] = {"Path": [study.format(row // 4, row // 2 % 2 + 1, row % 2 + 1) for row in range(rows)]}
    choices = {"Sex": ["Male", "Female"], "Age": list(map(str, range(18, 91))), "Frontal/Lateral": ["Frontal"]}
    choices |= {"AP/PA": ["AP", "PA"]} | {label: ["", "", "1.0", "0.0", "-1.0"] for label in CHEXPERT_LABELS}
    table |= {title: random.choice(np.array(values, object), rows) for title, values in choices.items()}
    pd.DataFrame(table, dtype=object).to_csv(folder / "train.csv", index=False)


def read_chexpert(folder: Path) -> Collection:
    return read_collection([Source(folder, "train.csv")], None, TablePolicy(), lambda column: "", elsewhere=False)


def load_table(folder: Path, rows: int) -> None:
    before = peak_megabytes()
    with shown(f"table of {rows:,} rows, before file checks"):
        found = read_chexpert(folder)
        build_manifest(found.tables[0].rows, folder, found.layout, TablePolicy(), [])
    print(f"{'  its peak memory':48}{peak_megabytes() - before:6,.0f} MB", flush=True)


def tables(folder: Path) -> None:
    for rows in (CHEXPERT_ROWS, 10 * CHEXPERT_ROWS):
        in_own_process(partial(write_chexpert, folder, rows))
        in_own_process(partial(load_table, folder, rows))


def files(folder: Path) -> None:
    """A data set of CheXpert's size with very small images, which leaves the cost of the bookkeeping.

    Making and deleting its files takes minutes.
    """
    write_chexpert(folder, CHEXPERT_ROWS)
    Image.new("L", (8, 8)).save(folder / "sample.jpg")
    content = (folder / "sample.jpg").read_bytes()
    for image in read_chexpert(folder).tables[0].rows["image"]:
        (folder / image).parent.mkdir(parents=True, exist_ok=True)
        (folder / image).write_bytes(content)
    with shown(f"table of {CHEXPERT_ROWS:,} rows, with file checks"):
        manifest = load_manifest(folder)
    cached_pixels(manifest, Pipeline(), 8, folder / "cache")
    with shown("opening its warm cache"):
        cached_pixels(manifest, Pipeline(), 8, folder / "cache")


def chest(width: int, height: int) -> Image.Image:
    return as_picture(draw_chest(["Edema"], 1, max(width, height), False, np.random.default_rng(0))).resize(
        (width, height)
    )


def fundus(width: int, height: int) -> Image.Image:
    return as_picture(draw_fundus(3, 1, False, 1024, True, np.random.default_rng(0))).resize((width, height))


def decoding(folder: Path) -> None:
    for suffix, width, height, modality, images in DECODED:
        first = folder / f"{width}" / f"0.{suffix}"
        first.parent.mkdir()
        picture = (fundus if modality == "fundus" else chest)(width, height)
        if suffix == "dcm":
            pixels = np.asarray(picture).astype(np.uint16) * 16
            write_film(first, pixels, "MONOCHROME1", WindowCenter=2048, WindowWidth=4096)
        else:
            picture.save(first, quality=90)
        for number in range(1, images):
            first.with_stem(str(number)).hardlink_to(first)
        with shown(f"caching {width}×{height} {suffix} ({modality}) at 256", images):
            cached_pixels(list_images(first.parent), Pipeline.parse({"modality": modality}), 256, folder / "cache")


def fundus_cropping(_: Path) -> None:
    picture = fundus(972, 648)  # a 3888×2592 JPEG, decoded at a quarter
    for contrast in ("none", "graham", "clahe"):
        preprocessing = Pipeline.parse({"modality": "fundus", "fundus_contrast": contrast})
        square(picture, preprocessing, 256)
        with shown(f"fundus field, crop and mask, contrast {contrast}", REPEATS):
            for _repeat in range(REPEATS):
                square(picture, preprocessing, 256)


def data(*parts: str) -> None:
    """`parts` are tables, files, decoding and fundus; by default all."""
    known = {"tables": tables, "files": files, "decoding": decoding, "fundus": fundus_cropping}
    if unknown := set(parts) - known.keys():
        sys.exit(f"Unknown part '{unknown.pop()}'. Choose from: {', '.join(known)}.")
    for name in parts or known:
        with TemporaryDirectory() as scratch:
            known[name](Path(scratch))
