"""One label's predictions, in the form that lets a metric score many resamples at once.

A bootstrap resample only changes how often each patient counts. So the cases are sorted once, and every sum
that a metric needs is one product with a (patients, resamples) matrix of counts.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit


@dataclass(frozen=True, kw_only=True)
class Cases:
    """The n images whose truth is known, by rising logit."""

    logits: np.ndarray
    """float64 (n,)."""
    truth: np.ndarray
    """bool (n,)."""
    patients: np.ndarray
    """(n,): each image's row in `counts`."""
    counts: np.ndarray
    """(patients, resamples): how often each patient was drawn. Column 0 is the test set itself: all ones."""
    called: np.ndarray
    """bool (n,): whether the image is called positive."""
    sets: np.ndarray | None = None
    """bool (n, 2): whether the conformal set holds "negative" and "positive"."""
    abstains: np.ndarray | None = None
    """bool (n,): whether the image got no decision."""

    @classmethod
    def of(
        cls,
        logits: np.ndarray,
        truth: np.ndarray,
        patients: np.ndarray | None = None,
        sets: np.ndarray | None = None,
        calls: np.ndarray | None = None,
        abstains: np.ndarray | None = None,
    ) -> Self:
        """From one label's columns, where NaN in either marks an image that does not count.

        By default an image is called positive from a probability of 0.5.
        """
        rows = np.flatnonzero(~np.isnan(logits) & ~np.isnan(truth))
        patients = np.zeros(len(logits), int) if patients is None else patients
        rows = rows[np.lexsort((patients[rows], logits[rows]))]
        return cls(
            logits=logits[rows].astype(np.float64),
            truth=truth[rows] == 1,
            patients=patients[rows],
            counts=np.ones((patients.max(initial=0) + 1, 1)),
            called=logits[rows] >= 0 if calls is None else calls[rows],
            sets=None if sets is None else sets[rows],
            abstains=None if abstains is None else abstains[rows],
        )

    @cached_property
    def probabilities(self) -> np.ndarray:
        return expit(self.logits)

    @cached_property
    def size(self) -> np.ndarray:
        """(resamples,): the number of images."""
        return self.sum(np.ones(len(self.logits)))

    @cached_property
    def positives(self) -> np.ndarray:
        """(resamples,): the number of positive images."""
        return self.sum(self.truth)

    def sum(self, values: np.ndarray) -> np.ndarray:
        """(resamples,) from one value per image."""
        return np.bincount(self.patients, values, len(self.counts)) @ self.counts

    def mean(self, values: np.ndarray) -> np.ndarray:
        """(resamples,) from one value per image."""
        return self.sum(values) / self.size

    def by_patient(self, bins: np.ndarray, values: np.ndarray, length: int) -> csr_array:
        """(length, patients) from one bin and one value per image. Times `counts`, it is each bin's sum."""
        return csr_array((values, (bins, self.patients)), (length, len(self.counts)))

    @cached_property
    def ranking(self) -> tuple[np.ndarray, np.ndarray]:
        """The positive and the negative images at each level, lowest first: two of (levels, resamples).

        A level is a distinct logit of a positive image. A negative one belongs to the highest level that it
        reaches, or to an extra level at the bottom. Rare findings therefore make short arrays.
        """
        levels, distinct = self._levels
        length = len(distinct) + 1
        both = self.by_patient(levels + length * self.truth, np.ones(len(levels)), 2 * length) @ self.counts
        return both[length:], both[:length]

    @cached_property
    def tied_pairs(self) -> np.ndarray:
        """(resamples,): the pairs of a positive and a negative image with the same logit."""
        levels, distinct = self._levels
        tied = ~self.truth & (self.logits == np.append(np.nan, distinct)[levels])
        if not tied.any():
            return np.zeros(self.counts.shape[1])
        shared, bins = np.unique(levels[tied], return_inverse=True)
        negatives = csr_array((np.ones(len(bins)), (bins, self.patients[tied])), (len(shared), len(self.counts)))
        return (self.ranking[0][shared] * (negatives @ self.counts)).sum(0)

    @cached_property
    def _levels(self) -> tuple[np.ndarray, np.ndarray]:
        """Each image's level, and the logits of the levels from 1 on."""
        distinct = np.unique(self.logits[self.truth])
        return np.searchsorted(distinct, self.logits, side="right"), distinct
