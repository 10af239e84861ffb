"""What an evaluation's report says, in the order in which a reviewer asks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ..metrics.estimates import MEAN, Scoring, by_test_set, rows_of
from ..metrics.predictions import Predictions
from ..metrics.scores import METRICS
from .classes import class_section
from .comparison import comparison_section, fold_section
from .figures import efficiency_charts, referral_charts, reliability_charts, roc_charts
from .metric_grids import label_table, labels_in, metric_table, value_cell
from .page import Block, Cell, Notes, Section, Table
from .subgroups import subgroup_section
from .verdict import Assessment, verdict_section
from .wording import MAIN_METRICS, counted, note_opening, number, plural, result_name

_AT_THRESHOLD = ("sensitivity", "specificity", "ppv", "npv")
_OF_CALIBRATION = ("ece", "observed_expected", "nll", "brier")


@dataclass(frozen=True, kw_only=True)
class Findings:
    results: list[Predictions]
    """Those that were fitted on all the labels. The tables are the files of the same names."""
    metrics: pd.DataFrame
    repeats: pd.DataFrame
    subgroups: pd.DataFrame
    referral: pd.DataFrame
    detection: pd.DataFrame
    classes: pd.DataFrame
    folds: pd.DataFrame
    comparison: pd.DataFrame
    assessments: Sequence[Assessment]
    targets: Mapping[str, float]
    """The `sensitivity` and `coverage` that the model aims at, where they are known."""
    notes: Sequence[str]
    unit: str

    def notes_on(self, key: Mapping[str, Any]) -> list[str]:
        return [note for note in self.notes if note.startswith(note_opening(key))]

    def general_notes(self) -> tuple[str, ...]:
        """Those that concern no single result."""
        placed = {note for key, _ in by_test_set(self.metrics) for note in self.notes_on(key)}
        return tuple(note for note in self.notes if note not in placed)

    def main_rows(self, metrics: Collection[str]) -> pd.DataFrame:
        """These metrics of the `results`."""
        return self.metrics[self.metrics["metric"].isin(metrics) & (self.metrics["setting"] != "semi_supervised")]


def evaluation_sections(findings: Findings, scoring: Scoring, mistakes: Section) -> list[Section]:
    return [
        verdict_section(findings.assessments, findings.targets, findings.notes_on),
        _summary(findings),
        comparison_section(findings.comparison),
        fold_section(findings.folds, findings.unit),
        class_section(findings.results, findings.classes),
        _by_label(findings),
        _thresholds(findings),
        _calibration(findings),
        _prediction_sets(findings),
        _other_sites(findings),
        _unfamiliar_images(findings),
        subgroup_section(findings.subgroups, findings.unit),
        mistakes,
        _referral(findings),
        _label_efficiency(findings),
        definitions(findings.metrics, scoring, unit=findings.unit),
    ]


def _overview_metrics() -> list[str]:
    """All but those that only their own section shows, which keeps a table within the page."""
    return [
        name for name in METRICS if not METRICS[name].needs_sets and name not in ("ppv", "npv", "observed_expected")
    ]


def _means_table(metrics: pd.DataFrame, unit: str) -> Table:
    """A line per test set."""
    every = labels_in(metrics)
    lines = []
    for key, rows in by_test_set(metrics):
        labels, means = labels_in(rows), rows_of(rows, label=MEAN)
        patients = means["n_patients"].max()
        details = [] if pd.isna(patients) or unit == "patient" else [counted(int(patients), "patient")]
        if labels != every:
            details.append(f"{labels[0]} only" if len(labels) == 1 else f"{len(labels)} of the labels")
        if (repeats := means["n_repeats"].max()) > 1:
            details.append(f"mean of {repeats} repeats")
        lines.append((Cell(result_name(key), "; ".join(details)), means))
    return metric_table("Test set", lines, unit=unit)


def _label_lines(metrics: pd.DataFrame, unit: str, caption: str = "", folded: bool = False) -> Table:
    """A line for each label in each test set, with one label's lines together."""
    lines = [
        (Cell(label, result_name(key)), rows)
        for label in labels_in(metrics)
        for key, rows in by_test_set(rows_of(metrics, label=label))
    ]
    return metric_table("Label", lines, caption, folded, unit)


