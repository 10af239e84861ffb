"""What a model said about one set of images: the input of every table, figure and report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from scipy.special import expit

from .cases import Cases
from .classes import ClassCases

Setting = Literal["id", "ood", "semi_supervised", "transfer"]
Unit = Literal["image", "study", "patient"]
IMAGE_SEPARATOR = " | "
_PER_IMAGE = ("images", "patients", "folds", "novelty", "novel")
_TEXTS = ("ids", "groups")
_PER_LABEL = ("logits", "truth", "calls", "abstained", "total_uncertainty", "data_uncertainty", "model_uncertainty")


class ClassLabel(NamedTuple):
    """A label with classes. Each class has a column, as if it were a binary label against the rest."""

    name: str
    outputs: tuple[str, ...]
    """Its columns, such as "grade=0"."""
    ordinal: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class Predictions:
    """N cases and L labels or classes, as NumPy arrays. Inference needs only `labels`, `images` and `logits`."""

    labels: tuple[str, ...]
    images: np.ndarray
    """(N,): the ids that the user knows. A study or patient has those of all its images, with `IMAGE_SEPARATOR`."""
    logits: np.ndarray
    """(N, L), calibrated. A label that could not be fitted is NaN throughout, and is reported as undefined."""

    classes: tuple[ClassLabel, ...] = ()
    unit: Unit = "image"
    """What a case is."""
    setting: Setting = "id"
    dataset: str = ""
    """The folder's name."""
    root: Path | None = None
    """The folder that `images` are in. Without it, the mistakes are not shown."""
    heat_mappers: tuple[Callable[..., np.ndarray], ...] = ()
    """For the page of mistakes: the `heat_maps` of the model, or of each fold's."""
    label_fraction: float = 1.0
    """The share of the training labels that the head was fitted on."""
    repeat: int = 0
    """Results that differ only in this are repeats, over the same images: their metrics are averaged."""
    patients: np.ndarray | None = None
    """(N,). Without them, each image counts as a patient."""
    knows_patients: bool = True
    """If not, `patients` only says which images are resampled together, and is neither counted nor shown."""
    ids: Mapping[str, np.ndarray] = field(default_factory=dict)
    """(N,) texts to show for "patient", "study" and "accession"; "" where unknown. A unit has all of its images'."""
    folds: np.ndarray | None = None
    """(N,): under cross-validation, the fold in which each case was tested."""
    truth: np.ndarray | None = None
    """(N, L): 0, 1, or NaN where it is ignored."""
    groups: Mapping[str, np.ndarray] = field(default_factory=dict)
    """(N,) texts for each of sex, age and so on; "unknown" where there is none."""

    thresholds: np.ndarray | None = None
    """(L,): the probability from which a case is called positive; NaN for a class. Of several folds, the median."""
    fold_thresholds: np.ndarray | None = None
    """(folds, L)."""
    calls: np.ndarray | None = None
    """bool (N, L): whether the label is called positive, or the class is the one called. By default, by threshold."""
    conformal_sets: np.ndarray | None = None
    """bool (N, L, 2): whether the set holds "negative" and "positive"."""
    total_uncertainty: np.ndarray | None = None
    """(N, L), in nats: the entropy of the mean probability."""
    data_uncertainty: np.ndarray | None = None
    """(N, L): the mean entropy of the samples."""
    model_uncertainty: np.ndarray | None = None
    """(N, L): total minus data."""
    novelty: np.ndarray | None = None
    """(N,): higher for images less like the training data."""
    novel: np.ndarray | None = None
    """bool (N,): whether the image is flagged as unlike the training data."""
    abstained: np.ndarray | None = None
    """(N, L): why a case gets no decision, or "" if it gets one. Its `calls` then mean nothing."""

    def __post_init__(self) -> None:
        images, labels = len(self.images), len(self.labels)
        shapes = dict.fromkeys(_PER_IMAGE, (images,)) | dict.fromkeys(_PER_LABEL, (images, labels))
        for name, shape in (shapes | {"thresholds": (labels,), "conformal_sets": (images, labels, 2)}).items():
            if (array := getattr(self, name)) is not None and array.shape != shape:
                raise ValueError(f"Predictions.{name} is {array.shape}, not {shape}.")

    @property
    def key(self) -> dict[str, Any]:
        """The columns that name this result, and that its repeats share."""
        return {"setting": self.setting, "dataset": self.dataset, "label_fraction": self.label_fraction}

    @property
    def probabilities(self) -> np.ndarray:
        return expit(self.logits.astype(np.float64))

    @cached_property
    def called(self) -> np.ndarray:
        if self.calls is not None:
            return self.calls
        return self.probabilities >= (0.5 if self.thresholds is None else self.thresholds)

    @property
    def abstains(self) -> np.ndarray:
        """bool (N, L)."""
        return np.zeros(self.logits.shape, bool) if self.abstained is None else self.abstained != ""

    @cached_property
    def decided(self) -> Self:
        """For scoring the calls: without the truth of the cases that got none."""
        if self.truth is None or not self.abstains.any():
            return self
        return replace(self, truth=np.where(self.abstains, np.nan, self.truth))

    @property
    def label_columns(self) -> dict[str, list[int]]:
        """The labels as `metrics.csv` names them, each with its column or those of its classes."""
        owners = {output: label.name for label in self.classes for output in label.outputs}
        columns: dict[str, list[int]] = {}
        for column, name in enumerate(self.labels):
            columns.setdefault(owners.get(name, name), []).append(column)
        return columns

    def images_of(self, row: int) -> list[str]:
        return [self.images[row]] if self.unit == "image" else self.images[row].split(IMAGE_SEPARATOR)

    def class_sizes(self, label: str) -> np.ndarray:
        """The cases of each class; for a binary label, the negative and the positive ones."""
        assert self.truth is not None
        truth = self.truth[:, self.label_columns[label]]
        return (truth == 1).sum(0) if self.class_label(label) else (truth == [0, 1]).sum(0)

    def class_label(self, name: str) -> ClassLabel | None:
        return next((label for label in self.classes if label.name == name), None)

    @property
    def patient_ids(self) -> np.ndarray:
        return self.images if self.patients is None else self.patients

    @cached_property
    def patient_numbers(self) -> np.ndarray:
        """(N,), from 0. They follow the ids' order, not the rows', so two runs on one test set agree on them."""
        return np.unique(self.patient_ids, return_inverse=True)[1]

    def cases(self, label: str) -> Cases:
        """One binary label's, or one class's, cases whose truth is known."""
        assert self.truth is not None
        index = self.labels.index(label)
        return Cases.of(
            self.logits[:, index],
            self.truth[:, index],
            self.patient_numbers,
            None if self.conformal_sets is None else self.conformal_sets[:, index],
            self.called[:, index],
            self.abstains[:, index],
        )

    def class_cases(self, label: str) -> ClassCases:
        """Those cases of a label with classes whose class is known."""
        assert self.truth is not None
        columns = self.label_columns[label]
        rows = np.flatnonzero(~np.isnan(self.logits[:, columns] + self.truth[:, columns]).any(1))
        cells = np.ix_(rows, np.array(columns))
        return ClassCases(
            logits=self.logits[cells].astype(np.float64),
            truth=self.truth[cells].argmax(1),
            called=(self.logits if self.calls is None else self.calls)[cells].argmax(1),
            patients=self.patient_numbers[rows],
            counts=np.ones((self.patient_numbers.max(initial=0) + 1, 1)),
            sets=None if self.conformal_sets is None else self.conformal_sets[..., 1][cells],
            abstains=self.abstains[rows, columns[0]],
        )

    def select(self, rows: np.ndarray) -> Self:
        """Only these images, given by row or as a mask."""
        arrays = {name: getattr(self, name) for name in (*_PER_IMAGE, *_PER_LABEL, "conformal_sets")}
        selected: dict[str, Any] = {name: array[rows] for name, array in arrays.items() if array is not None}
        selected |= {kind: {name: texts[rows] for name, texts in getattr(self, kind).items()} for kind in _TEXTS}
        return replace(self, **selected)


