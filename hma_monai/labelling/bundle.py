"""The retrained classifier as a bundle of its own, beside the labels."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..classifier.model import Model
from ..classifier.network import Classifier
from ..classifier.readout import Readout
from ..classifier.storage import save_model
from ..core import stored
from ..core.files import explaining_write_errors
from ..data.leakage import SeenImages
from ..reporting.notes import label_notes
from ..workflows.leakage import RECORDS, write_records

FACT = "Retrained in MONAI Label"
_NOTE = (
    "Thresholds and prediction sets are those from before the head was retrained: "
    "their sensitivity and coverage were not measured again."
)
_CAPTION = (
    "The NLL is on the last round's new labels: of the model in use before it, and of a fit without that patient's. "
    "The images were chosen, so this is no test score:"
)


def retrained_model(shipped: Model, readout: Readout, report: list[dict[str, Any]], patients_of: np.ndarray) -> Model:
    changed = [row["label"] for row in report if row["changed"]]
    images, patients = len(patients_of), len(np.unique(patients_of))
    whose = f" of {patients:,} patients" if patients < images else ""  # or else each image may only stand for one
    fact = f"on {images:,} images{whose}, which changed {', '.join(changed) or 'no label'}"
    outdated = [*label_notes([shipped.classifier.readout], shipped.labels, "For"), _NOTE]
    notes = [note for note in shipped.notes if note not in outdated]
    return replace(
        shipped,
        classifier=Classifier(shipped.classifier.encoders, readout),
        facts={**shipped.facts, FACT: "; then ".join(filter(None, [shipped.facts.get(FACT), fact]))},
        notes=(*label_notes([readout], shipped.labels, "For"), *notes, _NOTE),
    )


def save_retrained(
    folder: Path, model: Model, report: list[dict[str, Any]], trained_on: SeenImages, pretrained_on: SeenImages
) -> None:
    """Write the whole bundle aside, then move it in. What can fail does so before the old one is touched."""
    columns = {"images": "images", "nll_before": "NLL before", "nll_after": "NLL after"}
    scores = {row["label"]: {title: str(row[key]) for key, title in columns.items()} for row in report}
    staging = folder.with_name(".partial")  # always the same, so that what a kill leaves is cleared the next time
    with explaining_write_errors(folder):
        try:
            shutil.rmtree(staging, ignore_errors=True)
            save_model(staging, model, {_CAPTION: scores})
            write_records(staging, trained_on, pretrained_on)
            records = [name for name in RECORDS if (staging / name).exists()]
            # Every version has the same network, so a kill between two moves leaves a bundle that loads.
            for name in (*records, *sorted(stored.BUNDLE_FILES, key=lambda name: name == stored.METADATA)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).replace(folder / name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
