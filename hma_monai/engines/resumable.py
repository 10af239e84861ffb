"""A training engine whose every step follows from the step's number, so that a checkpoint continues it exactly."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from ignite.engine import EventEnum, Events
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor

from ..core.settings import Settings
from .execution import Execution
from .progress import Progress
from .trainer import Engine, StepOutput

_STEPS_BETWEEN_NAN_CHECKS = 20  # a check makes the host wait for the GPU


class CheckpointSettings(Settings):
    checkpoint_minutes: NonNegativeFloat = 10
    """The longest time between two checkpoints."""


class StoppingSettings(CheckpointSettings):
    max_steps: NonNegativeInt | None = None
    """Stop after this step of the schedule, with a bundle and a checkpoint. 0 stores the starting weights."""


class TrainingEvents(EventEnum):
    PREPARED = "prepared"
    """The networks and the optimiser exist, and a checkpoint may be loaded into them."""
    TRAINING_STARTED = "training_started"
    """Every handler has measured the starting point, and the first step comes next."""
    MICRO_BATCH_COMPLETED = "micro_batch_completed"
    EPOCH_RECORDED = "epoch_recorded"
    """Every handler has added its measurements to the finished epoch's record."""


class ResumableTrainer(Engine):
    """One optimiser step per iteration. A subclass sets these three before it calls `train`."""

    batch_size: int
    steps_per_epoch: int
    statistics: Sequence[str]
    """The names of what `take_step` returns."""

    def __init__(
        self, device: torch.device, epochs: int, output_dir: Path, stopping: StoppingSettings, handlers: Sequence[Any]
    ) -> None:
        self.output_dir, self.stopping, self.epochs = output_dir, stopping, epochs
        self.progress = Progress()
        self.on_exit = ExitStack()
        """Handlers leave their clean-up here. It runs however the run ends."""
        super().__init__(device, epochs, None, event_names=[TrainingEvents])
        self.add_event_handler(Events.EPOCH_STARTED, lambda: self.progress.lap())  # monitoring is not timed
        self.add_event_handler(Events.GET_BATCH_STARTED, lambda: self.progress.add_work())
        self.add_event_handler(Events.GET_BATCH_COMPLETED, lambda: self.progress.add_wait())
        self.add_event_handler(Events.EPOCH_COMPLETED, self._record_epoch)
        self._register_handlers(handlers)
        self.add_event_handler(Events.STARTED, lambda: self.fire_event(TrainingEvents.TRAINING_STARTED))
        self.add_event_handler(Events.EPOCH_COMPLETED, lambda: self.fire_event(TrainingEvents.EPOCH_RECORDED))
        self.add_event_handler(Events.ITERATION_COMPLETED, lambda: self._stop_at_last_step(self.is_mid_epoch))
        self.add_event_handler(Events.EPOCH_COMPLETED, lambda: self._stop_at_last_step(True))

    def batches(self, steps: range) -> Iterable[Any]:
        """This rank's part of each of `steps`."""
        raise NotImplementedError

    def take_step(self, step: int, batch: Any) -> Tensor:
        """Learn from `batch`. Return the `statistics` over all ranks, without waiting for the device."""
        raise NotImplementedError

    def epoch_facts(self, means: Mapping[str, float]) -> dict[str, Any]:
        """What the record of the epoch that has just ended holds, beside the `means` of its statistics."""
        return {}

    def checkpoint(self) -> dict[str, Any]:
        """All that `restore` needs."""
        raise NotImplementedError

    def restore(self, checkpoint: Mapping[str, Any], path: Path) -> None:
        raise NotImplementedError

    @property
    def execution(self) -> Execution:
        raise NotImplementedError

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def last_step(self) -> int:
        return self.steps if self.stopping.max_steps is None else min(self.stopping.max_steps, self.steps)

    @property
    def is_mid_epoch(self) -> bool:
        return self.progress.step % self.steps_per_epoch > 0

    def train(self) -> None:
        """Take the steps that are left, if any."""
        if self.progress.step >= self.last_step:
            self.fire_event(Events.COMPLETED)
            return
        self.state.epoch_length = self.steps_per_epoch
        self.state.iteration, self.state.epoch = self.progress.step, len(self.progress.epochs)
        self.data_loader = self.batches(range(self.progress.step, self.last_step))
        Engine.run(self)

    def add_to_record(self, values: Mapping[str, Any]) -> None:
        """Add to the last epoch's record. MONAI's handlers find its numbers in `state.metrics`."""
        self.progress.epochs[-1] |= values
        self.state.metrics |= {key: value for key, value in values.items() if isinstance(value, float)}

    def _iteration(self, engine: Any, batchdata: Any) -> StepOutput:  # type: ignore[override]
        statistics = self.take_step(self.progress.step, batchdata)
        self.progress.add_step(statistics)
        if self.progress.step % _STEPS_BETWEEN_NAN_CHECKS == 0:
            self.progress.require_finite()
        return StepOutput(dict(zip(self.statistics, statistics, strict=True)))

    def _record_epoch(self) -> None:
        record = self.progress.finish_epoch(self.statistics, self.steps_per_epoch, self.batch_size)
        self.add_to_record(record | self.epoch_facts(record))

    def _stop_at_last_step(self, may_stop: bool) -> None:
        if may_stop and self.progress.step >= self.last_step:
            self.terminate()
