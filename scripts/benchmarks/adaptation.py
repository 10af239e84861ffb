"""Scores at a new site against the labels spent there: `adapt`, beside a new head on the local labels alone."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from hma_monai.classifier.adaptation import Site, adapt, adaptable
from hma_monai.classifier.readout import Readout
from hma_monai.classifier.results import scored
from hma_monai.data.datasets import load_manifest
from hma_monai.metrics.estimates import MEAN, Scoring
from hma_monai.metrics.settings import MetricSettings
from hma_monai.workflows.adapt import AdaptationSettings
from hma_monai.workflows.datasets import load_labelled

from .cases import Cases, load_cases, training_settings

SCORING = Scoring(
    MetricSettings(bootstrap_resamples=20), ("auroc", "ece", "nll", "sensitivity", "specificity", "abstained")
)


def adaptation(
    dataset_dir: str,
    site_dir: str,
    spent: Sequence[int] = (15, 30, 50, 100),
    positives: int | None = None,
    draws: int = 20,
    **keys: object,
) -> None:
    """Means over draws of labelled images, with no unlabelled ones. Each is scored on the site's other patients.

    `positives` fixes their number for the first label. `keys` are the classifier's, such as --modality.
    """
    settings = training_settings(dataset_dir, **keys)
    home = load_cases(load_labelled(settings).split("train"), settings)
    site, shipped = load_cases(load_manifest(site_dir).with_labels(home.manifest.labels), settings), home.fit()
    rows = [{"labels": 0, "model": "as it is", **scores(shipped, site)}]
    for count in spent:
        for seed in range(draws):
            local = site.select(draw(site, count, positives, np.random.default_rng(seed)))
            test = site.select(~np.isin(site.manifest.patients, local.manifest.patients))
            examples = replace(local.examples(), fold_count=AdaptationSettings.model_fields["folds"].default)
            models = {
                "adapt": adapt(shipped, Site([local.features], examples), settings).readout,
                "new head": local.fit(),
            }
            enough = {"adapted": float(adaptable(examples).any())}
            rows += [{"labels": count, "model": name, **scores(one, test), **enough} for name, one in models.items()]
    print(pd.DataFrame(rows).groupby(["labels", "model"], sort=False).mean().round(3).to_string())


def draw(site: Cases, count: int, positives: int | None, rng: np.random.Generator) -> np.ndarray:
    order = rng.permutation(len(site.features))
    if positives is None:
        return order[:count]
    truth = site.manifest.targets[order, 0]
    return np.concatenate([order[truth == 1][:positives], order[truth == 0][: count - positives]])


def scores(readout: Readout, test: Cases) -> dict[str, float]:
    result = scored(readout.predict([test.features]), readout, test.manifest.labels, test.manifest)
    return {row["metric"]: row["value"] for row in SCORING.rows(result) if row["label"] == MEAN}
