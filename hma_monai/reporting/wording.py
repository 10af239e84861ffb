"""How results and numbers are named for a reader, alike on the page, in figures and in the terminal."""

from collections.abc import Mapping
from typing import Any

import numpy as np

MAIN_METRICS = ("auroc", "ece", "nll")
"""Those shown where there is no room for all."""
UNDEFINED = "undefined"
FEW_CASES = 10
"""Below this many images, a share is mostly noise and is marked as such."""


def result_name(key: Mapping[str, Any]) -> str:
    """From `setting`, `dataset` and `label_fraction`, such as "nih, 10% of training labels"."""
    kind = {"id": "in distribution", "ood": "out of distribution", "transfer": "transfer"}.get(key["setting"])
    fraction = None if key["label_fraction"] == 1 and kind else f"{percent(key['label_fraction'])} of training labels"
    return ", ".join(filter(None, [key["dataset"], kind, fraction]))


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def number(value: float) -> str:
    return UNDEFINED if np.isnan(value) else f"{value:.3f}"


def interval(row: Mapping[str, Any]) -> str:
    """From `ci_low` and `ci_high`; empty if there is none."""
    return "" if np.isnan(row["ci_low"]) else f"{row['ci_low']:.3f}–{row['ci_high']:.3f}"


def with_interval(row: Mapping[str, Any]) -> str:
    """Such as "0.563 (0.535–0.590)"."""
    return f"{number(row['value'])} ({interval(row)})".removesuffix(" ()")


def labels_covered(row: Mapping[str, Any]) -> str:
    """Such as "3 of 5 labels", for a mean that leaves some out; otherwise empty."""
    defined, undefined = row.get("n_labels"), row.get("n_undefined")
    return f"{defined} of {defined + undefined} labels" if defined and undefined else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
