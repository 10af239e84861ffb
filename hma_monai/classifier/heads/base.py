"""What every head is given, and what it gives back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ...core.settings import Settings
from ...data.splits import patient_folds
from ..kinds import LabelKinds

FEWEST_PATIENTS = 10
"""With fewer patients in either class, held-out scores are too noisy to tune or calibrate a label on."""


class HeadSettings(Settings):
    head: str = "linear"
    """What is fitted on the backbone: `linear`, `sgd`, `knn`, `sngp`, `heteroscedastic`, `sngp_heteroscedastic` or
    `fine_tune`. `knn` holds patients' features, so it can be evaluated but not stored."""
    folds: int = Field(5, ge=2)
    """Parts that the training patients are cut into, to tune and calibrate on. Fine-tuning holds one back."""
    penalty: PositiveFloat | None = None
    """The probe's λ in Σ loss + λ/2·|w|², on standardised features; by default cross-validated for each label."""
    epochs: PositiveInt = 10
    """Passes over the training images for `sgd`; for `fine_tune` the most, and by default 6."""
    batch_size: PositiveInt | None = None
    """Images per optimiser step, over all GPUs; by default 128 for `sgd` and 32 for `fine_tune`."""
    learning_rate: PositiveFloat | None = None
    """The peak rate; by default 0.001 × `batch_size` / 256 for `sgd`, and 0.0002 for `fine_tune`."""


@dataclass(frozen=True)
class Examples:
    """The labelled training images, and their division into folds of whole patients."""

    targets: Tensor
    """(images, labels): 0, 1, or NaN for unknown."""
    patients: np.ndarray
    fold_count: int = 5
    seed: int = 0
    label_kinds: LabelKinds | None = None
    """To a head, each binary problem of a label with classes is a label. By default all labels are binary."""

    @property
    def kinds(self) -> LabelKinds:
        return LabelKinds.of(self.label_kinds or self.targets.shape[1])

    @cached_property
    def _patient_numbers(self) -> np.ndarray:
        return np.unique(self.patients, return_inverse=True)[1]

    def count_patients(self, rows: Tensor | None = None) -> int:
        """Among all images, or among those where the mask `rows` is true."""
        return len(np.unique(self._patient_numbers if rows is None else self._patient_numbers[rows.cpu().numpy()]))

    @cached_property
    def folds(self) -> Tensor:
        """(images,): the fold in which each image is held out."""
        return torch.as_tensor(patient_folds(self.patients, self.fold_count, self.seed), device=self.targets.device)

    @cached_property
    def enough(self) -> Tensor:
        """(labels,): whether a label has enough patients of both classes to be cross-validated.

        The problems of one label go together, since its probabilities need them all.
        """
        return self.kinds.for_problems(self.patients_in_rarer_class >= FEWEST_PATIENTS)

    @property
    def patients_in_rarer_class(self) -> Tensor:
        """(labels,)."""
        fewest = [min(self.count_patients(column == truth) for truth in (0, 1)) for column in self.targets.T]
        return torch.tensor(fewest, device=self.targets.device)

    def held_out_rows(self) -> Iterator[tuple[int, Tensor]]:
        """Each fold's number and its mask of rows; nothing if no label can be cross-validated."""
        if self.enough.any():
            for fold in self.folds.unique().tolist():
                yield fold, self.folds == fold

    def out_of_fold(self, predict: Callable[[int, Tensor], Tensor]) -> Tensor:
        """(images, labels): `predict(fold, rows)` for each fold. NaN for the labels with too few patients."""
        logits = torch.full_like(self.targets, torch.nan)
        for fold, rows in self.held_out_rows():
            logits[rows] = predict(fold, rows)
        return logits.where(self.enough, torch.nan)

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)


class Head(nn.Module):
    """Built from its two sizes alone, so that a state dict restores it."""

    def __init__(self, width: int, labels: int) -> None:
        super().__init__()

    def fit(self, features: Tensor, examples: Examples, settings: HeadSettings) -> Tensor:
        """Learn from all examples. Return (images, labels) logits, each from a head that never saw that patient."""
        raise NotImplementedError

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """(images, width) to logits, and their variance over the heads that would fit as well: (images, labels)."""
        raise NotImplementedError


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Element by element, in nats; 0 where the target is NaN."""
    return F.binary_cross_entropy_with_logits(logits, targets.nan_to_num(), reduction="none") * targets.isfinite()


def blank_linear(width: int, outputs: int) -> nn.Linear:
    """A layer of zeros that is filled by fitting, and whose making draws nothing from torch's global generator."""
    layer = nn.Linear(width, outputs, device="meta")  # `skip_init` would import sympy, which takes half a second
    layer.weight, layer.bias = nn.Parameter(torch.zeros(outputs, width)), nn.Parameter(torch.zeros(outputs))
    return layer.requires_grad_(False)
