"""What a classifier says of some cases, and where it abstains."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .calibration import Calibration

NOVEL = "unlike the training images"
NOT_ADAPTED = "this label was not adapted to such images"
OTHER_VIEW = "lateral view"
_REASONS = ("", NOVEL, NOT_ADAPTED, OTHER_VIEW)


class ClassifierOutput(NamedTuple):
    """Each is (cases, outputs), but for `conformal_sets` (cases, outputs, 2) and `novelty` (cases,)."""

    logits: Tensor
    """Calibrated."""
    positive: Tensor
    """Whether the operating threshold is reached; of a label's classes, which one is called. False if `abstained`."""
    conformal_sets: Tensor
    total_uncertainty: Tensor
    data_uncertainty: Tensor
    model_uncertainty: Tensor
    novelty: Tensor
    reason_codes: Tensor

    @classmethod
    def of(
        cls, logits: Tensor, calibration: Calibration, uncertainty: Tensor | None = None, novelty: Tensor | None = None
    ) -> Self:
        """The decisions for calibrated `logits`, on the CPU. `uncertainty` is (3, cases, outputs)."""
        uncertainty = logits.new_full((3, *logits.shape), torch.nan) if uncertainty is None else uncertainty
        novelty = logits.new_full((len(logits),), torch.nan) if novelty is None else novelty
        parts = logits, *calibration.decide(logits), *uncertainty, novelty, torch.zeros_like(logits, dtype=torch.long)
        output = cls(*(part.cpu() for part in parts))
        return output.abstaining(output.novel[:, None], NOVEL)

    @property
    def probabilities(self) -> Tensor:
        return self.logits.sigmoid()

    @property
    def novel(self) -> Tensor:
        """Whether the image is unlike the training images."""
        return self.novelty > 1

    @property
    def abstained(self) -> Tensor:
        """Where there is no decision. A `positive` of False then does not mean "negative"."""
        return self.reason_codes > 0

    @property
    def reasons(self) -> np.ndarray:
        """Why there is none, in a few words; "" where there is one."""
        return np.array(_REASONS, object)[self.reason_codes.numpy()]

    def abstaining(self, where: Tensor, reason: str) -> Self:
        """Nothing is called and no answer is ruled out `where`: (cases, outputs or 1). The probabilities stay."""
        return self._replace(
            positive=self.positive & ~where,
            conformal_sets=self.conformal_sets | where[..., None],
            reason_codes=self.reason_codes.masked_fill(where, _REASONS.index(reason)),
        )
