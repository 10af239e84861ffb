"""The metrics. Each takes logits, so that saturated probabilities do not tie, and computes in float64.

To add one, write a function from `Cases` to one value per resample, and put `@metric` above it. It then has an
interval, rows in every table and an entry in the report, where its docstring's first paragraph defines it.
A label with classes has the metrics that are given a formula for it at the end of this file.

Example:
    >>> auroc(np.array([[-1.0], [0.5], [0.0], [2.0]]), np.array([[0], [0], [1], [1]]))
    array([0.75])
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from . import classes
from .cases import Cases
from .classes import ClassCases, ClassFormula, macro
from .predictions import ClassLabel

CALIBRATION_BINS = 15
_STANDARD_ERRORS = 2
Formula = Callable[[Any], np.ndarray]
"""Of `Cases`, or of `ClassCases`."""
Share = tuple[np.ndarray, np.ndarray]
"""bool (n,) twice: the hits, and the images among which they are counted."""
Better = Literal["higher", "lower", "neither"]


@dataclass(frozen=True)
class Metric:
    formula: Formula
    """To (resamples,). A division of zero by zero marks the metric as undefined."""
    title: str
    better: Better
    needs_sets: bool = False
    limits: Formula | None = None
    """Where plain percentiles mislead: to (2, resamples), whose percentiles are the two ends of the interval."""
    for_classes: "Metric | None" = None
    """The same for `ClassCases`."""
    needs_grades: bool = False
    of_calls: bool = False
    """It is given only the cases that got a decision."""

    def version_for(self, label: ClassLabel | None) -> "Metric | None":
        """The one for a label with classes, or for a binary one; None if it has no such metric."""
        if self.needs_grades:
            return self if label and label.ordinal else None
        return self.for_classes if label else self

    @property
    def heading(self) -> str:
        """The title, with an arrow to the better side."""
        return self.title + {"higher": "\N{NO-BREAK SPACE}↑", "lower": "\N{NO-BREAK SPACE}↓"}.get(self.better, "")

    @property
    def definition(self) -> str:
        return " ".join(str(inspect.getdoc(self.formula)).partition("\n\n")[0].split())

    def __call__(self, logits: ArrayLike, truth: ArrayLike) -> np.ndarray:
        """(labels,) from two arrays of (images, labels). A truth of NaN is ignored; an undefined score is NaN."""
        columns = zip(np.asarray(logits, np.float64).T, np.asarray(truth, np.float64).T, strict=True)
        with np.errstate(invalid="ignore"):
            return np.array([self.formula(Cases.of(*label))[0] for label in columns])


METRICS: dict[str, Metric] = {}


def metric(
    title: str, better: Better, *, needs_sets: bool = False, of_calls: bool = False, limits: Formula | None = None
) -> Callable[[Formula], Metric]:
    """Enter a formula in `METRICS`, under its own name."""

    def register(formula: Formula) -> Metric:
        METRICS[formula.__name__] = Metric(formula, title, better, needs_sets, limits, of_calls=of_calls)
        return METRICS[formula.__name__]

    return register


@metric("AUROC", "higher")
def auroc(cases: Cases) -> np.ndarray:
    """The area under the ROC curve: the chance that a positive image outranks a negative one. Ties count half."""
    positives, negatives = cases.ranking
    wins = np.einsum("lr,lr->r", positives[1:], negatives[:-1].cumsum(0)) + cases.tied_pairs / 2
    return wins / (positives.sum(0) * negatives.sum(0))


@metric("AUPRC", "higher")
def auprc(cases: Cases) -> np.ndarray:
    """Average precision: the mean, over positive images, of the precision at that image's logit, without
    interpolation. Guessing scores the share of positive images."""
    positives, negatives = (counts[::-1] for counts in cases.ranking)
    found, false_alarms = positives.cumsum(0), negatives.cumsum(0)
    precision = found / np.maximum(found + false_alarms, 1)
    return np.where(false_alarms[-1] > 0, np.einsum("lr,lr->r", positives, precision) / found[-1], np.nan)


@metric("Accuracy", "higher")
def accuracy(cases: Cases) -> np.ndarray:
    """The share of images called correctly, where a probability of 0.5 or more is called positive."""
    return cases.mean((cases.logits >= 0) == cases.truth)


def _share_limits(hits: np.ndarray, among: np.ndarray, cases: Cases) -> np.ndarray:
    """Resampling 30 hits out of 30 never yields a miss. As in Clopper and Pearson's interval, the lower end
    therefore counts one more case as a miss, and the upper end as a hit."""
    middle = len(cases.patients) // 2
    extra = cases.counts[cases.patients[middle : middle + 1]].sum(0)  # drawn as often as some patient is
    return np.where(among > 0, np.stack([hits, hits + extra]) / (among + extra), np.nan)


def share(title: str, **options: bool) -> Callable[[Callable[[Cases], Share]], Metric]:
    """`metric` for a share of some images."""

    def register(select: Callable[[Cases], Share]) -> Metric:
        def counts(cases: Cases) -> tuple[np.ndarray, np.ndarray]:
            hits, among = select(cases)
            return cases.sum(hits & among), cases.sum(among)

        formula = wraps(select)(lambda cases: np.divide(*counts(cases)))
        return metric(title, "higher", limits=lambda cases: _share_limits(*counts(cases), cases), **options)(formula)

    return register


@share("Sensitivity", of_calls=True)
def sensitivity(cases: Cases) -> Share:
    """Of the positive images that got a decision, the share that reach the operating threshold (by default 0.5)."""
    return cases.called, cases.truth


@share("Specificity", of_calls=True)
def specificity(cases: Cases) -> Share:
    """Of the negative images that got a decision, the share below the operating threshold (by default 0.5)."""
    return ~cases.called, ~cases.truth


@share("PPV", of_calls=True)
def ppv(cases: Cases) -> Share:
    """Positive predictive value: the share of positive calls that are right. It falls where a finding is rarer."""
    return cases.truth, cases.called


@share("NPV", of_calls=True)
def npv(cases: Cases) -> Share:
    """Negative predictive value: the share of negative calls that are right. It falls where a finding is commoner."""
    return ~cases.truth, ~cases.called


@metric("Abstained", "lower")
def abstained(cases: Cases | ClassCases) -> np.ndarray:
    """The share of images that got no decision, being unlike the training images. They count in every score of the
    probabilities, and in none of the calls."""
    return cases.mean(np.zeros(len(cases.truth)) if cases.abstains is None else cases.abstains)


def calibration_bins(probabilities: np.ndarray) -> np.ndarray:
    """Each probability's bin. A bin holds its lower edge, and the last one also holds 1."""
    return np.searchsorted(np.arange(1, CALIBRATION_BINS) / CALIBRATION_BINS, probabilities, side="right")


