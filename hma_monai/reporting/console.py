"""A few lines for the terminal."""

import pandas as pd

from ..metrics.estimates import MEAN, by_test_set, rows_of
from ..metrics.scores import METRICS
from .wording import MAIN_METRICS, interval, labels_covered, number, percent, result_name


def headline(metrics: pd.DataFrame) -> str:
    """A line per test set, with the main metrics' means over labels and their 95% intervals."""
    lines: dict[str, dict[str, str]] = {}
    for key, rows in by_test_set(rows_of(metrics, label=MEAN)):
        line = lines[result_name(key)] = {}
        for row in rows[rows["metric"].isin([*MAIN_METRICS, "qwk"])].to_dict("records"):
            details = ", ".join(filter(None, [interval(row), labels_covered(row)]))
            line[METRICS[row["metric"]].title] = number(row["value"]) + (details and f" ({details})")
        for share in rows_of(rows, metric="abstained")["value"]:
            line[METRICS["abstained"].title] = percent(share)
    return pd.DataFrame.from_dict(lines, orient="index").to_string(na_rep="")
