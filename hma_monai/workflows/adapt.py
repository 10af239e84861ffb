"""The classifier bundles' `adapt`: a trained classifier, fitted to a new site's few labels, as a new bundle."""

from contextlib import suppress
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field

from ..classifier.adaptation import FEWEST_PATIENTS, Adapted, Site, adapt, adaptable
from ..classifier.calibration import CalibrationSettings
from ..classifier.features import extract_features
from ..classifier.heads.base import Examples
from ..classifier.heat_maps import with_heat_maps
from ..classifier.image_set import ImageSet, load_images
from ..classifier.model import TITLES, Model
from ..classifier.network import Classifier
from ..classifier.pca import MOST_ROWS, PATIENTS_PER_STATISTIC
from ..classifier.readout import Features
from ..classifier.results import label_of_each, scored
from ..classifier.rounding import use_precision
from ..classifier.storage import model_identity, read_model, save_model
from ..classifier.task import require_threshold
from ..classifier.units import Units, UnitSettings, units_to_calibrate
from ..core import stored
from ..core.distributed import on_main_rank, say, select_device
from ..core.errors import InputError
from ..core.runs import claiming_output
from ..core.settings import RunSettings, UserPath
from ..data.datasets import list_images
from ..data.identities import with_table_facts
from ..data.leakage import SeenImages
from ..data.manifest import Manifest
from ..data.policy import TablePolicy
from ..data.records import LeftOut, write_skipped, write_splits
from ..metrics.estimates import Scoring, rows_of
from ..metrics.predictions import Predictions, Provenance, Unit, pool_folds
from ..metrics.settings import MetricSettings
from ..networks.precision import PrecisionSettings
from ..reporting import adaptation as report
from ..reporting.evaluation import EVALUATION_FILES, write_evaluation, write_table
from ..reporting.facts import TARGETS, card_cells, size_of, targets_fact, targets_in, with_unit
from ..reporting.notes import label_notes, mixed_class_notes
from ..reporting.wording import counted, joined
from .datasets import load_for_scoring
from .leakage import RECORDS, without_seen, write_records

ADAPTATION = "adaptation.csv"
_FACT = "Adapted"
_SITE, _TEST = "the new site", "the new site's test split"
_CAPTION = "At the new site ({size}), each patient scored by an adaptation without them, with 95% intervals:"


class AdaptationSettings(UnitSettings, MetricSettings, TablePolicy, PrecisionSettings, RunSettings):
    """The keys of `adapt.json`. Those that say how a table is read are by default the model's."""

    component_ids: ClassVar[tuple[str, ...]] = ()

    model: UserPath
    """The classifier to start from: a training run's `output_dir`, or a packed copy. It is only read."""
    folds: int = Field(10, ge=2)
    """Parts that the labelled patients are cut into, to tune, calibrate and score on."""
    sensitivity: float | None = Field(None, gt=0, lt=1)
    """The share of positive cases that each new threshold should catch; by default the model's target."""
    coverage: float | None = Field(None, gt=0, lt=1)
    """The share of prediction sets that should hold the truth; by default the model's target."""


class _Encoded(NamedTuple):
    images: ImageSet
    features: Features


