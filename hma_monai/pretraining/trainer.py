"""The DINO trainer."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.distributed import say
from ..core.errors import InputError
from ..core.prefetch import prefetched
from ..engines.execution import (
    Execution,
    ExecutionSettings,
    activation_bytes,
    plan_execution,
    require_a_group_for_each_rank,
)
from ..engines.resumable import TrainingEvents
from ..networks.encoder import Encoder
from ..networks.precision import Arithmetic, Precision
from ..networks.state_dicts import load_strictly
from ..transforms.augmentation import augmentation_in
from ..transforms.views import GLOBAL_VIEWS, ViewRecipe
from .base import Pretrainer
from .batches import Batch, Draws, StepBatches, Stream
from .dataset import PretrainingData
from .dino import Dino, DinoSettings, MultiCropInferer
from .monitor import collapse_alarms
from .settings import PretrainingSettings
from .step import DinoStep

_GRACE_STEPS = 100  # a new network gives all images nearly the same output, however short its warm-up


class DinoTrainer(Pretrainer):
    def __init__(
        self,
        settings: PretrainingSettings,
        dataset: PretrainingData,
        inferer: MultiCropInferer,
        max_epochs: int,
        train_handlers: Sequence[Any] = (),
    ) -> None:
        if not isinstance(inferer, MultiCropInferer):
            raise InputError("'train#inferer' gets views of several sizes, so it must be a hma_monai.MultiCropInferer.")
        self.inferer = inferer
        super().__init__(settings, dataset, max_epochs, train_handlers)

    @property
    def backbone(self) -> Encoder:
        return self.dino.teacher_backbone

    def alarms(self, record: Mapping[str, Any]) -> list[str]:
        is_warm = record["step"] - self.steps_per_epoch >= max(self.schedule.warmup_steps, _GRACE_STEPS)
        return collapse_alarms(record, self.settings.prototypes) if is_warm else []

    def batches(self, steps: range) -> Iterator[Batch]:
        def load(step: int) -> Batch:
            if self.state.device.type != "cuda":
                return self.step_batches[step]
            with torch.cuda.device(self.state.device):  # a new thread starts out on GPU 0
                return self.step_batches[step].map(Tensor.pin_memory)

        return prefetched(load, steps)

    def take_step(self, step: int, batch: Batch) -> Tensor:
        return self.step(step, batch, partial(self.fire_event, TrainingEvents.MICRO_BATCH_COMPLETED))

    @property
    def execution(self) -> Execution:
        return self.step.gradients.execution

    def epoch_facts(self, means: Mapping[str, float]) -> dict[str, Any]:
        last = self.progress.step - 1
        return {
            "kl": means["loss"] - means["teacher_entropy"],
            "learning_rate": self.schedule.learning_rate(last),
            "weight_decay": self.schedule.weight_decay(last),
            "teacher_momentum": self.schedule.teacher_momentum(last),
            **self.step_batches.epochs.mask_facts(len(self.progress.epochs) - 1),
        }

    def checkpoint(self) -> dict[str, Any]:
        return super().checkpoint() | {
            "student": self.dino.student.state_dict(),
            "teacher": self.dino.teacher.state_dict(),
            "centre": self.dino.centre,
            **self.step.optimiser.checkpoint(self.step.gradients),
        }

    def restore(self, checkpoint: Mapping[str, Any], path: Path) -> None:
        super().restore(checkpoint, path)
        load_strictly(self.dino.student, checkpoint["student"], path)
        load_strictly(self.dino.teacher, checkpoint["teacher"], path)
        self.dino.centre.copy_(checkpoint["centre"])
        self.step.optimiser.restore(self.step.gradients, checkpoint)

    def _prepare(self) -> None:
        settings, device, schedule = self.settings, self.state.device, self.schedule
        group_size = settings.group_size(self.batch_size)
        self.step_batches = StepBatches(self.dataset.pixels, settings.part(Draws), schedule, group_size, settings.seed)
        require_a_group_for_each_rank(self.batch_size, group_size, "contrast_group")
        images = len(range(self.batch_size)[self.step_batches.mine])
        Stream.WEIGHTS.seed_torch(settings.seed, 1)
        self.dino = Dino(self.start.network, self.inferer, settings.part(DinoSettings), group_size).to(device)
        precision = self._precision()
        self.bytes_per_image = self._bytes_per_image(precision)
        needs = precision, images, self.bytes_per_image, group_size
        execution = plan_execution(settings.part(ExecutionSettings), device, *needs)
        augmentation = augmentation_in(settings.bundle_config)
        self.step = DinoStep(self.dino, settings.part(ViewRecipe), schedule, execution, settings.seed, augmentation)
        self.statistics = self.step.statistics

    def _bytes_per_image(self, precision: Precision) -> float:
        """Measured for the backbone. The loss holds about six vectors of prototypes for each view."""
        settings, device, channels = self.settings, self.state.device, self.dataset.pixels.shape[0]
        shapes = ((GLOBAL_VIEWS, settings.image_size), (settings.local_views, settings.local_size))

        def forward(images: int) -> None:
            stacks = [torch.zeros(views, images, channels, size, size, device=device) for views, size in shapes]
            with Arithmetic(precision, device)():
                self.inferer(stacks, self.start.network)

        return activation_bytes(forward, device) + 4 * 6 * settings.views * settings.prototypes

    def _announce(self) -> None:
        super()._announce()
        if self.settings.contrast_weight:
            say(f"The contrastive term compares groups of {self.step_batches.group_size} images.")
        if self.execution.is_oversized:
            gigabytes = self.execution.micro_batch_size * self.bytes_per_image / 1e9
            say(f"A group cannot be split, and needs about {gigabytes:.1f} GB. To need less, lower --contrast_group.")
