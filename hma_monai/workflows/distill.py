"""The pretraining bundle's `distill` overlay: a student learns the features that a teacher gives the same images."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor

from ..classifier.backbones import Backbones, BackboneSettings, load_backbones
from ..classifier.features import extract_features
from ..classifier.image_set import load_images
from ..classifier.passes import SampledEncoder
from ..classifier.pca import main_axes, standardisation, thinned
from ..classifier.rounding import settle_precision
from ..core.definitions import TARGET
from ..core.distributed import on_main_rank, say
from ..core.errors import InputError
from ..core.settings import Source
from ..data.leakage import SeenImages
from ..engines.execution import ExecutionSettings
from ..networks.encoder import Encoder, Pooling
from ..networks.precision import Precision
from ..pretraining.base import Pretrainer
from ..pretraining.dataset import PretrainingData
from ..pretraining.dino import DinoSettings
from ..pretraining.settings import PretrainingSettings
from ..pretraining.supervised import Inferer, LinearOnEncoder, SupervisedRecipe, SupervisedStep, Supervision
from ..pretraining.supervised_trainer import SupervisedTrainer
from ..transforms.augmentation import augmentation_in
from ..transforms.preprocessing import Preprocessing
from ..transforms.views import ViewRecipe

_ONLY_FOR_DINO = sorted(
    {*DinoSettings.model_fields, *ViewRecipe.model_fields, "teacher_momentum", "freeze_prototypes_epochs"}
    - {"image_size"}
)


class DistillationSettings(SupervisedRecipe, PretrainingSettings):  # type: ignore[misc]  # a quirk of pydantic's plugin
    """The keys of `train.json` with the `distill` overlay."""

    incidental = PretrainingSettings.incidental | {"teacher"}  # the run's record holds the hash of its weights

    teacher: Source | None = None
    """The encoder to learn from: any `backbone` of a classifier. By default that of the modality's classifier."""
    teacher_size: PositiveInt | None = None
    """The side of the teacher's input. By default its own; 448 for the fundus default."""
    teacher_pooling: Pooling | None = None
    """The teacher's features, as a classifier's `pooling` names them: `standard` or `mean_max`."""
    teacher_components: PositiveInt = 32
    """The principal components of the teacher's standardised features that the student learns."""

    @model_validator(mode="after")
    def _refuse_keys_of_dino(self) -> Self:
        if idle := self.differing(*_ONLY_FOR_DINO):
            raise ValueError(f"'{idle[0]}' belongs to DINO, and does nothing in distillation. Leave it out.")
        return self

    @property
    def cached_side(self) -> int:
        return self.cache_size or self.image_size


