"""Leaving the teacher's backbone in `output_dir` as a complete bundle."""

from pathlib import Path

from ignite.engine import Events

from ..core.distributed import on_main_rank, say
from ..core.stored import CARD, METADATA, WEIGHTS, StoredBundle, image_input, render_card, vector_output, write_bundle
from ..networks.weights import weights_hash
from ..transforms.preprocessing import Preprocessing
from .trainer import DinoEvents, DinoTrainer

BUNDLE = "hma_dino_pretraining"


class BundleHandler:
    def attach(self, trainer: DinoTrainer) -> None:
        trainer.add_event_handler(DinoEvents.TRAINING_STARTED, lambda: on_main_rank(lambda: withdraw_backbone(trainer)))
        trainer.add_event_handler(Events.COMPLETED, lambda: on_main_rank(lambda: write_backbone(trainer)))


def withdraw_backbone(trainer: DinoTrainer) -> None:
    """A run that goes on must not offer the weights of an earlier stop as its result. The checkpoint has them."""
    for name in (METADATA, WEIGHTS, CARD):
        (trainer.settings.output_dir / name).unlink(missing_ok=True)


def write_backbone(trainer: DinoTrainer) -> None:
    if all((trainer.settings.output_dir / name).exists() for name in (METADATA, WEIGHTS)):
        say(f"There is nothing left to train. The backbone is in {trainer.settings.output_dir}")
        return
    trainer.progress.require_finite()
    settings, backbone = trainer.settings, trainer.dino.teacher_backbone
    architecture, preprocessing = backbone.architecture.model_dump(), settings.part(Preprocessing).model_dump()
    weights = backbone.state_dict()
    embedding = vector_output("embedding", settings.width, ["the first value of the CLS token"])
    write_bundle(
        settings.output_dir,
        StoredBundle(
            kind="backbone", spec={"architecture": architecture, "preprocessing": preprocessing}, weights=weights
        ),
        template=BUNDLE,
        inference={
            "network_def": {"_target_": "hma_monai.build_backbone", **architecture},
            "preprocessing": {
                "_target_": "hma_monai.build_preprocessing",
                "size": settings.image_size,
                **preprocessing,
            },
        },
        metadata={
            "network_data_format": {
                "inputs": {"image": image_input(settings.channels, settings.image_size)},
                "outputs": {"pred": embedding},
            }
        },
        card=render_card(
            Path(__file__).with_name("card.md.jinja"),
            settings=settings,
            schedule=trainer.schedule,
            progress=trainer.progress,
            data_format=trainer.dataset.manifest.format,
            patients=len(set(trainer.dataset.manifest.patients.tolist())),
            initial_sha256=trainer.initial_sha256,
            sha256=weights_hash(weights),
        ),
    )
    say(f"The backbone after step {trainer.progress.step:,} of {trainer.schedule.steps:,} is in {settings.output_dir}")
