"""A few lines for the terminal."""

import pandas as pd

from ..metrics.scores import METRICS
from ..metrics.tables import MEAN, by_test_set, rows_of
from .wording import interval, labels_covered, number, result_name


def headline(metrics: pd.DataFrame, names: tuple[str, ...] = ("auroc", "ece", "nll"), label: str = MEAN) -> str:
    """A line per test set, with the `label` row of the named metrics and its 95% interval."""
    lines: dict[str, dict[str, str]] = {}
    for key, rows in by_test_set(rows_of(metrics, label=label)):
        line = lines[result_name(key)] = {}
        for row in rows[rows["metric"].isin(names)].to_dict("records"):
            details = ", ".join(filter(None, [interval(row), labels_covered(row)]))
            line[METRICS[row["metric"]].title] = number(row["value"]) + (details and f" ({details})")
    return pd.DataFrame.from_dict(lines, orient="index").to_string(na_rep="")
