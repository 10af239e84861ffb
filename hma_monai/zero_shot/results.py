"""The files of a scored test set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ..classifier.heat_maps import with_heat_maps
from ..classifier.model import Model
from ..core.distributed import say
from ..core.files import write_csv
from ..data.manifest import Manifest
from ..metrics.estimates import rows_of
from ..metrics.prediction_rows import scored_table
from ..metrics.predictions import Provenance
from ..reporting.evaluation import write_table
from ..reporting.mistakes import MISTAKES, write_mistakes
from ..reporting.page import FIGURES, REPORT, Section, write_page
from ..reporting.resamples import RESAMPLES, write_resamples
from .baselines import OURS, Methods
from .model import with_zero_shot_columns
from .report import ablation_section, as_text, definition_section, score_sections
from .scoring import HARMONIC, SEEN, UNSEEN, ScoreSettings, method_table, result_of, zero_shot_scoring
from .verdict import label_verdicts, verdict

METRICS, PREDICTIONS, COMPARISON, ABLATION = "metrics.csv", "predictions.csv", "comparison.csv", "ablation.csv"
REALISM, NEAREST, ROTATION = "realism.csv", "nearest_images.csv", "rotation.csv"
_TABLES = METRICS, PREDICTIONS, COMPARISON, ABLATION, REALISM, NEAREST, ROTATION
RESULT_FILES = *_TABLES, RESAMPLES, FIGURES, REPORT, MISTAKES


@dataclass(frozen=True, kw_only=True)
class Outcome:
    test: Manifest
    unseen: Sequence[str]
    methods: Methods
    """Our method and its baselines."""
    ablations: Methods
    provenance: Provenance
    models: Sequence[Model] = ()
    """The one whose heat maps the page of mistakes shows."""
    more_sections: Callable[[], list[Section]] = list


class Scored(NamedTuple):
    metrics: pd.DataFrame
    """The content of `metrics.csv`."""
    summary: str
    """The verdict on the method."""
    verdicts: dict[str, str]
    """That on each unseen label, for `predictions.csv`."""


def write_results(folder: Path, outcome: Outcome, settings: ScoreSettings) -> Scored:
    """Write the tables and the report."""
    seen, unseen = outcome.test.labels[: -len(outcome.unseen)], outcome.unseen
    scoring, result = zero_shot_scoring(seen, unseen, settings), result_of(outcome.test, outcome.methods[OURS][0])
    every = method_table(outcome.methods | outcome.ablations, result, scoring, settings.top_k)
    comparison = write_table(folder / COMPARISON, every[every["method"].isin(list(outcome.methods))])
    ablated = [OURS, *outcome.ablations] if outcome.ablations else []
    ablation = write_table(folder / ABLATION, every[every["method"].isin(ablated)])
    ours = rows_of(every, method=OURS).drop(columns=["method", "lead", "lead_low", "lead_high"])
    write_resamples(folder, ours, [result], settings)
    metrics = write_table(folder / METRICS, ours)
    predictions, verdicts = scored_table(result), label_verdicts(comparison, unseen)
    write_csv(folder / PREDICTIONS, with_zero_shot_columns(predictions, verdicts))
    if settings.report:
        mistakes = write_mistakes(folder, [with_heat_maps(result, *outcome.models)], settings.mistakes)
        sections = [*score_sections(comparison, result, unseen), mistakes, ablation_section(ablation)]
        sections += [*outcome.more_sections(), definition_section(comparison, scoring)]
        write_page(folder, outcome.provenance, sections)
    say(as_text(every, [SEEN, UNSEEN, HARMONIC]))
    return Scored(metrics, verdict(comparison, unseen), verdicts)
