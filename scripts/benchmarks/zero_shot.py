"""Zero-shot scores from an encoder that is fine-tuned on the seen labels only.

Fine-tuning gets a data set of its own, without the unseen labels' columns and images, so that they cannot become
auxiliary targets. The seen outputs are then fitted on images that the encoder has learned: trust their ranking only.
"""

import shutil
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from hma_monai import load_model, run_bundle
from hma_monai.data.datasets import load_manifest
from hma_monai.zero_shot.task import USUAL_UNSEEN, teaching_rows


def write_seen(dataset_dir: Path, folder: Path) -> list[str]:
    """Copy the images that may teach the method, with a table of the seen labels. Return those."""
    table = load_manifest(dataset_dir)
    seen = [label for label in table.labels if label not in USUAL_UNSEEN]
    table = table.select(teaching_rows(table, seen)).with_labels(seen)
    folder.mkdir(parents=True, exist_ok=True)
    names = [Path(shutil.copy(path, folder)).name for path in table.paths()]
    labels = pd.DataFrame(table.targets, columns=seen)
    labels.assign(image=names, patient=table.patients, split="train").to_csv(folder / "labels.csv", index=False)
    return seen


def score(dataset_dir: Path, classifier: Path, root: Path, keys: dict[str, Any]) -> None:
    """The benchmark, and the model for use, on the encoder of `classifier`."""
    network, weights = load_model(classifier).classifier.encoders[0].network, root / "encoder.pt"
    assert network.architecture is not None
    torch.save(network.state_dict(), weights)
    encoder = {"backbone": weights, "backbone_heads": network.architecture.heads}
    for config in ("evaluate", "train"):
        run_bundle("chest_xray_zero_shot", config, dataset_dir=dataset_dir, output_dir=root / config, **encoder | keys)


def zero_shot(
    dataset_dir: str, output_dir: str, zero_shot_keys: dict[str, Any] | None = None, **fine_tuning: Any
) -> None:
    """Fine-tune with the keys `fine_tuning`, and run the zero-shot bundle on that encoder with `zero_shot_keys`."""
    data, root = Path(dataset_dir), Path(output_dir)
    keys = {"labels": write_seen(data, root / "seen"), "head": "fine_tune", "refit": False} | fine_tuning
    run_bundle("chest_xray_classification", "train", dataset_dir=root / "seen", output_dir=root / "classifier", **keys)
    score(data, root / "classifier", root, zero_shot_keys or {})
