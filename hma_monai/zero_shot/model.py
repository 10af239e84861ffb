"""The one module that a zero-shot bundle stores: a classifier of the seen labels, and a layer for the unseen."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..classifier.heads.base import blank_linear
from ..classifier.model import Model
from ..classifier.network import Classifier, build_classifier
from ..classifier.passes import SampledEncoder
from ..classifier.readout import Features, Readout, side_by_side
from ..classifier.storage import read_model
from ..classifier.units import Units
from ..data.manifest import Manifest
from ..metrics.prediction_rows import prediction_table
from ..metrics.predictions import Predictions

TITLE = "Zero-shot chest X-ray findings"
_NOT_RECORDED = "not recorded"  # an earlier release kept its verdict in the notes only


class ZeroShotClassifier(Classifier):
    """The text is already in the weights of `unseen`, so no text model is needed to use it."""

    similarities: Tensor
    """(unseen, seen): those cosines of Dict_Text."""

    def __init__(self, encoders: Sequence[SampledEncoder], readout: Readout, unseen: int) -> None:
        super().__init__(encoders, readout)
        self.unseen = blank_linear(sum(encoder.network.feature_width for encoder in encoders), unseen).eval()
        self.register_buffer("similarities", torch.zeros(unseen, readout.labels))

    def logits(self, features: Features) -> Tensor:
        """(batch, seen + unseen): calibrated ones, then zero-shot scores that only rank images."""
        return torch.cat([self.readout(features), self.unseen(side_by_side(features))], 1)

    def definition(self) -> dict[str, Any]:
        return super().definition() | {"unseen": self.unseen.out_features}


def build_zero_shot(outputs: int = 10, unseen: int = 4, **more: Any) -> Classifier:
    """A bundle's `network_def`: that of `build_classifier` for the seen `outputs`, with `unseen` more."""
    seen = build_classifier(outputs=outputs, **more)
    return ZeroShotClassifier(seen.encoders, seen.readout, unseen)


class ZeroShotModel(Model):
    """Its labels are the seen ones, then the unseen."""

    kind = "zero_shot"
    build = staticmethod(build_zero_shot)
    bundles: ClassVar = {"chest_xray": "chest_xray_zero_shot"}
    titles: ClassVar = {"chest_xray": TITLE}
    summary = "Gives an image a calibrated probability for each seen label, and a score for each unseen one"
    outputs = (
        "in the order above: probabilities for the seen labels, then scores for the unseen. The `inference` config "
        "marks the latter in the column `zero_shot`, says under `verdict` whether each beat the controls, and gives "
        "them no probability, threshold or uncertainty."
    )

    def table(self, images: Manifest, features: Features, logits: Tensor, units: Units | None = None) -> pd.DataFrame:
        """The classifier's rows for the seen labels. An unseen label's has a `score` and a `verdict` only."""
        readout = self.classifier.readout
        count, names = readout.labels, images.images
        seen = self.result(images, features, logits)
        unseen = Predictions(
            labels=self.labels[count:],
            images=names,
            ids=seen.ids,
            logits=logits[:, count:].numpy(),
            novelty=seen.novelty,
            novel=seen.novel,
            abstained=None if seen.abstained is None else seen.abstained[:, :1].repeat(len(self.labels) - count, 1),
        )
        table = pd.concat([prediction_table(seen), prediction_table(unseen).drop(columns="logit")], ignore_index=True)
        verdicts = dict(zip(unseen.labels, self.verdicts or repeat(_NOT_RECORDED), strict=False))
        by_image = np.concatenate([np.arange(len(names)).repeat(len(part.labels)) for part in (seen, unseen)])
        columns = dict.fromkeys(["image", "label", "zero_shot", "score", "verdict", *table.columns])
        table = with_zero_shot_columns(table, verdicts)[list(columns)]
        return table.iloc[by_image.argsort(kind="stable")].reset_index(drop=True)


def with_zero_shot_columns(table: pd.DataFrame, verdicts: Mapping[str, str]) -> pd.DataFrame:
    """For `predictions.csv`, given each unseen label's verdict. Such a label has a `score`, but no probability."""
    is_unseen, scores = table["label"].isin(verdicts), table["probability"]
    verdict = table["label"].map(verdicts)
    return table.assign(
        zero_shot=is_unseen.astype(int), score=scores, verdict=verdict, probability=scores.mask(is_unseen)
    )


def load_zero_shot(folder: str | Path) -> ZeroShotModel:
    """The model in a zero-shot training run's `output_dir`."""
    return read_model(Path(folder), ZeroShotModel)
