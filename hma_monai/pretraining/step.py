"""One optimiser step of DINO, over any number of micro-batches and ranks."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..core.distributed import rank, sum_over_ranks
from ..engines.execution import Execution
from ..engines.gradients import Gradients
from ..transforms.augmentation import Augmentation
from ..transforms.multicrop import MultiCropd
from ..transforms.views import GLOBAL_VIEWS, ViewRecipe
from .batches import Batch, Stream
from .dino import Dino, Outcome
from .loss import entropy
from .optimiser import DinoOptimiser
from .schedules import Schedule

_STATISTICS = ("loss", "teacher_entropy", "batch_entropy", "gradient_norm")


class DinoStep:
    def __init__(
        self,
        dino: Dino,
        views: ViewRecipe,
        schedule: Schedule,
        execution: Execution,
        seed: int,
        augmentation: Augmentation | None = None,
    ) -> None:
        self.dino, self.seed, self.schedule = dino, seed, schedule
        self.statistics = (*_STATISTICS, "contrast_loss") if dino.contrast_weight else _STATISTICS
        """The names of what a step returns."""
        self.multi_crop, self.augmentation = MultiCropd(recipe=views), augmentation
        self.gradients = Gradients(dino.student.parameters(), execution)
        self.optimiser = DinoOptimiser(dino.student, schedule)
        self._compiled = execution.compiled(dino)

    def __call__(self, step: int, batch: Batch, after_micro_batch: Callable[[], None] = lambda: None) -> Tensor:
        """Learn from this rank's `batch`, and return the statistics of all ranks', without waiting for the device."""
        batch = batch.map(lambda tensor: tensor.to(self.gradients.execution.device, non_blocking=True))

        def backpropagate(execution: Execution) -> Tensor:
            Stream.ATTENTION_NOISE.seed_torch(self.seed, step, rank())
            means = torch.zeros((), device=execution.device)
            for part in batch.split(execution.micro_batch_size):
                means = means + self._accumulate(part, execution)
                after_micro_batch()
            return means

        means = sum_over_ranks(self.gradients.gather(backpropagate))
        whole = Outcome(*means.split([1, 1, 1, *2 * [len(self.dino.centre)]]))
        gradient_norm = self.optimiser.step(self.gradients, step)
        self.dino.follow_student(self.schedule.teacher_momentum(step), whole.teacher_logits)
        statistics = [whole.loss, whole.teacher_entropy, entropy(whole.teacher_probabilities), gradient_norm]
        return torch.hstack([*statistics, whole.contrast_loss] if self.dino.contrast_weight else statistics)

    def _accumulate(self, part: Batch, execution: Execution) -> Tensor:
        """Add a micro-batch's gradients. Returns its share of the whole batch's `Outcome`, as one vector."""
        share = len(part) / self.schedule.batch_size
        cropped = self.multi_crop({"image": part.images, "view_parameters": part.views})
        views = [cropped["global_views"], cropped["local_views"]]
        if self.augmentation:
            views = list(map(self.augmentation, views, part.view_seeds.T.tensor_split([GLOBAL_VIEWS])))
        if execution.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with self.gradients.arithmetic(plain=execution.compile):
            outcome: Outcome = (self._compiled if execution.compile else self.dino)(*views, part.masks)
        means = share * torch.cat([value.detach().flatten() for value in outcome])
        self.gradients.add(share * (outcome.loss + self.dino.contrast_weight * outcome.contrast_loss))
        return means
