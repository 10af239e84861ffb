"""The classifier bundles' `train`: fit, score on the test split, and leave a complete bundle."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from ..classifier.auxiliary import auxiliary_targets
from ..classifier.backbones import Backbones, BackboneSettings, has_own_network, load_backbones
from ..classifier.fine_tuning import FOLDER, FineTuningRecipe, TrainingComponents, keeping_checkpoints
from ..classifier.heat_maps import with_heat_maps
from ..classifier.image_set import ImageSet
from ..classifier.learner import Fit, FitSettings, Learner
from ..classifier.model import TITLES, Model
from ..classifier.results import held_out_result
from ..classifier.storage import require_storable, save_model
from ..classifier.task import Task, require_threshold
from ..classifier.units import Units, UnitSettings
from ..core import stored
from ..core.config import NO_TRANSFORMS, SIMPLE_INFERER
from ..core.distributed import on_main_rank, say, select_device
from ..core.errors import InputError
from ..core.runs import claiming_output
from ..core.settings import RunSettings
from ..data.datasets import load_manifest
from ..data.manifest import Manifest
from ..data.policy import TablePolicy
from ..data.records import left_out_notes, write_skipped, write_splits
from ..metrics.estimates import Scoring
from ..metrics.predictions import Provenance
from ..metrics.settings import MetricSettings
from ..reporting.console import headline
from ..reporting.evaluation import EVALUATION_FILES, write_evaluation
from ..reporting.facts import CARD_METRICS, card_cells, label_facts, size_of, task_facts, training_facts
from ..reporting.notes import fit_notes, mixed_class_notes, provenance_notes
from ..reporting.wording import number
from ..transforms.augmentation import augmentation_in
from .datasets import DataSettings, require_unit
from .leakage import RECORDS, load_splits, write_records

_FOR_FINE_TUNING = {"train#preprocessing": NO_TRANSFORMS, "train#inferer": SIMPLE_INFERER}
Scores = dict[str, dict[str, dict[str, str]]]


class TrainingSettings(UnitSettings, FitSettings, BackboneSettings, MetricSettings, DataSettings):
    """The keys of `train.json`."""

    incidental: ClassVar[frozenset[str]] = DataSettings.incidental | {"checkpoint_minutes", "micro_batch_size"}
    component_ids: ClassVar[tuple[str, ...]] = ("network_def", "preprocessing", *_FOR_FINE_TUNING, "train#handlers")

    @property
    def idle_keys(self) -> frozenset[str]:
        return frozenset(() if self.trains_encoder else FineTuningRecipe.model_fields)

    @property
    def trains_encoder(self) -> bool:
        return self.head == "fine_tune"


class ClassifierTrainer:
    def __init__(self, load_dataset: Callable[[DataSettings], Manifest], max_epochs: int | None) -> None:
        """It takes its settings only in `run`, since the model zoo's checks build it without a data set."""
        self.load_dataset, self.max_epochs = load_dataset, max_epochs

    def run(self, settings: TrainingSettings) -> Model:
        require_storable(settings.head)
        if self.max_epochs not in (None, settings.epochs):
            raise InputError("Set the length of the run with --epochs.")
        dataset, folder = self.load_dataset(settings), settings.output_dir
        task = task_of(dataset, settings)
        select_device(settings.device)
        components, backbones = training_components(settings), backbones_for(settings.backbone, settings)
        inputs = {"data": dataset.fingerprint(), "backbones": backbones.identity(), **config_record(settings)}
        writes = [*stored.BUNDLE_FILES, *EVALUATION_FILES, *RECORDS, FOLDER]
        with claiming_output(settings, "classifier training", inputs, writes), keeping_checkpoints(folder):
            images = load_splits(dataset, backbones, settings)
            training, test = images.split("train"), images.split("test")
            learner = learner_for(backbones, training, settings, components)
            fit = learner.fit(seed=settings.seed)
            model = _model(fit, learner, dataset, images, backbones, settings)
            notes = (*dataset.notes, *model.notes, *write_skipped(folder, [images.manifest]))
            notes += tuple(mixed_class_notes([dataset], task.unit))
            scores = _held_out_scores(fit, training.manifest, Units.of(training.manifest, task.unit))
            if np.isfinite(test.manifest.targets).any():
                result = with_heat_maps(learner.score(fit, test), model)
                provenance = Provenance(
                    title=TITLES[settings.modality],
                    facts=model.facts,
                    weights=backbones.named_hashes("Backbone"),
                    notes=notes,
                    settings=settings.model_dump() | backbones.preprocessing.model_dump(),
                )
                metrics = on_main_rank(
                    lambda: write_evaluation(folder, [result], provenance, settings.part(MetricSettings))
                )
                say(headline(metrics))
                caption = f"On the test split ({size_of(test.manifest)}), with 95% intervals:"
                scores = {caption: card_cells(metrics)} | scores
            write_splits(folder, dataset, images.manifest.skipped)
            write_records(folder, training.seen(), backbones.seen)
            on_main_rank(lambda: save_model(folder, model, scores))
        say("\n".join([*notes, f"The classifier is in {folder}"]))
        return model


