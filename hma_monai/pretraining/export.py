"""Leaving the trained backbone in `output_dir` as a complete bundle."""

from pathlib import Path
from typing import TYPE_CHECKING

from ignite.engine import Events

from ..core import stored
from ..core.distributed import on_main_rank, say
from ..engines.resumable import TrainingEvents
from ..networks.state_dicts import weights_hash

if TYPE_CHECKING:
    from .base import Pretrainer

BUNDLE = "hma_dino_pretraining"


class BundleHandler:
    def attach(self, trainer: "Pretrainer") -> None:
        trainer.add_event_handler(
            TrainingEvents.TRAINING_STARTED, lambda: on_main_rank(lambda: withdraw_backbone(trainer))
        )
        trainer.add_event_handler(Events.COMPLETED, lambda: on_main_rank(lambda: write_backbone(trainer)))


def withdraw_backbone(trainer: "Pretrainer") -> None:
    """A run that goes on must not offer the weights of an earlier stop as its result. The checkpoint has them."""
    (trainer.output_dir / stored.WEIGHTS).unlink(missing_ok=True)


def write_backbone(trainer: "Pretrainer") -> None:
    backbone, folder = trainer.backbone, trainer.output_dir
    if all((folder / name).exists() for name in stored.BUNDLE_FILES):
        say(f"There is nothing left to train. The backbone is in {folder}")
        return
    trainer.progress.require_finite()
    spec = trainer.backbone_spec()
    stored.write_bundle(
        folder,
        stored.StoredBundle(kind="backbone", spec=spec, weights=backbone.state_dict()),
        template=BUNDLE,
        components={
            "network_def": {"_target_": "hma_monai.build_backbone", **spec["architecture"]},
            "preprocessing": trainer.dataset.pipeline.definition(backbone.image_size),
        },
        image_shape=(trainer.dataset.pipeline.channels, backbone.image_size),
        output=stored.vector_output("embedding", backbone.width, ["the first value of the embedding"]),
        card=_card(trainer),
    )
    say(f"The backbone after step {trainer.progress.step:,} of {trainer.schedule.steps:,} is in {folder}")


def _card(trainer: "Pretrainer") -> str:
    manifest = trainer.dataset.manifest
    return stored.render_card(
        Path(__file__).with_name("card.md.jinja"),
        teacher=trainer.teacher_description,
        settings=trainer.settings,
        schedule=trainer.schedule,
        progress=trainer.progress,
        data_format=manifest.format,
        patients=len(set(manifest.patients.tolist())) if manifest.knows_patients else None,
        start=trainer.start.weights,
        network=trainer.backbone,
        preprocessing=trainer.dataset.pipeline,
        sha256=weights_hash(trainer.backbone.state_dict()),
    )
