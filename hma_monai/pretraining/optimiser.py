"""AdamW as DINO uses it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..engines.gradients import Gradients
from .schedules import Schedule

_POSITIONS = (".pos_embed", ".position_embeddings", ".position_embedding.weight")


class DinoOptimiser:
    def __init__(
        self, student: nn.Module, schedule: Schedule, shares: Mapping[nn.Parameter, float] | None = None
    ) -> None:
        """`shares` of the learning rate are for layer decay."""
        self.schedule = schedule
        named = {name: parameter for name, parameter in student.named_parameters() if parameter.requires_grad}
        self.parameters = list(named.values())
        groups = defaultdict(list)
        for name, parameter in named.items():
            part = "prototypes" if name == "head.prototypes" else name.partition(".")[0]
            factor = schedule.recipe.position_rate_factor if name.endswith(_POSITIONS) else 1.0
            groups[part, parameter.ndim > 1, factor, (shares or {}).get(parameter, 1.0)].append(parameter)
        self.adamw = torch.optim.AdamW([{"params": members} for members in groups.values()], fused=True)
        self.kinds = list(groups)

    def step(self, gradients: Gradients, step: int) -> Tensor:
        """Apply the gradients, without waiting for the device. Returns their norm before clipping."""
        return gradients.apply(self.adamw, lambda: self._prepare(step))

    def checkpoint(self, gradients: Gradients) -> dict[str, Any]:
        precision, loss_scale = gradients.execution.precision, gradients.scaler.state_dict()
        return {"optimiser": self.adamw.state_dict(), "precision": precision, "loss_scale": loss_scale}

    def restore(self, gradients: Gradients, checkpoint: Mapping[str, Any]) -> None:
        if checkpoint.get("loss_scale"):
            gradients.scaler.load_state_dict(checkpoint["loss_scale"])
        if checkpoint["optimiser"]:
            self.adamw.load_state_dict(checkpoint["optimiser"])

    def _prepare(self, step: int) -> Tensor:
        """Clip the gradients and set the step's rates."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norms = torch.stack(torch._foreach_norm(gradients))
        torch._foreach_mul_(gradients, (self.schedule.recipe.clip_norm / (norms + 1e-6)).clamp(max=1).unbind())
        for group, (part, decays, factor, share) in zip(self.adamw.param_groups, self.kinds, strict=True):
            group["lr"] = share * factor * self.schedule.part_learning_rate(part, step)
            group["weight_decay"] = self.schedule.weight_decay(step) / factor if decays else 0.0  # AdamW decays by lr
            if group["lr"] == 0:  # frozen: Adam's moments must not move either
                for parameter in group["params"]:
                    parameter.grad = None
        return norms.norm()
