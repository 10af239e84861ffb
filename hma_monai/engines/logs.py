"""Showing a run: a progress bar with the time left, `log.jsonl` and TensorBoard."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ignite.engine import Events
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from ..core.distributed import on_main_rank, rank, say
from ..core.files import explaining_write_errors, write_text
from .resumable import ResumableTrainer, TrainingEvents

LOG = "log.jsonl"
_STEPS_BETWEEN_POINTS = 20  # reading a step's statistics makes the host wait for the GPU
_SHOWN = {
    **dict.fromkeys(("loss", "contrast_loss", "knn_auroc"), ".3f"),
    "held_back_nll": ".4f",
    "feature_rank": ".1f",
    "images_per_second": ",.1f",
}


class ConsoleHandler:
    def attach(self, trainer: ResumableTrainer) -> None:
        self.trainer = trainer
        trainer.add_event_handler(TrainingEvents.TRAINING_STARTED, self._open)
        trainer.add_event_handler(TrainingEvents.MICRO_BATCH_COMPLETED, self._advance)
        trainer.add_event_handler(TrainingEvents.EPOCH_RECORDED, self._after_epoch)

    def _open(self) -> None:
        trainer, size = self.trainer, self.trainer.batch_size
        if trainer.progress.step == 0 and trainer.progress.at_start:
            say(f"Before training: {_summary(trainer.progress.at_start)}")
        done, total = trainer.progress.step * size, trainer.last_step * size
        self.bar = tqdm(
            desc="Training",
            initial=done,
            total=total,
            unit="image",
            smoothing=0.1,
            mininterval=1,
            disable=rank() > 0,
        )
        trainer.add_event_handler(Events.TERMINATE, lambda: self.bar.close())  # before the run's closing words
        trainer.on_exit.callback(self.bar.close)

    def _advance(self) -> None:
        trainer, size = self.trainer, self.trainer.batch_size
        more = trainer.execution.micro_batch_size * size // len(trainer.state.batch)
        self.bar.update(min(more, (trainer.progress.step + 1) * size - self.bar.n))

    def _after_epoch(self) -> None:
        record = self.trainer.progress.epochs[-1]
        say(f"Epoch {record['epoch']}/{self.trainer.epochs}: {_summary(record)}")


def _summary(record: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {record[key]:{style}}" for key, style in _SHOWN.items() if key in record)


class LogHandler:
    """Writes `log.jsonl` whole from the run's progress, so a resumed run neither repeats nor loses a line."""

    def attach(self, trainer: ResumableTrainer) -> None:
        self.trainer = trainer
        for event in (TrainingEvents.EPOCH_RECORDED, Events.COMPLETED):
            trainer.add_event_handler(event, lambda: on_main_rank(self._write))

    def _write(self) -> None:
        progress = self.trainer.progress
        at_start = {f"{key}_at_start": value for key, value in progress.at_start.items()}
        lines = [json.dumps(record | at_start) + "\n" for record in progress.epochs]
        write_text(self.trainer.output_dir / LOG, "".join(lines))


class TensorBoardHandler:
    def attach(self, trainer: ResumableTrainer) -> None:
        self.trainer = trainer
        if rank() == 0:
            trainer.add_event_handler(TrainingEvents.TRAINING_STARTED, self._open)
            trainer.add_event_handler(Events.ITERATION_COMPLETED(every=_STEPS_BETWEEN_POINTS), self._after_step)
            trainer.add_event_handler(TrainingEvents.EPOCH_RECORDED, self._after_epoch)

    def _open(self) -> None:
        progress, folder = self.trainer.progress, self.trainer.output_dir / "tensorboard"
        # purge_step hides what a killed run logged after its last checkpoint.
        with explaining_write_errors(folder):
            self.writer = SummaryWriter(str(folder), purge_step=progress.step + 1 if progress.step else 0)
        self.trainer.on_exit.callback(self._close)
        if progress.step == 0:
            self._add("epoch", progress.at_start)

    def _after_step(self) -> None:
        self._add("step", {key: float(value) for key, value in self.trainer.state.output[0].items()})

    def _after_epoch(self) -> None:
        record = dict(self.trainer.progress.epochs[-1])
        self._add("masks", {f"head_{head}": count for head, count in enumerate(record.pop("masks_per_head", []))})
        self._add("epoch", record | {"alarms": len(record.get("alarms", []))})

    def _add(self, group: str, values: Mapping[str, float]) -> None:
        with suppress(OSError):  # a full disk is the next checkpoint's to report, which stops all ranks together
            for key, value in values.items():
                self.writer.add_scalar(f"{group}/{key}", value, self.trainer.progress.step)
            self.writer.flush()

    def _close(self) -> None:
        with suppress(OSError):
            self.writer.close()
