"""Leaving the teacher's backbone in `output_dir` as a complete bundle."""

from pathlib import Path

from ignite.engine import Events

from ..core import stored
from ..core.distributed import on_main_rank, say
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
    for name in (stored.METADATA, stored.WEIGHTS, stored.CARD):
        (trainer.settings.output_dir / name).unlink(missing_ok=True)


def write_backbone(trainer: DinoTrainer) -> None:
    settings, backbone, folder = trainer.settings, trainer.dino.teacher_backbone, trainer.settings.output_dir
    if all((folder / name).exists() for name in stored.BUNDLE_FILES):
        say(f"There is nothing left to train. The backbone is in {folder}")
        return
    trainer.progress.require_finite()
    architecture = backbone.architecture.model_dump()
    spec = {"architecture": architecture, "preprocessing": settings.part(Preprocessing).model_dump()}
    stored.write_bundle(
        folder,
        stored.StoredBundle(kind="backbone", spec=spec, weights=backbone.state_dict()),
        template=BUNDLE,
        network={"_target_": "hma_monai.build_backbone", **architecture},
        image_shape=(settings.channels, settings.image_size),
        output=stored.vector_output("embedding", settings.width, ["the first value of the CLS token"]),
        card=_card(trainer),
    )
    say(f"The backbone after step {trainer.progress.step:,} of {trainer.schedule.steps:,} is in {folder}")


def _card(trainer: DinoTrainer) -> str:
    if (existing := trainer.settings.output_dir / stored.CARD).exists():  # the user may have edited it
        return existing.read_text(encoding="utf-8")
    return stored.render_card(
        Path(__file__).with_name("card.md.jinja"),
        settings=trainer.settings,
        schedule=trainer.schedule,
        progress=trainer.progress,
        data_format=trainer.dataset.manifest.format,
        patients=len(set(trainer.dataset.manifest.patients.tolist())),
        initial_sha256=trainer.initial_sha256,
        sha256=weights_hash(trainer.dino.teacher_backbone.state_dict()),
    )
