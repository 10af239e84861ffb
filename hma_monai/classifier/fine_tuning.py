"""Training a backbone and its linear head end to end, on the resumable engine."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor

from ..core import stored
from ..core.distributed import on_main_rank, say
from ..core.errors import InputError
from ..core.settings import Many
from ..data.cache import Pixels
from ..engines.checkpoint import CheckpointHandler
from ..engines.execution import ExecutionSettings, MicroBatchSettings
from ..engines.logs import ConsoleHandler, LogHandler, TensorBoardHandler
from ..engines.resumable import CheckpointSettings, StoppingSettings, TrainingEvents
from ..networks.architecture import Architecture
from ..networks.encoder import Encoder
from ..networks.precision import fastest_precision
from ..pretraining.mask_schedule import MaskRecipe
from ..pretraining.schedules import Recipe, Schedule
from ..pretraining.supervised import Inferer, LinearOnEncoder, SupervisedRecipe, SupervisedStep, Supervision
from ..pretraining.supervised_trainer import SupervisedTrainer
from ..transforms.augmentation import Augmentation
from .calibration import Calibration, CalibrationSettings
from .features import uncached_features
from .heads.base import HeadSettings, cross_entropy
from .passes import SampledEncoder

FOLDER = "fine_tuning"
_HELD_BACK_NLL = "held_back_nll"
_EPOCHS, _BATCH_SIZE, _LEARNING_RATE = 6, 32, 2e-4


class FineTuningRecipe(SupervisedRecipe, CheckpointSettings):
    """The keys that no other head reads."""

    drop_path: float = Field(0.2, ge=0, lt=1)
    """Fine-tuning: a ViT's stochastic depth in the last block; it rises from 0 in the first."""
    weight_decay: NonNegativeFloat = 0.05
    """Fine-tuning: AdamW's decay, on matrices only."""
    patience: PositiveInt | None = None
    """Fine-tuning: stop after this many epochs without a lower loss on the held-back patients. By default
    the schedule runs to its end, where most of the gain comes."""
    auxiliary_labels: Many[str] | None = None
    """Fine-tuning: labels that are learned beside `labels` and give no output. By default all others in the table."""
    head_masks: bool | None = None
    """Fine-tuning: mask a ViT's heads as HMA does; by default only those of a backbone pretrained with HMA."""
    refit: bool = True
    """Fine-tuning: train once more, with the held-back patients. `false` takes half the time, and never learns them."""


class FineTuningSettings(FineTuningRecipe, MicroBatchSettings, HeadSettings):
    @model_validator(mode="after")
    def _fill_in_epochs(self) -> Self:
        if self.head == "fine_tune" and "epochs" not in self.model_fields_set:
            self.__dict__["epochs"] = _EPOCHS  # it does not count as stated
        return self

    def masked(self, network: Encoder) -> Architecture | None:
        """The shape of `network` with HMA's attention, if its heads are to be masked. Idle keys are refused."""
        shape = network.architecture
        if shape is None and (idle := self.differing("drop_path", "early_scale")):
            raise InputError(f"'{idle[0]}' does nothing, as the backbone is not a ViT but {network.describe()}.")
        if self.head_masks and not (shape and shape.attention in ("hma", "softmax") and shape.heads > 1):
            raise InputError(f"'head_masks' needs a ViT with softmax attention, not {network.describe()}.")
        if shape and (shape.attention == "hma" if self.head_masks is None else self.head_masks):
            return shape.model_copy(update={"attention": "hma"})
        if idle := self.differing(*MaskRecipe.model_fields):
            raise InputError(f"'{idle[0]}' does nothing while no head is masked. Add --head_masks true.")
        return None

    def schedule(self, images: int) -> Schedule:
        batch_size = self.batch_size or _BATCH_SIZE
        if images < batch_size:  # whole groups, or all the images in one
            batch_size = images // self.norm_group * self.norm_group or images
        recipe = Recipe(
            epochs=self.epochs,
            batch_size=batch_size,
            learning_rate=(self.learning_rate or _LEARNING_RATE) * 256 / batch_size,
            final_learning_rate=0,
            weight_decay=(self.weight_decay, self.weight_decay),
            clip_norm=1,
        )
        return Schedule(recipe, images)


@dataclass(frozen=True, kw_only=True)
class TrainingComponents:
    """What a config's `train` group adds, and where its run keeps the checkpoints and logs of fine-tuning."""

    augmentation: Augmentation | None = None
    inferer: Inferer | None = None
    handlers: Sequence[Any] = ()
    output_dir: Path | None = None
    _numbers: Iterator[int] = field(default_factory=lambda: count(1), init=False)

    def next_folder(self, name: str) -> Path | None:
        """The same command makes the same fits in the same order, so each finds its own checkpoint again."""
        return self.output_dir and self.output_dir / FOLDER / f"{next(self._numbers)}_{name}"


@contextmanager
def keeping_checkpoints(output_dir: Path) -> Iterator[None]:
    """Until the run has its results. Every rank must call this."""

    def delete() -> None:
        for path in (output_dir / FOLDER).glob(f"*/{stored.CHECKPOINT}"):
            path.unlink()

    yield
    on_main_rank(delete)


