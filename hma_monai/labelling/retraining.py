"""A round of retraining, and the record of all rounds."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..classifier.heads.base import Examples
from ..classifier.readout import Features, Readout
from ..classifier.updating import retrain
from ..core.files import fingerprint, read_json, write_json
from ..reporting.wording import counted
from .comparison import described, held_out_logits, losses, verdict
from .questions import Question

Json = dict[str, Any]


class Labelled(NamedTuple):
    features: Features
    targets: np.ndarray
    """(images, outputs)."""
    patients: np.ndarray

    def select(self, rows: np.ndarray) -> "Labelled":
        return Labelled([member[rows] for member in self.features], self.targets[rows], self.patients[rows])


def updated(shipped: Readout, labelled: Labelled, seed: int) -> Readout:
    """A copy of the shipped readout that has learned from `labelled`, on the CPU."""
    readout = deepcopy(shipped).cpu()
    if not len(labelled.targets):
        return readout
    targets = readout.kinds.problem_targets(torch.from_numpy(labelled.targets))
    examples = Examples(targets, labelled.patients, seed=seed, label_kinds=readout.kinds)
    return retrain(readout, labelled.features, examples).readout


def run_round(
    shipped: Readout, in_use: Readout, questions: Sequence[Question], labelled: Labelled, is_new: np.ndarray, seed: int
) -> tuple[Readout, Json]:
    """The retrained readout, and how it compares with the one in use. It is to be `served` unless clearly worse."""
    readout, new = updated(shipped, labelled, seed), labelled.select(is_new)
    before = after = np.empty((0, len(questions)))

    def fit_and_score(left_out: np.ndarray) -> Tensor:
        return _logits(updated(shipped, labelled.select(~left_out), seed), labelled.select(left_out))

    if is_new.any():
        before = losses(questions, _logits(in_use, new), new.targets)
        after = losses(questions, held_out_logits(fit_and_score, is_new, labelled.patients, seed), new.targets)
    moved = ((_logits(readout, labelled) - _logits(shipped, labelled)).abs() > 1e-4).any(0)
    rows = [
        {
            "label": question.name,
            **_counts(question, labelled.targets),
            "changed": bool(moved[[*question.outputs]].any()),
        }
        | described(before[:, column], after[:, column], new.patients)
        for column, question in enumerate(questions)
    ]
    served = verdict(np.nansum(before, 1), np.nansum(after, 1), new.patients) != "worse"
    outcome = "The new model is now in use." if served else "It did clearly worse, so the previous one stays."
    summary = f"Retrained on {counted(len(is_new), 'image')}, {is_new.sum():,} of them new. {outcome}"
    time = datetime.now(UTC).isoformat(timespec="seconds")
    return readout, {"time": time, "served": served, "summary": summary, "labels": rows}


@torch.no_grad()
def _logits(readout: Readout, labelled: Labelled) -> Tensor:
    return readout([member.to(readout.learned.device) for member in labelled.features]).cpu()


def _counts(question: Question, targets: np.ndarray) -> Json:
    own = targets[:, question.outputs]
    counts = {"images": int(np.isfinite(own[:, 0]).sum())}
    return (
        counts
        if question.classes
        else counts | {"positives": int((own == 1).sum()), "negatives": int((own == 0).sum())}
    )


class History:
    """One shipped model's rounds. It names pictures, and so lies outside the bundle."""

    def __init__(self, path: Path, has_model: bool) -> None:
        self.path = path
        kept = read_json(path) if path.exists() else {}
        if kept.get("learned") and not has_model:  # it was deleted, to go back to the shipped one
            kept = {}
        self.rounds: list[Json] = kept.get("rounds", [])
        self.learned: dict[str, str] = kept.get("learned", {})
        """By picture, a fingerprint of the targets that the model in use has learned."""
        self._tried: str = kept.get("tried", "")

    def has_tried(self, targets: Mapping[str, str]) -> bool:
        return fingerprint(targets) == self._tried

    def add(self, report: Json, targets: dict[str, str]) -> None:
        self.rounds, self._tried = [*self.rounds, report], fingerprint(targets)
        if report["served"]:
            self.learned = targets
        write_json(self.path, {"rounds": self.rounds, "learned": self.learned, "tried": self._tried})
