"""The labelling loop, free of any server: predict, choose the next image, take a label, retrain."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from threading import Lock
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from ..classifier.features import extract_features, uncached_features
from ..classifier.image_set import ImageFiles, load_images
from ..classifier.model import Model
from ..classifier.readout import Features, Readout
from ..classifier.rounding import use_precision
from ..classifier.storage import load_model
from ..core import stored
from ..core.distributed import say, select_device
from ..core.errors import InputError
from ..core.files import fingerprint
from ..core.runs import RECORD, claiming_output
from ..core.settings import RunSettings, Share, UserPath
from ..data.identities import unidentified
from ..data.images.tags import read_header
from ..data.leakage import SeenImages
from ..data.manifest import Manifest
from ..data.records import write_skipped
from ..data.tables import cells
from ..networks.state_dicts import weights_hash
from ..workflows.leakage import RECORDS
from . import exports, journal
from .bundle import retrained_model, save_retrained
from .labels import LabelStore
from .questions import output_targets, questions_of
from .retraining import History, Labelled, run_round
from .studies import Studies, list_studies
from .worklist import Mode, Worklist

MODELS, ROUNDS = "models", "retraining"
_MAP_SIDE = 512


class LoopSettings(RunSettings):
    incidental: ClassVar[frozenset[str]] = frozenset(
        {*RunSettings.model_fields, "model", "skip_unreadable", "blind_share"}
    )

    model: UserPath
    """A classifier's `output_dir`, or a packed copy. It is only read."""
    skip_unreadable: bool = False
    """Leave out images that cannot be read, and list them in `skipped.csv`."""
    blind_share: Share = 0.2
    """The share of patients who are reserved for blind reading."""


def loop_settings(studies: str | Path, keys: dict[str, Any]) -> LoopSettings:
    output_dir = keys.get("output_dir") or Path(str(studies), "labelling")
    return LoopSettings.parse(keys | {"dataset_dir": studies, "output_dir": output_dir})


def priorities(readout: Readout, features: Features) -> Tensor:
    """(images,): the model uncertainty, summed over the labels. Unlike the data's own, a label can remove it."""
    uncertainty = readout.predict(features).model_uncertainty
    for kind, places in readout.kinds.with_classes():  # each class has that of its whole label
        uncertainty[:, places.start + 1 : places.start + kind.outputs] = 0
    return uncertainty.sum(1)


class _Served(NamedTuple):
    """Replaced as a whole, so that a request sees the old model or the new one."""

    model: Model
    priorities: np.ndarray


