"""The zero-shot bundle's `train`: fit, score on the test split, and leave a complete bundle."""

from collections.abc import Callable

import numpy as np

from ..classifier.storage import save_model
from ..core import stored
from ..core.distributed import say
from ..core.errors import InputError
from ..data.policy import TablePolicy
from ..reporting.facts import (
    card_cells,
    size_of,
)
from ..workflows.leakage import RECORDS, write_records
from .experiment import Experiment, ExperimentSettings
from .model import ZeroShotModel
from .task import Task, TaskSettings, teaching_rows
from .verdict import UNTESTED, no_evidence


class ZeroShotTrainer:
    def __init__(self, load_task: Callable[[TaskSettings], Task], max_epochs: int | None) -> None:
        self.load_task, self.max_epochs = load_task, max_epochs

    def run(self, settings: ExperimentSettings) -> ZeroShotModel:
        if self.max_epochs not in (None, settings.epochs):
            raise InputError("Set the disentangler's length of training with --epochs.")
        task, folder = self.load_task(settings), settings.output_dir
        experiment = Experiment(task, settings)
        with experiment.running("zero-shot training", [*stored.BUNDLE_FILES, *RECORDS]):
            test, scores, verdict = experiment.split("test").manifest, {}, no_evidence(task.unseen)
            verdicts = dict.fromkeys(task.unseen, UNTESTED)
            if np.isfinite(test.targets).any():
                metrics, summary, verdicts = experiment.score()
                verdict = f"From the training run: {summary}"
                scores = {f"On the test split ({size_of(test)}), with 95% intervals:": card_cells(metrics)}
            model = experiment.model(
                table_policy=settings.part(TablePolicy).model_dump(exclude={"skip_unreadable"}),
                training_fingerprint=task.dataset.split("train").fingerprint(),
                pretrained_on=experiment.backbones.pretrained_on,
                facts=experiment.facts(),
                notes=(*experiment.notes(), verdict),
                verdicts=tuple(verdicts.values()),
            )
            taught = experiment.images.select(teaching_rows(experiment.images.manifest, task.seen))
            write_records(folder, taught.seen(), experiment.backbones.seen)
            save_model(folder, model, scores)
        say("\n".join([*model.notes, *experiment.run_notes, f"The zero-shot model is in {folder}"]))
        return model
