"""Backbones side by side on the same cases, and the folds of a cross-validation one by one."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from .estimates import Scoring, difference_columns, group_repeats
from .predictions import Predictions


def comparison_table(backbones: Mapping[str, Sequence[Predictions]], scoring: Scoring) -> pd.DataFrame:
    """Each backbone's metrics, and their paired differences from the first one's. All have the same test sets.

    Only the cases that all have scored count: one may have been pretrained on some images.
    """
    rows = []
    for groups in zip(*map(group_repeats, backbones.values()), strict=True):
        common = reduce(np.intersect1d, (group[0].images for group in groups))
        baseline: dict[tuple[str, str], dict[str, Any]] = {}
        for name, group in zip(backbones, groups, strict=True):
            repeats = [result.select(pd.Index(result.images, dtype=object).isin(common)) for result in group]
            for row in scoring.rows(repeats[0], [scoring.estimates(result) for result in repeats], backbone=name):
                first = baseline.setdefault((row["label"], row["metric"]), row)
                comparable = row is not first and row["n_labels"] == first["n_labels"]  # means of as many labels
                difference = difference_columns(row, first if comparable else None)
                rows.append(row | {"baseline": first["backbone"]} | difference)
    return pd.DataFrame(rows)


def fold_table(results: Sequence[Predictions], scoring: Scoring) -> pd.DataFrame:
    """The metrics of each outer fold."""
    return pd.DataFrame(
        row
        for result in results
        if result.folds is not None
        for fold in np.unique(result.folds)
        for row in scoring.rows(result.select(result.folds == fold), fold=fold)
    )
