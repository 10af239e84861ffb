"""One fit of the whole method, on images that show no unseen label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..classifier.calibration import CalibrationSettings
from ..classifier.heads.base import Examples
from ..classifier.passes import SampledEncoder
from ..classifier.readout import Readout, ReadoutSettings, fit_readout, side_by_side
from ..core.settings import Share
from ..data.manifest import Manifest
from .centroids import text_weights
from .method import MethodSettings, UnseenHead, ZeroShotLearner, rescale, standardised
from .model import ZeroShotClassifier
from .task import teaching_rows
from .text import Vocabulary


class TrialSettings(MethodSettings, CalibrationSettings):
    """The keys of the method, and those that calibrate the seen outputs."""

    probe_share: Share = 0.5
    """How much of an unseen score comes from the seen outputs, weighted by text similarity; the rest is ML-GZSL's."""


@dataclass(frozen=True, eq=False)
class Sample:
    """Labelled images, as each backbone's features."""

    manifest: Manifest
    features: Sequence[Tensor]

    def select(self, rows: np.ndarray) -> "Sample":
        return Sample(self.manifest.select(rows), [member[rows] for member in self.features])

    def with_labels(self, names: Sequence[str]) -> "Sample":
        return Sample(self.manifest.with_labels(names), self.features)

    def probe(self, settings: CalibrationSettings, seed: int) -> Readout:
        """The tuned and calibrated probe of the classifier bundles."""
        examples = Examples(torch.tensor(self.manifest.targets), self.manifest.patients, seed=seed)
        keys = ReadoutSettings(**settings.part(CalibrationSettings).model_dump())
        return fit_readout(self.features, examples, keys)[0]

    def logits(self, readout: Readout) -> np.ndarray:
        """(images, the readout's labels); NaN for a label that it could not learn."""
        return readout(self.features).where(readout.learned, torch.nan).numpy()

    def unseen_logits(self, layer: nn.Linear) -> np.ndarray:
        return layer(side_by_side(self.features)).numpy()


class Trial:
    """Fits on construction. The labels of `sample` that are not `unseen` are the seen ones.

    Synthetic images are masked for the seen outputs, as real ones are for the unseen: they are made from every
    training patient's labels, so they would spoil the held-out predictions that calibrate those outputs.
    """

    def __init__(
        self, sample: Sample, unseen: Sequence[str], vocabulary: Vocabulary, settings: TrialSettings, seed: int
    ) -> None:
        self.seen = tuple(label for label in sample.manifest.labels if label not in unseen)
        self.unseen, self.vocabulary, self.settings, self.seed = tuple(unseen), vocabulary, settings, seed
        # Nothing below can reach an unseen label, or an image that has one.
        self.training = sample.select(teaching_rows(sample.manifest, self.seen)).with_labels(self.seen)
        self.readout = self.training.probe(settings, seed)
        features, targets = side_by_side(self.training.features), torch.tensor(self.training.manifest.targets)
        self.learner = ZeroShotLearner(features, targets, self.seen, settings.components, seed)
        self.unseen_head = self.fit_unseen_head(vocabulary)

    def fit_unseen_head(self, vocabulary: Vocabulary, **changes: Any) -> UnseenHead:
        """The unseen outputs, with these keys changed.

        They get the mean and spread of an average seen output, so that neither kind crowds the other out of an
        image's top labels.
        """
        settings, learned = self.settings.model_copy(update=changes), self.readout.learned
        unseen_head = self.learner.fit(vocabulary, self.unseen, settings)
        layer, seen = unseen_head.layer, self.readout(self.training.features)[:, learned]
        weights = text_weights(vocabulary.similarities(self.unseen, self.seen)[:, learned])
        probes = self.learner.imitate(seen @ weights.T)
        layer.weight.lerp_(probes.weight, settings.probe_share)
        layer.bias.lerp_(probes.bias, settings.probe_share)
        spread, mean = torch.std_mean(seen, 0, correction=0)
        rescale(standardised(layer, side_by_side(self.training.features)), spread.mean(), mean.mean())
        return unseen_head

    @property
    def similarities(self) -> Tensor:
        """(unseen, seen) of Dict_Text."""
        return self.vocabulary.similarities(self.unseen, self.seen)

    def classifier(self, encoders: Sequence[SampledEncoder]) -> ZeroShotClassifier:
        classifier = ZeroShotClassifier(encoders, self.readout, len(self.unseen))
        classifier.unseen.load_state_dict(self.unseen_head.layer.state_dict())
        classifier.similarities.copy_(self.similarities)
        return classifier
