"""The points of one label's curves."""

import numpy as np

from .cases import Cases
from .scores import CALIBRATION_BINS, calibration_bins


def roc_curve(cases: Cases) -> tuple[np.ndarray, np.ndarray]:
    """False and true positive rates from (0, 0) to (1, 1), with a point per distinct logit. Needs both classes."""
    _, starts = np.unique(cases.logits, return_index=True)
    false, true = (np.add.reduceat(kind, starts, dtype=int)[::-1].cumsum() for kind in (~cases.truth, cases.truth))
    return np.append(0, false / false[-1]), np.append(0, true / true[-1])


def reliability_curve(cases: Cases) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Mean probability, mean truth and number of images, in each of ECE's bins that holds any."""
    bins = calibration_bins(cases.probabilities)
    images, predicted, observed = (
        np.bincount(bins, values, CALIBRATION_BINS) for values in (None, cases.probabilities, cases.truth)
    )
    used = images > 0
    return predicted[used] / images[used], observed[used] / images[used], images[used]
