"""The speed of the labelling server, through MONAI Label's client and through the page's routes."""

import hashlib
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hma_monai.classifier.storage import load_model
from hma_monai.core.files import write_json
from hma_monai.core.runs import RECORD
from hma_monai.labelling import journal
from hma_monai.labelling.journal import Entry, create_journal
from hma_monai.labelling.questions import Answers, questions_of

from .measuring import seconds


@contextmanager
def serving(model: str, studies: str | Path, *options: str) -> Iterator[str]:
    """The real server's address."""
    command = [str(Path(sys.executable).with_name("hma-monai")), "label", model, str(studies), "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield next(found for line in process.stdout if (found := re.search(r"http://\S+", line)))[0]
        finally:
            process.terminate()


def server(model: str, studies: str, labels: int = 200, repeats: int = 30) -> None:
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

        show, retrainings = partial(show_time, repeats=repeats), min(repeats, 5)
        image = [label_next() for _ in range(labels - 10 * (1 + retrainings))][-1]
        show("predict a study", lambda: client.infer("classifier", image, {}))
        show("predict an upload", lambda: client.infer("classifier", "", {}, file=f"{studies}/{image}"))
        show("choose the next image", lambda: client.next_sample("epistemic", {}))
        show("save a label", lambda: client.save_label(image, str(file)))
        retrain = partial(client.train_start, "classifier", {})
        show(f"retrain on up to {labels} labels, 10 of them new", retrain, repeats=retrainings, before=label_ten)


def worklist(model: str, images: int = 20_000, labelled: float = 0.5, repeats: int = 30) -> None:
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

            tab, show = {"reader": "Cleo", "holder": "tab"}, partial(show_time, repeats=repeats)
            for query in ({}, {"show": "unsure"}, {"show": "others", "words": "anna 01"}):
                show(f"worklist {query}", partial(ask, "worklist", None, reader="Cleo", **query))
            for mode in ("blind", "second", "epistemic", "random"):
                show(f"next image, {mode}", partial(next_image, mode))
            case, revisions = next_image("random"), count()
            show("save", lambda: ask("save", tab | case | {"answers": answers(), "revision": next(revisions)}))


def show_time(
    what: str, request: Callable[[], object], repeats: int, before: Callable[[], None] = lambda: None
) -> None:
    times = []
    for _ in range(1 + repeats):  # the first warms up
        before()
        times.append(1000 * seconds(request))
    print(f"{what}: {np.median(times[1:]):.1f} ms (median of {repeats}; at most {max(times[1:]):.1f})")
