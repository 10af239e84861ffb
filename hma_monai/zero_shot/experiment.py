"""From a data set to a fitted and scored trial: what `train` and `evaluate` share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from ..classifier.backbones import BackboneSettings, load_backbones
from ..classifier.features import extract_features
from ..classifier.learner import FitSettings
from ..core.config import SIMPLE_INFERER
from ..core.distributed import select_device
from ..core.errors import InputError
from ..core.runs import claiming_output
from ..data.records import write_skipped, write_splits
from ..engines.trainer import run_as_one_step
from ..metrics.predictions import Provenance
from ..reporting.evaluation import write_table
from ..reporting.facts import (
    training_facts,
)
from ..reporting.notes import label_notes, provenance_notes
from ..workflows.leakage import load_splits
from ..workflows.train import config_record
from .baselines import Methods, ablations, baselines, ceiling
from .model import TITLE, ZeroShotModel
from .realism import nearest_images, realism_table
from .report import method_sections
from .results import NEAREST, REALISM, RESULT_FILES, Outcome, Scored, write_results
from .scoring import ScoreSettings
from .task import Task, TaskSettings, protocol_rows
from .text import from_extra, load_vocabulary
from .trial import Sample, Trial, TrialSettings


class ExperimentSettings(TrialSettings, ScoreSettings, TaskSettings, BackboneSettings):
    """The keys of `train.json`."""

    component_ids: ClassVar[tuple[str, ...]] = ("network_def", "preprocessing", "train#inferer", "train#handlers")

    ablation: bool = False
    """Also score the method without each of its six losses, with the other synthesis, and without the seen probes."""


class Experiment:
    def __init__(self, task: Task, settings: ExperimentSettings) -> None:
        """Everything that can be missing is loaded here, before any image is opened."""
        self.task, self.settings, self.device = task, settings, select_device(settings.device)
        if settings.bundle_config.changed("train#inferer", SIMPLE_INFERER):
            raise InputError("'train#inferer' does nothing here: the method reads each image's features once.")
        from_extra("sklearn")
        keys = settings.part(BackboneSettings)
        self.backbones = load_backbones(settings.backbone, keys, "probabilities", settings.seed, settings.bundle_config)
        self.vocabulary = load_vocabulary(task.texts, settings, settings.seed)
        self.run_notes: list[str] = []
        """What concerns this run's images and scores only, and so does not travel with the model."""

    @contextmanager
    def running(self, kind: str, writes: Sequence[str] = ()) -> Iterator[None]:
        """Hold the output folder, with the `images` and their features, the `sample`, loaded."""
        settings, dataset, backbones = self.settings, self.task.dataset, self.backbones
        inputs = {"data": dataset.fingerprint(), "backbones": backbones.identity(), "texts": self.task.texts}
        inputs |= config_record(settings)
        with claiming_output(settings, kind, inputs, [*writes, *RESULT_FILES]):
            self.images = load_splits(dataset.select(protocol_rows(dataset, settings.no_finding)), backbones, settings)
            self.run_notes += [*self.images.manifest.notes, *write_skipped(settings.output_dir, [self.images.manifest])]
            write_splits(settings.output_dir, dataset, self.images.manifest.skipped)
            features = extract_features(
                backbones.encoders, self.images.pixels, self.device, settings.cache_dir, with_passes=False
            )
            self.sample = Sample(self.images.manifest, features)
            yield

    def split(self, name: str) -> Sample:
        return self.sample.select(self.sample.manifest.splits == name)

    def fit(self, training: Sample, unseen: Sequence[str]) -> Trial:
        return Trial(training, unseen, self.vocabulary, self.settings, self.settings.seed)

    @cached_property
    def trial(self) -> Trial:
        def measure(trial: Trial) -> dict[str, float]:
            targets = torch.tensor(trial.training.manifest.targets)
            return {"loss": trial.readout.loss(trial.training.features, targets)}

        handlers = self.settings.bundle_config.handlers("train#handlers")
        return run_as_one_step(lambda: self.fit(self.split("train"), self.task.unseen), measure, handlers, self.device)

    def ablations(self, trial: Trial, test: Sample) -> Methods:
        return ablations(trial, test) if self.settings.ablation else {}

    def score(self) -> Scored:
        """Write the test split's results."""
        settings, trial, test, folder = self.settings, self.trial, self.split("test"), self.settings.output_dir
        realism = write_table(folder / REALISM, realism_table(trial, test, settings))
        write_table(folder / NEAREST, nearest_images(trial, self.sample))
        self.run_notes += provenance_notes(self.backbones.pretrained_on, [test.manifest])
        provenance = Provenance(
            title=TITLE,
            facts=self.facts(),
            weights=self.backbones.named_hashes("Backbone"),
            notes=(*self.notes(), *self.run_notes),
            settings=settings.model_dump(),
        )
        outcome = Outcome(
            test=test.manifest,
            unseen=trial.unseen,
            methods=baselines(trial, test) | ceiling(trial, self.split("train"), test),
            ablations=self.ablations(trial, test),
            provenance=provenance,
            models=[self.model()],
            more_sections=lambda: method_sections(trial, test, realism),
        )
        return write_results(folder, outcome, settings)

    def model(self, **more: Any) -> ZeroShotModel:
        classifier, labels = self.trial.classifier(self.backbones.encoders).cpu(), self.task.dataset.labels
        return ZeroShotModel(classifier=classifier, labels=labels, preprocessing=self.backbones.preprocessing, **more)

    def facts(self) -> dict[str, str]:
        settings, trial = self.settings, self.trial
        keys = FitSettings(calibrate=settings.calibrate, sensitivity=settings.sensitivity, coverage=settings.coverage)
        taught = np.isin(trial.seen, trial.learner.findings)
        synthetic = len(trial.unseen_head.synthetic.points)
        nearest = np.array(trial.seen)[np.where(taught, trial.similarities, -np.inf).argmax(1)]
        return {
            "Seen labels": ", ".join(trial.seen),
            "Unseen labels": ", ".join(map("{} (its text is nearest to {})".format, trial.unseen, nearest)),
            "Text": f"{'descriptions' if self.task.descriptions else 'label names'}, by {self.vocabulary.origin}",
            "Unseen outputs": f"ML-GZSL, on {synthetic:,} features by {settings.synthesis}; "
            f"{settings.probe_share:.0%} of each score is from the seen probes",
        } | training_facts(trial.training.manifest, self.backbones, keys, settings.seed)

    def notes(self) -> list[str]:
        """What whoever uses the model or reads its scores must know."""
        task = self.task
        notes = [
            f"Zero-shot, from text alone: {', '.join(task.unseen)}. Their scores are not probabilities: they only "
            "rank images, and may be no better than guessing.",
            *label_notes([self.trial.readout], task.seen, "For"),
        ]
        if self.settings.no_finding == "drop":
            notes.append("Images without a finding were left out, as in the benchmark: this fit saw no healthy chest.")
        if task.descriptions and (bare := [name for name in task.texts if name not in task.descriptions]):
            notes.append(
                f"There is no description of {', '.join(bare)}, so the name was used, which works less well. Give "
                "`descriptions` a sentence each on a finding's look, its cause and its typical patient."
            )
        return notes
