"""DINO's student, teacher and centre, and their forward pass from views to loss."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from monai.inferers import Inferer
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from ..core.settings import Share
from ..networks.dino_head import DinoHead
from ..networks.encoder import Encoder
from ..networks.masks import NO_MASKS, ForwardMasks
from .contrast import Contrast, ContrastSettings
from .loss import dino_loss, entropy, teacher_probabilities


class DinoSettings(ContrastSettings):
    prototypes: PositiveInt = 65536
    """Outputs of the DINO head."""
    head_hidden: PositiveInt = 2048
    """Width of the head's two hidden layers."""
    head_bottleneck: PositiveInt = 256
    """Width of the head's unit vector."""
    teacher_temperature: PositiveFloat = 0.04
    """Sharpens the teacher's output."""
    student_temperature: PositiveFloat = 0.1
    """The same for the student."""
    centre_momentum: Share = 0.9
    """Of the running mean that is subtracted from the teacher's output."""


class Outcome(NamedTuple):
    """Means over the images of a forward pass. Only the two losses have a gradient."""

    loss: Tensor
    contrast_loss: Tensor
    """Zero in plain DINO."""
    teacher_entropy: Tensor
    teacher_logits: Tensor
    """(prototypes,)"""
    teacher_probabilities: Tensor
    """(prototypes,)"""


class MultiCropInferer(Inferer):
    """Runs a backbone once per resolution, on stacks of (views, batch, channels, size, size)."""

    def __call__(  # type: ignore[override]
        self, inputs: Sequence[Tensor], network: Callable[..., Tensor], masks: ForwardMasks = NO_MASKS, **_: Any
    ) -> Tensor:
        """(views, batch, width). The `branch_scale` of `masks` is (depth, 2, views, batch)."""
        outputs, first = [], 0
        for stack in inputs:
            if views := len(stack):
                scale = None if masks.branch_scale is None else masks.branch_scale.narrow(2, first, views).flatten(2)
                output = network(stack.flatten(0, 1), ForwardMasks(masks.head_scale, scale))
                outputs.append(output.unflatten(0, (views, -1)))
                first += views
        return torch.cat(outputs)


class Dino(nn.Module):
    centre: Tensor

    def __init__(self, backbone: Encoder, inferer: MultiCropInferer, settings: DinoSettings, group_size: int) -> None:
        super().__init__()
        self.inferer = inferer
        self.teacher_temperature, self.student_temperature = settings.teacher_temperature, settings.student_temperature
        self.centre_momentum, self.contrast_weight = settings.centre_momentum, settings.contrast_weight
        widths = backbone.width, settings.head_hidden, settings.head_bottleneck
        head = DinoHead(*widths, settings.prototypes)
        self.student = nn.ModuleDict(OrderedDict(backbone=backbone, head=head)).train()
        self.teacher = deepcopy(self.student).requires_grad_(False).eval()
        if settings.contrast_weight:
            self.student["contrast"] = Contrast(*widths, group_size, settings.contrast_temperature)
        self.register_buffer("centre", torch.zeros(settings.prototypes))

    @property
    def teacher_backbone(self) -> Encoder:
        backbone = self.teacher["backbone"]
        assert isinstance(backbone, Encoder)
        return backbone

    def forward(self, global_views: Tensor, local_views: Tensor, masks: ForwardMasks) -> Outcome:
        with torch.no_grad():
            teacher = self.teacher["head"](self.inferer([global_views], self.teacher["backbone"]))
        features = self.inferer([global_views, local_views], self.student["backbone"], masks)
        student = self.student["head"](features)
        contrast = self.student["contrast"](features) if "contrast" in self.student else self.centre.new_zeros(())
        with torch.autocast(global_views.device.type, enabled=False):
            targets = teacher_probabilities(teacher, self.centre, self.teacher_temperature)
            return Outcome(
                loss=dino_loss(student, targets, self.student_temperature),
                contrast_loss=contrast,
                teacher_entropy=entropy(targets).mean(),
                teacher_logits=teacher.float().mean((0, 1)),
                teacher_probabilities=targets.mean((0, 1)),
            )

    @torch.no_grad()
    def follow_student(self, momentum: float, mean_teacher_logits: Tensor) -> None:
        """Move the teacher and the centre: once per optimiser step, however many micro-batches it had."""
        followed: list[Tensor] = [tensor for part in self.teacher for tensor in self.student[part].parameters()]
        torch._foreach_lerp_(list(self.teacher.parameters()), followed, 1 - momentum)
        self.centre.lerp_(mean_teacher_logits, 1 - self.centre_momentum)
