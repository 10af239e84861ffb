"""The pointing game of docs/heat_maps.md: how often a map's peak lies on the finding, beside Grad-CAM and controls."""

import time
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy import ndimage
from torch import Tensor

from hma_monai import load_model
from hma_monai.classifier.attribution import Attribution
from hma_monai.classifier.heat_maps import HeatMapper
from hma_monai.classifier.model import Model
from hma_monai.data.datasets import load_manifest
from hma_monai.data.names import label_key
from hma_monai.networks.taps import Taps
from hma_monai.transforms.inverse import resized

OURS, CONTROL = "heat map", "fixed point"
BOX_SIDE, MASK_WIDTH = 256, 536
NEAR = 0.01
"""A peak within this share of the photograph's width of a lesion counts as a hit."""


class Finding(NamedTuple):
    path: str
    label: str
    patient: str
    split: str
    region: np.ndarray
    """bool (rows, columns), over the whole image."""


class GradCam(Taps):
    """Selvaraju et al., 2017, at a ConvNet's last map or at the input of a ViT's last block."""

    def evidence(self, gradients: Sequence[Tensor], size: int) -> Tensor:
        values, slopes = self.on_grid(self.activations[-1].detach()), self.on_grid(gradients[-1])
        return self.enlarged((slopes.mean((1, 2), keepdim=True) * values).sum(0).cpu(), size)

    def enlarged(self, cells: Tensor, size: int) -> Tensor:
        return resized(cells.clamp(min=0)[None], (size, size))[0]


class SmoothedGradCam(GradCam):
    def enlarged(self, cells: Tensor, size: int) -> Tensor:
        return self.smoothed(cells, size).clamp(min=0)


def boxes(model: Model, folder: Path, table: Path) -> Iterator[Finding]:
    """`table` has image, label, left, top, right and bottom, as shares of width and height."""
    images, labels = load_manifest(folder), {label_key(label): label for label in model.labels}
    rows, paths = {Path(name).stem: row for row, name in enumerate(images.images)}, images.paths()
    steps = (np.arange(BOX_SIDE) + 0.5) / BOX_SIDE
    for box in pd.read_csv(table).to_dict("records"):
        row, label = rows.get(Path(box["image"]).stem), labels.get(label_key(box["label"]))
        if row is not None and label is not None:
            down, across = ((box[a] <= steps) & (steps <= box[b]) for a, b in (("top", "bottom"), ("left", "right")))
            yield Finding(paths[row], label, images.patients[row], images.splits[row], np.outer(down, across))


def masks(model: Model, folder: Path) -> Iterator[Finding]:
    """Each NAME.jpg has a NAME_mask.png of all its lesions. The first half by name is for tuning."""
    photographs = sorted(folder.glob("*.jpg"))
    for number, path in enumerate(photographs):
        mask = Image.open(path.with_name(f"{path.stem}_mask.png")).convert("L")
        small = mask.resize((MASK_WIDTH, round(MASK_WIDTH * mask.height / mask.width)), Image.Resampling.BOX)
        near = ndimage.distance_transform_edt(np.asarray(small) == 0) <= NEAR * MASK_WIDTH
        yield Finding(
            str(path), model.labels[-1], path.stem, "train" if 2 * number < len(photographs) else "test", near
        )


def with_random_head(model: Model) -> Model:
    """Each label's weights are shuffled over the features."""
    classifier, generator = deepcopy(model.classifier), torch.Generator().manual_seed(0)
    for head in classifier.readout.heads:
        for weights in head.get_parameter("linear.weight"):
            weights.copy_(weights[torch.randperm(len(weights), generator=generator)])
    return replace(model, classifier=classifier)


def fixed_point(finding: Finding, training: Sequence[Finding]) -> int:
    """The place that most other patients' training regions of this label hold; of equals, the most central to them."""
    regions = [other.region for other in training if other.label == finding.label and other.patient != finding.patient]
    counts = np.sum(regions, 0, dtype=np.float32)
    return int(np.where(counts == counts.max(), ndimage.uniform_filter(counts, 15), 0).argmax())