@dataclass(frozen=True)
class HeldBack:
    pixels: Pixels
    targets: Tensor
    """(images, problems): those of the network's first outputs, without the auxiliary ones."""


class FineTuner(SupervisedTrainer):
    """Changes `network` in place, and leaves it at its best epoch on the `held_back` images, which may be its start."""

    def __init__(
        self,
        encoder: SampledEncoder,
        network: LinearOnEncoder,
        supervision: Supervision,
        settings: FineTuningSettings,
        *,
        seed: int = 0,
        held_back: HeldBack | None = None,
        last_epoch: int | None = None,
        folder: Path | None = None,
        identity: str = "",
        handlers: Sequence[Any] = (),
    ) -> None:
        """`network` is built on that of `encoder`, and on this rank's device.

        Args:
            last_epoch: where to leave the schedule.
            folder: for the checkpoint and the logs, if there are to be any.
            identity: of the images and their targets. A checkpoint of others is refused.
        """
        self.encoder, self.network, self.settings = encoder, network, settings
        self.held_back, self.identity = held_back, identity
        schedule = settings.schedule(len(supervision.pixels))
        self.step = SupervisedStep(network, supervision, settings.part(SupervisedRecipe), schedule, seed)
        self.batch_size, self.steps_per_epoch = schedule.batch_size, schedule.steps_per_epoch
        self.best_weights: dict[str, Tensor] = {}
        stopping = StoppingSettings(
            max_steps=None if last_epoch is None else last_epoch * self.steps_per_epoch,
            checkpoint_minutes=settings.checkpoint_minutes,
        )
        records = [TensorBoardHandler(), LogHandler(), CheckpointHandler()] if folder else []
        handlers = [ConsoleHandler(), *handlers, *records]
        super().__init__(supervision.targets.device, schedule.recipe.epochs, folder or Path(), stopping, handlers)

    def run(self) -> None:  # type: ignore[override]
        device, asked = self.state.device, self.settings.precision
        with torch.random.fork_rng([device] if device.type == "cuda" else []), self.on_exit:
            execution = ExecutionSettings(micro_batch_size=self.settings.micro_batch_size, compile=False)
            self.step.plan(execution, fastest_precision(device, self.network) if asked == "auto" else asked)
            say(
                f"Fine-tuning on {self.step.schedule.images:,} images: on {device}, in {self.execution.precision} and "
                f"micro-batches of {self.execution.micro_batch_size}."
            )
            self.fire_event(TrainingEvents.PREPARED)
            if self.held_back and self.progress.step == 0:
                self.progress.at_start = self._validate()
            self.train()
        self.network.load_state_dict(self.best_weights, strict=False)
        self.step.release()
        if not all(parameter.isfinite().all() for parameter in self.network.parameters()):
            raise InputError("Fine-tuning diverged. Try a lower --learning_rate, in a new output_dir.")

    @property
    def best_epoch(self) -> int:
        """The first with the lowest held-back loss; the last if nothing is held back."""
        return self._losses.index(min(self._losses)) if self._losses else len(self.progress.epochs)

    @property
    def last_step(self) -> int:
        if self.settings.patience and len(self._losses) > self.best_epoch + self.settings.patience:
            return self.progress.step
        return super().last_step

    def epoch_facts(self, means: Mapping[str, float]) -> dict[str, Any]:
        return super().epoch_facts(means) | (self._validate() if self.held_back else {})

    def checkpoint(self) -> dict[str, Any]:
        """That of a finished fit holds one copy of the weights: an evaluation keeps many."""
        content: dict[str, Any] = self.step.state_dict() | {"images": self.identity, "best": self.best_weights}
        if self.progress.step < self.last_step:
            return content
        return content | {"student": content["student"] | self.best_weights, "optimiser": {}, "best": {}}

    def restore(self, checkpoint: Mapping[str, Any], path: Path) -> None:
        if checkpoint["images"] != self.identity:
            raise InputError(
                f"The images or labels are no longer those on which {path} was trained. Restore them, or delete "
                f"{path.parents[1]} to start again."
            )
        self.step.restore(checkpoint, path)
        self.best_weights = checkpoint["best"]

    @property
    def _losses(self) -> list[float]:
        records = (self.progress.at_start, *self.progress.epochs)
        return [record[_HELD_BACK_NLL] for record in records if _HELD_BACK_NLL in record]

    @torch.no_grad()
    def _validate(self) -> dict[str, float]:
        assert self.held_back is not None
        device, targets = self.state.device, self.held_back.targets.cpu()
        (features,) = uncached_features([self.encoder], self.held_back.pixels, device, with_passes=False)
        logits = self.network.read(features[:, 0].to(device))[:, : targets.shape[1]].cpu()
        loss = on_main_rank(lambda: _calibrated_loss(logits, targets)) if logits.isfinite().all() else math.inf
        if loss < min(self._losses, default=math.inf):
            weights = self.network.state_dict()
            self.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        return {_HELD_BACK_NLL: loss}


def _calibrated_loss(logits: Tensor, targets: Tensor) -> float:
    """Overconfidence alone is no reason to stop, since calibration will undo it."""
    calibration = Calibration(targets.shape[1])
    calibration.fit(logits, targets, CalibrationSettings())
    return float(cross_entropy(calibration(logits), targets).sum() / targets.isfinite().sum())
