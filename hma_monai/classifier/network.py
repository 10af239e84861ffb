"""The one module that a classifier bundle stores: backbones and readout."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..core.errors import InputError, did_you_mean
from ..networks.build import build_backbone
from ..networks.precision import Precision, computing_in
from ..networks.tracing import Traceable
from .heads.registry import HEADS
from .kinds import LabelKinds
from .output import ClassifierOutput
from .passes import SampledEncoder
from .readout import Ensemble, Features, Readout, in_batches


class Classifier(Traceable):
    """Takes (batch, channels, size, size) in [0, 1]. For cached features, call `readout.predict`."""

    def __init__(self, encoders: Sequence[SampledEncoder], readout: Readout) -> None:
        super().__init__()
        self.encoders = cast(Sequence[SampledEncoder], nn.ModuleList(encoders))
        self.readout = readout
        self.image_size = max(encoder.network.image_size for encoder in encoders)
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.readout.learned.device

    def forward(self, images: Tensor) -> Tensor:
        """(batch, outputs): calibrated probabilities."""
        return self.logits([encoder(images, with_passes=False) for encoder in self.encoders]).sigmoid()

    def logits(self, features: Features) -> Tensor:
        return self.readout(features)

    @torch.no_grad()
    def logits_of_many(self, features: Features) -> Tensor:
        """`logits` on the CPU, from features on any device."""
        return torch.cat([self.logits(part).cpu() for part in in_batches(features, self.device)])

    @torch.no_grad()
    def predict(self, images: Tensor) -> ClassifierOutput:
        """The probabilities with decisions, prediction sets, uncertainty and novelty."""
        return self.readout.predict([encoder(images) for encoder in self.encoders])

    def example_input(self) -> Tensor:
        return torch.zeros(2, 3, self.image_size, self.image_size, device=self.device)

    def definition(self) -> dict[str, Any]:
        """The arguments with which `build_classifier` makes a module that fits this one's state dict."""
        backbones = [
            {"passes": encoder.passes, "seed": encoder.seed, "precision": encoder.precision}
            | encoder.network.definition()
            for encoder in self.encoders
        ]
        readout = self.readout
        keys = {"backbones": backbones, "outputs": readout.labels, "head": readout.head, "ensemble": readout.ensemble}
        kinds = {"kinds": readout.kinds.definition()} if any(readout.kinds.with_classes()) else {}
        optional = {
            "units": list(readout.poolings),
            "bounded": readout.calibration.is_bounded,
            "earlier_sites": len(readout.earlier_sites),
        }
        return keys | kinds | {key: value for key, value in optional.items() if value}


class InOwnPrecision(nn.Module):
    """A classifier whose encoders compute as they do for its cached features. By itself, it is in fp32."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier, device = classifier, classifier.device
        encoders = [(each.precision_on(device), partial(each, with_passes=False)) for each in classifier.encoders]
        self.encoders = [computing_in(precision, device, encode) for precision, encode in encoders]

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier.logits([encode(images) for encode in self.encoders]).sigmoid()


def build_classifier(
    backbones: Sequence[Mapping[str, Any]] = ({"attention": "softmax"},),
    outputs: int = 5,
    head: str = "linear",
    ensemble: Ensemble = "probabilities",
    kinds: Sequence[Mapping[str, Any]] = (),
    units: Sequence[str] = (),
    bounded: bool = False,
    earlier_sites: int = 0,
) -> Classifier:
    """An unfitted classifier: a bundle's `network_def`. Without arguments, it is the default one for chests.

    Args:
        backbones: for each, the arguments of `build_backbone`, with the number of sampled `passes`, their `seed`,
            and the `precision` of its features.
        outputs: the number of probabilities. Their names stay out of the config, where MONAI would run one with a $.
        kinds: how the outputs make up labels, if any has classes.
        units: those beside the image for which it is calibrated.
        bounded: whether its calibration has bounds, and thresholds for other sensitivities.
        earlier_sites: for how many sites it keeps novelty statistics, for labels that were not adapted since.
    """
    if head not in HEADS:
        raise InputError(f"There is no head '{head}'.{did_you_mean(head, HEADS)}")
    encoders = [_build_encoder(**backbone) for backbone in backbones]
    widths = [encoder.network.feature_width for encoder in encoders]
    readout = Readout(widths, LabelKinds.parse(kinds) if kinds else outputs, head, ensemble, units, earlier_sites)
    for calibration in readout.calibrations() if bounded else ():
        calibration.keep_bounds()
    return Classifier(encoders, readout)


def _build_encoder(
    passes: int = 0, seed: int = 0, precision: Precision = "fp32", **architecture: Any
) -> SampledEncoder:
    return SampledEncoder(build_backbone(**architecture), passes, seed, precision)
