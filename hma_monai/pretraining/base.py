"""What every objective of the pretraining bundle does around its steps."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core import stored
from ..core.config import NO_TRANSFORMS
from ..core.definitions import TARGET
from ..core.distributed import gather, on_main_rank, say, select_device, world_size
from ..core.errors import InputError
from ..core.runs import SPLITS, claiming_output
from ..data.leakage import PRETRAINED_ON, SeenImages, pretrained_on
from ..data.records import write_skipped, write_splits
from ..engines.checkpoint import CheckpointHandler
from ..engines.logs import LOG
from ..engines.resumable import ResumableTrainer, StoppingSettings, TrainingEvents
from ..networks.encoder import Encoder
from ..networks.precision import Precision, fastest_precision, is_native
from .dataset import PretrainingData
from .export import BundleHandler
from .schedules import Recipe, Schedule
from .settings import PretrainingSettings
from .start import NETWORK_AS_SHIPPED, starting_point

_AS_SHIPPED = {
    "network_def": NETWORK_AS_SHIPPED,
    "train#preprocessing": NO_TRANSFORMS,
    "train#inferer": {TARGET: "hma_monai.MultiCropInferer"},
}


class Pretrainer(ResumableTrainer):
    """It always saves checkpoints and the bundle, whatever the `train_handlers`."""

    teacher_description: str | None = None
    """For the model card, if the run learns from another network."""
    schedule: Schedule

    def __init__(
        self,
        settings: PretrainingSettings,
        dataset: PretrainingData,
        max_epochs: int,
        train_handlers: Sequence[Any] = (),
    ) -> None:
        if max_epochs != settings.epochs:
            raise InputError("Set the length of the run with --epochs: every schedule follows from it.")
        if not isinstance(dataset, PretrainingData):
            raise InputError("'train#dataset' must be a PretrainingData. To choose the images, use --dataset_dir.")
        self.settings, self.dataset = settings, dataset
        handlers = [*train_handlers, CheckpointHandler(), BundleHandler()]
        stopping = settings.part(StoppingSettings)
        super().__init__(select_device(settings.device), max_epochs, settings.output_dir, stopping, handlers)

    def run(self) -> None:  # type: ignore[override]
        """Train, or continue the run that `output_dir` holds."""
        self.start = starting_point(self.settings)
        self.settings = settings = self.start.settings
        self.dataset.prepare_for(settings.image_size, settings.cached_side, self.start.weights)
        inputs = {
            "training images": self.dataset.fingerprint(),
            "initial weights": self.start.weights and self.start.weights.sha256,
            "preprocessing": self.dataset.pipeline.transform,
            **settings.bundle_config.record(_AS_SHIPPED),
            **self._inputs(),
        }
        writes = [stored.CHECKPOINT, LOG, *stored.BUNDLE_FILES]
        with claiming_output(settings, "pretraining", inputs, writes), self.on_exit:
            if len(set(gather(self.dataset.readable_fingerprint))) > 1:
                raise InputError("The ranks could not all read the same images. Check each node's copy of the data.")
            self.schedule = Schedule(settings.part(Recipe), len(self.dataset))
            self.batch_size, self.steps_per_epoch = self.schedule.batch_size, self.schedule.steps_per_epoch
            self._prepare()
            self.fire_event(TrainingEvents.PREPARED)
            write_splits(self.output_dir, self.dataset.all_splits, self.dataset.manifest.skipped)
            for note in (*self.dataset.all_splits.notes, *write_skipped(self.output_dir, [self.dataset.manifest])):
                say(note)
            on_main_rank(self._record_images)
            if self.progress.step < self.last_step:
                self._announce()
            self.train()

    @property
    def backbone(self) -> Encoder:
        """The network that the run is for: what the monitor measures, and the bundle holds."""
        raise NotImplementedError

    def alarms(self, record: Mapping[str, Any]) -> list[str]:
        """The names of what an epoch's record shows to be going wrong."""
        return []

    def backbone_spec(self) -> dict[str, Any]:
        """What a checkpoint and the bundle both say of the backbone."""
        weights = self.start.weights
        return {
            "architecture": self.backbone.definition(),
            "preprocessing": self.dataset.pipeline.model_dump(),
            "pretrained_on": list(weights.pretrained_on) if weights else [],
        }

    def checkpoint(self) -> dict[str, Any]:
        return self.backbone_spec() | {"images": self.dataset.readable_fingerprint}

    def restore(self, checkpoint: Mapping[str, Any], path: Path) -> None:
        if checkpoint["images"] != self.dataset.readable_fingerprint:
            raise InputError(
                f"The images that can be read are no longer those on which {path} was trained. "
                f"Restore the files; {path.with_name(SPLITS)} lists those that were used."
            )

    def _inputs(self) -> dict[str, Any]:
        """For the run's record: what the objective learns from, beside the images."""
        return {}

    def _prepare(self) -> None:
        """Build the networks and the step."""
        raise NotImplementedError

    def _precision(self) -> Precision:
        """Under `auto` a run keeps the precision that it began in, wherever the device has that."""
        device, checkpoint = self.state.device, self.output_dir / stored.CHECKPOINT
        if self.settings.precision != "auto":
            return self.settings.precision
        if not on_main_rank(checkpoint.exists):
            return fastest_precision(device, self.start.network)
        in_format_1: Precision = "bf16" if device.type == "cuda" else "fp32"
        earlier = on_main_rank(lambda: stored.load_tensors(checkpoint).get("precision", in_format_1))
        return earlier if is_native(earlier, device) else "fp32"

    def _seen_before(self) -> SeenImages:
        return pretrained_on([self.start.weights.path] if self.start.weights else [])

    def _record_images(self) -> None:
        """Those of this run, and those that its starting weights had seen."""
        if self.progress.step and (self.output_dir / PRETRAINED_ON).exists():
            return
        seen = self._seen_before()
        if self.last_step:
            seen |= SeenImages(self.dataset.pixels.signatures())
        seen.write(self.output_dir / PRETRAINED_ON)

    def _announce(self) -> None:
        schedule, execution = self.schedule, self.execution
        say(
            f"Pretraining on {schedule.images:,} images, with modality {self.dataset.pipeline.modality} and "
            f"{self.settings.attention} attention.\n"
            f"Epochs: {self.epochs}; steps: {schedule.steps_per_epoch:,} each, {schedule.steps:,} in all.\n"
            f"Batch {schedule.batch_size} over {world_size()} × {execution.device.type} in micro-batches of "
            f"{execution.micro_batch_size}, {execution.precision}; "
            f"peak learning rate {schedule.peak_learning_rate:.3g}."
        )
        if execution.compile:
            say("The first step compiles the networks, which takes some minutes.")
