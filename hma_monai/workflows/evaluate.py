"""The classifier bundles' `evaluate`: the four settings from a backbone, or a trained classifier as it is."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import pandas as pd
from pydantic import Field, PositiveInt, model_validator

from ..classifier.backbones import Backbones, BackboneSettings
from ..classifier.features import extract_features
from ..classifier.fine_tuning import FOLDER, keeping_checkpoints
from ..classifier.heat_maps import with_heat_maps
from ..classifier.learner import FitSettings
from ..classifier.model import TITLES, Model
from ..classifier.results import label_of_each, scored
from ..classifier.rounding import precisions_on, use_precision
from ..classifier.storage import M, model_identity, read_model
from ..classifier.units import Units
from ..core.distributed import on_main_rank, say, select_device
from ..core.errors import InputError
from ..core.runs import claiming_output
from ..core.settings import Many, Source, UserPath
from ..data.leakage import TRAINED_ON, SeenImages
from ..data.manifest import Manifest
from ..data.names import label_key
from ..data.policy import TablePolicy
from ..data.records import left_out_notes, write_skipped, write_splits
from ..engines.trainer import run_as_one_step
from ..metrics.estimates import MEAN
from ..metrics.predictions import Predictions, Provenance
from ..reporting.comparison import short_names
from ..reporting.console import headline
from ..reporting.evaluation import EVALUATION_FILES, write_evaluation
from ..reporting.facts import label_facts, task_facts, training_facts, with_unit
from ..reporting.notes import mixed_class_notes, new_site_note, provenance_notes
from ..reporting.wording import counted
from .datasets import load_for_scoring, load_labelled, load_with_labels, require_labelled, table_notes
from .experiment import Experiment, in_folds
from .leakage import is_own, unseen_images
from .train import TrainingSettings, backbones_for, config_record, task_of, training_components

_ONLY_FOR_FITTING = {
    *FitSettings.model_fields, *BackboneSettings.model_fields, "label_fractions", "repeats", "transfer_backbone",
    "cross_validate", "compare",
} - {"modality", "precision", "sensitivity"}  # fmt: skip
_NO_RECORD = (
    "A packed model has no record of its training images. Any that are scored here, such as those it was retrained on "
    "in MONAI Label, flatter it."
)


class EvaluationSettings(TrainingSettings):
    """The keys of `evaluate.json`."""

    component_ids: ClassVar[tuple[str, ...]] = (*TrainingSettings.component_ids, "handlers")

    model: UserPath | None = None
    """A trained classifier to score as it is, in place of `backbone`."""
    ood_dirs: Many[UserPath] = ()
    """Data sets from elsewhere. They are scored on the labels that they share, and never fitted on."""
    label_fractions: Many[Annotated[float, Field(gt=0, le=1)]] = (0.1, 0.01)
    """The shares of the training patients whose labels the semi-supervised setting may use; under
    `cross_validate`, none unless they are stated."""
    repeats: PositiveInt = 5
    """Subsets drawn for each label fraction. Their metrics are averaged."""
    transfer_backbone: Many[Source] = ()
    """A warm-started backbone, or a list of them, reported as the setting `transfer`."""
    cross_validate: int | None = Field(None, ge=2)
    """Cut all patients into so many outer folds, whatever their split, and test each fold on a fit without it."""
    compare: Many[Source] = ()
    """Further backbones, each fitted alone and compared with `backbone` by paired differences."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        stated = [key for key in sorted(_ONLY_FOR_FITTING & self.model_fields_set) if getattr(self, key) != ()]
        if self.model and stated:
            raise ValueError(f"'model' is scored as it is, so '{stated[0]}' would do nothing. Leave out one of them.")
        if len(set(self.compare)) < len(self.compare) or any(self.backbone == (one,) for one in self.compare):
            raise ValueError("'compare' names a backbone twice, or the one in 'backbone', which it is compared with.")
        if self.cross_validate and "label_fractions" not in self.model_fields_set:
            self.__dict__["label_fractions"] = ()
        names = [path.name for path in self.ood_dirs]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"Results are named by folder, and two 'ood_dirs' are called '{repeated[0]}'. Rename one.")
        return self


