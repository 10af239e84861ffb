"""How a classifier was made, in words for the terminal, the report and the model card. No paths, no patients."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..classifier.auxiliary import AuxiliaryTargets
from ..classifier.backbones import Backbones
from ..classifier.calibration import CalibrationSettings
from ..classifier.kinds import Ordinal
from ..classifier.learner import FitSettings
from ..classifier.passes import SampledEncoder
from ..classifier.task import Task
from ..data.manifest import Manifest
from ..data.names import REFERABLE, label_key
from ..data.policy import TablePolicy
from ..metrics.predictions import Unit
from ..metrics.scores import METRICS
from ..networks.weights import Backbone
from .wording import counted, plural, with_interval

_HEADS = {
    "linear": "ridge logistic regression on frozen features",
    "sgd": "linear layer on frozen features, {epochs} epochs of SGD",
    "knn": "20 nearest neighbours among frozen features",
    "sngp": "SNGP on frozen features",
    "heteroscedastic": "heteroscedastic layer on frozen features",
    "sngp_heteroscedastic": "heteroscedastic SNGP on frozen features",
    "fine_tune": "linear layer, fine-tuned with the backbone for up to {epochs} epochs",
}
TARGETS, _UNIT_FACT = "Thresholds and sets", "Unit"
CARD_METRICS = ("auroc", "auprc", "ece", "nll", "qwk")
_READ_AS = {"ones": "positive", "zeros": "negative", "ignore": "left out", None: "read as usual for the table's layout"}


def size_of(manifest: Manifest) -> str:
    images = counted(len(manifest), "image")
    return f"{images} of {counted(len(np.unique(manifest.patients)), 'patient')}" if manifest.knows_patients else images


def label_facts(labels: Sequence[str], policy: TablePolicy) -> dict[str, str]:
    """What counted as a positive image, without which no score can be compared."""
    if label_key(REFERABLE) in map(label_key, labels):
        return {"Labels": f"where a table gives grades, {REFERABLE} is grade {policy.referable_from} or above"}
    return {"Labels": f"uncertain cells are {_READ_AS[policy.uncertain]}, and blank ones {_READ_AS[policy.blank]}"}


def task_facts(task: Task, dataset: Manifest) -> dict[str, str]:
    """For the report and the model card."""
    names, classes = dataset.labels, []
    for kind, places in task.kinds.with_classes():
        classes.append(f"those of {names[places[0]]} to {names[places[-1]]} sum to 1")
        if isinstance(kind, Ordinal) and kind.positive_from:
            classes.append(f"that of {names[places.stop]} is their sum from {names[places[kind.positive_from]]} on")
    facts = {"Probabilities": "; ".join(classes)} if classes else {}
    if dataset.label_unit == "patient":
        facts["Single images"] = "the labels were for whole patients, so one image's probability is that of its patient"
    return with_unit(facts, task.unit)


def with_unit(facts: Mapping[str, str], unit: Unit) -> dict[str, str]:
    """`facts`, with this unit in place of any other."""
    fact = f"one prediction for all images of a {unit}; calibration, thresholds and sets are for {plural(unit)}"
    others = {name: text for name, text in facts.items() if name != _UNIT_FACT}
    return others if unit == "image" else others | {_UNIT_FACT: fact}


def training_facts(
    training: Manifest,
    backbones: Backbones,
    settings: FitSettings,
    seed: int,
    auxiliary: AuxiliaryTargets | None = None,
) -> dict[str, str]:
    held_out = (
        f"one in {settings.folds} training patients, held back from {'a first fit' if settings.refit else 'training'}"
        if settings.head == "fine_tune"
        else f"out-of-fold predictions, in {settings.folds} folds of training patients"
    )
    positives = zip(training.labels, (training.targets == 1).sum(0), strict=True)
    source = "a label table of the user's own" if training.format == "own" else f"the {training.format} layout"
    facts = {
        "Training data": f"{size_of(training)}, read from {source}",
        "Positive training images": ", ".join(f"{count:,} for {label}" for label, count in positives),
        "Backbone": "; ".join(map(_backbone, backbones.loaded)),
        "Head": _HEADS.get(settings.head, settings.head).format(epochs=settings.epochs),
        "Calibration": f"a temperature and a shift for each label, from {held_out}" if settings.calibrate else "none",
        TARGETS: targets_fact(settings),
        "Model uncertainty": _uncertainty_sources(backbones.encoders, settings),
        "Trained in": " and ".join(dict.fromkeys(encoder.precision for encoder in backbones.encoders)),
        "Seed": str(seed),
    }
    if settings.head == "fine_tune":
        others = f"those of {', '.join(auxiliary.labels)} that had enough patients" if auxiliary else "none"
        masked = any(settings.masked(encoder.network) for encoder in backbones.encoders)
        facts["Fine-tuning"] = f"{'with' if masked else 'without'} head masks; auxiliary targets: {others}"
    if backbones.preprocessing.transform:
        facts["Preprocessing"] = backbones.preprocessing.describe()
    if len(backbones.encoders) > 1:
        facts["Ensemble"] = f"the mean of {len(backbones.encoders)} backbones' {settings.ensemble}"
    return facts


def targets_fact(settings: CalibrationSettings) -> str:
    return f"for a sensitivity of {settings.sensitivity:g} and a coverage of {settings.coverage:g}"


def targets_in(facts: Mapping[str, str]) -> dict[str, float]:
    """The `sensitivity` and `coverage` that a model aims at. A stored one keeps them only in its `training_facts`."""
    found = re.findall(r"a (sensitivity|coverage) of (\d*\.?\d+(?:e-\d+)?)", facts.get(TARGETS, ""))
    return {name: float(value) for name, value in found}


def card_cells(
    metrics: pd.DataFrame, shown: Callable[[Mapping[Any, Any]], str] = with_interval
) -> dict[str, dict[str, str]]:
    """The model card's table, from that of `metrics.csv`. A cell is empty where a label has no such metric."""
    rows = metrics[metrics["metric"].isin(CARD_METRICS)]
    titles = {name: METRICS[name].title for name in rows["metric"]}
    cells = {label: dict.fromkeys(titles.values(), "") for label in rows["label"]}
    for row in rows.to_dict("records"):
        cells[row["label"]][titles[row["metric"]]] = shown(row)
    return cells


def _backbone(backbone: Backbone) -> str:
    origin = f"{backbone.origin}: " if backbone.origin else ""
    pooling = "" if backbone.network.pooling == "standard" else f", with {backbone.network.pooling} pooling"
    return f"{origin}{backbone.network.describe()}{pooling} (SHA-256 {backbone.sha256[:16]}…)"


def _uncertainty_sources(encoders: Sequence[SampledEncoder], settings: FitSettings) -> str:
    sources = [] if settings.head == "knn" else ["the head's posterior"]
    for encoder in encoders:
        if encoder.masks and (shape := encoder.network.architecture):
            kind = f"{shape.attention} passes" if encoder.always_sampled else "head masks"
            sources.append(f"{len(encoder.masks)} {kind}")
    if len(encoders) > 1 and settings.ensemble == "probabilities":
        sources.append("the ensemble's members")
    return ", ".join(dict.fromkeys(sources)) or "none"
