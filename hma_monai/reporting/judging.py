"""The rules that turn one label's scores into a yes or a no, with the reason. docs/metrics.md states them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..metrics.estimates import FEW_CASES
from ..metrics.scores import METRICS
from .page import Status
from .wording import counted, joined, plural, with_interval

_USEFUL_AUROC = 0.7
_ECE_LIMIT, _ECE_UNSURE = 0.05, 0.15
_RATIO_LIMIT, _RATIO_DOUBT = 1.5, 1.25
_NEAR_TARGET, _SMALLEST_DROP = 0.05, 0.02
_NEARLY_NONE, _SPECIFICITY_DROP = 0.1, 0.1
_USEFUL_KAPPA, _CLEAR_GAIN = 0.6, 0.2
_SOME_ABSTAIN, _MANY_ABSTAIN = 0.05, 0.25
Row = Mapping[str, Any]


@dataclass(frozen=True)
class Judgement:
    status: Status
    reason: str
    """A clause that several labels can share."""
    evidence: str = ""
    metrics: tuple[str, ...] = ()
    """Those to mark in the tables if it is a failure."""


@dataclass(frozen=True, kw_only=True)
class Scores:
    """One label in one test set."""

    rows: Mapping[str, Row]
    """By metric."""
    home: Mapping[str, Row]
    """At another site, the label's rows at home; otherwise empty."""
    classes: Mapping[str, Mapping[str, Row]]
    """If it has classes, the rows of each against the rest."""
    targets: Mapping[str, float]
    unit: str

    def shown(self, *names: str) -> str:
        return ", ".join(f"{in_prose(name)} {with_interval(self.rows[name])}" for name in names)

    @property
    def is_binary(self) -> bool:
        return "sensitivity" in self.rows

    def too_few(self, column: str, metric: str = "nll") -> Judgement | None:
        """The answer if nothing was learned, or if this count of a metric's cases is too low to go by.

        A label with classes is judged as a whole, so one rare class does not silence it.
        """
        row, every = self.rows[metric], self.rows["nll"]
        if np.isnan(every["value"]) and every["n_images"]:
            return Judgement(Status.UNCLEAR, "nothing could be learned from the training labels")
        if row[column if self.is_binary else "n_images"] < FEW_CASES:
            size = counted(row["n_images"], self.unit)
            evidence = f"{row['n_positive']:,} positive among {size}" if self.is_binary else size
            reason = f"it takes {FEW_CASES} test {plural(self.unit)} of each class"
            return Judgement(
                Status.UNCLEAR, reason + " that get a decision" * (row["n_images"] < every["n_images"]), evidence
            )
        return None

    def drop(self, name: str) -> float:
        """By how much the metric is lower than at home; 0 if that is slight, or may be the two test sets' noise."""
        if name not in self.home:
            return 0.0
        here, home = self.rows[name], self.home[name]
        drop = home["value"] - here["value"]
        noise = np.hypot(here["ci_high"] - here["value"], home["value"] - home["ci_low"])
        return drop if drop > noise and drop > _SMALLEST_DROP else 0.0

    def beside_home(self, name: str) -> str:
        return f"{self.shown(name)} against {self.home[name]['value']:.3f} at home"


def ranking(scores: Scores) -> Judgement:
    auroc, evidence = scores.rows["auroc"], scores.shown("auroc")
    if unclear := scores.too_few("n_rarest"):
        return unclear
    if not auroc["ci_low"] > 0.5:
        if auroc["ci_high"] < _USEFUL_AUROC:
            reason = "worse than guessing" if auroc["ci_high"] < 0.5 else "not clearly better than guessing"
            return Judgement(Status.FAILS, f"the ranking is {reason}", evidence, ("auroc",))
        return Judgement(Status.UNCLEAR, "the ranking may be useful, or no better than guessing", evidence)
    if scores.drop("auroc"):
        return Judgement(Status.WEAK, "the ranking is clearly worse than at home", scores.beside_home("auroc"))
    if auroc["value"] < _USEFUL_AUROC:
        return Judgement(Status.WEAK, "the ranking beats guessing, but is poor", evidence)
    return Judgement(Status.HOLDS, "the ranking is clearly better than guessing", evidence)


