"""How well each run's uncertainty finds its own errors."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..metrics.scores import auroc
from .plan import Run

_SOURCES = {"entropy": "total_uncertainty", "model_uncertainty": "model_uncertainty"}


def error_detection(finished: Sequence[Run]) -> pd.DataFrame:
    """A row for each run and each test set that a fit on all labels has scored."""
    rows = []
    for run in finished:
        names = dict.fromkeys(("dataset", "label"), str)
        table = pd.read_csv(run.folder / "predictions.csv", converters=names).query("label_fraction == 1")
        for (setting, dataset), cases in table.groupby(["setting", "dataset"], sort=False):
            key = {"method": run.method.name, "seed": run.seed, "setting": setting, "dataset": dataset}
            rows.append(key | auroc_for_errors(cases))
    return pd.DataFrame(rows)


def auroc_for_errors(predictions: pd.DataFrame) -> dict[str, float]:
    """Of each uncertainty, as a mean over labels. An error is a probability on the wrong side of 0.5."""
    known = predictions.dropna(subset=["truth", "logit"])
    scores = []
    for _, cases in known.groupby("label"):
        wrong = ((cases["logit"] > 0) != (cases["truth"] == 1)).to_numpy(float)
        scores.append(auroc(cases[list(_SOURCES.values())].to_numpy(), np.tile(wrong[:, None], len(_SOURCES))))
    return dict(zip(_SOURCES, pd.DataFrame(scores, columns=list(_SOURCES), dtype=float).mean(), strict=True))
