"""How results and numbers are named for a reader, alike on the page, in figures and in the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

MAIN_METRICS = ("auroc", "ece", "nll")
"""Those shown where there is no room for all."""
UNDEFINED = "undefined"


def result_name(key: Mapping[str, Any]) -> str:
    """From `setting`, `dataset` and `label_fraction`, such as "nih, 10% of training labels".

    The setting `id` is not named: it is whatever `dataset_dir` holds, which for a stored model can be another site.
    """
    kind = {"ood": "out of distribution", "transfer": "transfer"}.get(key["setting"])
    fewer = key["label_fraction"] != 1 or key["setting"] == "semi_supervised"
    fraction = f"{percent(key['label_fraction'])} of training labels" if fewer else None
    return ", ".join(filter(None, [key["dataset"], kind, fraction]))


def note_opening(key: Mapping[str, Any]) -> str:
    """How a note begins that concerns this result alone. The report shows such a note beside that result."""
    if key["setting"] == "semi_supervised":
        return f"With {percent(key['label_fraction'])} of the labels"
    return "Under transfer:" if key["setting"] == "transfer" else f"{key['dataset']}:"


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def number(value: float) -> str:
    return UNDEFINED if np.isnan(value) else f"{value:.3f}"


def probability(value: float) -> str:
    """With three digits, but never rounded up to certainty."""
    return f"{value:.3g}" if value <= 0.999 else "above 0.999"


def signed(value: float) -> str:
    return f"{value:+z.3f}".replace("-", "−")


def signed_interval(low: float, high: float) -> str:
    """Of a difference; empty if there is none."""
    return "" if np.isnan(low) else f"{signed(low)} to {signed(high)}"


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


def plural(noun: str) -> str:
    return "studies" if noun == "study" else f"{noun}s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else plural(noun)}"


def joined(names: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def size_of_rows(row: Mapping[str, Any], unit: str) -> str:
    """From a row of metrics, such as "712 images of 300 patients". Patients are counted only where they are known."""
    size = counted(int(row["n_images"]), unit)
    if unit == "patient" or np.isnan(row["n_patients"]):
        return size
    return f"{size} of {counted(int(row['n_patients']), 'patient')}"
