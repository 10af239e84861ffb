"""Each output's evidence over a classifier's square input, from one forward pass and a short backward pass each."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..networks.precision import Precision, computing_in
from ..networks.taps import Taps, frozen_twin
from .kinds import Ordinal
from .network import Classifier
from .passes import SampledEncoder
from .readout import Readout, side_by_side

UNCALLED = 0.5
"""The highest peak of a map whose label is not called."""
_STEPS = 16


def outputs_without_map(readout: Readout) -> set[int]:
    """The lowest grade, which has no finding to show, and the labels that could not be learned."""
    lowest = {places.start for kind, places in readout.kinds.with_classes() if isinstance(kind, Ordinal)}
    return lowest | {output for output, learned in enumerate(readout.learned_outputs.tolist()) if not learned}


class Attribution:
    """It works on a twin of the classifier, which stays as it is."""

    @torch.inference_mode(False)
    def __init__(self, classifier: Classifier, method: type[Taps] = Taps) -> None:
        self.classifier, self.without_map = frozen_twin(classifier), outputs_without_map(classifier.readout)
        self.taps = [method(encoder.network, classifier.device) for encoder in self.classifier.encoders]
        self.encoders = [self._tapped(*pair) for pair in zip(self.classifier.encoders, self.taps, strict=True)]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def __call__(self, pixels: Tensor, outputs: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Maps (outputs, size, size) of (channels, size, size), and for each the peak that its call deserves."""
        classifier, size = self.classifier, self.classifier.image_size
        images = pixels[None].to(classifier.device, copy=True)
        features = [encode(images) for encode in self.encoders]
        paths = self._paths(features)
        scores = self._scores(classifier.logits(paths))
        maps = torch.zeros(len(outputs), size, size)
        for evidence, output in zip(maps, outputs, strict=True):
            if output in self.without_map:
                continue
            for taps, member, slopes in zip(self.taps, features, _grad(scores[:, output].sum(), paths), strict=True):
                gradients = _grad(member, taps.activations, slopes.mean(0, keepdim=True))
                evidence += taps.evidence(gradients, size).nan_to_num(0, 0)
        return maps, self._peaks(features, scores[-1].detach().cpu())[list(outputs)]

    def _tapped(self, encoder: SampledEncoder, taps: Taps) -> Callable[[Tensor], Tensor]:
        device = self.classifier.device
        precision: Precision = "bf16" if encoder.precision_on(device) == "bf16" else "fp32"  # fp16 would underflow
        return computing_in(precision, device, lambda images: encoder(taps.begin(images), with_passes=False))

    def _paths(self, features: Sequence[Tensor]) -> list[Tensor]:
        """For each encoder, (steps, 1, width): from the training images' mean features to this image's.

        The head's gradient is averaged along them, as in integrated gradients. At the image itself, SNGP's logit or a
        vote of neighbours has often levelled off. For a linear head it makes no difference.
        """
        own, spread = side_by_side(features).detach(), self.classifier.readout.novelty.spread
        start = spread.mean.where(spread.inverse_scale > 0, own)  # too few patients leave no mean
        path = own.lerp(start, torch.linspace(1, 0, _STEPS, device=own.device)[:, None])[:, None]
        return [part.clone().requires_grad_() for part in path.split([member.shape[2] for member in features], 2)]

    def _scores(self, logits: Tensor) -> Tensor:
        """(steps, outputs): the logits to explain.

        A grade's is that of "this grade or worse": in a worse eye, the evidence for a middle grade is healthy retina.
        """
        scores = logits.clone()
        for kind, places in self.classifier.readout.kinds.with_classes():
            if isinstance(kind, Ordinal):
                scores[:, places[1:]] = kind.problem_logits(logits[:, places])
        return scores

    def _peaks(self, features: Sequence[Tensor], scores: Tensor) -> Tensor:
        """1 for an output that is called, 0 if the model abstains, and otherwise less the further from a call."""
        readout, peaks = self.classifier.readout, torch.full_like(scores, UNCALLED)  # zero-shot scores have no call
        prediction = readout.predict(features)
        called, needed = prediction.positive[0].clone(), readout.calibration.threshold.sigmoid().cpu()
        for kind, places in readout.kinds.with_classes():
            needed[places] = 0.5
            if isinstance(kind, Ordinal):
                called[places] = called[places].flip(0).cumsum(0).flip(0) > 0
        nearness = (scores[: readout.labels].sigmoid() / needed).nan_to_num(1).clamp(max=1)
        peaks[: readout.labels] = torch.where(called, 1, UNCALLED * nearness) * ~prediction.abstained[0]
        return peaks * ~prediction.novel


def _grad(output: Tensor, inputs: Sequence[Tensor], direction: Tensor | None = None) -> tuple[Tensor, ...]:
    return torch.autograd.grad(output, inputs, direction, retain_graph=True, materialize_grads=True)
