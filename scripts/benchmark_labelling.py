"""A simulated labelling run, and the speed of the labelling server.

python scripts/benchmark_labelling.py simulate DATASET_DIR [--modality fundus] [--elsewhere DIR] [--tuning]
python scripts/benchmark_labelling.py speed MODEL_DIR STUDIES_DIR
python scripts/benchmark_labelling.py worklist MODEL_DIR [--images 20000]
"""

import hashlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import fire
import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from hma_monai.classifier.backbones import load_backbones
from hma_monai.classifier.features import extract_features
from hma_monai.classifier.heads.base import Examples
from hma_monai.classifier.image_set import load_images
from hma_monai.classifier.readout import Readout, ReadoutSettings, fit_readout
from hma_monai.classifier.storage import load_model
from hma_monai.core.distributed import select_device
from hma_monai.core.files import write_json
from hma_monai.core.runs import RECORD
from hma_monai.data.datasets import load_manifest
from hma_monai.data.manifest import Manifest
from hma_monai.data.splits import patient_folds, patient_subset
from hma_monai.labelling import journal
from hma_monai.labelling.journal import Entry, create_journal
from hma_monai.labelling.loop import priorities
from hma_monai.labelling.questions import Answers, questions_of
from hma_monai.labelling.retraining import Labelled, updated
from hma_monai.metrics.scores import auroc, nll
from hma_monai.workflows.datasets import load_labelled
from hma_monai.workflows.train import TrainingSettings

ROUNDS = (10, 20, 30, 40, 50, 75, 100, 125, 150, 200)
"""The simulated user retrains after this many labels in all."""
REPORTED = [0, 10, 50, 100, 200]


class Cases(NamedTuple):
    manifest: Manifest
    features: Tensor

    def select(self, rows: np.ndarray) -> "Cases":
        return Cases(self.manifest.select(rows), self.features[rows])

    def examples(self) -> Examples:
        return Examples(torch.tensor(self.manifest.targets), self.manifest.patients)

    def fit(self) -> Readout:
        return fit_readout([self.features], self.examples(), ReadoutSettings())[0]


def simulate(
    dataset_dir: str,
    modality: str = "chest_xray",
    elsewhere: str | None = None,
    seeds: int = 10,
    tuning: bool = False,
    **keys: object,
) -> None:
    """Test scores against labels spent. The data set's own labels stand in for the user's.

    The first model has seen 5% of the training patients, and the others are the pool. With `elsewhere` it has seen
    them all, and that data set is halved into pool and test. `tuning` scores on training patients in place of the test.
    `keys` are the classifier's, such as --backbone.
    """
    settings = TrainingSettings.parse({"dataset_dir": dataset_dir, "output_dir": ".", "modality": modality} | keys)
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


def load_cases(manifest: Manifest, settings: TrainingSettings) -> Cases:
    backbones = load_backbones(settings.backbone, settings, "probabilities", 0)
    images = load_images(manifest, backbones.preprocessing, backbones.image_size, settings.cache_dir)
    return Cases(manifest, extract_features(backbones.encoders, images.pixels, select_device(), settings.cache_dir)[0])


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


@contextmanager
def serving(model: str, studies: str | Path, *options: str) -> Iterator[str]:
    """The real server's address."""
    command = [str(Path(sys.executable).with_name("hma-monai")), "label", model, str(studies), "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield next(found for line in server.stdout if (found := re.search(r"http://\S+", line)))[0]
        finally:
            server.terminate()


def speed(model: str, studies: str, labels: int = 200) -> None:
    """Time MONAI Label's client against the server, for a model of binary labels. It sends the model's own guesses."""
    from monailabel.client import MONAILabelClient

    with tempfile.TemporaryDirectory() as scratch, serving(model, studies, "--output_dir", f"{scratch}/out") as url:
        client, file = MONAILabelClient(url), Path(scratch, "label.json")

        def label_next() -> str:
            image = client.next_sample("random", {})["id"]
            rows = json.loads(client.infer("classifier", image, {})[1])["prediction"]
            file.write_text(json.dumps({row["label"]: row["positive"] for row in rows}))
            client.save_label(image, str(file))
            return image

        def label_ten() -> None:
            for _ in range(10):
                label_next()

        image = [label_next() for _ in range(labels - 60)][-1]
        show_time("predict a study", lambda: client.infer("classifier", image, {}))
        show_time("predict an upload", lambda: client.infer("classifier", "", {}, file=f"{studies}/{image}"))
        show_time("choose the next image", lambda: client.next_sample("epistemic", {}))
        show_time("save a label", lambda: client.save_label(image, str(file)))
        retrain = partial(client.train_start, "classifier", {})
        show_time(f"retrain on up to {labels} labels, 10 of them new", retrain, repeats=5, before=label_ten)


def worklist(model: str, images: int = 20_000, labelled: float = 0.5) -> None:
    """Time the page's requests on a folder of small random images, of which two readers have `labelled` a share."""
    import httpx

    questions, rng = questions_of(load_model(Path(model))), np.random.default_rng(0)

    def answers() -> Answers:
        return {question.name: question.options[rng.integers(len(question.options))] for question in questions}

    with tempfile.TemporaryDirectory() as scratch:
        folder, entries = Path(scratch, "studies"), []
        folder.mkdir()
        for number in range(images):
            Image.fromarray(rng.integers(256, size=(32, 32), dtype=np.uint8)).save(
                path := folder / f"IM{number:06}.png"
            )
            known = {"event": "answered", "image": path.name, "picture": hashlib.sha256(path.read_bytes()).hexdigest()}
            for reader in ("Anna", "Ben") if rng.random() < labelled else ():
                entries.append(Entry.model_validate(known | {"reader": reader, "answers": answers()}))
        create_journal(folder / "labelling" / journal.FILE, entries)
        run = {"kind": "labelling", "settings": {}, "inputs": {}, "writes": [], "hma_monai_version": ""}
        write_json(folder / "labelling" / RECORD, run)
        with (
            serving(model, folder, "--cache_dir", f"{scratch}/cache") as url,
            httpx.Client(base_url=url, trust_env=False) as page,
        ):

            def ask(route: str, body: dict[str, Any] | None = None, **query: str) -> httpx.Response:
                return page.request(
                    "POST" if body else "GET", f"view/{route}", params=query, json=body
                ).raise_for_status()

            def next_image(mode: str) -> dict[str, Any]:
                case = ask("case", tab | {"mode": mode}).json()
                ask("image", image=case["image"])
                return case

            tab = {"reader": "Cleo", "holder": "tab"}
            for query in ({}, {"show": "unsure"}, {"show": "others", "words": "anna 01"}):
                show_time(f"worklist {query}", partial(ask, "worklist", None, reader="Cleo", **query))
            for mode in ("blind", "second", "epistemic", "random"):
                show_time(f"next image, {mode}", partial(next_image, mode))
            case, revisions = next_image("random"), count()
            show_time("save", lambda: ask("save", tab | case | {"answers": answers(), "revision": next(revisions)}))


def show_time(
    what: str, request: Callable[[], object], repeats: int = 30, before: Callable[[], None] = lambda: None
) -> None:
    seconds = []
    for _ in range(1 + repeats):  # the first warms up
        before()
        start = time.perf_counter()
        request()
        seconds.append(time.perf_counter() - start)
    print(
        f"{what}: {1000 * np.median(seconds[1:]):.1f} ms (median of {repeats}; at most {1000 * max(seconds[1:]):.1f})"
    )


if __name__ == "__main__":
    fire.Fire({"simulate": simulate, "speed": speed, "worklist": worklist})
