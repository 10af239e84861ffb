"""How like real features the synthetic ones are. This looks at the fitted method, and changes nothing in it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..classifier.readout import side_by_side
from ..data.splits import patient_folds
from ..metrics.bootstrap import bootstrap
from ..metrics.estimates import interval_columns
from ..metrics.predictions import Predictions
from ..metrics.settings import MetricSettings
from .optimising import cosines
from .text import NO_FINDING, from_extra
from .trial import Sample, Trial

_MOST_POINTS, _FEWEST_POINTS, _FOLDS, _TREES = 500, 10, 3, 40
_EXAMPLES, _NEAREST = 20, 3


@dataclass(frozen=True, eq=False)
class Cloud:
    """Points of the method's subspace, each with its labels and the patient whom it shows or borrows from."""

    points: Tensor
    labels: tuple[str, ...]
    members: np.ndarray
    """bool (points, labels)."""
    patients: np.ndarray

    @classmethod
    def real(cls, trial: Trial, sample: Sample) -> "Cloud":
        positive, points = sample.manifest.targets == 1, trial.learner.subspace(side_by_side(sample.features))
        members = np.column_stack([positive, ~positive.any(1)])
        return cls(points, (*sample.manifest.labels, NO_FINDING), members, sample.manifest.patients)

    @classmethod
    def synthetic(cls, trial: Trial) -> "Cloud":
        points, members, donors = trial.unseen_head.synthetic
        patients = trial.training.manifest.patients[donors.numpy()]
        return cls(points, (*trial.learner.classes, *trial.unseen), members.numpy() == 1, patients)

    def has(self, labels: Sequence[str]) -> np.ndarray:
        return self.members @ np.isin(self.labels, labels)

    def select(self, rows: np.ndarray) -> "Cloud":
        return Cloud(self.points[rows], self.labels, self.members[rows], self.patients[rows])

    def names(self, row: int) -> str:
        return "|".join(np.array(self.labels)[self.members[row]])


def realism_table(trial: Trial, test: Sample, settings: MetricSettings) -> pd.DataFrame:
    """How well a random forest tells two kinds of features apart, on held-out patients. At AUROC 0.5 it cannot."""
    training, real, synthetic = Cloud.real(trial, trial.training), Cloud.real(trial, test), Cloud.synthetic(trial)
    is_unseen = synthetic.has(trial.unseen)
    pairs = {
        ("synthetic, seen labels", "real training images"): (synthetic.select(~is_unseen), training),
        ("synthetic, unseen labels", "real test images, unseen labels"): (
            synthetic.select(is_unseen),
            real.select(real.has(trial.unseen)),
        ),
        ("real training images", "real test images, seen labels"): (training, real.select(~real.has(trial.unseen))),
    }
    rows = []
    for (first, second), clouds in pairs.items():
        if (result := _tell_apart(*clouds, trial.seed)) is not None:
            estimate = bootstrap(result, ["auroc"], settings)["auroc"]["first"]
            rows.append({"features": first, "against": second, **interval_columns(estimate), "n": len(result.images)})
    return pd.DataFrame(rows)


def nearest_images(trial: Trial, sample: Sample) -> pd.DataFrame:
    """For some synthetic features of each unseen label, the real images of other patients that are most like them."""
    real, synthetic, rows = Cloud.real(trial, sample), Cloud.synthetic(trial), []
    for label in trial.unseen:
        examples = synthetic.select(np.flatnonzero(synthetic.has([label]))[:_EXAMPLES])
        for number, likeness in enumerate(cosines(examples.points, real.points).numpy()):
            others = np.flatnonzero(real.patients != examples.patients[number])
            rows += [
                {
                    "label": label,
                    "example": number,
                    "synthetic_labels": examples.names(number),
                    "cosine": likeness[row],
                    "image": sample.manifest.images[row],
                    "real_labels": real.names(row),
                }
                for row in others[np.argsort(-likeness[others])[:_NEAREST]]
            ]
    return pd.DataFrame(rows)


def _tell_apart(first: Cloud, second: Cloud, seed: int) -> Predictions | None:
    """The forest's out-of-fold scores; None if there are too few patients."""
    if np.isin(first.patients, second.patients).any():  # a synthetic image is nearly its donor: part them
        half = patient_folds(np.concatenate([first.patients, second.patients]), 2, seed + 1) == 0
        first, second = first.select(half[: len(first.points)]), second.select(~half[len(first.points) :])
    if min(len(set(cloud.patients)) for cloud in (first, second)) < _FEWEST_POINTS:
        return None
    count, rng = min(len(first.points), len(second.points), _MOST_POINTS), np.random.default_rng(seed)
    clouds = [cloud.select(rng.permutation(len(cloud.points))[:count]) for cloud in (first, second)]
    points, truth = torch.cat([cloud.points for cloud in clouds]).numpy(), np.repeat([1.0, 0.0], count)
    folds = np.concatenate([patient_folds(cloud.patients, _FOLDS, seed) for cloud in clouds])
    forest = from_extra("sklearn.ensemble").RandomForestClassifier(_TREES, random_state=seed)
    selection = from_extra("sklearn.model_selection")
    scores = selection.cross_val_predict(
        forest, points, truth, cv=selection.PredefinedSplit(folds), method="predict_proba"
    )
    patients = np.concatenate([cloud.patients for cloud in clouds])
    return Predictions(labels=("first",), images=patients, logits=scores[:, 1:], truth=truth[:, None])
