"""What an adaptation changed, and how far its few labels can be trusted."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import betaincinv, ndtri
from torch import Tensor

from ..classifier.adaptation import FEWEST_PATIENTS, Adapted
from ..classifier.results import label_of_each
from ..data.manifest import Manifest
from ..metrics.bootstrap import TAIL
from ..metrics.comparison import comparison_table
from ..metrics.estimates import MEAN, Scoring, by_test_set, rows_of
from ..metrics.predictions import Predictions
from ..metrics.scores import METRICS
from .metric_grids import metric_table
from .page import Block, Cell, Notes, Section
from .wording import counted, joined, number, result_name

BEFORE, AFTER = "before", "after"
SETTLED_WITHIN = 0.05
OUTCOMES = ("Not adapted", "An update did clearly worse")
"""How the `outcome_notes` begin."""
_SHOWN = ("auroc", "qwk", "ece", "nll", "sensitivity", "specificity", "abstained")
_READING = (
    "“Before” is the model as it came. “After” is cross-validated: the whole adaptation was done again without each "
    "fold's patients, and scored on them. The new bundle is then fitted on all of them. All other sections describe "
    "“after”; adaptation.csv has every metric with its paired difference."
)


def adaptation_table(before: Sequence[Predictions], after: Sequence[Predictions], scoring: Scoring) -> pd.DataFrame:
    """`adaptation.csv`."""
    table = comparison_table({BEFORE: before, AFTER: after}, scoring)
    return table.rename(columns={"backbone": "model"}).drop(columns="baseline")


def adaptation_section(table: pd.DataFrame, advice: Sequence[str], unit: str) -> Section:
    blocks: list[Block] = [_READING]
    for key, rows in by_test_set(_shown(table)):
        lines = [(Cell(str(label), str(model)), scores) for (label, model), scores in _by_label_and_model(rows).items()]
        blocks.append(metric_table("Label", lines, result_name(key), unit=unit))
    return Section("Before and after", [*blocks, Notes(list(advice))])


def before_and_after(table: pd.DataFrame) -> str:
    """The same for the terminal."""
    lines = {
        f"{result_name(key)}: {label}, {model}": {
            METRICS[row["metric"]].title: number(row["value"]) for row in scores.to_dict("records")
        }
        for key, rows in by_test_set(_shown(table))
        for (label, model), scores in _by_label_and_model(rows).items()
    }
    return pd.DataFrame.from_dict(lines, orient="index").to_string(na_rep="")


def _shown(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["metric"].isin(_SHOWN) & (table["label"] != MEAN)]


def _by_label_and_model(rows: pd.DataFrame) -> dict[tuple[str, str], pd.DataFrame]:
    return {
        (label, model): rows_of(rows, label=label, model=model)
        for label in rows["label"].unique()
        for model in (BEFORE, AFTER)
    }


def outcome_notes(result: Adapted, labels: Sequence[str]) -> list[str]:
    """For the new bundle's users: the labels that were left as they were."""
    readout, notes = result.readout, []
    names = np.array(label_of_each(readout, labels))

    def named(problems: Tensor) -> str:
        return joined(list(dict.fromkeys(names[readout.kinds.for_outputs(problems).numpy()].tolist())))

    if left := named(~result.adapted):
        notes.append(
            f"{OUTCOMES[0]}, for want of {FEWEST_PATIENTS} labelled patients in each class: {left}. There, "
            "probabilities, thresholds and sets are the earlier site's, and only images like its own get a decision."
        )
    if rejected := named(result.rejected):
        notes.append(f"{OUTCOMES[1]} on held-out patients, so only thresholds and sets are new for: {rejected}.")
    return notes


def threshold_advice(result: Adapted, labels: Sequence[str], labelled: Manifest, sensitivity: float) -> list[str]:
    """For each new threshold: what its true sensitivity may be, and how many labels would settle it."""
    kinds, advice = result.readout.kinds, []
    classes = {place for _, places in kinds.with_classes() for place in places}
    needed = positives_to_settle(sensitivity)
    for output in sorted(set(np.flatnonzero(kinds.for_outputs(result.adapted)).tolist()) - classes):
        truth = labelled.targets[:, labelled.labels.index(labels[output])]
        positives, known = (len(np.unique(labelled.patients[rows])) for rows in (truth == 1, np.isfinite(truth)))
        low, high = sensitivity_range(positives, sensitivity)
        who = "patient" if labelled.knows_patients else "image"
        more = math.ceil((needed - positives) * known / positives)
        advice.append(
            f"{labels[output]}: the threshold rests on {counted(positives, f'positive {who}')}, so its true "
            f"sensitivity may be anywhere from {low:.2f} to {high:.2f}. "
            + (
                f"About {counted(more, f'more {who}')}, labelled at random, would settle it to ±{SETTLED_WITHIN:g}."
                if more > 0
                else f"That is settled to ±{SETTLED_WITHIN:g}."
            )
        )
    return advice


def sensitivity_range(positives: int, target: float) -> tuple[float, float]:
    """A 95% interval. Whatever the scores, the share above the k-th lowest of n is Beta(n + 1 − k, k)."""
    rank = np.clip((1 - target) * (positives + 1), 1, positives)
    low, high = betaincinv(positives + 1 - rank, rank, [TAIL, 1 - TAIL])
    return float(low), float(high)


def positives_to_settle(target: float) -> int:
    """For which that interval is `SETTLED_WITHIN` to either side, and the target can be reached at all."""
    return math.ceil(max(target * (1 - target) * (ndtri(TAIL) / SETTLED_WITHIN) ** 2, target / (1 - target)))
