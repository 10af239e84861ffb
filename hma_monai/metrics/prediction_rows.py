"""`predictions.csv`: a row for each case and each label or class."""

import numpy as np
import pandas as pd

from ..data.manifest import IDS
from .predictions import Predictions

COLUMN_TYPES = dict.fromkeys(("image", "label", "abstained", *IDS), str) | dict.fromkeys(("positive", "novel"), "Int8")
"""Those that a reader of the file could not guess."""
_SET_NAMES = np.array(["neither", "negative", "positive", "either"], dtype=object)


def prediction_table(result: Predictions) -> pd.DataFrame:
    """`image, label, probability, logit`, and a column for all else that is known."""
    shape = result.logits.shape
    probabilities = result.probabilities
    columns = {
        "image": result.images.astype(object)[:, None],
        "label": np.array(result.labels, dtype=object),
        "probability": probabilities,
        "logit": result.logits,
    }
    if result.thresholds is not None:
        thresholds = result.thresholds if result.fold_thresholds is None else result.fold_thresholds[result.folds]
        columns |= {"threshold": thresholds, "positive": result.called}
    if result.conformal_sets is not None:
        columns["conformal_set"] = _SET_NAMES[result.conformal_sets @ np.array([1, 2])]
    for name in ("total_uncertainty", "data_uncertainty", "model_uncertainty", "novelty", "novel", "abstained"):
        if (values := getattr(result, name)) is not None:
            columns[name] = values if values.ndim == 2 else values[:, None]
    columns |= {name: texts.astype(object)[:, None] for name, texts in result.ids.items()}
    table = pd.DataFrame({name: np.broadcast_to(values, shape).flatten() for name, values in columns.items()})
    table = table.astype({name: "Int8" for name in ("positive", "novel") if name in table})
    if "positive" in table:
        table["positive"] = table["positive"].mask(result.abstains.ravel())
    calls = table.columns.intersection(["positive", "conformal_set"])
    return table.assign(**{name: table[name].where(table["logit"].notna()) for name in calls})


def scored_table(result: Predictions) -> pd.DataFrame:
    """`prediction_table`, with the columns that only an evaluation has."""
    assert result.truth is not None
    patients = result.ids.get("patient", np.where(result.knows_patients, result.patient_ids, ""))
    return prediction_table(result).assign(
        **result.key,
        repeat=result.repeat,
        **({} if result.folds is None else {"fold": pd.array(result.folds.repeat(len(result.labels)), "Int64")}),
        patient=patients.repeat(len(result.labels)),
        truth=pd.array(result.truth.ravel(), "Int8"),
    )


def repeat_table(result: Predictions) -> pd.DataFrame:
    """For a later repeat, whose patients and truth are those of the first."""
    bare = Predictions(labels=result.labels, images=result.images, logits=result.logits)
    return prediction_table(bare).assign(**result.key, repeat=result.repeat)