def probabilities(scores: Scores) -> Judgement:
    """ECE finds little in a rare label, whose probabilities are all small. The ratio O/E does."""
    ece, ratio = scores.rows["ece"], scores.rows.get("observed_expected")
    if unclear := scores.too_few("n_rarest"):
        return unclear
    evidence = scores.shown("ece")
    fails, weak = ece["ci_low"] > _ECE_LIMIT, ece["ci_low"] > 0 and ece["value"] > _ECE_LIMIT
    reason = "the probabilities are off"
    if ratio and ratio["value"] > 0:
        observed = ratio["n_positive"] / ratio["n_images"]
        surely = max(ratio["ci_low"], 1 / ratio["ci_high"])  # the factor by which they are off, at least
        fails |= surely > _RATIO_LIMIT
        if surely > 1 and max(ratio["value"], 1 / ratio["value"]) > _RATIO_DOUBT:
            weak, reason = True, f"the probabilities are too {'low' if ratio['value'] > 1 else 'high'}"
            evidence += f", on average {observed / ratio['value']:.1%} where {observed:.1%} are positive"
    if fails or weak:
        return Judgement(Status.FAILS if fails else Status.WEAK, reason, evidence, ("ece", "observed_expected"))
    if not ece["ci_high"] <= _ECE_UNSURE:
        return Judgement(Status.UNCLEAR, "the probabilities may be right, or far off", evidence)
    return Judgement(Status.HOLDS, "the probabilities show no clear error", evidence)


def decisions(scores: Scores) -> Judgement | None:
    """None unless the model abstains clearly more often than it should at home."""
    share = scores.rows.get("abstained")
    if not share or not share["ci_low"] > _SOME_ABSTAIN:
        return None
    reason = (
        f"it abstains on {share['value']:.0%} of the {plural(scores.unit)}, which are unlike its training images "
        "(adapt.json fits it to a new site)"
    )
    status = Status.FAILS if share["value"] > _MANY_ABSTAIN else Status.WEAK
    return Judgement(status, reason, scores.shown("abstained"), ("abstained",))


def threshold(scores: Scores) -> Judgement | None:
    """None for a label with classes, which has no threshold."""
    if not scores.is_binary:
        return None
    found, cleared = scores.rows["sensitivity"], scores.rows["specificity"]
    cases, negatives = found["n_images"], found["n_images"] - found["n_positive"]
    if negatives >= FEW_CASES and cleared["value"] < _NEARLY_NONE:
        reason = f"{_all_called(scores, cleared)} positive"
        return Judgement(Status.FAILS, reason, scores.shown("specificity"), ("specificity", "ppv"))
    if found["n_positive"] >= FEW_CASES and np.isnan(scores.rows["ppv"]["value"]) and found["value"] == 0:
        reason = f"all {counted(cases, scores.unit)} are called negative"
        return Judgement(Status.FAILS, reason, scores.shown("sensitivity"), ("sensitivity", "npv"))
    if unclear := scores.too_few("n_positive", "sensitivity"):
        return unclear
    others = (name for name in ("specificity", "ppv", "npv") if not np.isnan(scores.rows[name]["value"]))
    evidence = ", ".join(
        [scores.shown("sensitivity"), *(f"{in_prose(name)} {scores.rows[name]['value']:.2f}" for name in others)]
    )
    if (target := scores.targets.get("sensitivity")) is None:
        return Judgement(Status.UNCLEAR, "no target sensitivity is recorded", evidence)
    if (status := _against(found, target)) != Status.HOLDS:
        verb = {Status.UNCLEAR: "may miss", Status.WEAK: "falls short of", Status.FAILS: "misses"}[status]
        return Judgement(status, f"the sensitivity {verb} its target", evidence, ("sensitivity",))
    if scores.drop("specificity") > _SPECIFICITY_DROP:
        reason = "the sensitivity is in line with its target, but with more false alarms than at home"
        return Judgement(Status.WEAK, reason, scores.beside_home("specificity"))
    if cleared["value"] < 0.5:
        reason = f"the sensitivity is in line with its target, but most negative {plural(scores.unit)} are false alarms"
        return Judgement(Status.WEAK, reason, evidence)
    return Judgement(Status.HOLDS, "the sensitivity is in line with its target", evidence)


