"""Everything that an evaluation writes."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ..core.files import write_csv
from ..metrics.predictions import Predictions, Provenance
from ..metrics.settings import MetricSettings
from ..metrics.tables import Scoring, group_repeats, metric_tables
from .predictions import scored_table

EVALUATION_FILES = (
    "metrics.csv", "predictions.csv", "repeats.csv", "repeat_predictions.csv", "subgroups.csv", "referral.csv",
    "ood_detection.csv", "resamples.npz", "figures", "report.html",
)  # fmt: skip
"""What `write_evaluation` may write, for `claiming_output`."""


def write_evaluation(
    output_dir: Path, results: Sequence[Predictions], provenance: Provenance, settings: MetricSettings
) -> pd.DataFrame:
    """Score `results`, write the tables and the report, and return the content of `metrics.csv`."""
    metrics = metric_tables(results, Scoring(settings))[0].drop(columns="estimate")
    write_csv(output_dir / "predictions.csv", pd.concat([scored_table(first) for first, *_ in group_repeats(results)]))
    write_csv(output_dir / "metrics.csv", metrics)
    return metrics