def _summary(findings: Findings) -> Section:
    if (metrics := findings.main_rows(_overview_metrics())).empty:
        return Section("Summary", [])
    every = labels_in(metrics)
    scope = (
        f"The one label is “{every[0]}”."
        if len(every) == 1
        else f"Each value is a mean over labels: {', '.join(every)}."
    )
    text = f"{scope} Under each value is its 95% interval. Arrows point to the better side, and red marks a failure."
    if (metrics["metric"] == "sensitivity").any():
        text += " Sensitivity and specificity are at the operating threshold, among the cases that got a decision."
    return Section("Summary", [text, _means_table(metrics, findings.unit), _accuracy_of_guessing(findings.results)])


def _accuracy_of_guessing(results: Sequence[Predictions]) -> str:
    """With rare findings, a high accuracy means little unless this stands beside it."""
    shares = {
        result.dataset: np.mean([sizes.max() / sizes.sum() for sizes in every if sizes.any()])
        for result in results
        for every in [map(result.class_sizes, result.label_columns)]
    }
    scores = " and ".join(f"{number(share)} on {dataset}" for dataset, share in shares.items())
    return f"For comparison, always giving the commonest answer has an accuracy of {scores}."


def _by_label(findings: Findings) -> Section:
    metrics = findings.main_rows(_overview_metrics())
    charts = roc_charts(findings.results, pd.concat([metrics, findings.classes]))
    blocks: list[Block] = [charts] if charts.charts else []
    if len(labels_in(metrics)) == 1:  # the summary has said it all
        return Section("ROC curves", blocks)
    tables = [label_table(rows, [MEAN], result_name(key), unit=findings.unit) for key, rows in by_test_set(metrics)]
    return Section("Each label", [*tables, *blocks])


def _thresholds(findings: Findings) -> Section:
    if not labels_in(metrics := findings.main_rows(_AT_THRESHOLD)):
        return Section("Operating thresholds", [])
    table = _label_lines(metrics, findings.unit)
    results = {result_name(result.key): result for result in findings.results}
    rows = [[*row[:2], *_threshold_cells(results[row[0].detail], row[0].text), *row[2:]] for row in table.rows]
    header = [*table.header[:2], Cell("Threshold", "probability"), Cell("Called positive"), *table.header[2:]]
    text = "Only cases with a decision count. PPV and NPV hold only where a finding is as common as in that test set."
    if target := findings.targets.get("sensitivity"):
        text = f"Each threshold was chosen on training patients, for a target sensitivity of {target:g}. {text}"
    return Section("Operating thresholds", [text, replace(table, header=header, rows=rows)])


def _threshold_cells(result: Predictions, label: str) -> list[Cell]:
    if not len((cases := result.decided.cases(label)).truth):
        return [Cell(""), Cell("")]
    threshold = 0.5 if result.thresholds is None else result.thresholds[result.labels.index(label)]
    called = cases.called
    return [Cell(f"{threshold:.3g}"), Cell(f"{np.sum(called):,}", f"{np.mean(called):.0%}")]


def _calibration(findings: Findings) -> Section:
    metrics = findings.main_rows(_OF_CALIBRATION)
    charts = reliability_charts(findings.results, pd.concat([metrics, findings.classes]))
    blocks: list[Block] = [charts, _label_lines(metrics, findings.unit)]
    return Section("Calibration", blocks if len(metrics) else [])


def _prediction_sets(findings: Findings) -> Section:
    metrics = findings.main_rows([name for name in METRICS if METRICS[name].needs_sets])
    target = f" of {findings.targets['coverage']:g}" if "coverage" in findings.targets else ""
    text = (
        f"For each label, a conformal set holds the answers that cannot be ruled out. Its target coverage{target} is "
        "promised only for images like the training images, so it may fall at another site, and in one class more than "
        "the overall coverage shows. With too few labels to calibrate, every set holds all answers."
    )
    return Section("Prediction sets", [text, _label_lines(metrics, findings.unit)] if len(metrics) else [])


def _other_sites(findings: Findings) -> Section:
    metrics = findings.main_rows(_overview_metrics())
    blocks = []
    for key, away in by_test_set(rows_of(metrics, setting="ood")):
        both = pd.concat([rows_of(metrics, setting="id"), away])
        caption = f"The classifier on {key['dataset']}, beside the home site on the labels that they share"
        blocks.append(_label_lines(both[both["label"].isin(labels_in(away))], findings.unit, caption))
    return Section("At another site", blocks)


