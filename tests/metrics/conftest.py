import numpy as np
import pytest
from scipy.special import expit

from hma_monai.metrics.predictions import Predictions


@pytest.fixture(scope="session")
def simulate():
    """Makes predictions that are calibrated unless `slope` says otherwise. A patient's `visits` are identical."""

    def make(patients=150, labels=1, visits=1, slope=1.0, seed=0, **fields):
        rng = np.random.default_rng(seed)
        risk = rng.normal(-0.7, 1.5, (patients, labels))
        arrays = {"logits": slope * risk, "truth": 1.0 * (rng.random(risk.shape) < expit(risk))}
        arrays["patients"] = np.arange(patients)
        arrays = {name: values.repeat(visits, 0) for name, values in arrays.items()}
        return Predictions(labels=tuple("abcdef"[:labels]), images=np.arange(patients * visits), **arrays | fields)

    return make