def called_classes(scores: Scores) -> Judgement | None:
    """What stands in for the threshold in a label with classes. A grade is judged by kappa."""
    if scores.is_binary:
        return None
    if unclear := scores.too_few("n_images", "accuracy"):
        return unclear
    metric = "qwk" if "qwk" in scores.rows else "accuracy"
    row, evidence = scores.rows[metric], scores.shown(metric)
    for name, rows in scores.classes.items():
        cleared = rows["specificity"]
        if cleared["n_images"] - cleared["n_positive"] >= FEW_CASES and cleared["value"] < _NEARLY_NONE:
            return Judgement(Status.FAILS, f"{_all_called(scores, cleared)} {name}", evidence, (metric,))
    present = [rows["sensitivity"] for rows in scores.classes.values()]
    guessing = 0 if metric == "qwk" else max(one["n_positive"] for one in present) / row["n_images"]
    if not row["ci_low"] > guessing:
        status = Status.FAILS if row["ci_high"] < guessing + _CLEAR_GAIN else Status.UNCLEAR
        return Judgement(
            status, "the calls are not clearly better than always the commonest class", evidence, (metric,)
        )
    if scores.drop(metric):
        return Judgement(Status.WEAK, "the calls are clearly worse than at home", scores.beside_home(metric))
    if lost := [one["label"] for one in present if one["n_positive"] >= FEW_CASES and one["value"] < _NEARLY_NONE]:
        return Judgement(Status.WEAK, f"nearly all cases of {joined(lost)} are called something else", evidence)
    if metric == "qwk" and row["value"] < _USEFUL_KAPPA:
        return Judgement(Status.WEAK, "the calls beat guessing, but agree poorly with the truth", evidence)
    return Judgement(Status.HOLDS, "the calls are clearly better than guessing", evidence)


def prediction_sets(scores: Scores) -> Judgement | None:
    """Only a failure. The coverage of all cases can hide that of one class."""
    if "coverage" not in scores.rows or "coverage" not in scores.targets or scores.too_few("n_images"):
        return None
    target = scores.targets["coverage"]
    if scores.is_binary:
        rows = {"positives": scores.rows["coverage_positive"], "negatives": scores.rows["coverage_negative"]}
    else:
        rows = {name: rows["coverage_positive"] for name, rows in scores.classes.items()}
    if not (missed := {name: row for name, row in rows.items() if _against(row, target) == Status.FAILS}):
        return None
    evidence = ", ".join(f"coverage of {name} {with_interval(row)}" for name, row in missed.items())
    metrics = tuple(row["metric"] for row in missed.values())
    return Judgement(Status.FAILS, f"the prediction sets miss their target coverage of {target:g}", evidence, metrics)


def _all_called(scores: Scores, specificity: Row) -> str:
    """Exactly all, if none of the negatives is cleared and no positive is missed."""
    rows = scores.classes.get(specificity["label"], scores.rows)
    exactly = specificity["value"] == 0 and not rows["sensitivity"]["value"] < 1
    return f"{'' if exactly else 'nearly '}all {counted(specificity['n_images'], scores.unit)} are called"


def _against(row: Row, target: float) -> Status:
    """A failure takes a margin, since the interval leaves out the threshold's own sampling error."""
    if row["ci_high"] < target:
        return Status.FAILS if row["ci_high"] < target - _NEAR_TARGET else Status.WEAK
    return Status.HOLDS if row["value"] >= target - _NEAR_TARGET else Status.UNCLEAR


def in_prose(metric: str) -> str:
    title = METRICS[metric].title
    return title if title.isupper() else title.lower()
