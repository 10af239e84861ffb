"""The zero-shot bundle's `evaluate`: the benchmark from a backbone, a rotation, or a trained model as it is."""

import math
from functools import partial
from typing import ClassVar, Literal, Self, cast

import pandas as pd
from pydantic import model_validator

from ..classifier.features import extract_features
from ..classifier.storage import model_identity
from ..core.distributed import say, select_device
from ..core.runs import claiming_output
from ..core.settings import RunSettings, UserPath
from ..data.policy import TablePolicy
from ..data.records import write_skipped
from ..engines.trainer import run_as_one_step
from ..metrics.estimates import MEAN
from ..metrics.predictions import Provenance
from ..reporting.evaluation import write_table
from ..reporting.notes import new_site_note, provenance_notes
from ..workflows.datasets import load_for_scoring, require_labelled
from ..workflows.evaluate import main_scores, stored_model
from ..workflows.leakage import is_own, require_scorable, unseen_images
from .baselines import baselines, with_mean_controls
from .experiment import Experiment, ExperimentSettings
from .model import TITLE, ZeroShotClassifier, ZeroShotModel
from .report import as_text
from .results import RESULT_FILES, ROTATION, Outcome, write_results
from .rotation import rotate
from .scoring import ScoreSettings
from .task import load_task, protocol_rows, teaching_rows, with_columns
from .verdict import standing

_FOR_SCORING = {"no_finding", "precision", "model"}.union(
    RunSettings.model_fields, TablePolicy.model_fields, ScoreSettings.model_fields
)
_FEWER_BASELINES = "The peer and the other controls need training: they are in the report of this model's training run."


class EvaluationSettings(ExperimentSettings):
    """The keys of `evaluate.json`."""

    component_ids: ClassVar[tuple[str, ...]] = ("network_def", "preprocessing", "handlers")

    no_finding: Literal["keep", "drop"] | None = None  # type: ignore[assignment]
    """By default images with none of the labels are dropped, as in the published benchmark; but kept for `model`."""
    rotate: bool = False
    """Score no test image. Let each seen label stand in for the unseen, on training patients: for choosing keys."""
    model: UserPath | None = None
    """A trained zero-shot model to score as it is."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.model and (stated := sorted(self.model_fields_set - _FOR_SCORING)):
            raise ValueError(f"'{stated[0]}' is for fitting, and 'model' is scored as it is. Leave out one of them.")
        return self


class ZeroShotEvaluator:
    def run(self, settings: EvaluationSettings) -> pd.DataFrame:
        """Write the results, and return the content of `metrics.csv`, or of `rotation.csv`."""
        usual = "keep" if settings.model else "drop"
        settings = settings.model_copy(update={"no_finding": settings.no_finding or usual})
        work = partial(_score_model if settings.model else _rotate if settings.rotate else _fit_and_score, settings)
        handlers, device = settings.bundle_config.handlers("handlers"), select_device(settings.device)
        table, notes = run_as_one_step(work, lambda result: main_scores(result[0]), handlers, device)
        say("\n".join([*notes, f"The results are in {settings.output_dir}"]))
        return table


def _fit_and_score(settings: EvaluationSettings) -> tuple[pd.DataFrame, list[str]]:
    task = load_task(settings)
    require_labelled(task.dataset.select(protocol_rows(task.dataset, settings.no_finding)).split("test"), "test split")
    experiment = Experiment(task, settings)
    with experiment.running("zero-shot evaluation"):
        require_scorable(experiment.images.split("test"))
        metrics, summary, _ = experiment.score()
    return metrics, [*experiment.notes(), *experiment.run_notes, summary]


def _rotate(settings: EvaluationSettings) -> tuple[pd.DataFrame, list[str]]:
    task = load_task(settings)
    experiment = Experiment(task, settings)
    with experiment.running("zero-shot rotation"):
        sample = experiment.sample
        table = rotate(
            sample.select(teaching_rows(sample.manifest, task.seen)).with_labels(task.seen),
            experiment.fit,
            lambda trial, held_out: baselines(trial, held_out) | experiment.ablations(trial, held_out),
            settings,
            settings.seed,
        )
        table = write_table(settings.output_dir / ROTATION, table)
    return table, [as_text(table, [MEAN]), *experiment.run_notes, standing(table, MEAN)]


def _score_model(settings: EvaluationSettings) -> tuple[pd.DataFrame, list[str]]:
    assert settings.model is not None
    model, folder = stored_model(settings.model, ZeroShotModel, settings), settings.output_dir
    classifier, notes = cast(ZeroShotClassifier, model.classifier), [*model.notes, _FEWER_BASELINES]
    policy = model.policy(**settings.stated(TablePolicy))
    table = load_for_scoring(settings.dataset_dir, model.labels, policy, cache_dir=settings.cache_dir)
    dataset, identity = with_columns(table, model.labels), model_identity(model)
    notes += dataset.notes
    if not is_own(dataset, model):
        notes.append(new_site_note(dataset))
    inputs = {"data": dataset.fingerprint(), **identity}
    with claiming_output(settings, "zero-shot evaluation", inputs, RESULT_FILES):
        images = unseen_images(dataset, model, settings.model, settings)
        images = images.select(protocol_rows(images.manifest, settings.no_finding))
        notes += write_skipped(folder, [require_labelled(images.manifest, "scored part")])
        features = extract_features(
            classifier.encoders, images.pixels, select_device(settings.device), settings.cache_dir, with_passes=False
        )
        logits, readout = model.logits(features, images.pixels, images.manifest.paths()), classifier.cpu().readout
        seen, unseen = logits.tensor_split([readout.labels], 1)
        notes += provenance_notes(model.pretrained_on, [dataset])
        keys = settings.model_dump(include=_FOR_SCORING)
        outcome = Outcome(
            test=images.manifest,
            unseen=model.labels[readout.labels :],
            methods=with_mean_controls(
                seen.where(readout.learned, math.nan).numpy(), unseen.numpy(), classifier.similarities
            ),
            ablations={},
            models=[model],
            provenance=Provenance(
                title=TITLE,
                facts=model.facts,
                weights={"Model": identity["weights"]},
                notes=tuple(notes),
                settings=keys,
            ),
        )
        metrics, summary, _ = write_results(folder, outcome, settings)
    return metrics, [*notes, summary]
