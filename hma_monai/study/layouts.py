"""Which scores each table and the radar charts show. The tables carry their numbers in the HMA thesis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..metrics.estimates import MEAN, by_test_set, rows_of
from ..metrics.scores import METRICS
from ..reporting.metric_grids import labels_in
from ..reporting.wording import percent


@dataclass(frozen=True)
class Column:
    title: str
    score: dict[str, Any]
    """Its setting, data set, fraction, label and metric."""
    paired: bool = False
    """Whether its difference from the baseline is shown too."""


@dataclass(frozen=True)
class Layout:
    name: str
    caption: str
    setting: str
    each_label: str | None = None
    """A metric that has a column for the mean and for each label."""
    means: tuple[str, ...] = ()
    """Metrics that have a column for the mean."""

    def columns(self, summary: pd.DataFrame) -> list[Column]:
        """For each test set in turn. Its first column is compared with the baseline, and so is NLL beside ECE."""
        columns = []
        test_sets = by_test_set(rows_of(summary, setting=self.setting))
        for key, rows in test_sets:
            labels = labels_in(rows)
            scores = []
            if self.each_label and len(labels) > 1:
                scores = [(f"Mean {METRICS[self.each_label].title}", MEAN, self.each_label)]
                scores += [(label, label, self.each_label) for label in labels]
            elif self.each_label:
                scores = [(f"{labels[0]} {METRICS[self.each_label].title}", MEAN, self.each_label)]
            scores += [(METRICS[metric].title, MEAN, metric) for metric in self.means]
            if self.means and "qwk" in set(rows["metric"]):
                scores.insert(0, (METRICS["qwk"].title, MEAN, "qwk"))
            suffix = f", {_short_name(key)}" if len(test_sets) > 1 or self.setting == "semi_supervised" else ""
            for index, (title, label, metric) in enumerate(scores):
                paired = index == 0 or (metric == "nll" and self.each_label == "ece")
                columns.append(Column(title + suffix, key | {"label": label, "metric": metric}, paired))
        return columns


# Most eyes are healthy, so accuracy alone flatters a fundus model: its tables have AUROC too.
LAYOUTS: dict[str, Sequence[Layout]] = {
    "chest_xray": (
        Layout("6.1_id_auroc", "AUROC in distribution", "id", "auroc"),
        Layout("6.2_id_calibration", "ECE and NLL in distribution", "id", "ece", ("nll",)),
        Layout("6.3_ood_auroc", "AUROC out of distribution", "ood", "auroc"),
        Layout("6.4_semi_supervised", "With fewer training labels", "semi_supervised", None, ("auroc", "ece", "nll")),
        Layout("6.5_transfer_auroc", "AUROC after transfer", "transfer", "auroc"),
        Layout("6.6_transfer_calibration", "ECE and NLL after transfer", "transfer", "ece", ("nll",)),
    ),
    "fundus": (
        Layout("6.7_id", "In distribution", "id", None, ("accuracy", "ece", "nll", "auroc")),
        Layout("6.8_ood", "Out of distribution", "ood", None, ("accuracy", "auroc")),
        Layout("6.9_semi_supervised", "With fewer training labels", "semi_supervised", None, ("accuracy", "auroc")),
        Layout("6.10_transfer", "After transfer", "transfer", None, ("accuracy", "ece", "nll", "auroc")),
    ),
}


def radar_spokes(summary: pd.DataFrame, modality: str) -> list[Column]:
    """The modality's main metric in each test set, then ECE and NLL in distribution."""
    first = LAYOUTS[modality][0]
    test_sets = [key for key, _ in by_test_set(summary)]
    scores = [(key, first.each_label or first.means[0]) for key in test_sets]
    scores += [(key, metric) for key in test_sets if key["setting"] == "id" for metric in ("ece", "nll")]
    return [
        Column(f"{METRICS[metric].heading}\n{_short_name(key)}", key | {"label": MEAN, "metric": metric})
        for key, metric in scores
    ]


def _short_name(key: dict[str, Any]) -> str:
    return f"{percent(key['label_fraction'])} labels" if key["setting"] == "semi_supervised" else key["dataset"]
