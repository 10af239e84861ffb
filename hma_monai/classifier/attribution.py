"""Each output's evidence over a classifier's square input."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..networks.taps import Taps, frozen_twin
from ..transforms.inverse import resized
from .network import Classifier


class Attribution:
    def __init__(self, classifier: Classifier) -> None:
        self.classifier = frozen_twin(classifier)
        self.taps = [Taps(encoder.network) for encoder in self.classifier.encoders]

    @torch.enable_grad()
    def __call__(self, pixels: Tensor, outputs: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Maps of (outputs, size, size), and how strongly to show each."""
        classifier, size = self.classifier, self.classifier.image_size
        for taps in self.taps:
            taps.activations.clear()
        features = [encoder(pixels[None].to(classifier.device), with_passes=False) for encoder in classifier.encoders]
        logits = classifier.logits(features)[0]
        maps = torch.zeros(len(outputs), size, size)
        for row, output in enumerate(outputs):
            for taps in self.taps:
                gradients = torch.autograd.grad(
                    logits[output], taps.activations, retain_graph=True, materialize_grads=True
                )
                maps[row] += resized(taps.contributions(taps.activations, gradients)[None].cpu(), (size, size))[0]
        novel = classifier.readout.predict([member.detach() for member in features]).novel
        return maps, (~novel).float().expand(len(outputs))
