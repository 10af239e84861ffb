"""The classifier bundles' `inference`: predictions for a folder of images, or for one."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import signature
from pathlib import Path
from typing import ClassVar, Protocol

from pydantic import Field

from .. import __version__
from ..classifier.chunks import Plan
from ..classifier.model import Model, Predicted
from ..classifier.rounding import use_precision
from ..classifier.storage import model_identity, read_model
from ..classifier.units import UnitSettings
from ..core import stored
from ..core.bundles import OnDisk
from ..core.distributed import on_main_rank, say, select_device
from ..core.errors import InputError
from ..core.files import fingerprint, read_csv, write_csv
from ..core.runs import claiming_output
from ..core.settings import RunSettings, UserPath
from ..data.identities import with_table_facts
from ..data.manifest import Manifest
from ..data.policy import Columns
from ..data.records import write_skipped
from ..metrics.prediction_rows import COLUMN_TYPES
from ..networks.precision import PrecisionSettings
from ..reporting.wording import counted
from .dicom_results import DicomResults
from .heat_map_files import HeatMapFiles
from .unfinished import Unfinished

PREDICTIONS = "predictions.csv"


class InferenceSettings(PrecisionSettings, RunSettings):
    incidental: ClassVar[frozenset[str]] = RunSettings.incidental | {"bundle_root"}
    component_ids: ClassVar[tuple[str, ...]] = ("network_def", "preprocessing", "inferer", "postprocessing", "handlers")

    bundle_root: UserPath
    """The bundle; by default the one that holds the config."""
    skip_unreadable: bool = False
    """Leave out images that cannot be read, and list them in `skipped.csv`."""


class PredictionSettings(UnitSettings, InferenceSettings):
    incidental: ClassVar[frozenset[str]] = InferenceSettings.incidental | {"model"}

    model: UserPath | None = None
    """A training run's `output_dir`, in place of the bundle's own weights."""
    sensitivity: float | None = Field(None, gt=0, lt=1)
    """The share of positive cases that each threshold should catch; by default the model's own target."""
    columns: Columns | None = None
    """Roles for the titles of a table in `dataset_dir`, which gives patients and studies; by default the model's."""
    heat_maps: bool = False
    """Also draw [where the evidence for each label lies](heat_maps.md) on each image, in `heat_maps/`."""
    dicom_results: bool = False
    """Also write [structured reports and heat maps that a PACS can show](dicom.md), in `dicom/`. Nothing is sent."""


class Extra(Protocol):
    """What inference writes on request, beside its predictions."""

    tables: ClassVar[Sequence[str]]
    folders: ClassVar[Mapping[str, str]]
    """Each with the ending of its files' names. A rerun removes no others."""

    def write(self, predicted: Predicted, folder: Path) -> dict[str, int]:
        """One chunk's part, laid out in `folder` as in `output_dir`. Returns counts, of which `notes` gets the sums."""

    def notes(self, counts: Mapping[str, int], output_dir: Path) -> list[str]:
        """What to tell the user at the end."""


class Predictor:
    kind = Model

    def __init__(self, list_images: Callable[[Path], Manifest]) -> None:
        """It takes its settings only in `run`, since the model zoo's checks build it without a data set."""
        self.list_images = list_images

    def run(self, settings: PredictionSettings) -> OnDisk:
        """Write `predictions.csv`. `run_bundle` returns its content."""
        dataset = images_in(self.list_images, settings)
        device, config, folder = select_device(settings.device), settings.bundle_config, settings.output_dir
        if settings.model is None and not (settings.bundle_root / stored.WEIGHTS).exists():
            raise InputError(f"{settings.bundle_root} has no weights. Add --model with a training run's output_dir.")
        bundle = settings.model or settings.bundle_root
        model = read_model(bundle, self.kind, config)
        model = model.with_sensitivity(settings.sensitivity) if settings.sensitivity else model
        use_precision(model.classifier.to(device).encoders, settings.precision, device)
        policy = model.policy(**settings.model_dump(include={"columns"}, exclude_none=True))
        if settings.dataset_dir.is_dir():
            dataset = with_table_facts(dataset, policy, settings.cache_dir)
        plan, identity = model.plan(dataset, settings.unit), model_identity(model)
        inputs = {"images": dataset.fingerprint(), **identity}
        extras: list[Extra] = [HeatMapFiles(model)] if settings.heat_maps else []
        if settings.dicom_results:
            extras.append(DicomResults(model, bundle, fingerprint(identity), plan.images))
        tables = [PREDICTIONS, *(name for extra in extras for name in extra.tables)]
        folders = {name: ending for extra in extras for name, ending in extra.folders.items()}
        with claiming_output(settings, "prediction", inputs, [*tables, *folders]):
            keys = settings.model_dump(exclude={*settings.incidental, "skip_unreadable"})
            unfinished = Unfinished(folder, fingerprint(__version__, identity, model.labels, keys, device.type), plan)
            _predict_the_rest(model, plan, unfinished, extras, settings)
            counts, left_out = on_main_rank(unfinished.total)
            images = plan.outcome(left_out, skip_unreadable=settings.skip_unreadable)
            notes = [*dataset.notes, *model.notes, *write_skipped(folder, [images])]
            on_main_rank(lambda: unfinished.publish(tables, folders))
            notes += [note for extra in extras for note in extra.notes(counts, folder)]
        size = counted(counts["cases"], plan.unit)
        if undecided := counts["abstained"]:
            notes.append(f"The model abstains on {undecided:,} of {size}. The column 'abstained' says why.")
        say("\n".join([*notes, f"Predictions for {size}: {folder / PREDICTIONS}"]))
        return OnDisk(partial(read_csv, folder / PREDICTIONS, COLUMN_TYPES))


def _predict_the_rest(
    model: Model, plan: Plan, unfinished: Unfinished, extras: Sequence[Extra], settings: PredictionSettings
) -> None:
    """Those chunks that no earlier attempt has finished; or all, if there are handlers to see them."""
    handlers = settings.bundle_config.handlers("handlers")
    is_done = partial(unfinished.is_done, skip_unreadable=settings.skip_unreadable)
    rest = on_main_rank(lambda: [chunk for chunk in range(len(plan.chunks)) if handlers or not is_done(chunk)])
    if done := len(plan.images) - sum(len(plan.chunks[chunk]) for chunk in rest):
        say(f"Going on after the {counted(done, 'image')} that an earlier attempt finished.")
    numbers = iter(rest)

    def write(predicted: Predicted) -> None:
        folder, counts = unfinished.begin(chunk := next(numbers)), {}
        if predicted.table is not None:
            write_csv(folder / PREDICTIONS, predicted.table)
            abstains = (predicted.table["abstained"] != "").to_numpy().reshape(-1, len(model.labels))
            counts = {"cases": len(abstains), "abstained": int(abstains.any(1).sum())}
            for extra in extras:
                counts |= extra.write(predicted, folder)
        unfinished.finish(chunk, counts, predicted.left_out)

    remaining = plan._replace(chunks=[plan.chunks[chunk] for chunk in rest])
    model.predict_chunks(remaining, lambda predicted: on_main_rank(partial(write, predicted)), handlers)


def images_in(list_images: Callable[..., Manifest], settings: RunSettings) -> Manifest:
    """Call a config's `dataset`, which may take a `cache_dir` beside the folder."""
    options = {"cache_dir": settings.cache_dir} if "cache_dir" in signature(list_images).parameters else {}
    return list_images(settings.dataset_dir, **options)
