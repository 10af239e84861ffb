"""The metrics of a label with classes, for many resamples at once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit, log_expit

from .cases import Cases


@dataclass(frozen=True, kw_only=True)
class ClassCases:
    """The n cases whose class is known, among K classes."""

    logits: np.ndarray
    """float64 (n, K): of each class against the rest."""
    truth: np.ndarray
    """(n,): the class's place."""
    called: np.ndarray
    """(n,): the same for the class that is called."""
    patients: np.ndarray
    counts: np.ndarray
    """As in `Cases`."""
    sets: np.ndarray | None = None
    """bool (n, K): the classes in the prediction set."""
    abstains: np.ndarray | None = None
    """bool (n,): whether the case got no decision."""

    def mean(self, values: np.ndarray) -> np.ndarray:
        """(resamples,) from one value per case."""
        total, size = (np.bincount(self.patients, each, len(self.counts)) @ self.counts for each in (values, None))
        return total / size

    def of_truth(self, values: np.ndarray) -> np.ndarray:
        """(n,) from (n, K): each case's value for its true class."""
        return values[np.arange(len(values)), self.truth]

    @cached_property
    def confusion(self) -> np.ndarray:
        """(true class, called class, resamples): numbers of cases."""
        classes = self.logits.shape[1]
        cells = (np.ones(len(self.truth)), (self.truth * classes + self.called, self.patients))
        return (csr_array(cells, (classes**2, len(self.counts))) @ self.counts).reshape(classes, classes, -1)

    @cached_property
    def against_the_rest(self) -> list[Cases]:
        each = (Cases.of(logits, self.truth == place, self.patients) for place, logits in enumerate(self.logits.T))
        return [replace(cases, counts=self.counts) for cases in each]


ClassFormula = Callable[[ClassCases], np.ndarray]


def macro(formula: Callable[[Cases], np.ndarray]) -> ClassFormula:
    """The mean over those classes for which `formula` is defined. Where a resample lacks one, it keeps its value."""

    def mean(cases: ClassCases) -> np.ndarray:
        scores = np.array([formula(one) for one in cases.against_the_rest])
        measured = scores[..., :1]
        kept = np.where(np.isnan(scores), measured, scores)
        return np.nansum(kept, 0) / (~np.isnan(measured)).sum(0)

    return mean


def kappa(cases: ClassCases) -> np.ndarray:
    """Cohen's kappa with quadratic weights: 1 − the squared error of the called grade / that of chance agreement."""
    places, confusion = np.arange(cases.logits.shape[1]), cases.confusion
    weights = (places[:, None] - places) ** 2
    by_chance = np.einsum("tc,tr,cr->r", weights, confusion.sum(1), confusion.sum(0)) / confusion.sum((0, 1))
    return 1 - np.einsum("tc,tcr->r", weights, confusion) / by_chance


def accuracy(cases: ClassCases) -> np.ndarray:
    return cases.mean(cases.called == cases.truth)


def nll(cases: ClassCases) -> np.ndarray:
    return cases.mean(-log_expit(cases.of_truth(cases.logits)))


def brier(cases: ClassCases) -> np.ndarray:
    return cases.mean(((expit(cases.logits) - np.eye(cases.logits.shape[1])[cases.truth]) ** 2).sum(1))


def coverage(cases: ClassCases) -> np.ndarray:
    assert cases.sets is not None
    return cases.mean(cases.of_truth(cases.sets))


def set_size(cases: ClassCases) -> np.ndarray:
    assert cases.sets is not None
    return cases.mean(cases.sets.sum(1))