def _model(
    fit: Fit, learner: Learner, dataset: Manifest, images: ImageSet, backbones: Backbones, settings: TrainingSettings
) -> Model:
    training, test = images.manifest.split("train"), images.manifest.split("test")
    return Model(
        classifier=fit.classifier,
        labels=dataset.labels,
        preprocessing=backbones.preprocessing,
        unit=learner.task.unit,
        table_policy=settings.part(TablePolicy).model_dump(exclude={"skip_unreadable"}),
        training_fingerprint=dataset.split("train").fingerprint(),
        pretrained_on=backbones.pretrained_on,
        facts=label_facts(dataset.labels, settings)
        | task_facts(learner.task, dataset)
        | training_facts(training, backbones, settings, settings.seed, learner.auxiliary)
        | ({"Left out": " ".join(left_out)} if (left_out := left_out_notes(images.manifest)) else {}),
        notes=(*fit_notes(fit, training), *provenance_notes(backbones.pretrained_on, [test])),
    )


def task_of(dataset: Manifest, settings: TrainingSettings) -> Task:
    unit = settings.unit or dataset.label_unit
    task = Task.of(require_unit(dataset, unit), settings.referable_from, unit)
    if settings.differing("sensitivity"):
        require_threshold(task.kinds)
    return task


def learner_for(
    backbones: Backbones, training: ImageSet, settings: TrainingSettings, components: TrainingComponents
) -> Learner:
    keys, device = settings.part(FitSettings), select_device(settings.device)
    task, auxiliary = task_of(training.manifest, settings), None
    if settings.trains_encoder and settings.auxiliary_labels != ():
        table = load_manifest(settings.dataset_dir, settings.part(TablePolicy), settings.cache_dir)
        auxiliary = auxiliary_targets(table, training.manifest, settings.auxiliary_labels)
    return Learner(backbones.encoders, training, keys, device, settings.cache_dir, components, task, auxiliary)


def backbones_for(sources: Sequence[str], settings: TrainingSettings) -> Backbones:
    keys = settings.part(BackboneSettings)
    if keys.sample_masks is None:  # a network that is trained with masks can be sampled with them
        keys = keys.model_copy(update={"sample_masks": settings.head_masks or None})
    return load_backbones(sources, keys, settings.ensemble, settings.seed, settings.bundle_config)


def training_components(settings: TrainingSettings) -> TrainingComponents:
    config = settings.bundle_config
    for name, standard in _FOR_FINE_TUNING.items():
        if not settings.trains_encoder and config.changed(name, standard):
            raise InputError(
                f"'{name}' does nothing with the head {settings.head}, which reads each image's features once. "
                "Add --head fine_tune, or change 'preprocessing'."
            )
    return TrainingComponents(
        augmentation=augmentation_in(config),
        inferer=config.build_changed("train#inferer", SIMPLE_INFERER),
        handlers=config.handlers("train#handlers"),
        output_dir=settings.output_dir,
    )


def config_record(settings: RunSettings) -> dict[str, Any]:
    """For a run's record: what the config changes, beside its keys and its preprocessing."""
    config = settings.bundle_config
    return config.record(_FOR_FINE_TUNING | ({"network_def": None} if has_own_network(config) else {}))


def _held_out_scores(fit: Fit, training: Manifest, units: Units | None) -> Scores:
    if fit.held_out.isnan().all():
        return {}
    scoring = Scoring(MetricSettings(bootstrap_resamples=20), CARD_METRICS, summaries=())
    metrics = pd.DataFrame(scoring.rows(held_out_result(fit.held_out, fit.classifier.readout, training, units)))
    caption = "On held-out training patients. Tuning and calibration used these too, which biases them optimistically:"
    return {caption: card_cells(metrics, lambda row: number(row["value"]))}