class ClassifierEvaluator:
    def __init__(self, settings: EvaluationSettings) -> None:
        self.settings, self.device = settings, select_device(settings.device)
        self.notes: list[str] = []

    def run(self) -> pd.DataFrame:
        """Write the tables and the report, and return the content of `metrics.csv`."""
        self.notes = []
        work = self._score_model if self.settings.model else self._fit_and_score
        metrics = run_as_one_step(work, main_scores, self.settings.bundle_config.handlers("handlers"), self.device)
        done = f"The results are in {self.settings.output_dir}"
        say("\n".join([*dict.fromkeys(self.notes), headline(metrics), done]))
        return metrics

    def _fit_and_score(self) -> pd.DataFrame:
        settings = self.settings
        dataset, others = load_evaluated(settings)
        components, backbones = training_components(settings), backbones_for(settings.backbone, settings)
        transfer = backbones_for(settings.transfer_backbone, settings) if settings.transfer_backbone else None
        own_name, *names = short_names([settings.backbone, *zip(settings.compare)])
        alternatives = {name: backbones_for([one], settings) for name, one in zip(names, settings.compare, strict=True)}
        weights: dict[str, Any] = {"backbones": backbones.identity(), "transfer": transfer and transfer.identity()}
        weights |= {"compared": [one.identity() for one in alternatives.values()]} if alternatives else {}

        def experiment(encoders: Backbones, elsewhere: Sequence[Manifest]) -> Experiment:
            return Experiment(dataset, elsewhere, encoders, settings, components, bool(settings.cross_validate))

        with (
            self._claim([dataset, *others], weights | config_record(settings)),
            keeping_checkpoints(settings.output_dir),
        ):
            self._announce_fits([backbones, *alternatives.values()], transfer, bool(others))
            self.notes += table_notes([dataset, *others])
            main = experiment(backbones, others)
            self.notes += mixed_class_notes([dataset, *others], main.learner.task.unit)
            self.notes += write_skipped(settings.output_dir, [part.manifest for part in (main.images, *main.elsewhere)])
            every = [backbones, *filter(None, [transfer]), *alternatives.values()]
            self.notes += provenance_notes([name for one in every for name in one.pretrained_on], [dataset, *others])
            results = self._all_settings(main)
            self.notes += main.notes
            compared = {own_name: list(results)} if alternatives else {}
            hashes = backbones.named_hashes("Backbone")
            for name, alternative in alternatives.items():
                compared[name] = self._all_settings(other := experiment(alternative, others))
                self._note_differences(f"With {name}", other)
                hashes |= alternative.named_hashes(f"Compared ({name})")
            if transfer:
                results += (other := experiment(transfer, ())).with_all_labels("transfer")
                self._note_differences("Under transfer", other)
                hashes |= transfer.named_hashes("Transfer")
            write_splits(settings.output_dir, dataset, main.images.manifest.skipped)
            facts = label_facts(dataset.labels, settings) | task_facts(main.learner.task, dataset)
            facts |= training_facts(
                main.learner.training.manifest, backbones, settings, settings.seed, main.learner.auxiliary
            )
            if settings.cross_validate:
                facts["Cross-validation"] = f"{settings.cross_validate} outer folds of those patients, each tested once"
                self.notes.append(
                    f"{dataset.name}: These scores are cross-validated, in {settings.cross_validate} folds."
                )
            keys = settings.model_dump() | backbones.preprocessing.model_dump()
            return self._write(results, facts, hashes, keys, compared)

    def _announce_fits(self, compared: Sequence[Backbones], transfer: Backbones | None, elsewhere: bool) -> None:
        settings = self.settings
        folds, subsets = settings.cross_validate or 1, len(set(settings.label_fractions)) * settings.repeats
        each = folds * (1 + subsets) + (elsewhere and folds > 1)
        fits = [(each, one) for one in compared] + ([(folds, transfer)] if transfer else [])
        say(f"This evaluation makes {counted(sum(count for count, _ in fits), 'fit')}.")
        if settings.head == "fine_tune":
            runs = sum(count * len(one.encoders) for count, one in fits) * (1 + settings.refit)
            fewer = ' For fewer, add --label_fractions "[]".' if subsets else ""
            say(f"That is at most {counted(runs, 'fine-tuning run')} of {counted(settings.epochs, 'epoch')}.{fewer}")

    def _all_settings(self, experiment: Experiment) -> list[Predictions]:
        results = experiment.with_all_labels()
        for fraction in dict.fromkeys(self.settings.label_fractions):
            results += experiment.with_fewer_labels(fraction, self.settings.repeats)
        return results

    def _note_differences(self, opening: str, experiment: Experiment) -> None:
        notes = [*left_out_notes(experiment.images.manifest), *experiment.notes]
        self.notes += [f"{opening}: {note}" for note in notes if note not in self.notes]

    def _score_model(self) -> pd.DataFrame:
        settings = self.settings
        assert settings.model is not None
        model = stored_model(settings.model, Model, settings)
        model = model.with_sensitivity(settings.sensitivity) if "sensitivity" in settings.model_fields_set else model
        classifier = model.classifier.to(self.device)
        names = list(dict.fromkeys(label_of_each(classifier.readout, model.labels)))
        if settings.labels and set(map(label_key, settings.labels)) != set(map(label_key, names)):
            raise InputError(f"'model' is scored on its own labels ({', '.join(names)}). Leave out --labels.")
        policy = model.policy(**settings.stated(TablePolicy))
        paths = [settings.dataset_dir, *settings.ood_dirs]
        unit = model.choose_unit(settings.unit)
        datasets = [load_for_scoring(path, model.labels, policy, unit, settings.cache_dir) for path in paths]
        identity = model_identity(model)
        if not is_own(datasets[0], model):
            self.notes.append(new_site_note(datasets[0]))
        if not SeenImages.read([settings.model], TRAINED_ON):
            self.notes.append(_NO_RECORD)
        with self._claim(datasets, identity):
            self.notes += table_notes(datasets) + mixed_class_notes(datasets, unit)
            sets = [unseen_images(dataset, model, settings.model, settings) for dataset in datasets]
            self.notes += provenance_notes(model.pretrained_on, datasets)
            self.notes += [*model.notes, *write_skipped(settings.output_dir, [images.manifest for images in sets])]
            write_splits(settings.output_dir, sets[0].manifest, {})
            results = []
            for index, images in enumerate(sets):
                features = extract_features(classifier.encoders, images.pixels, self.device, settings.cache_dir)
                logits = model.logits(features, images.pixels, images.manifest.paths())
                units, setting = Units.of(images.manifest, unit), "ood" if index else "id"
                prediction = model.output(features, logits, units)
                result = scored(prediction, classifier.readout, model.labels, images.manifest, units, setting=setting)
                results.append(with_heat_maps(result, model))
            used = settings.model_dump(exclude={*_ONLY_FOR_FITTING, "sensitivity"}) | policy.model_dump()
            used |= model.preprocessing.model_dump() | {"unit": unit}
            facts = with_unit(model.facts, unit) | {"Scored in": precisions_on(classifier.encoders, self.device)}
            return self._write(results, facts, {"Classifier": identity["weights"]}, used)

    def _claim(self, datasets: Sequence[Manifest], weights: dict[str, Any]) -> AbstractContextManager[None]:
        inputs = {"data": [dataset.fingerprint() for dataset in datasets]} | weights
        return claiming_output(self.settings, "evaluation", inputs, [*EVALUATION_FILES, FOLDER])

    def _write(
        self,
        results: Sequence[Predictions],
        facts: dict[str, str],
        hashes: dict[str, str],
        keys: dict[str, Any],
        compared: Mapping[str, Sequence[Predictions]] | None = None,
    ) -> pd.DataFrame:
        title = TITLES[keys["modality"]]
        provenance = Provenance(
            title=title, facts=facts, weights=hashes, notes=tuple(dict.fromkeys(self.notes)), settings=keys
        )
        return on_main_rank(
            lambda: write_evaluation(self.settings.output_dir, results, provenance, self.settings, compared)
        )


