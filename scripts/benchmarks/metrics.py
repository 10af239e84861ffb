"""The patient bootstrap beside a scikit-learn loop, and the writing of a whole evaluation, on synthetic predictions."""

import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from hma_monai.metrics.bootstrap import bootstrap
from hma_monai.metrics.estimates import Scoring
from hma_monai.metrics.predictions import Predictions, Provenance
from hma_monai.metrics.settings import MetricSettings
from hma_monai.reporting.evaluation import write_evaluation

from . import measuring

timed = partial(measuring.timed, clock=time.process_time)


def simulated(images: int, labels: int, patients: int) -> Predictions:
    """About one image in ten is positive for each label."""
    rng = np.random.default_rng(0)
    logits = rng.normal(-2.8, 1.5, (images, labels)).astype(np.float32)
    return Predictions(
        labels=tuple(f"finding {number}" for number in range(labels)),
        images=np.arange(images).astype(str),
        patients=np.arange(images) % patients,
        logits=logits,
        truth=1.0 * (rng.random(logits.shape) < expit(logits)),
        groups={"sex": rng.choice(["female", "male"], images), "view": rng.choice(["AP", "PA"], images)},
    )


def peer_aurocs(result: Predictions, resamples: int) -> np.ndarray:
    """(labels, resamples), from the same draws of patients as ours."""
    assert result.truth is not None
    rng, patients = np.random.default_rng(0), result.patient_numbers
    population, scores = patients.max() + 1, []
    for _ in range(resamples):
        counts = np.bincount(rng.integers(population, size=population), minlength=population)
        rows = np.arange(len(patients)).repeat(counts[patients])
        scores.append(roc_auc_score(result.truth[rows], result.logits[rows], average=None))
    return np.array(scores).reshape(resamples, -1).T


def metrics(images: int = 25_596, labels: int = 14, patients: int = 2_797, peer_resamples: int = 50) -> None:
    """CPU seconds. The default size is that of NIH's test split. The peer's time is scaled up from `peer_resamples`."""
    settings = MetricSettings()
    result = simulated(images, labels, patients)
    estimates, ours = timed(partial(bootstrap, result, ["auroc"], settings))
    expected, peer = timed(partial(peer_aurocs, result, peer_resamples))
    np.testing.assert_allclose([one.draws[0, :peer_resamples] for one in estimates["auroc"].values()], expected)
    peer *= settings.bootstrap_resamples / peer_resamples
    print(f"{images:,} images of {patients:,} patients, {labels} labels, {settings.bootstrap_resamples:,} resamples")
    print(f"AUROC: {ours:.2f} s; scikit-learn loop: {peer:.1f} s; {peer / ours:.0f}× faster, with equal values")
    print(f"all metrics: {timed(partial(Scoring(settings).rows, result))[1]:.2f} s")
    results = [result, replace(result, setting="semi_supervised", label_fraction=0.1)]
    with tempfile.TemporaryDirectory() as folder:
        _, seconds = timed(partial(write_evaluation, Path(folder), results, Provenance(title="Benchmark"), settings))
    print(f"every table, figure and the report, for two settings: {seconds:.2f} s")