class Loop:
    """Any thread may call its methods."""

    def __init__(self, settings: LoopSettings) -> None:
        self.settings, self.device = settings, select_device(settings.device)
        self.shipped = load_model(settings.model)
        self.questions = questions_of(self.shipped)
        classifier, found = self.shipped.classifier, list_studies(settings.dataset_dir, settings.cache_dir)
        images = load_images(
            found, self.shipped.preprocessing, classifier.image_size, settings.cache_dir, settings.skip_unreadable
        )
        for note in (*found.notes, *write_skipped(settings.output_dir, [images.manifest])):
            say(note)
        self.studies = Studies(images, settings.cache_dir)
        self.labels = LabelStore(settings.output_dir, self.questions, self.studies)
        self.worklist = Worklist(self.labels, settings.output_dir, settings.blind_share, settings.seed)
        use_precision(classifier.encoders, "auto", self.device)
        self.features = extract_features(classifier.encoders, images.pixels, self.device, settings.cache_dir)
        self.model_folder = settings.output_dir / MODELS / weights_hash(classifier.state_dict())[:12]
        """Where the retrained model is kept. Each shipped model has its own."""
        self.history = History(settings.output_dir / ROUNDS / f"{self.model_folder.name}.json", self.is_retrained)
        self._served = self._ready(load_model(self.model_folder) if self.is_retrained else self.shipped)
        self.model.classifier.encoders = classifier.encoders  # the same weights, already on the device
        self._encoding, self._training = Lock(), Lock()

    @property
    def model(self) -> Model:
        return self._served.model

    @property
    def is_retrained(self) -> bool:
        return (self.model_folder / stored.METADATA).exists()

    def predict(self, image: str) -> list[dict[str, Any]]:
        """For each label, what the bundle's `predictions.csv` would say of one of the studies."""
        self.studies.require_unchanged(image)
        rows = np.array([self.studies.row(image)])
        model, features, chosen = self.model, self._features_of(rows), self.studies.images.select(rows)
        with self._encoding if model.inferer else nullcontext():
            logits = model.logits(features, chosen.pixels, chosen.manifest.paths())
        return _as_rows(model.table(_of_views(self.studies.views[rows]), features, logits))

    def predict_file(self, path: Path) -> list[dict[str, Any]]:
        """The same for any image, of which nothing is kept."""
        model = self.model
        images = ImageFiles([str(path)], model.preprocessing, model.classifier.image_size)
        with self._encoding:
            features = uncached_features(model.classifier.encoders, images, self.device)
            logits = model.logits(features, images, images.paths)
        view = cells.view(read_header(str(path)).view)
        return _as_rows(model.table(_of_views(np.array([view])), features, logits))

    def heat_map(self, image: str, label: str) -> np.ndarray:
        """One output's map over the whole picture, at a small size."""
        self.studies.require_unchanged(image)
        with self._encoding:
            return self.model.heat_maps(self.studies.root / image, [label], (_MAP_SIDE, _MAP_SIDE))[0]

    def next_image(
        self, mode: Mode = "epistemic", holder: str = "", reader: str = "", page: bool = False
    ) -> str | None:
        return self.worklist.next(mode, self._served.priorities, holder, reader, draws=page)

    def save_label(
        self,
        image: str,
        answers: Any,
        reader: str = "",
        picture: str | None = None,
        revision: int | None = None,
        page: bool = False,
    ) -> str:
        """As `LabelStore.save`. Only of our own `page` is it known what a reader was shown."""
        self.studies.require_unchanged(image)
        return self.labels.save(image, answers, reader, picture, revision, may_be_blind=page)

    def retrain(self) -> dict[str, Any]:
        """Update the shipped head with the labels so far, store it, and only then serve it. Returns the round's report.

        Each round starts from the shipped head, so a label that is put right leaves no trace of the mistake.
        """
        with self._training:
            rows, labelled = self._labelled()
            pictures = [self.studies.pictures[row] for row in rows]
            targets = dict(zip(pictures, map(fingerprint, labelled.targets.tolist()), strict=True))
            if self.history.has_tried(targets):
                return self.history.rounds[-1] | {"repeated": True}
            chosen = self.studies.images.select(rows)
            is_new = np.array([self.history.learned.get(picture) != each for picture, each in targets.items()])
            if self.is_retrained and not self.history.learned:  # by a release that kept no history
                is_new = ~chosen.are_in(SeenImages.read([self.model_folder], RECORDS[0]))
            shipped, in_use = self.shipped.classifier.readout, self.model.classifier.readout
            readout, report = run_round(shipped, in_use, self.questions, labelled, is_new, self.settings.seed)
            if report["served"]:
                served = self._ready(retrained_model(self.shipped, readout, report["labels"], labelled.patients))
                trained_on, pretrained_on = (SeenImages.read([self.settings.model], name) for name in RECORDS)
                save_retrained(
                    self.model_folder, served.model, report["labels"], trained_on | chosen.seen(), pretrained_on
                )
                self._served = served
            self.history.add(report, targets)
            return report | {"repeated": False}

    def _labelled(self) -> tuple[np.ndarray, Labelled]:
        """What retraining learns from. The patients of the blind sample stay out, so that they can test the result."""
        studies = self.studies
        with self.labels.lock:
            answers = [self.labels.votes.agreed.get(picture, {}) for picture in studies.pictures]
            blind = [row for picture in self.labels.blind_sample() for row in studies.rows_of(picture)]
        targets = output_targets(self.questions, answers, len(self.shipped.labels))
        left_out = studies.is_copy | studies.images.pixels.blank | np.isin(studies.patients, studies.patients[blind])
        left_out |= self.shipped.has_other_view(_of_views(studies.views))
        if not len(rows := np.flatnonzero(np.isfinite(targets).any(1) & ~left_out)):
            why = " Those of the blind draw are kept for thresholds and testing." if blind else ""
            raise InputError(f"There is nothing to learn from yet. Label some images first.{why}")
        return rows, Labelled(self._features_of(rows), targets[rows], studies.patients[rows])

    def _features_of(self, rows: np.ndarray) -> Features:
        return [member[rows.tolist()] for member in self.features]

    def _ready(self, model: Model) -> _Served:
        wanted = priorities(model.classifier.to(self.device).readout, self.features)
        if not wanted.isfinite().all():
            raise InputError("The model gives NaN for some images, and so is not served.")
        return _Served(model, wanted.numpy())


@contextmanager
def open_loop(settings: LoopSettings) -> Iterator[Loop]:
    """The loop, holding its `output_dir`. That belongs to one studies folder, and serves any model."""
    folder = settings.output_dir
    if settings.model.is_relative_to(folder):
        raise InputError(
            f"{settings.model} has already learned the labels in {folder}. Give the model that you started with: "
            "its retrained version is served again."
        )
    if folder.is_relative_to(settings.model):
        raise InputError(f"{folder} is inside the model's folder, which is only read. Choose another --output_dir.")
    # Among images or tables, our labels.csv would pass for the data set's own, and our run record would hide them.
    if any(folder.glob("[!.]*")) and not (folder / RECORD).exists():
        raise InputError(f"{folder} holds other files. Give a new or empty folder as --output_dir.")
    stored.read_description(settings.model)
    if not settings.dataset_dir.is_dir():
        raise InputError(f"There is no folder {settings.dataset_dir}. --studies takes a folder of images.")
    inputs = {"studies": os.path.relpath(settings.dataset_dir, folder)}  # the two may move together
    with claiming_output(settings, "labelling", inputs, [journal.FILE, exports.FOLDER, exports.TABLE, MODELS]):
        yield Loop(settings)


def _of_views(views: np.ndarray) -> Manifest:
    """Nameless images. A model may abstain on a view."""
    return replace(unidentified([""] * len(views)), groups={"view": views})


def _as_rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    return json.loads(table.drop(columns="image").to_json(orient="records", double_precision=15))  # NaN becomes null
