"""Inference's `dicom_results`. Nothing here needs highdicom until they are asked for."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from ..classifier.model import Model, Predicted
from ..core.errors import InputError
from ..core.files import write_csv
from ..data.images.reader import is_dicom_file
from ..data.manifest import Manifest
from ..reporting.wording import counted

FOLDER, INDEX = "dicom", "dicom.csv"
ENDING = ".2.25.*.dcm"


class DicomResults:
    tables: ClassVar[Sequence[str]] = (INDEX,)
    folders: ClassVar[Mapping[str, str]] = {FOLDER: ENDING}

    def __init__(self, model: Model, bundle: Path, fingerprint: str, images: Manifest) -> None:
        """This refuses what cannot be done before any work is."""
        if not any(map(is_dicom_file, images.paths())):
            raise InputError(
                f"No image in {images.root} is DICOM, so there is no study to file a result in. Give the DICOM "
                "files, or use --heat_maps true in place of --dicom_results."
            )
        try:
            from ..export.dicom.writer import DicomWriter
        except ModuleNotFoundError as error:
            raise InputError(
                f"'dicom_results' needs the package {error.name}. Run `pip install highdicom matplotlib`."
            ) from error
        self.writer = DicomWriter(model, bundle, fingerprint)

    def write(self, predicted: Predicted, folder: Path) -> dict[str, int]:
        index = self.writer.write(predicted, folder / FOLDER)
        write_csv(folder / INDEX, index)
        return {"unfiled": int((index["problem"] != "").sum())}

    def notes(self, counts: Mapping[str, int], output_dir: Path) -> list[str]:
        folder = output_dir / FOLDER
        reports, captures = (sum(1 for _ in folder.glob(kind + ENDING)) for kind in ("SR", "SC"))
        notes = [f"DICOM results, {counted(reports, 'report')} and {counted(captures, 'capture')}: {folder}"]
        if unfiled := counts["unfiled"]:
            notes.append(f"No DICOM result for {counted(unfiled, 'image')}. {INDEX} says why.")
        return notes
