"""A trained classifier with all that is needed to use it."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..core.errors import InputError
from ..data.datasets import list_images
from ..data.identities import identified_files, with_table_facts
from ..data.inventory import passed_over_notes
from ..data.manifest import Manifest
from ..data.policy import TablePolicy
from ..data.records import left_out_notes, reasons_left_out
from ..metrics.prediction_rows import prediction_table
from ..metrics.predictions import Predictions, Unit
from ..networks.batches import Images
from ..transforms.pipeline import Pipeline
from .calibration import CalibrationSettings
from .chunks import Chunk, LeftOutFiles, Plan, without_spare_views
from .features import uncached_features
from .heat_maps import HeatMapper
from .network import Classifier, InOwnPrecision, build_classifier
from .output import OTHER_VIEW, ClassifierOutput
from .readout import Features
from .results import unscored
from .task import require_threshold
from .units import Units

BUNDLES = {"chest_xray": "chest_xray_classification", "fundus": "fundus_dr_classification"}
TITLES = {"chest_xray": "Chest X-ray classification", "fundus": "Fundus photograph classification"}
_SUREST = 1e-7


class Component(NamedTuple):
    """One that differs from the standard, with the definition from which it can be stored again."""

    definition: Any
    call: Callable[..., Any]


class Predicted(NamedTuple):
    """The result of one chunk."""

    images: Manifest
    pixels: Tensor
    left_out: LeftOutFiles
    units: Units | None
    table: pd.DataFrame | None
    """Its rows of `predictions.csv`; None if no image could be read."""


class _Encoded(NamedTuple):
    features: Features
    images: Images
    paths: Sequence[str]
    deliver: Callable[[Tensor], None]
    """Takes their logits."""


@dataclass(frozen=True, kw_only=True)
class Model:
    """All of this is shared with the bundle, so none of it may hold a path or anything about one patient."""

    kind: ClassVar[str] = "classifier"
    build: ClassVar[Callable[..., Classifier]] = staticmethod(build_classifier)
    """From the classifier's `definition()`. Its name must be public, as `hma_monai.NAME`."""
    bundles: ClassVar[Mapping[str, str]] = BUNDLES
    """The shipped bundle to start from, by modality."""
    titles: ClassVar[Mapping[str, str]] = TITLES
    summary: ClassVar[str] = "Gives an image a calibrated probability for each of"
    """The model card's first words, which the labels follow."""
    outputs: ClassVar[str] = (
        "probabilities, in the order above. The `inference` config adds an operating threshold, a prediction set, "
        "and data and model uncertainty. It gives no decision for an image that is unlike the training images."
    )

    classifier: Classifier
    labels: tuple[str, ...]
    """The names of its outputs: a binary label, or a class such as `grade=3`."""
    preprocessing: Pipeline
    unit: Unit = "image"
    """What a prediction stands for, unless another unit is asked for."""
    inferer: Component | None = None
    postprocessing: Component | None = None
    table_policy: Mapping[str, Any] = field(default_factory=dict)
    """The keys that gave the labels their meaning, such as `grade_threshold`."""
    training_fingerprint: str = ""
    """A hash of the whole training split, by which the model knows its own data set."""
    pretrained_on: tuple[str, ...] = ()
    """The public data sets that its encoders are known to have seen."""
    facts: Mapping[str, str] = field(default_factory=dict)
    """How it was made, in phrases for the model card and for reports."""
    notes: tuple[str, ...] = ()
    """What whoever uses it must know, such as that a label is not calibrated."""
    verdicts: tuple[str, ...] = ()
    """For each zero-shot label, how its score did against the controls on the test split."""

    def predict(
        self,
        paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        unit: Unit | None = None,
        *,
        skip_unreadable: bool = False,
    ) -> pd.DataFrame:
        """The rows of `predictions.csv` for a file, a list of files or a folder. No pixel or feature is cached.

        It runs where `classifier` is: on the CPU, unless you have moved that. Files that get no row are counted in a
        warning, and `attrs["skipped"]` gives each one's reason.

        Example:
            >>> load_model("runs/chest").predict(["a.png", "b.dcm"])[["image", "label", "probability"]]
        """
        if isinstance(paths, str | os.PathLike) and Path(paths).is_dir():
            found = with_table_facts(list_images(Path(paths)), self.policy())
        elif files := [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]:
            found = identified_files(files)
        else:
            raise InputError("There is no image to predict. Give a file, a list of files or a folder.")
        plan, tables, left_out = self.plan(found, unit), [], LeftOutFiles({}, {})

        def keep(predicted: Predicted) -> None:
            left_out.add(predicted.left_out)
            if left_out.unreadable and not skip_unreadable:
                plan.outcome(left_out, skip_unreadable=False)
            tables.extend([] if predicted.table is None else [predicted.table])

        self.predict_chunks(plan, keep)
        images = plan.outcome(left_out, skip_unreadable=skip_unreadable)
        table = pd.concat(tables, ignore_index=True)
        if skipped := reasons_left_out(images):
            table.attrs["skipped"] = skipped
        if notes := dict.fromkeys([*passed_over_notes(images.passed_over), *images.notes, *left_out_notes(images)]):
            warnings.warn(" ".join(notes), stacklevel=2)
        return table

    def heat_maps(
        self,
        path: str | os.PathLike[str],
        labels: Sequence[str] | None = None,
        shape: tuple[int, int] | None = None,
        faded: bool = True,
    ) -> np.ndarray:
        """Where the evidence for each label lies: float32 (labels, height, width) in [0, 1], over the original image.

        Args:
            labels: some of the model's; by default all.
            shape: a height and width for the maps; by default the image's own.
            faded: a map reaches 1 only if its label is called, and is empty if the model abstains. Without this,
                every map with any evidence reaches 1.

        Example:
            >>> draw_heat_map("a.png", model.heat_maps("a.png", ["Cardiomegaly"])[0]).save("where.png")
        """
        return HeatMapper(self)(path, labels, shape, faded)

    def with_sensitivity(self, sensitivity: float) -> Self:
        """The same model with its thresholds set for another target, from the held-out scores that it keeps."""
        target = CalibrationSettings.parse({"sensitivity": sensitivity}).sensitivity
        require_threshold(self.classifier.readout.kinds)
        classifier = deepcopy(self.classifier, {id(encoder): encoder for encoder in self.classifier.encoders})
        own, *of_units = classifier.readout.calibrations()
        for calibration in (own, *(one for one in of_units if one.fitted.any())):
            calibration.set_sensitivity(target)
        facts = {name: re.sub(r"(?<=a sensitivity of )\S+", f"{target:g}", fact) for name, fact in self.facts.items()}
        return replace(self, classifier=classifier, facts=facts)

    def policy(self, **stated: Any) -> TablePolicy:
        """How it reads a table, but for the keys that the user has `stated`."""
        return TablePolicy.parse({**self.table_policy, **stated})

    def plan(self, images: Manifest, unit: Unit | None = None) -> Plan:
        """How `images` are to be predicted. This refuses a unit before any work is done."""
        unit, size = self.choose_unit(unit), self.classifier.image_size
        images = without_spare_views(images, self.has_other_view(images), unit)
        return Plan.of(images, unit, size, self.classifier.device)

    def has_other_view(self, images: Manifest) -> np.ndarray:
        """(images,): which of them the model's own view filter would have kept out of its training."""
        is_filtered = self.table_policy.get("frontal_only") and "view" in images.groups
        return images.groups["view"] == "lateral" if is_filtered else np.zeros(len(images), bool)

    def predict_chunks(self, plan: Plan, deliver: Callable[[Predicted], None], handlers: Sequence[Any] = ()) -> None:
        """`deliver` the result of each chunk in turn, on every rank. Nothing is kept from one to the next."""
        classifier = self.classifier

        def finish(chunk: Chunk, features: Features, logits: Tensor) -> None:
            units = Units.of(chunk.images, plan.unit)
            deliver(Predicted(*chunk, units, self.table(chunk.images, features, logits, units)))

        def encoded(chunks: Iterable[Chunk]) -> Iterator[_Encoded]:
            for chunk in chunks:
                if not len(chunk.images):
                    deliver(Predicted(*chunk, None, None))
                    continue
                features = uncached_features(classifier.encoders, chunk.pixels, classifier.device, progress=None)
                yield _Encoded(features, chunk.pixels, chunk.images.paths(), partial(finish, chunk, features))

        with closing(plan.decode(self.preprocessing, classifier.image_size)) as chunks:
            self._deliver_logits(encoded(chunks), handlers)

    def choose_unit(self, asked: Unit | None) -> Unit:
        offered = ["image", *self.classifier.readout.poolings]
        if asked and asked not in offered:
            raise InputError(
                f"This model has no calibration for the unit '{asked}', only for: {', '.join(offered)}. Choose among "
                f"those, or train a classifier with --unit {asked}."
            )
        return asked or self.unit

    def logits(self, features: Features, images: Images, paths: Sequence[str], handlers: Sequence[Any] = ()) -> Tensor:
        """(images, labels), on the CPU, after any `inferer` and `postprocessing` of the model's own."""
        found: list[Tensor] = []
        self._deliver_logits([_Encoded(features, images, paths, found.append)], handlers)
        return found[0]

    def _deliver_logits(self, parts: Iterable[_Encoded], handlers: Sequence[Any]) -> None:
        """The standard inferer would only run the network again, so its result comes from the features."""
        inferer, after, network = self.inferer, self.postprocessing, InOwnPrecision(self.classifier)
        if not (inferer or after or handlers):
            for part in parts:
                part.deliver(self.classifier.logits_of_many(part.features))
            return
        from ..engines.evaluator import ImageEvaluator, Job  # importing MONAI takes seconds

        def job(part: _Encoded) -> Job:
            logits = self.classifier.logits_of_many(part.features)
            probabilities = logits.sigmoid()
            return Job(
                lambda rows, batch: inferer.call(batch, network) if inferer else probabilities[rows],
                part.images,
                part.paths,
                lambda final: part.deliver(self._logits_of(final, logits)),
            )

        ImageEvaluator(map(job, parts), self.classifier.device, after and after.call, handlers).run()

    def _logits_of(self, final: Tensor, logits: Tensor) -> Tensor:
        """Of the `final` probabilities. Where those are still the network's, its own `logits` are more exact."""
        if final.shape != logits.shape or not ((final >= 0) & (final <= 1)).all():
            raise InputError(
                f"After 'inferer' and 'postprocessing', 'pred' must hold {len(self.labels)} probabilities for an "
                f"image, not {tuple(final.shape[1:])} in [{final.min():.3g}, {final.max():.3g}]."
            )
        for _, places in self.classifier.readout.kinds.with_classes():
            if ((final[:, places].sum(1) - 1).abs() > 1e-3).any():
                raise InputError(
                    f"After 'inferer' and 'postprocessing', the probabilities of {self.labels[places[0]]} to "
                    f"{self.labels[places[-1]]} must still sum to 1."
                )
        return torch.where(final == logits.sigmoid(), logits, final.double().logit(_SUREST).float())

    def output(self, features: Features, logits: Tensor, units: Units | None = None) -> ClassifierOutput:
        """The images' `logits` with decisions, prediction sets, uncertainty and novelty, for each image or unit."""
        readout = self.classifier.readout
        return readout.predict(features, logits[:, : readout.labels], units)

    def table(self, images: Manifest, features: Features, logits: Tensor, units: Units | None = None) -> pd.DataFrame:
        """The rows of `predictions.csv`."""
        return prediction_table(self.result(images, features, logits, units))

    def result(self, images: Manifest, features: Features, logits: Tensor, units: Units | None = None) -> Predictions:
        """The `output`, with no decision for a view that the model was not trained on."""
        readout, other_view = self.classifier.readout, torch.tensor(self.has_other_view(images))
        other_view = units.reduce(other_view, "amax") if units else other_view
        prediction = self.output(features, logits, units).abstaining(other_view[:, None], OTHER_VIEW)
        return unscored(prediction, readout, self.labels[: readout.labels], images, units)