def pool_folds(parts: Sequence[Predictions]) -> Predictions:
    """The outer folds of a cross-validation as one result. Each case keeps the call and the set of its own fold."""
    joined: dict[str, Any] = {}
    for name in (*_PER_IMAGE, *_PER_LABEL, "conformal_sets"):
        arrays = [getattr(part, name) for part in parts]
        joined[name] = None if any(array is None for array in arrays) else np.concatenate(arrays)
    thresholds = np.array([part.thresholds for part in parts])
    joined["folds"] = np.repeat(np.arange(len(parts)), [len(part.images) for part in parts])
    for kind in _TEXTS:
        columns = [getattr(part, kind) for part in parts]
        joined[kind] = {name: np.concatenate([each[name] for each in columns]) for name in columns[0]}
    return replace(parts[0], thresholds=np.median(thresholds, 0), fold_thresholds=thresholds, **joined)


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """How the predictions were made. The report shows all of it, so it must name no image and no patient."""

    title: str
    """The page's heading, such as "Chest X-ray classification"."""
    facts: Mapping[str, str] = field(default_factory=dict)
    """Plain phrases, in order: {"Training data": "nih: 2,167 images of 1,400 patients", "Head": "linear probe"}."""
    weights: Mapping[str, str] = field(default_factory=dict)
    """Each network's SHA-256, by name."""
    notes: tuple[str, ...] = ()
    """Sentences that a reader must not miss, shown at the top: skipped calibration, skipped images, synthetic data."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The run's keys, from `model_dump()`. Of a path, the report shows only the last part."""