class Distiller(SupervisedTrainer, Pretrainer):
    """The views keep what the whole image shows, so the teacher runs once on each image, through the feature cache."""

    settings: DistillationSettings

    def __init__(
        self,
        settings: DistillationSettings,
        dataset: PretrainingData,
        inferer: Inferer,
        max_epochs: int,
        train_handlers: Sequence[Any] = (),
    ) -> None:
        is_standard = settings.bundle_config.changed("train#inferer", {TARGET: "SimpleInferer"}) is None
        self.inferer = None if is_standard else inferer
        super().__init__(settings, dataset, max_epochs, train_handlers)

    @cached_property
    def teacher(self) -> Backbones:
        """With the preprocessing that a classifier would give it: the config's own is the student's."""
        settings = self.settings
        own = {"backbone": settings.teacher and [settings.teacher], "image_size": settings.teacher_size}
        shared = settings.stated(Preprocessing) | {"modality": self.dataset.pipeline.modality}
        keys = BackboneSettings.parse(own | shared | {"pooling": settings.teacher_pooling})
        return load_backbones(keys.backbone, keys, "features", settings.seed)

    @property
    def backbone(self) -> Encoder:
        return self.start.network

    def backbone_spec(self) -> dict[str, Any]:
        """What the teacher has seen of a public data set, it may hand on."""
        spec = super().backbone_spec()
        return spec | {"pretrained_on": list(dict.fromkeys([*spec["pretrained_on"], *self.teacher.pretrained_on]))}

    def checkpoint(self) -> dict[str, Any]:
        return super().checkpoint() | self.step.state_dict() | {"targets": self.step.supervision.targets}

    def restore(self, checkpoint: Mapping[str, Any], path: Path) -> None:
        """The targets too: on another device or cache, rounding could turn their axes."""
        super().restore(checkpoint, path)
        self.step.restore(checkpoint, path)
        self.step.supervision.targets.copy_(checkpoint["targets"])

    def _inputs(self) -> dict[str, Any]:
        return {"teacher": self.teacher.identity()}

    def _seen_before(self) -> SeenImages:
        return super()._seen_before() | self.teacher.seen

    def _prepare(self) -> None:
        settings, device, student = self.settings, self.state.device, self.backbone
        if not self.start.weights and settings.frozen_share and student.architecture:
            raise InputError("'frozen_share' would keep random weights. Give --init_weights, or --frozen_share 0.")
        (teacher,) = self.teacher.loaded
        self.teacher_description = (
            f"{teacher.origin or 'weights'} with SHA-256 `{teacher.sha256}`: {teacher.network.describe()}"
        )
        targets, precision, shape = self._targets(), self._precision(), student.architecture
        network = LinearOnEncoder(student, *self._first_layer(targets, precision)).to(device)
        supervision = Supervision(
            pixels=self.dataset.pixels,
            targets=targets.to(device),
            loss=centred_squared_error,
            masked=shape if shape and shape.attention == "hma" else None,
            augmentation=augmentation_in(settings.bundle_config),
            inferer=self.inferer,
        )
        self.step = SupervisedStep(network, supervision, settings.part(SupervisedRecipe), self.schedule, settings.seed)
        self.step.plan(settings.part(ExecutionSettings), precision)

    def _targets(self) -> Tensor:
        settings, teacher, device = self.settings, self.teacher, self.state.device
        say(f"The teacher is {teacher.encoders[0].network.describe()}.")
        pixels = load_images(
            self.dataset.manifest, teacher.preprocessing, teacher.image_size, settings.cache_dir
        ).pixels
        settle_precision(teacher.encoders, pixels, settings.precision, device, settings.cache_dir)
        (features,) = extract_features(teacher.encoders, pixels, device, settings.cache_dir, with_passes=False)
        teacher.encoders[0].cpu()  # the student needs the device's memory
        return on_main_rank(lambda: principal_components(features[:, 0], settings.teacher_components))

    def _first_layer(self, targets: Tensor, precision: Precision) -> tuple[Tensor, Tensor]:
        """Ridge regression on the student as it starts: a random layer's gradients would undo what that has learned."""
        rows = thinned(torch.arange(len(targets))).numpy()
        student, pixels = SampledEncoder(self.backbone, precision=precision), self.dataset.pixels.select(rows)
        features = extract_features([student], pixels, self.state.device, self.settings.cache_dir)[0][:, 0]
        return on_main_rank(lambda: ridge_weights(features, targets[rows])), torch.zeros(targets.shape[1])


def principal_components(features: Tensor, most: int) -> Tensor:
    """(images, components) of the standardised `features`, scaled together to a mean variance of 1."""
    sample = thinned(features)
    mean, scale = standardisation(sample)
    count = min(most, features.shape[1], len(sample) - 1)
    components = (features - mean) @ (main_axes((sample - mean) / scale, count) / scale[:, None])
    if not (spread := components.square().mean().sqrt()) > 0:
        raise InputError("The teacher gives every image the same features, or NaN. Choose another 'teacher'.")
    return components / spread


def ridge_weights(features: Tensor, targets: Tensor) -> Tensor:
    """(outputs, width), for standardised `features`. The penalty grows with their width, as the probe's does."""
    mean, scale = standardisation(features)
    inputs, width = ((features - mean) / scale).double(), features.shape[1]
    gram = inputs.T @ inputs + width * torch.eye(width, dtype=torch.float64)
    return torch.linalg.solve(gram, inputs.T @ targets.double()).T.float().contiguous()


def centred_squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Of (groups, images, components). The student's features are centred in each group, so its mean is not asked."""
    error = outputs - targets
    return (error - error.mean(1, keepdim=True)) ** 2
