"""A few lines for the terminal."""

import pandas as pd

from ..metrics.scores import METRICS
from ..metrics.tables import MEAN, by_test_set
from .wording import interval, number, result_name


def headline(metrics: pd.DataFrame, names: tuple[str, ...] = ("auroc", "ece", "nll"), label: str = MEAN) -> str:
    """A line per test set, with the `label` row of the named metrics and its 95% interval."""
    lines = {}
    for key, table in by_test_set(metrics):
        rows = table[(table["label"] == label) & table["metric"].isin(names)].to_dict("records")
        most = max((row["n_labels"] for row in rows), default=0)
        lines[result_name(key)] = {
            METRICS[row["metric"]].title: f"{number(row['value'])} ({interval(row)})".removesuffix(" ()")
            + (f" of {row['n_labels']}/{most} labels" if 0 < row["n_labels"] < most else "")
            for row in rows
        }
    return pd.DataFrame.from_dict(lines, orient="index").to_string(na_rep="")