def load_evaluated(settings: EvaluationSettings) -> tuple[Manifest, list[Manifest]]:
    """`dataset_dir`, in its outer folds if it is cross-validated, and what is scored of each of `ood_dirs`."""
    if settings.cross_validate:
        dataset = require_labelled(load_with_labels(settings), "whole")
        dataset = in_folds(dataset, settings.cross_validate, settings.split_seed)
    else:
        dataset = load_labelled(settings)
        require_labelled(dataset.split("test"), "test split")
    unit, policy = task_of(dataset, settings).unit, settings.part(TablePolicy)
    others = [
        load_for_scoring(path, dataset.labels, policy, unit, settings.cache_dir).for_scoring()
        for path in settings.ood_dirs
    ]
    return dataset, [require_labelled(other, "scored part") for other in others]


def stored_model(folder: Path, kind: type[M], settings: Any) -> M:
    """The model that an evaluation scores as it is, but for any change to `preprocessing`."""
    config = settings.bundle_config
    idle = [name for name, change in config_record(settings).items() if change]
    if idle := idle + (["train#handlers"] if config.handlers("train#handlers") else []):
        raise InputError(f"'model' is scored as it is, so '{idle[0]}' would do nothing. Leave out one of them.")
    model = read_model(folder, kind, config)
    use_precision(model.classifier.encoders, settings.precision, select_device(settings.device))
    return model


def main_scores(metrics: pd.DataFrame) -> dict[str, float]:
    """For handlers: the means over labels, as "id_nih_1.0_auroc". The `loss` is the first NLL among them."""
    means = metrics[metrics["label"] == MEAN].dropna(subset="value")
    names = [column for column in ("setting", "method", "dataset", "label_fraction", "metric") if column in means]
    keys = (re.sub(r"[^\w.]+", "_", " ".join(map(str, row)), flags=re.ASCII) for row in means[names].to_numpy())
    scores = dict(zip(keys, map(float, means["value"]), strict=True))
    return scores | {"loss": next((value for key, value in scores.items() if key.endswith("_nll")), math.nan)}
