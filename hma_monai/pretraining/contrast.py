"""A contrastive term beside DINO's loss, for data sets too small for DINO alone.

On a few thousand similar images DINO is content with a handful of clusters, and the features lose rank. This term asks
the student to tell each image from the others in its group, as SimCLR does (Chen et al., 2020). A group is a fixed run
of images in the batch and is never split, so neither ranks nor micro-batches change the result.
"""

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from ..core.settings import Settings
from ..engines.execution import equal_groups
from ..networks.linear import Linear
from ..networks.vit import initialise_linear
from ..transforms.views import GLOBAL_VIEWS


class ContrastSettings(Settings):
    contrast_weight: NonNegativeFloat = 0.0
    """Of a contrastive term that is added to DINO's loss; 0 for plain DINO."""
    contrast_temperature: PositiveFloat = 0.3
    """Divides that term's cosines."""
    contrast_group: int = Field(32, ge=2)
    """How many images it compares with each other. Ranks and micro-batches take whole groups."""

    def group_size(self, batch_size: int) -> int:
        """Images that must pass through the networks together: `contrast_group`, or a size near it that fits."""
        return equal_groups(batch_size, self.contrast_group, "contrast_group") if self.contrast_weight else 1


class Contrast(nn.Module):
    """A projection head of its own, and the loss on its output."""

    def __init__(self, width: int, hidden: int, outputs: int, group_size: int, temperature: float) -> None:
        super().__init__()
        self.group_size, self.temperature = group_size, temperature
        self.hidden = nn.ModuleList([Linear(width, hidden, bias=False), Linear(hidden, hidden, bias=False)])
        self.output = Linear(hidden, outputs)
        self.apply(initialise_linear)

    def forward(self, features: Tensor) -> Tensor:
        """The loss of (views, batch, width)."""
        x = features.unflatten(1, (-1, self.group_size))
        for layer in self.hidden:
            # Batch normalisation within a group. A new network's features differ little between images.
            x = layer(x).float()
            variance, mean = torch.var_mean(x, -2, correction=0, keepdim=True)
            x = F.gelu((x - mean) * (variance + 1e-5).rsqrt())
        x = self.output(x)
        with torch.autocast(x.device.type, enabled=False):
            return contrastive_loss(x.float(), self.temperature)


def contrastive_loss(points: Tensor, temperature: float) -> Tensor:
    """The mean cross-entropy with which a view picks its own image among its group's, in each other global view.

    Args:
        points: (views, groups, images, width), the global views first.
    """
    points = F.normalize(points, dim=-1)
    cosines = points @ points[:GLOBAL_VIEWS, None].mT  # (global views, views, groups, images, images)
    losses = -(cosines / temperature).log_softmax(-1).diagonal(dim1=-2, dim2=-1).mean((-2, -1))
    return (losses.sum() - losses.diagonal().sum()) / (GLOBAL_VIEWS * (len(points) - 1))
