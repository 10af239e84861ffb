"""From a chunk of predictions to DICOM files."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from pydicom import Dataset

from ...classifier.heat_maps import HeatMapper
from ...classifier.model import Model, Predicted
from ...classifier.results import label_of_each
from ...core import stored
from ...core.files import file_sha256, read_json, replacing
from ...data.images.reader import read_picture
from .capture import at_capture_size, outputs_to_show, secondary_capture
from .case import Case, ModelIdentity, Output
from .report import structured_report
from .source import Source, UnfitError, read_source


class DicomWriter:
    def __init__(self, model: Model, bundle: Path, fingerprint: str) -> None:
        """`bundle` holds the model, and `fingerprint` is a hash of all that decides its predictions."""
        metadata = read_json(bundle / stored.METADATA)
        name, version = (str(metadata.get(key) or "").strip() or "unknown" for key in ("name", "version"))
        self.identity = ModelIdentity(name, version, file_sha256(bundle / stored.WEIGHTS), fingerprint, model.notes)
        self.labels, self.mapper = label_of_each(model.classifier.readout, model.labels), HeatMapper(model)

    def write(self, predicted: Predicted, folder: Path) -> pd.DataFrame:
        """Returns a row for each image and file about it, or else for the image and the problem."""
        names, paths, index = predicted.images.images.tolist(), predicted.images.paths(), []
        for rows, case in self._cases(predicted):
            sources = {}
            for row in rows:
                try:
                    sources[row] = read_source(paths[row])
                except UnfitError as problem:
                    index.append((names[row], "", str(problem)))
            for about, result in self._results(case, sources, paths):
                file = f"{'SR' if result.Modality == 'SR' else 'SC'}.{result.SOPInstanceUID}.dcm"
                with replacing(folder / file) as partial:
                    result.save_as(partial, enforce_file_format=True)
                index += [(names[row], file, "") for row in about]
        return pd.DataFrame(index, columns=["image", "file", "problem"])

    def _cases(self, predicted: Predicted) -> Iterator[tuple[list[int], Case]]:
        """Each with the rows of its images."""
        assert predicted.table is not None
        units, count, table = predicted.units, len(self.labels), predicted.table.to_dict("records")
        numbers = np.arange(len(predicted.images)) if units is None else units.numbers
        for number in range(len(table) // count):
            rows, cells = np.flatnonzero(numbers == number).tolist(), table[number * count :][:count]
            inputs = [hashlib.sha256(predicted.pixels[row].numpy().data).hexdigest() for row in rows]
            outputs = list(map(Output.of, cells, self.labels))
            yield rows, Case(self.identity, units.unit if units else "image", inputs, outputs)

    def _results(
        self, case: Case, sources: dict[int, Source], paths: Sequence[str]
    ) -> Iterator[tuple[list[int], Dataset]]:
        """A report for each of the case's studies, and captures for each image; each with the rows that it is for."""
        studies = defaultdict(list)
        for row, source in sources.items():
            studies[source.owner].append(row)
        for (patient, study), rows in studies.items():
            others = [each for each in sources.values() if each.owner[0] == patient and each.owner[1] != study]
            yield rows, structured_report(case, [sources[row] for row in rows], others)
        shown = outputs_to_show(case)
        for row, source in sources.items():
            picture = at_capture_size(read_picture(paths[row]))
            if not shown:
                yield [row], secondary_capture(case, source, picture)
                continue
            maps = self.mapper(paths[row], [output.name for output in shown], (picture.height, picture.width))
            for number, (output, heat_map) in enumerate(zip(shown, maps, strict=True), 1):
                yield [row], secondary_capture(case, source, picture, number, output, heat_map)