class ClassifierAdapter:
    def __init__(self, settings: AdaptationSettings) -> None:
        self.settings, self.device = settings, select_device(settings.device)

    def run(self) -> Model:
        settings, folder = self.settings, self.settings.output_dir
        if folder == settings.model:
            raise InputError("The model is only read, and the adapted one is a new bundle. Choose another output_dir.")
        model = read_model(settings.model, Model, settings.bundle_config)
        use_precision(model.classifier.encoders, settings.precision, self.device)
        policy = model.policy(**settings.stated(TablePolicy))
        stated = settings.model_dump(include={"sensitivity", "coverage"}, exclude_none=True)
        targets = CalibrationSettings.parse(targets_in(model.facts) | stated)
        if settings.sensitivity:
            require_threshold(model.classifier.readout.kinds)
            with suppress(InputError):  # it keeps no other thresholds, so only the adapted labels get new ones
                model = model.with_sensitivity(settings.sensitivity)
        unit = model.choose_unit(settings.unit)
        dataset = _split(load_for_scoring(settings.dataset_dir, model.labels, policy, unit, settings.cache_dir))
        self._examples(model, dataset.split("train"))  # refuses before any work is done
        unlabelled = _unlabelled(dataset, model, policy, settings)
        inputs = {"data": [dataset.fingerprint(), unlabelled.fingerprint()], **model_identity(model)}
        writes = [*stored.BUNDLE_FILES, *EVALUATION_FILES, ADAPTATION, *RECORDS]
        with claiming_output(settings, "adaptation", inputs, writes):
            trained_on, pretrained_on = (SeenImages.read([settings.model], name) for name in RECORDS)
            images = self._labelled(dataset, model, trained_on)
            labelled, test = (self._encode(model, images.split(name)) for name in ("train", "test"))
            others = self._encode(model, self._load(unlabelled, model), with_passes=False)
            site = self._site(model, labelled, others, unit)
            result = on_main_rank(lambda: adapt(model.classifier.readout, site, targets))
            adapted = _adapted_model(model, result, labelled.images.manifest, site, targets, policy, unit)
            before, after = _before_and_after(model, adapted, result, labelled, test)
            skipped = others.images.manifest.skipped | images.manifest.skipped
            notes = [*dataset.notes, *adapted.notes, *mixed_class_notes([dataset], unit)]
            notes += write_skipped(folder, [replace(images.manifest, skipped=skipped)])
            advice = report.threshold_advice(result, model.labels, labelled.images.manifest, targets.sensitivity)
            write_splits(folder, dataset, images.manifest.skipped)
            write_records(folder, trained_on | labelled.images.seen(), pretrained_on)
            size = size_of(labelled.images.manifest)
            on_main_rank(lambda: self._write(adapted, before, after, notes, advice, size))
        say("\n".join([*notes, *advice, f"The adapted classifier is in {folder}"]))
        return adapted

    def _examples(self, model: Model, images: Manifest) -> Examples:
        """The targets of all the model's problems, of which some must have enough."""
        kinds, targets = model.classifier.readout.kinds, np.full((len(images), len(model.labels)), np.nan, np.float32)
        targets[:, [model.labels.index(label) for label in images.labels]] = images.targets
        problems = kinds.problem_targets(torch.from_numpy(targets))
        examples = Examples(problems, images.patients, self.settings.folds, self.settings.seed, kinds)
        if not adaptable(examples).any():
            found = [
                f"{label}: {(truth == 1).sum():,} positive and {(truth == 0).sum():,} negative"
                for label, truth in zip(images.labels, images.targets.T, strict=True)
            ]
            raise InputError(
                f"Adapting takes {PATIENTS_PER_STATISTIC} labelled patients outside any test split, with "
                f"{FEWEST_PATIENTS} in each class of some label; a model of grades needs grades. The images of "
                f"{images.root} are {'; '.join(found)}. Label more, drawn at random: 30 are a good start."
            )
        return examples

    def _load(self, images: Manifest, model: Model) -> ImageSet:
        settings, size = self.settings, model.classifier.image_size
        return load_images(images, model.preprocessing, size, settings.cache_dir, settings.skip_unreadable)

    def _labelled(self, dataset: Manifest, model: Model, trained_on: SeenImages) -> ImageSet:
        """Without blank images, patients that the model has learned from, or test images that are copies."""
        images = self._load(dataset.select(np.isfinite(dataset.targets).any(1)), model)
        images = images.leave_out(images.pixels.blank, LeftOut.BLANK)
        if images.split("train").are_in(trained_on).all():
            raise InputError(
                f"{self.settings.model} has already learned from the labelled images of {dataset.root}. Adapt the "
                "model that it came from. For another threshold alone, give --sensitivity to inference.json."
            )
        images = without_seen(images, trained_on, SeenImages())
        is_copy = images.manifest.splits == "test"
        is_copy[is_copy] = images.select(is_copy).are_in(images.split("train").seen())
        return images.leave_out(is_copy, LeftOut.COPY)

    def _encode(self, model: Model, images: ImageSet, with_passes: bool = True) -> _Encoded:
        encoders, cache_dir = model.classifier.encoders, self.settings.cache_dir
        if not len(images.manifest):
            return _Encoded(images, [])
        return _Encoded(images, extract_features(encoders, images.pixels, self.device, cache_dir, with_passes))

    def _site(self, model: Model, labelled: _Encoded, others: _Encoded, unit: Unit) -> Site:
        manifest = labelled.images.manifest
        examples, units = self._examples(model, manifest), units_to_calibrate(manifest, unit)
        return Site(labelled.features, examples, units, others.features, others.images.manifest.patients)

    def _write(
        self,
        model: Model,
        before: list[Predictions],
        after: list[Predictions],
        notes: list[str],
        advice: list[str],
        size: str,
    ) -> None:
        settings, folder = self.settings, self.settings.output_dir
        table = write_table(folder / ADAPTATION, report.adaptation_table(before, after, Scoring(settings)))
        provenance = Provenance(
            title=f"{TITLES[model.preprocessing.modality]}, adapted to a new site",
            facts=model.facts,
            weights={"Classifier": model_identity(model)["weights"]},
            notes=tuple(notes),
            settings=settings.model_dump() | dict(model.table_policy) | targets_in(model.facts),
        )
        section = report.adaptation_section(table, advice, model.unit)
        metrics = write_evaluation(folder, after, provenance, settings, opening=[section])
        say(report.before_and_after(table))
        save_model(folder, model, {_CAPTION.format(size=size): card_cells(rows_of(metrics, dataset=_SITE))})


