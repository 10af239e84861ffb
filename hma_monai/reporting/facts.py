"""How a classifier was made, in words for the terminal, the report and the model card. No paths, no patients."""

import re
from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from ..classifier.backbones import Backbones
from ..classifier.calibration import CalibrationSettings
from ..classifier.heads.base import FEWEST_PATIENTS
from ..classifier.learner import Fit, FitSettings
from ..classifier.passes import SampledEncoder
from ..classifier.readout import Readout
from ..classifier.results import label_of_each
from ..data.manifest import Manifest
from ..data.names import REFERABLE, label_key
from ..data.policy import TablePolicy
from ..networks.weights import Backbone
from .wording import counted, joined

_HEADS = {
    "linear": "ridge logistic regression on frozen features",
    "sgd": "linear layer on frozen features, {epochs} epochs of SGD",
    "knn": "20 nearest neighbours among frozen features",
    "sngp": "SNGP on frozen features",
    "heteroscedastic": "heteroscedastic layer on frozen features",
    "sngp_heteroscedastic": "heteroscedastic SNGP on frozen features",
    "fine_tune": "linear layer, fine-tuned with the backbone for up to {epochs} epochs",
}
TARGETS = "Thresholds and sets"
_TAKEN_FROM = {"chestmnist": "nih"}
_READ_AS = {"ones": "positive", "zeros": "negative", "ignore": "left out", None: "read by the table's default"}
_ONE_CLASS = "the training images were not of both classes, so nothing was learned and no probability is given"
_TOO_FEW = (
    f"too few patients could be held out (it takes at least {FEWEST_PATIENTS} in each class), so calibration is "
    "skipped, and the threshold follows the prevalence, not the target sensitivity"
)


def size_of(manifest: Manifest) -> str:
    images = counted(len(manifest), "image")
    return f"{images} of {counted(len(np.unique(manifest.patients)), 'patient')}" if manifest.knows_patients else images


def label_facts(labels: Sequence[str], policy: TablePolicy) -> dict[str, str]:
    """What counted as a positive image, without which no score can be compared."""
    if label_key(REFERABLE) in map(label_key, labels):
        return {"Labels": f"where a table gives grades, {REFERABLE} is grade {policy.referable_from} or above"}
    return {"Labels": f"uncertain ones are {_READ_AS[policy.uncertain]}, and blank ones {_READ_AS[policy.blank]}"}


def training_facts(training: Manifest, backbones: Backbones, settings: FitSettings, seed: int) -> dict[str, str]:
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
        others = (
            "the table's other labels" if settings.auxiliary_labels is None else ", ".join(settings.auxiliary_labels)
        )
        masked = any(settings.masked(encoder.network) for encoder in backbones.encoders)
        facts["Fine-tuning"] = f"{'with' if masked else 'without'} head masks; auxiliary targets: {others or 'none'}"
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
