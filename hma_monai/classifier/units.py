"""One prediction for all the images of a study or of a patient."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ..core.errors import InputError
from ..core.settings import Settings
from ..data.manifest import Manifest
from ..metrics.predictions import Unit
from .calibration import Calibration, CalibrationSettings
from .heads.base import cross_entropy
from .kinds import LabelKinds

MAX_SHARES = (1.0, 0.5, 0.0)
"""The maximum suits a finding that one eye alone may show, and the mean one that every view shows."""


class UnitSettings(Settings):
    unit: Unit | None = None
    """What one prediction, threshold and metric stands for: `image`, `study` or `patient`. By default the image; the
    patient where labels hold for patients; and for a trained model, the unit that it was trained with."""


@dataclass(frozen=True, eq=False)
class Units:
    """The study or patient of each image. They are numbered in the order of their first images."""

    unit: Unit
    ids: np.ndarray

    @classmethod
    def of(cls, manifest: Manifest, unit: Unit) -> Self | None:
        """None where each image stands for itself."""
        if unit == "image":
            return None
        if (ids := _known_units(manifest).get(unit)) is None and len(manifest) > 1:
            raise InputError(
                f"The unit is the {unit}, but not every image of {manifest.root} has a known {unit}. Give its table a "
                f"`{unit}` column, name that column with `columns`, or add --unit image."
            )
        return cls(unit, manifest.images if ids is None else ids)

    @cached_property
    def numbers(self) -> np.ndarray:
        return pd.factorize(self.ids)[0]

    @cached_property
    def first_rows(self) -> np.ndarray:
        return np.unique(self.numbers, return_index=True)[1]

    def reduce(self, values: Tensor, how: str) -> Tensor:
        """(images, …) to (units, …), by "mean" or "amax"."""
        index = torch.as_tensor(self.numbers, device=values.device).view(-1, *[1] * (values.ndim - 1))
        empty = values.new_zeros(len(self.first_rows), *values.shape[1:])
        return empty.scatter_reduce(0, index.expand_as(values), values, how, include_self=False)

    def targets(self, targets: Tensor) -> Tensor:
        """A unit is positive for a problem if any of its labelled images is: so it has their highest grade."""
        highest = self.reduce(targets.nan_to_num(-1), "amax")
        return highest.where(highest >= 0, torch.nan)


def _known_units(manifest: Manifest) -> dict[Unit, np.ndarray]:
    """The ids of those units that every image has."""
    ids: dict[Unit, np.ndarray] = {"study": manifest.studies}
    ids |= {"patient": manifest.patients} if manifest.knows_patients else {}
    return {unit: values for unit, values in ids.items() if (values != "").all()}


def units_to_calibrate(manifest: Manifest, unit: Unit) -> list[Units]:
    """`unit`, and each other that has several images, which a stored model then offers too."""
    known = _known_units(manifest).items()
    return [Units(name, ids) for name, ids in known if name == unit or len(np.unique(ids)) < len(ids)]


class UnitPooling(nn.Module):
    """Pools the images' calibrated logits, between their mean and their maximum, and calibrates the result anew."""

    max_share: Tensor

    def __init__(self, kinds: LabelKinds) -> None:
        super().__init__()
        self.kinds, self.calibration = kinds, Calibration(kinds)
        self.register_buffer("max_share", torch.full((kinds.problems,), MAX_SHARES[0]))

    def fit(
        self,
        held_out: Tensor,
        targets: Tensor,
        units: Units,
        settings: CalibrationSettings,
        inherited: Tensor | float = 0.0,
        frozen: Tensor | None = None,
    ) -> None:
        """From the images' held-out logits and targets for the problems. Each takes the share with the lowest NLL.

        As in `Calibration.fit`, a problem with no target stays as it is, and a `frozen` one keeps its probabilities.
        """
        targets = self.kinds.problem_targets(self.kinds.output_targets(units.targets(targets)))
        known, losses = targets.isfinite().any(0), []
        if frozen is not None:
            known &= ~frozen
        for share in MAX_SHARES:
            trial = deepcopy(self)
            trial.max_share[known] = share
            trial.calibration.fit(trial._pool(held_out, units), targets, settings, inherited)
            losses.append(cross_entropy(trial(held_out, units), targets).nansum(0))
        self.max_share[known] = held_out.new_tensor(MAX_SHARES)[torch.stack(losses).argmin(0)][known]
        self.calibration.fit(self._pool(held_out, units), targets, settings, inherited, frozen)

    def forward(self, logits: Tensor, units: Units) -> Tensor:
        """(images, …, problems) to (units, …, problems)."""
        return self.calibration(self._pool(logits, units))

    def _pool(self, logits: Tensor, units: Units) -> Tensor:
        return units.reduce(logits, "mean").lerp(units.reduce(logits, "amax"), self.max_share)