def _split(dataset: Manifest) -> Manifest:
    """The table's own test split stays one, unless it holds every label. All else is adapted on."""
    is_test = dataset.defines_test & (dataset.splits == "test")
    if not np.isfinite(dataset.targets[~is_test]).any() and is_test.any():
        note = "Every labelled image is in the test split, so that is what is adapted on."
        return replace(dataset, splits=np.full(len(dataset), "train"), notes=(*dataset.notes, note))
    return replace(dataset, splits=np.where(is_test, "test", "train"))


def _before_and_after(
    shipped: Model, adapted: Model, result: Adapted, labelled: _Encoded, test: _Encoded
) -> tuple[list[Predictions], list[Predictions]]:
    """On the labelled images, each scored by its fold's adaptation, and on any test split."""

    def score(model: Model, part: _Encoded, name: str = _SITE) -> Predictions:
        images, features = part
        units = Units.of(images.manifest, adapted.unit)
        output = model.output(features, model.logits(features, images.pixels, images.manifest.paths()), units)
        return replace(scored(output, model.classifier.readout, model.labels, images.manifest, units), dataset=name)

    encoders = shipped.classifier.encoders
    models = [replace(adapted, classifier=Classifier(encoders, readout)) for _, readout in result.folds]
    parts = [_select(labelled, rows.numpy()) for rows, _ in result.folds]
    before, after = [score(shipped, labelled)], [with_heat_maps(pool_folds(list(map(score, models, parts))), *models)]
    if len(test.images.manifest):
        before.append(score(shipped, test, _TEST))
        after.append(with_heat_maps(score(adapted, test, _TEST), adapted))
    return before, after


def _select(part: _Encoded, rows: np.ndarray) -> _Encoded:
    return _Encoded(part.images.select(rows), [member[rows] for member in part.features])


def _unlabelled(dataset: Manifest, model: Model, policy: TablePolicy, settings: RunSettings) -> Manifest:
    """The rows without a label and, in a folder, the images without a row. No test patient's, and no more than help."""
    found = dataset
    if settings.dataset_dir.is_dir():
        found = with_table_facts(list_images(dataset.root, settings.cache_dir), policy, settings.cache_dir)
    is_test = dataset.splits == "test"
    found = found.excluding([*dataset.images[np.isfinite(dataset.targets).any(1) | is_test], *dataset.skipped])
    found = replace(found, patients=np.where(found.patients == "", found.images, found.patients))
    found = found.select(~np.isin(found.patients, dataset.patients[is_test]) & ~model.has_other_view(found))
    return found.select(slice(None, None, 1 + len(found) // MOST_ROWS))


def _adapted_model(
    model: Model,
    result: Adapted,
    labelled: Manifest,
    site: Site,
    targets: CalibrationSettings,
    policy: TablePolicy,
    unit: Unit,
) -> Model:
    shipped, readout = model.classifier.readout, result.readout
    names = np.array(label_of_each(readout, model.labels))[readout.kinds.for_outputs(result.adapted).numpy()]
    fact = (
        f"to another site for {joined(list(dict.fromkeys(names.tolist())))}, with the labels of {size_of(labelled)} "
        f"and {counted(len(site.unlabelled_patients), 'unlabelled image')}"
    )
    facts = with_unit(model.facts, unit)
    facts |= {TARGETS: targets_fact(targets), _FACT: "; then ".join(filter(None, [facts.get(_FACT), fact]))}
    outdated = label_notes([shipped], model.labels, "For")
    kept = [note for note in model.notes if note not in outdated and not note.startswith(report.OUTCOMES)]
    return replace(
        model,
        classifier=Classifier(model.classifier.encoders, readout),
        unit=unit,
        table_policy=policy.model_dump(exclude={"skip_unreadable"}),
        facts=facts,
        notes=(*label_notes([readout], model.labels, "For"), *report.outcome_notes(result, model.labels), *kept),
    )
