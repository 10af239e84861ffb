"""What the reader of a result must not miss: what could not be learned, calibrated or scored fairly."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import pandas as pd

from ..classifier.heads.base import FEWEST_PATIENTS
from ..classifier.learner import Fit
from ..classifier.readout import Readout
from ..classifier.results import label_of_each
from ..classifier.units import Units
from ..data.class_labels import is_grade, owner_of
from ..data.manifest import Manifest
from ..metrics.predictions import Unit
from .wording import joined, plural

_TAKEN_FROM = {"chestmnist": "nih"}
_ONE_CLASS = "the training images were not of both classes, so nothing was learned and no probability is given"
_TOO_FEW = (
    f"too few patients could be held out (it takes at least {FEWEST_PATIENTS} in each class), so calibration is "
    "skipped, and the threshold follows the prevalence, not the target sensitivity"
)


def provenance_notes(pretrained_on: Sequence[str], scored: Sequence[Manifest]) -> list[str]:
    """A warning for each public data set among `scored` that an encoder's makers pretrained it on."""
    formats = dict.fromkeys(dataset.format for dataset in scored)
    return [
        f"The encoder's makers pretrained it on {name}, perhaps on the very images of it that are scored here. "
        "Scores on new patients may be lower."
        for name in (_TAKEN_FROM.get(name, name) for name in formats)
        if name in pretrained_on
    ]


def new_site_note(dataset: Manifest) -> str:
    return (
        f"{dataset.name}: The model was not trained on this table. The result files give its setting as `id` only "
        "because it is the dataset_dir."
    )


def fit_notes(fit: Fit, training: Manifest) -> list[str]:
    """What could not be done."""
    readout, labels = fit.classifier.readout, training.labels
    notes = label_notes([readout], labels, "For")
    if absent := list(compress(labels, readout.kinds.is_class.numpy() & ~(training.targets == 1).any(0))):
        notes.append(f"No training image has {joined(absent)}. The model has not learned that, and will miss it.")
    if not readout.novelty.limit.isfinite():
        notes.append("There were too few training patients to keep statistics of, so unusual images are not flagged.")
    if 0 in fit.best_epochs:
        notes.append("Fine-tuning did not beat the probe that it started from on held-back patients, so that was kept.")
    return notes


def label_notes(repeats: Sequence[Readout], labels: Sequence[str], opening: str) -> list[str]:
    """The labels that had too few examples, in sentences that go on from `opening` with their names."""
    learned = np.array([readout.learned_outputs.tolist() for readout in repeats])
    calibrated = np.array([readout.kinds.for_outputs(readout.calibration.fitted).tolist() for readout in repeats])
    names, notes = label_of_each(repeats[0], labels), []
    for problem, cases in ((_ONE_CLASS, ~learned), (_TOO_FEW, learned & ~calibrated)):
        named = [
            label if len(repeats) == 1 else f"{label} ({count} of {len(repeats)} repeats)"
            for label, count in dict(zip(names, cases.sum(0), strict=True)).items()
            if count
        ]
        if named:
            notes.append(f"{opening} {', '.join(named)}: {problem}.")
    return notes


def mixed_class_notes(datasets: Sequence[Manifest], unit: Unit) -> list[str]:
    """How many units have no truth, since their images are of different unordered classes."""
    notes = []
    for dataset in datasets:
        units = Units.of(dataset, unit)
        for label in dict.fromkeys(filter(None, (owner_of(dataset, output) for output in dataset.labels))):
            known = (classes := dataset.classes[label]) != ""
            if not units or is_grade(label, np.unique(classes[known]).tolist()):
                continue
            if mixed := (pd.Series(classes[known]).groupby(units.ids[known]).nunique() > 1).sum():
                notes.append(
                    f"{dataset.name}: {plural(unit).capitalize()} whose images differ in '{label}', and so are not "
                    f"calibrated or scored on it: {mixed:,}."
                )
    return notes
