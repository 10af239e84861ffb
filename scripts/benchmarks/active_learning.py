"""A simulated labelling run."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from hma_monai.classifier.readout import Readout
from hma_monai.data.datasets import load_manifest
from hma_monai.data.splits import patient_folds, patient_subset
from hma_monai.labelling.loop import priorities
from hma_monai.labelling.retraining import Labelled, updated
from hma_monai.metrics.scores import auroc, nll
from hma_monai.workflows.datasets import load_labelled

from .cases import Cases, load_cases, training_settings

ROUNDS = (10, 20, 30, 40, 50, 75, 100, 125, 150, 200)
"""The simulated user retrains after this many labels in all."""
REPORTED = [0, 10, 50, 100, 200]


def active_learning(
    dataset_dir: str,
    elsewhere: str | None = None,
    seeds: int = 10,
    tuning: bool = False,
    **keys: object,
) -> None:
    """Test scores against labels spent. The data set's own labels stand in for the user's.

    The first model has seen 5% of the training patients, and the others are the pool. With `elsewhere` it has seen
    them all, and that data set is halved into pool and test. `tuning` scores on training patients in place of the test.
    `keys` are the classifier's, such as --modality.
    """
    settings = training_settings(dataset_dir, **keys)
    home = load_cases(load_labelled(settings), settings)
    training, test = (home.select(home.manifest.splits == split) for split in ("train", "test"))
    abroad = load_cases(load_manifest(elsewhere).with_labels(home.manifest.labels), settings) if elsewhere else None
    fully_trained = training.fit() if abroad else None
    rows = []
    for seed in range(seeds):
        if abroad and fully_trained:
            first, half = fully_trained, patient_folds(abroad.manifest.patients, 2, seed) == 0
            pool, test = abroad.select(half), abroad.select(~half)
        else:
            seen = np.isin(np.arange(len(training.features)), patient_subset(training.manifest, 0.05, seed))
            first, pool = training.select(seen).fit(), training.select(~seen)
        if tuning and not abroad:
            held_out = patient_folds(pool.manifest.patients, 3, seed) == 0
            pool, test = pool.select(~held_out), pool.select(held_out)
        for strategy in ("uncertainty", "random"):
            for spent, readout in label_pool(
                first, pool, np.random.default_rng(seed) if strategy == "random" else None
            ):
                rows.append({"seed": seed, "labels": spent, "strategy": strategy, **scores(readout, test)})
    report(pd.DataFrame(rows).query("labels in @REPORTED"))


def label_pool(first: Readout, pool: Cases, rng: np.random.Generator | None) -> Iterator[tuple[int, Readout]]:
    """The labels spent and the model served, round by round: at random with `rng`, else by uncertainty."""
    readout, done = first, np.zeros(len(pool.features), bool)
    yield 0, first
    for spent in ROUNDS:
        wanted = rng.random(len(done)) if rng else priorities(readout, [pool.features]).numpy()
        done[np.lexsort((-wanted, done))[: spent - done.sum()]] = True
        labelled = pool.select(done)
        readout = updated(
            first, Labelled([labelled.features], labelled.manifest.targets, labelled.manifest.patients), 0
        )
        yield spent, readout


def scores(readout: Readout, test: Cases) -> dict[str, float]:
    logits = readout([test.features]).numpy()
    return {
        name: float(score(logits, test.manifest.targets).mean()) for name, score in (("auroc", auroc), ("nll", nll))
    }


def report(results: pd.DataFrame) -> None:
    for metric in ("auroc", "nll"):
        table = results.pivot_table(metric, ["labels", "seed"], "strategy")
        by_labels = table.assign(difference=table["uncertainty"] - table["random"]).groupby("labels")
        print(f"\n{metric}: mean ± standard error over seeds")
        print(by_labels.mean().map("{:.3f}".format) + by_labels.sem().map(" ± {:.3f}".format))
        change = table - table.loc[0]
        print(f"change from the first model, over all runs: {change.min().min():+.3f} to {change.max().max():+.3f}")
