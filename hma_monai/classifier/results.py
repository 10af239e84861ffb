"""From a classifier's tensors to the `Predictions` that tables and reports are made of."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from ..data.class_labels import owner_of, split_name
from ..data.manifest import Manifest
from ..metrics.predictions import IMAGE_SEPARATOR, ClassLabel, Predictions
from .kinds import Ordinal
from .output import ClassifierOutput
from .readout import Readout
from .units import Units


def unscored(
    prediction: ClassifierOutput,
    readout: Readout,
    labels: Sequence[str],
    manifest: Manifest,
    units: Units | None = None,
) -> Predictions:
    """For inference: every label, and no truth."""
    return Predictions(**cases_of(manifest, units), **_outputs(prediction, readout, labels, labels, units))


def scored(
    prediction: ClassifierOutput,
    readout: Readout,
    labels: Sequence[str],
    manifest: Manifest,
    units: Units | None = None,
    **key: Any,
) -> Predictions:
    """For evaluation: those of the classifier's `labels` that `manifest` has. `key` names the result."""
    outputs = _outputs(prediction, readout, labels, manifest.labels, units)
    return Predictions(
        dataset=manifest.name,
        root=manifest.root,
        truth=_truth(manifest, outputs["classes"], units),
        groups={name: _shared(values, units, "mixed") for name, values in manifest.groups.items()},
        **cases_of(manifest, units),
        **outputs,
        **key,
    )


def held_out_result(held_out: Tensor, readout: Readout, training: Manifest, units: Units | None = None) -> Predictions:
    """From the calibrated out-of-fold logits of the `training` images, which have no uncertainty or novelty."""
    logits = readout.pool(held_out, units)
    calibration = readout.calibration_for(units.unit if units else "image")
    prediction = ClassifierOutput.of(logits.to(readout.learned.device), calibration)
    return scored(prediction, readout, training.labels, training, units)


def _class_labels(readout: Readout, labels: Sequence[str]) -> list[ClassLabel]:
    """Those with classes, given the names of the readout's outputs."""
    return [
        ClassLabel(
            split_name(labels[places[0]])[0], tuple(labels[place] for place in places), isinstance(kind, Ordinal)
        )
        for kind, places in readout.kinds.with_classes()
    ]


def label_of_each(readout: Readout, labels: Sequence[str]) -> list[str]:
    """For each of the readout's outputs, the label that it belongs to."""
    owners = {output: label.name for label in _class_labels(readout, labels) for output in label.outputs}
    return [owners.get(output, output) for output in labels]


def _truth(manifest: Manifest, classes: Sequence[ClassLabel], units: Units | None) -> np.ndarray:
    """A unit has the findings and the highest grade of its labelled images, and a class only if they agree.

    If one of them is of a class that the model does not know, the others do not stand in for it.
    """
    if units is None:
        return manifest.targets
    truth = units.targets(torch.tensor(manifest.targets)).numpy()
    for label in classes:
        columns = [manifest.labels.index(output) for output in label.outputs]
        found = truth[:, columns]
        if label.ordinal:
            found = found * (found[:, ::-1].cumsum(1)[:, ::-1] == 1)
        stated = manifest.classes[owner_of(manifest, label.outputs[0]) or label.name] != ""
        strange = np.bincount(units.numbers, stated & np.isnan(manifest.targets[:, columns[0]])) > 0
        truth[:, columns] = np.where(((found.sum(1) == 1) & ~strange)[:, None], found, np.nan)
    return truth


def cases_of(manifest: Manifest, units: Units | None = None) -> dict[str, Any]:
    """Who and what each prediction is for."""
    cases = {"images": manifest.images, "patients": manifest.patients, "knows_patients": manifest.knows_patients}
    if units is None:
        return cases | {"ids": manifest.ids}
    return cases | {
        "unit": units.unit,
        "images": _listed(manifest.images, units),
        "patients": manifest.patients[units.first_rows],
        "ids": {name: _listed(texts, units) for name, texts in manifest.ids.items()},
    }


def _listed(texts: np.ndarray, units: Units) -> np.ndarray:
    """For each unit, the different texts that its images have."""
    found: list[dict[str, None]] = [{} for _ in units.first_rows]
    for number, text in zip(units.numbers.tolist(), texts.tolist(), strict=True):
        found[number][text] = None
    return np.array([IMAGE_SEPARATOR.join(filter(None, each)) for each in found], object)


def _shared(values: np.ndarray, units: Units | None, otherwise: str) -> np.ndarray:
    """For each unit, the value that all its images have."""
    if units is None:
        return values
    first = values[units.first_rows]
    return np.where(np.bincount(units.numbers, values != first[units.numbers]) > 0, otherwise, first)


def _outputs(
    prediction: ClassifierOutput, readout: Readout, labels: Sequence[str], wanted: Sequence[str], units: Units | None
) -> dict[str, Any]:
    columns = [labels.index(label) for label in wanted]

    def where_learned(values: Tensor) -> np.ndarray:
        return values.where(readout.learned_outputs.cpu(), np.nan)[:, columns].numpy()

    outputs: dict[str, Any] = {
        name: where_learned(getattr(prediction, name))
        for name in ("logits", "total_uncertainty", "data_uncertainty", "model_uncertainty")
    }
    classes = tuple(label for label in _class_labels(readout, labels) if label.outputs[0] in wanted)
    thresholds = readout.calibration_for(units.unit if units else "image").threshold[columns].cpu().double().numpy()
    outputs |= {
        "labels": tuple(wanted),
        "classes": classes,
        "thresholds": np.where(readout.kinds.is_class[columns].numpy(), np.nan, expit(thresholds)),
        "abstained": prediction.reasons[:, columns],
        "calls": prediction.positive[:, columns].numpy(),
        "conformal_sets": prediction.conformal_sets[:, columns].numpy(),
    }
    if readout.novelty.limit.isfinite():
        outputs |= {"novelty": prediction.novelty.numpy(), "novel": prediction.novel.numpy()}
    return outputs