def _unfamiliar_images(findings: Findings) -> Section:
    if (detection := findings.detection).empty:
        return Section("Unfamiliar images", [])
    columns = list(dict.fromkeys(zip(detection["metric"], detection["score"], strict=True)))
    header = [
        Cell("Share flagged", "as unfamiliar")
        if metric == "flagged"
        else Cell("Sites told apart", f"by {score.replace('_', ' ')}")
        for metric, score in columns
    ]
    rows = []
    for key, table in by_test_set(detection):
        cells = {(row["metric"], row["score"]): value_cell(row) for row in table.to_dict("records")}
        rows.append([Cell(result_name(key)), *(cells.get(column, Cell("")) for column in columns)])
    text = (
        "Out-of-distribution detection: does the model notice images unlike its training images? These scores do not "
        "say how well it classifies them. Novelty measures that, and the model abstains where it is high."
    )
    if (detection["metric"] == "auroc").any():
        text += (
            " “Sites told apart” is the chance that a score is higher for that site's image than for a home test "
            "image. At 0.5 the score notices nothing."
        )
    return Section("Unfamiliar images", [text, Table(header=[Cell("Test set"), *header], rows=rows)])


def _referral(findings: Findings) -> Section:
    if not findings.results:
        return Section("Referral", [])
    cases = plural(findings.unit)
    text = (
        f"For each label, the {cases} with the highest total uncertainty go to a human, and the rest are scored. "
        f"For a rare finding the uncertain {cases} include most of the positive ones, so accuracy rises while AUROC "
        "may fall."
    )
    return Section("Referral", [text, referral_charts(findings.results, findings.referral, findings.unit)])


def _label_efficiency(findings: Findings) -> Section:
    metrics = findings.metrics[findings.metrics["metric"].isin(_overview_metrics())]
    if (fewer := rows_of(metrics, setting="semi_supervised")).empty:
        return Section("Fewer labels", [])
    dataset = fewer["dataset"].iloc[0]
    rows = rows_of(pd.concat([rows_of(metrics, setting="id"), fewer]), dataset=dataset)
    repeats = rows_of(findings.repeats, setting="semi_supervised", dataset=dataset)
    blocks: list[Block] = [
        "An experiment, apart from the model above: other heads are fitted on a share of the training patients, and "
        f"scored on the whole test set of {dataset}.",
        _means_table(rows, findings.unit),
        Notes([note for key, _ in by_test_set(fewer) for note in findings.notes_on(key)]),
        efficiency_charts(rows, repeats, MAIN_METRICS),
    ]
    if len(labels_in(fewer)) > 1:
        blocks += [label_table(part, [MEAN], result_name(key), True, findings.unit) for key, part in by_test_set(fewer)]
    return Section("Fewer labels", blocks)


def definitions(
    metrics: pd.DataFrame, scoring: Scoring, more: Mapping[str, str] | None = None, unit: str = "image"
) -> Section:
    """The metrics that occur in `metrics`, the intervals, and `more` terms."""
    terms = {METRICS[name].title: METRICS[name].definition for name in metrics["metric"].unique()}
    if unit != "image":
        terms = {"Unit": f"One prediction stands for a {unit}. Where a definition says “image”, read “{unit}”."} | terms
    drawn = "patients, each with all their images"
    if metrics["n_patients"].isna().any():
        drawn += "; or of studies or images, where the patients are unknown"
    terms["Intervals"] = (
        f"Percentiles of {scoring.settings.bootstrap_resamples:,} bootstrap resamples of the test {drawn}. They show "
        "the sampling error of the test set, not the variation between training runs."
    )
    if "ECE" in terms:
        terms["Intervals"] += (
            " Noise inflates ECE, so its interval allows for that: one that reaches 0 is compatible with perfect "
            "calibration."
        )
    terms["Undefined"] = (
        "A label with only one class in a test set has no AUROC or AUPRC, and lacks sensitivity or specificity. One "
        "that could not be fitted has no metric. A mean leaves such labels out, and says how many it covers."
    )
    return Section("Definitions", [terms | dict(more or {})])
