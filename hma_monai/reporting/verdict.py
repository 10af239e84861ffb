"""What a report says first: for each test set, whether the ranking, the probabilities and the threshold hold."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..data.class_labels import split_name
from ..metrics.estimates import KEY, MEAN, by_test_set, rows_of
from . import judging
from .judging import Judgement, Scores
from .page import Section, Statement, Status, Verdict
from .wording import joined, result_name, signed, signed_interval, size_of_rows

_QUESTIONS: dict[str, tuple[str, Callable[[Scores], Judgement | None]]] = {
    "ranking": ("Does the ranking hold?", judging.ranking),
    "probabilities": ("Do the probabilities hold?", judging.probabilities),
    "decisions": ("Do the cases get a decision?", judging.decisions),
    "threshold": ("Does the threshold hold?", judging.threshold),
    "calls": ("Do the called classes hold?", judging.called_classes),
    "prediction sets": ("Do the prediction sets hold?", judging.prediction_sets),
}
_MOST_GAPS, _MOST_NAMES = 3, 3


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """Of one test set."""

    key: Mapping[str, Any]
    size: str
    judgements: Mapping[str, Mapping[str, Judgement]]
    """By question and label."""
    gaps: pd.DataFrame
    """The clear ones among the rows of `subgroups.csv`, the widest first."""

    def conclusion(self) -> Statement:
        """The failures first, and then the other answers in a sentence each."""
        name, labels = result_name(self.key), len(self.judgements["ranking"])
        found = [item for answers in self.judgements.values() for item in _grouped(answers).items()]
        failures: dict[str, list[str]] = {}
        # That everyone gets one answer, or none, is the plainest failure.
        for (status, reason), named in sorted(found, key=lambda item: not re.search("are called|abstains", item[0][1])):
            if status == Status.FAILS:
                failures.setdefault(_scope(named, labels), []).append(reason)
        failed = ". It fails ".join(f"for {scope}: {'; '.join(reasons)}" for scope, reasons in failures.items())
        sentences = [_standing(question, answers, labels) for question, answers in self.judgements.items()]
        statuses = [status for (status, _), _ in found]
        if len(self.gaps):
            statuses.append(Status.WEAK)
            sentences.append(f"Results differ clearly by {joined(list(self.gaps['group'].unique()))}.")
        opening = f"On {name}: The model fails {failed}." if failures else f"On {name}:"
        return Statement(min(statuses, key=lambda status: status.rank), opening, " ".join(filter(None, sentences)))

    def share_failed(self) -> float:
        statuses = [one.status for answers in self.judgements.values() for one in answers.values()]
        return statuses.count(Status.FAILS) / len(statuses)


def assess(
    metrics: pd.DataFrame, subgroups: pd.DataFrame, classes: pd.DataFrame, targets: Mapping[str, float], unit: str
) -> list[Assessment]:
    """Of each result that was fitted on all the labels. The one that fails most comes first."""
    assessments = []
    for key, table in by_test_set(metrics[metrics["setting"] != "semi_supervised"]):
        home = _by_label(rows_of(metrics, setting="id")) if key["setting"] == "ood" else {}
        outputs = _by_label(rows_of(classes, **key))
        labels = {
            label: Scores(
                rows=rows,
                home=home.get(label, {}),
                targets=targets,
                unit=unit,
                classes={name: its for name, its in outputs.items() if split_name(name)[0] == label},
            )
            for label, rows in _by_label(table).items()
        }
        judgements = {
            question: answers
            for question, (_, judge) in _QUESTIONS.items()
            if (answers := {label: answer for label, scores in labels.items() if (answer := judge(scores))})
        }
        gaps = rows_of(subgroups, **key, clear_gap=1)
        assessments.append(
            Assessment(
                key=key,
                size=size_of_rows(rows_of(table, label=MEAN).to_dict("records")[0], unit),
                judgements=judgements,
                gaps=gaps.sort_values("difference", key=abs, ascending=False) if len(gaps) else gaps,
            )
        )
    return sorted(assessments, key=Assessment.share_failed, reverse=True)


def mark_failures(metrics: pd.DataFrame, assessments: Sequence[Assessment]) -> pd.DataFrame:
    """With the column `fails`, for the scores behind a failure. The mean of a single label is that label."""
    failed = {
        (*assessment.key.values(), name, metric)
        for assessment in assessments
        for answers in assessment.judgements.values()
        for label, judgement in answers.items()
        if judgement.status == Status.FAILS
        for name in ([label, MEAN] if len(assessment.judgements["ranking"]) == 1 else [label])
        for metric in judgement.metrics
    }
    return metrics.assign(fails=[tuple(row) in failed for row in metrics[[*KEY, "label", "metric"]].to_numpy()])


def verdict_section(
    assessments: Sequence[Assessment], targets: Mapping[str, float], notes_on: Callable[[Mapping[str, Any]], list[str]]
) -> Section:
    headings = {question: heading for question, (heading, _) in _QUESTIONS.items()}
    if "sensitivity" in targets:
        headings["threshold"] += f" Its target is a sensitivity of {targets['sensitivity']:g}."
    verdicts = [Verdict(answers={"": [assessment.conclusion() for assessment in assessments]})]
    for assessment in assessments:
        answers = {headings[question]: _statements(labels) for question, labels in assessment.judgements.items()}
        if len(assessment.gaps):
            answers["Are the subgroups served alike?"] = [_gap_statement(assessment.gaps)]
        title, notes = result_name(assessment.key), notes_on(assessment.key)
        verdicts.append(Verdict(title=title, detail=assessment.size, answers=answers, notes=notes))
    return Section("Verdict", verdicts if assessments else [])


def _by_label(table: pd.DataFrame) -> dict[str, dict[str, Any]]:
    labels: dict[str, dict[str, Any]] = {}
    for row in table.to_dict("records"):
        if row["label"] != MEAN:
            labels.setdefault(row["label"], {})[row["metric"]] = row
    return labels


def _grouped(judgements: Mapping[str, Judgement]) -> dict[tuple[Status, str], list[str]]:
    """The labels that share an answer, the worst answer first."""
    groups: dict[tuple[Status, str], list[str]] = {}
    for label, judgement in sorted(judgements.items(), key=lambda item: item[1].status.rank):
        groups.setdefault((judgement.status, judgement.reason), []).append(label)
    return groups


def _scope(named: Sequence[str], labels: int) -> str:
    if len(named) == labels > 1:
        return "every label"
    return joined(named) if len(named) <= _MOST_NAMES else f"{len(named)} of {labels} labels"


def _standing(question: str, judgements: Mapping[str, Judgement], labels: int) -> str:
    """Such as "The ranking holds for 5 of 6 labels, and holds only in part for Edema." Failures are left out."""
    holds = "hold" if question.endswith("s") else "holds"
    verbs = {Status.HOLDS: holds, Status.WEAK: f"{holds} only in part", Status.UNCLEAR: "cannot be judged"}
    parts = [
        verb if labels == 1 else f"{verb} for {_scope(named, labels)}"
        for status, verb in verbs.items()
        if (named := [label for label, judgement in judgements.items() if judgement.status == status])
    ]
    text = ", and ".join(parts).replace("judged for every label", "judged for any label")
    return f"The {question} {text}." if parts else ""


def _statements(judgements: Mapping[str, Judgement]) -> list[Statement]:
    statements = []
    for (status, reason), labels in _grouped(judgements).items():
        cases = "; ".join(f"{label}: {judgements[label].evidence}".removesuffix(": ") for label in labels)
        statements.append(Statement(status, f"{reason[0].upper()}{reason[1:]}. {cases}."))
    return statements


def _gap_statement(gaps: pd.DataFrame) -> Statement:
    sentences = [
        f"{row['label']} by {row['group']}: {judging.in_prose(row['metric'])} is {row['value']:.2f} "
        f"for {row['subgroup']} and {row['value'] - row['difference']:.2f} for {row['reference']}, a difference of "
        f"{signed(row['difference'])} ({signed_interval(row['difference_low'], row['difference_high'])})."
        for row in gaps.head(_MOST_GAPS).to_dict("records")
    ]
    more = [f"“Subgroups” marks {len(gaps) - _MOST_GAPS} more."] if len(gaps) > _MOST_GAPS else []
    return Statement(Status.FAILS, " ".join([*sentences, *more]))
