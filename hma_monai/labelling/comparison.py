"""Whether retraining beats the previous model, judged on the answers that it has not learned from."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import t as student
from torch import Tensor

from ..classifier.heads.base import cross_entropy
from ..data.splits import patient_folds
from ..reporting.wording import counted, number
from .questions import Question

FOLDS = 5
_FEWEST_PATIENTS = 5
_SAME = 5e-4
"""A smaller change of the NLL does not show in three decimals."""
_WORDS = {
    "better": "better than the previous model",
    "worse": "worse than the previous model",
    "maybe better": "better than the previous model, but that may be chance",
    "maybe worse": "worse than the previous model, but that may be chance",
    "same": "the same as the previous model",
}


def held_out_logits(
    fit_and_score: Callable[[np.ndarray], Tensor], is_new: np.ndarray, patients: np.ndarray, seed: int
) -> Tensor:
    """The logits of the new images, each from a fit without the new images of its patient.

    `fit_and_score` gets a mask of the images to leave out, and returns their logits.
    """
    folds = np.full(len(is_new), -1)
    folds[is_new] = patient_folds(patients[is_new], FOLDS, seed)
    parts = [fit_and_score(folds == fold) for fold in np.unique(folds[is_new])]
    return torch.cat(parts)[np.argsort(np.argsort(folds[is_new], kind="stable"))]


def losses(questions: Sequence[Question], logits: Tensor, targets: np.ndarray) -> np.ndarray:
    """(images, questions): −ln of the probability of the answer that was given, or NaN."""
    each = cross_entropy(logits, torch.from_numpy(targets)).numpy()
    columns = [
        (each * targets)[:, question.outputs].sum(1) if question.classes else each[:, question.outputs[0]]
        for question in questions
    ]
    return np.where(np.isnan(targets[:, [question.outputs[0] for question in questions]]), np.nan, np.stack(columns, 1))


def verdict(before: np.ndarray, after: np.ndarray, patients: np.ndarray) -> str:
    """From each image's loss. A change is clear if it passes a two-sided t-test at 5%, with patients as clusters."""
    known = np.isfinite(before)
    if not known.any():
        return "not compared"
    gains = (before - after)[known]
    if abs(gain := float(gains.mean())) < _SAME:
        return "same"
    residuals = pd.Series(gains - gain).groupby(patients[known]).sum().to_numpy()
    count, is_clear = len(residuals), False
    if count >= _FEWEST_PATIENTS:
        error = np.sqrt((residuals**2).sum() * count / (count - 1)) / len(gains)
        is_clear = abs(gain) > student.ppf(0.975, count - 1) * error
    return ("" if is_clear else "maybe ") + ("better" if gain > 0 else "worse")


def described(before: np.ndarray, after: np.ndarray, patients: np.ndarray) -> dict[str, Any]:
    """One label's verdict as JSON, with a sentence."""
    found, count = verdict(before, after, patients), int(np.isfinite(before).sum())
    old, new = (number(np.nanmean(each) if count else np.nan) for each in (before, after))
    text = "no new answers to compare on"
    if count:
        figures = f" (error {new} against its {old}, as NLL on {counted(count, 'new image')})"
        text = _WORDS[found] + figures * (found != "same")
    return {"verdict": found, "text": text, "nll_before": old, "nll_after": new}
