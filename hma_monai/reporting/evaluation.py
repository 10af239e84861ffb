"""Everything that an evaluation writes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from ..core.distributed import say
from ..core.files import write_csv
from ..metrics.breakdowns import detection_table, referral_table, subgroup_table
from ..metrics.comparison import comparison_table, fold_table
from ..metrics.estimates import Scoring, group_repeats, metric_tables
from ..metrics.prediction_rows import repeat_table, scored_table
from ..metrics.predictions import Predictions, Provenance
from ..metrics.settings import MetricSettings
from .classes import class_table, confusion_table
from .comparison import comparison_findings
from .facts import targets_in
from .mistakes import MISTAKES, write_mistakes
from .page import FIGURES, REPORT, Section, write_page
from .resamples import RESAMPLES, write_resamples
from .sections import Findings, evaluation_sections
from .verdict import assess, mark_failures

EVALUATION_FILES = (
    "metrics.csv", "predictions.csv", "repeats.csv", "repeat_predictions.csv", "subgroups.csv", "referral.csv",
    "ood_detection.csv", "classes.csv", "confusion.csv", "folds.csv", "comparison.csv", "comparison_predictions.csv",
    RESAMPLES, FIGURES, REPORT, MISTAKES,
)  # fmt: skip
"""What `write_evaluation` may write, for `claiming_output`."""


def write_evaluation(
    output_dir: Path,
    results: Sequence[Predictions],
    provenance: Provenance,
    settings: MetricSettings,
    compared: Mapping[str, Sequence[Predictions]] | None = None,
    opening: Sequence[Section] = (),
) -> pd.DataFrame:
    """Score `results`, write the tables and the report, say the verdict, and return the content of `metrics.csv`.

    Args:
        compared: the results of several backbones by name. The first are the run's own.
        opening: sections to come before all others.
    """
    scoring = Scoring(settings)
    metrics, repeats = _write_scores(output_dir, results, scoring)
    main = [first for first, *_ in group_repeats(results) if first.setting != "semi_supervised"]
    subgroups = write_table(output_dir / "subgroups.csv", subgroup_table(main, scoring))
    classes = write_table(output_dir / "classes.csv", class_table(main, scoring))
    targets, unit = targets_in(provenance.facts), results[0].unit
    assessments = assess(metrics, subgroups, classes, targets, unit)
    findings = Findings(
        results=main,
        metrics=mark_failures(metrics, assessments),
        repeats=repeats,
        subgroups=subgroups,
        referral=write_table(output_dir / "referral.csv", referral_table(main, scoring)),
        detection=write_table(output_dir / "ood_detection.csv", detection_table(main, settings)),
        classes=classes,
        folds=write_table(output_dir / "folds.csv", fold_table(main, scoring)),
        comparison=_write_comparison(output_dir, compared or {}, scoring),
        assessments=assessments,
        targets=targets,
        notes=provenance.notes,
        unit=unit,
    )
    write_table(output_dir / "confusion.csv", confusion_table(main))
    if settings.report:
        sections = evaluation_sections(findings, scoring, write_mistakes(output_dir, main, settings.mistakes))
        write_page(output_dir, replace(provenance, notes=findings.general_notes()), [*opening, *sections])
    for assessment in assessments:
        say(str(assessment.conclusion()))
    for finding in comparison_findings(findings.comparison):
        say(finding)
    return metrics


def _write_comparison(
    output_dir: Path, compared: Mapping[str, Sequence[Predictions]], scoring: Scoring
) -> pd.DataFrame:
    others = [(name, first) for name in list(compared)[1:] for first, *_ in group_repeats(compared[name])]
    if tables := [scored_table(result).assign(backbone=name) for name, result in others]:
        write_csv(output_dir / "comparison_predictions.csv", pd.concat(tables))
    return write_table(output_dir / "comparison.csv", comparison_table(compared, scoring))


def _write_scores(output_dir: Path, results: Sequence[Predictions], scoring: Scoring) -> tuple[pd.DataFrame, ...]:
    """Write the predictions and their metrics. Return the content of `metrics.csv` and of `repeats.csv`."""
    groups = group_repeats(results)
    write_csv(output_dir / "predictions.csv", pd.concat([scored_table(first) for first, *_ in groups]))
    if later := [repeat_table(result) for _, *rest in groups for result in rest]:
        write_csv(output_dir / "repeat_predictions.csv", pd.concat(later))
    metrics, repeats = metric_tables(results, scoring)
    write_resamples(output_dir, metrics, results, scoring.settings)
    return write_table(output_dir / "metrics.csv", metrics), write_table(output_dir / "repeats.csv", repeats)


def write_table(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    """Write `table` without its resamples, unless it is empty, and return what was written."""
    table = table.drop(columns="estimate", errors="ignore")
    if len(table):
        write_csv(path, table)
    else:
        path.unlink(missing_ok=True)  # an earlier attempt's
    return table