def pointing_game(model: Model, findings: Sequence[Finding], split: str) -> pd.DataFrame:
    """A row for each finding of the `split`, with 1 for each method that hits it. An empty map is a miss."""
    mappers = {name: HeatMapper(model) for name in (OURS, "Grad-CAM", "Grad-CAM, smoothed")}
    mappers["Grad-CAM"].attribution = Attribution(model.classifier, GradCam)
    mappers["Grad-CAM, smoothed"].attribution = Attribution(model.classifier, SmoothedGradCam)
    mappers["random head"] = HeatMapper(with_random_head(model))
    training, rows = [finding for finding in findings if finding.split == "train"], []
    for finding in (finding for finding in findings if finding.split == split):
        row, region = {"label": finding.label, "patient": finding.patient}, finding.region.ravel()
        maps = {
            name: each(finding.path, [finding.label], finding.region.shape, False) for name, each in mappers.items()
        }
        hits = {name: float(heat_map.any() and region[heat_map.argmax()]) for name, heat_map in maps.items()}
        rows.append(
            row | hits | {CONTROL: float(region[fixed_point(finding, training)]), "random point": region.mean()}
        )
    return pd.DataFrame(rows)


def summary(hits: pd.DataFrame, resamples: int = 2000) -> pd.DataFrame:
    """Percentages by label and their mean, with 95% intervals from resampling patients."""
    patients, known = pd.factorize(hits["patient"])
    draws = np.random.default_rng(0).multinomial(len(known), np.full(len(known), 1 / len(known)), resamples)
    weights = np.vstack([np.ones(len(known)), draws])[:, patients]  # the first row is the sample itself
    scores = hits.drop(columns=["label", "patient"]).assign(lead=hits[OURS] - hits[CONTROL])
    members = {label: (hits["label"] == label).to_numpy() for label in sorted(set(hits["label"]))}
    with np.errstate(invalid="ignore"):
        shares = {
            label: 100 * weights[:, rows] @ scores[rows].to_numpy() / weights[:, rows].sum(1, keepdims=True)
            for label, rows in members.items()
        }
    shares["mean"] = np.nanmean(list(shares.values()), 0)

    def cells(values: np.ndarray) -> list[str]:
        lows, highs = np.nanpercentile(values[1:], [2.5, 97.5], axis=0)
        return [
            f"{value:.0f} ({low:.0f} to {high:.0f})" for value, low, high in zip(values[0], lows, highs, strict=True)
        ]

    table = pd.DataFrame(list(map(cells, shares.values())), index=list(shares), columns=scores.columns)
    return table.assign(findings=[*(rows.sum() for rows in members.values()), len(hits)])


def cost(model: Model, paths: Sequence[str]) -> str:
    mapper, seconds = HeatMapper(model), []
    for labels in (mapper.labels[-1:], mapper.labels):
        mapper(paths[0], labels, (BOX_SIDE, BOX_SIDE))
        start = time.process_time()
        for path in paths:
            mapper(path, labels, (BOX_SIDE, BOX_SIDE))
        seconds.append((time.process_time() - start) / len(paths))
    return f"CPU seconds for an image: {seconds[0]:.2f} with one label, {seconds[1]:.2f} with all {len(mapper.labels)}."


def heat_maps(
    model: str, dataset_dir: str, table: str | None = None, split: str = "test", cost_only: bool = False
) -> None:
    """The pointing game, and the time that a map takes.

    Args:
        model: A classifier with a linear head.
        table: The findings' boxes. Without it, each NAME.jpg has a NAME_mask.png of its lesions.
        split: Tune on train only.
    """
    loaded, folder = load_model(model), Path(dataset_dir)
    findings = list(boxes(loaded, folder, Path(table)) if table else masks(loaded, folder))
    if not cost_only:
        print(summary(pointing_game(loaded, findings, split)).to_string(), flush=True)
    print(cost(loaded, [finding.path for finding in findings[:10]]))
