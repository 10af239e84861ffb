"""The supervised step on the resumable engine."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from ..core.prefetch import prefetched
from ..engines.execution import Execution
from ..engines.resumable import ResumableTrainer, TrainingEvents
from .supervised import SupervisedBatch, SupervisedStep


class SupervisedTrainer(ResumableTrainer):
    step: SupervisedStep
    statistics = SupervisedStep.statistics

    @property
    def execution(self) -> Execution:
        return self.step.gradients.execution

    def batches(self, steps: range) -> Iterator[SupervisedBatch]:
        return prefetched(self.step.batch, steps)

    def take_step(self, step: int, batch: SupervisedBatch) -> Tensor:
        return self.step(step, batch, lambda: self.fire_event(TrainingEvents.MICRO_BATCH_COMPLETED))

    def epoch_facts(self, means: Mapping[str, float]) -> dict[str, Any]:
        return self.step.epoch_facts(len(self.progress.epochs) - 1)