def _residuals(cases: Cases) -> csr_array:
    return cases.by_patient(calibration_bins(cases.probabilities), cases.truth - cases.probabilities, CALIBRATION_BINS)


def _calibration_gaps(cases: Cases) -> np.ndarray:
    """(bins, resamples): each bin's share of the images × (mean truth − mean probability)."""
    return _residuals(cases) @ cases.counts / cases.size


def _ece_limits(cases: Cases) -> np.ndarray:
    """Noise in a gap can only add to ECE, and resampling adds it again, so plain percentiles lie too high.

    They would never reach 0 for a perfect model, and can exclude the measured value. We resample the error
    instead. A gap g measured with error e adds |g + e| − |g| too much: at least sign(g)·e, and the more the nearer g
    is to zero. For the lower end we therefore take each gap to be as small as its standard error allows.
    """
    gaps = _calibration_gaps(cases)
    measured, errors = gaps[:, :1], gaps - gaps[:, :1]
    margins = _STANDARD_ERRORS * np.sqrt(_residuals(cases).power(2).sum(1))[:, None] / cases.size[0]
    smallest = np.sign(measured) * np.maximum(np.abs(measured) - margins, 0)
    excess = np.stack([np.abs(smallest + errors) - np.abs(smallest), np.sign(measured) * errors])
    return np.abs(measured).sum() - excess.sum(1)


@metric("ECE", "lower", limits=_ece_limits)
def ece(cases: Cases) -> np.ndarray:
    """Expected calibration error of the positive-class probability, in 15 bins of equal width, the last one
    closed: Σ (share of images in the bin) · |mean truth − mean probability|."""
    return np.abs(_calibration_gaps(cases)).sum(0)


@metric("O/E", "neither")
def observed_expected(cases: Cases) -> np.ndarray:
    """The number of positives observed, over the number expected from the probabilities. Above 1 the probabilities
    are too low, and below 1 too high."""
    expected = cases.sum(cases.probabilities)
    return cases.positives / np.where(expected > 0, expected, np.nan)


@metric("NLL", "lower")
def nll(cases: Cases) -> np.ndarray:
    """Negative log-likelihood: the mean of −ln of the true answer's probability, in nats."""
    return cases.mean(np.logaddexp(0, np.where(cases.truth, -cases.logits, cases.logits)))


@metric("Brier", "lower")
def brier(cases: Cases) -> np.ndarray:
    """The mean of (probability − truth)²."""
    return cases.mean((cases.probabilities - cases.truth) ** 2)


@metric("Coverage", "higher", needs_sets=True)
def coverage(cases: Cases) -> np.ndarray:
    """The share of images whose conformal set holds the true answer."""
    assert cases.sets is not None
    return cases.mean(np.where(cases.truth, cases.sets[:, 1], cases.sets[:, 0]))


@share("Coverage of positives", needs_sets=True)
def coverage_positive(cases: Cases) -> Share:
    """The share of positive images whose conformal set holds "positive"."""
    assert cases.sets is not None
    return cases.sets[:, 1], cases.truth


@share("Coverage of negatives", needs_sets=True)
def coverage_negative(cases: Cases) -> Share:
    """The share of negative images whose conformal set holds "negative"."""
    assert cases.sets is not None
    return cases.sets[:, 0], ~cases.truth


@metric("Set size", "lower", needs_sets=True)
def set_size(cases: Cases) -> np.ndarray:
    """The mean number of answers in a conformal set: 1 is a firm call, and more mean "cannot tell"."""
    assert cases.sets is not None
    return cases.mean(cases.sets.sum(1))


def _for_classes(name: str, formula: ClassFormula, limits: ClassFormula | None = None, of_calls: bool = False) -> None:
    version = replace(METRICS[name], formula=formula, limits=limits, of_calls=of_calls)
    METRICS[name] = replace(METRICS[name], for_classes=version)


_for_classes("auroc", macro(auroc.formula))
_for_classes("auprc", macro(auprc.formula))
_for_classes("accuracy", classes.accuracy, of_calls=True)
_for_classes("abstained", abstained.formula)
_for_classes("ece", macro(ece.formula), macro(_ece_limits))
_for_classes("nll", classes.nll)
_for_classes("brier", classes.brier)
_for_classes("coverage", classes.coverage)
_for_classes("set_size", classes.set_size)
METRICS["qwk"] = Metric(classes.kappa, "Kappa", "higher", needs_grades=True, of_calls=True)
