"""The `heat_maps/` of an inference run, and the table that says which picture is which."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import pandas as pd

from ..classifier.heat_maps import HeatMapper, draw_heat_map
from ..classifier.model import Model, Predicted
from ..core.files import fingerprint, replacing, write_csv
from ..data.images.reader import read_picture
from ..reporting.wording import counted

FOLDER, INDEX, SUFFIX = "heat_maps", "heat_maps.csv", ".png"
_LONGEST_SIDE = 1024
_LONGEST_NAME = 80


class HeatMapFiles:
    tables: ClassVar[Sequence[str]] = (INDEX,)
    folders: ClassVar[Mapping[str, str]] = {FOLDER: SUFFIX}

    def __init__(self, model: Model) -> None:
        self.mapper, self.outputs = HeatMapper(model), model.labels
        self.names = _distinct_names(self.mapper.labels)

    def write(self, predicted: Predicted, folder: Path) -> dict[str, int]:
        """A picture for each image and label, one image at a time, unless the model abstains."""
        assert predicted.table is not None
        images, units, index = predicted.images, predicted.units, []
        cases = predicted.table["abstained"].to_numpy().reshape(-1, len(self.outputs))
        for row, (image, path) in enumerate(zip(images.images.tolist(), images.paths(), strict=True)):
            reasons = dict(zip(self.outputs, cases[row if units is None else units.numbers[row]], strict=True))
            stem = f"{FOLDER}/{_plain(image)}-{fingerprint(image)[:12]}"
            files = {label: f"{stem}-{name}{SUFFIX}" for label, name in self.names.items() if not reasons[label]}
            if files:
                self._draw(path, {label: folder / file for label, file in files.items()})
            index += [(image, label, files.get(label, ""), reasons[label]) for label in self.names]
        write_csv(folder / INDEX, pd.DataFrame(index, columns=["image", "label", "file", "abstained"]))
        return {"heat maps": sum(bool(file) for _, _, file, _ in index)}

    def notes(self, counts: Mapping[str, int], output_dir: Path) -> list[str]:
        written = counted(counts.get("heat maps", 0), "heat map")
        return [f"{written}, listed in {output_dir / INDEX}. An image without a decision has none."]

    def _draw(self, path: str, files: Mapping[str, Path]) -> None:
        picture = read_picture(path, _LONGEST_SIDE)
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        maps = self.mapper(path, list(files), (picture.height, picture.width))
        for file, heat_map in zip(files.values(), maps, strict=True):
            with replacing(file) as partial:
                draw_heat_map(picture, heat_map).save(partial, "PNG", compress_level=1)


def _plain(text: str) -> str:
    """The end of `text` in characters that any file system takes, and that lead to no other folder."""
    return re.sub(r"[^A-Za-z0-9=]+", "_", text)[-_LONGEST_NAME:].strip("_") or "_"


def _distinct_names(labels: Sequence[str]) -> dict[str, str]:
    """Labels whose plain names would meet, even where case is ignored, are numbered."""
    folded = [_plain(label).lower() for label in labels]
    return {
        label: _plain(label) + (f"-{number}" if folded.count(name) > 1 else "")
        for number, (label, name) in enumerate(zip(labels, folded, strict=True), 1)
    }
