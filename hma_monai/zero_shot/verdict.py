"""Whether a finding's text was worth anything. Beating guessing does not show that; beating the controls does."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..metrics.estimates import FEW_CASES, rows_of
from ..reporting.page import Statement, Status
from ..reporting.wording import joined, with_interval
from .baselines import CEILING, OURS, PEER
from .scoring import UNSEEN

_CONCLUSIONS = {
    Status.FAILS: "Zero-shot scores are of no shown use for {}: that takes beating both guessing and a control.",
    Status.WEAK: "For {} the zero-shot scores beat only some of the controls.",
    Status.UNCLEAR: "For {} the test images are too few to tell.",
    Status.HOLDS: "For {} the zero-shot scores beat guessing and every control.",
}
UNTESTED = "untested"
_SHORT = {Status.FAILS: "beats no control", Status.WEAK: "beats some controls", Status.HOLDS: "beats every control"}


def label_verdicts(comparison: pd.DataFrame, unseen: Sequence[str]) -> dict[str, str]:
    """Each finding's outcome in a few words. A lead counts only if the score also beats guessing."""
    return {label: _SHORT.get(finding_statement(comparison, label).status, UNTESTED) for label in unseen}


def verdict(comparison: pd.DataFrame, unseen: Sequence[str]) -> str:
    """For the terminal and the model card: the conclusion, the mean behind it, and what is untested."""
    untested = [label for label in unseen if np.isnan(_aurocs(comparison, label).loc[OURS, "value"])]
    tested = [label for label in unseen if label not in untested]
    sentences = [conclusion(comparison, tested).text, f"On average: {standing(comparison, UNSEEN)}"] if tested else []
    return " ".join([*sentences, no_evidence(untested)] if untested else sentences)


def no_evidence(labels: Sequence[str]) -> str:
    return (
        f"Nothing shows whether the scores for {', '.join(labels)} are of any use: that takes positive and negative "
        "test images. The zero-shot bundle's `evaluate` with `--rotate true` tries the method on the seen labels."
    )


def conclusion(comparison: pd.DataFrame, unseen: Sequence[str]) -> Statement:
    """The findings by their outcome, the worst first."""
    outcomes = {label: finding_statement(comparison, label).status for label in unseen}
    groups = {status: [label for label in unseen if outcomes[label] == status] for status in Status}
    text = " ".join(_CONCLUSIONS[status].format(joined(labels)) for status, labels in groups.items() if labels)
    worst = next(status for status, labels in groups.items() if labels)
    return Statement(worst, text)


def finding_statement(comparison: pd.DataFrame, label: str) -> Statement:
    rows = _aurocs(comparison, label)
    ours, controls = rows.loc[OURS], rows.drop([OURS, PEER], errors="ignore")
    if np.isnan(ours["value"]):
        return Statement(Status.UNCLEAR, no_evidence([label]))
    ahead, text = controls["lead_low"] > 0, standing(comparison, label)
    if ours["n_rarest"] < FEW_CASES:
        return Statement(Status.UNCLEAR, f"A class has fewer than {FEW_CASES} test images. {text}")
    if not (ahead.any() and ours["ci_low"] > 0.5):
        return Statement(Status.FAILS, text)
    return Statement(Status.HOLDS if ahead.all() else Status.WEAK, text)


def standing(comparison: pd.DataFrame, label: str) -> str:
    """Whom the method beats in the AUROC of `label`, by paired 95% intervals."""
    rows = _aurocs(comparison, label)
    ours, others = rows.loc[OURS], rows.drop(OURS)
    ahead, behind = others["lead_low"] > 0, others["lead_high"] < 0
    kinds = {"Ahead of": ahead, "Not distinguishable from": ~ahead & ~behind, "Behind": behind}
    named = pd.Series([f"{method} ({value:.3f})" for method, value in others["value"].items()], others.index)
    sentences = [f"{kind}: {', '.join(named[found])}." for kind, found in kinds.items() if found.any()]
    beats_a_control = ahead.drop(PEER, errors="ignore").any()
    if ours["ci_low"] > 0.5:
        relation = "is above 0.5" if beats_a_control else "beats no control"
    else:
        relation = f"is {'worse than' if ours['ci_high'] < 0.5 else 'compatible with'} guessing"
        relation += "" if beats_a_control else " and beats no control"
    return " ".join([f"Zero-shot AUROC is {with_interval(dict(ours))}, which {relation}.", *sentences])


def _aurocs(comparison: pd.DataFrame, label: str) -> pd.DataFrame:
    """By method, of those that do without the unseen labels."""
    return rows_of(comparison, label=label, metric="auroc").set_index("method").drop(CEILING, errors="ignore")
