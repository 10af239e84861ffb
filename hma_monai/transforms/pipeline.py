"""A config's `preprocessing`: bound to a network's size, run through the pixel cache, and stored with the model."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

import numpy as np
from pydantic import model_serializer

from ..core.config import Config
from ..core.definitions import TARGET, blaming, instantiate, require_safe, resolve_target, targets, walk
from ..core.distributed import say
from ..core.errors import InputError
from ..core.files import fingerprint
from ..data.cache import Pixels, PixelStore, Prepare, Prepared
from ..data.images.reader import UnreadableImage, read_picture
from ..data.manifest import Manifest
from .preprocessing import OVERSAMPLING, PIXELS_VERSION, Modality, Preprocessing, prepare

if TYPE_CHECKING:
    from monai.transforms import Compose

ID = "preprocessing"
_READ, _SQUARE = "hma_monai.ReadImaged", "hma_monai.Preprocessd"


def _standard(**arguments: Any) -> dict[str, Any]:
    steps = [{TARGET: _READ, "keys": "image"}, {TARGET: _SQUARE, "keys": "image", **arguments}]
    return {TARGET: "Compose", "transforms": steps}


AS_SHIPPED = (_standard(), *(_standard(modality=modality) for modality in get_args(Modality)))


class Pipeline(Preprocessing):
    transform: dict[str, Any] | None = None
    """The definition of a user's own `Compose`, less the arguments that `definition` fills in."""

    @classmethod
    def of(cls, definition: Any, keys: Preprocessing, size: int) -> Self:
        """The pipeline that `definition` stands for. What its `Preprocessd` states overrides `keys`."""
        if not (isinstance(definition, dict) and TARGET in definition):
            raise InputError(f"'{ID}' must be a transform, such as a `Compose`, given as JSON with a `{TARGET}`.")
        template, values = _spelled_out(definition), keys.part(Preprocessing).model_dump()
        for step in _steps(template, _SQUARE):
            values |= {key: step[key] for key in Preprocessing.model_fields if step.get(key)}
        pipeline = cls.parse(values)
        for step, arguments in pipeline._open_arguments(template, size):
            for key in [key for key, value in arguments.items() if step.get(key, ...) in (None, value)]:
                del step[key]
        if pipeline.fundus_contrast != "none" and not _steps(template, _SQUARE):
            raise InputError(f"'fundus_contrast' does nothing, as '{ID}' has no {_SQUARE}.")
        return pipeline.model_copy(update={"transform": None if template == _standard() else template})

    def definition(self, size: int) -> dict[str, Any]:
        """The config that gives a network of this `size` its input."""
        definition = deepcopy(self.transform) or _standard()
        for step, arguments in self._open_arguments(definition, size):
            step |= arguments | step
        return definition

    @model_serializer(mode="wrap")
    def _leave_out_standard_transform(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value is not None}

    def preparer(self, size: int) -> Prepare:
        """From a path to pixels: uint8 for the standard pipeline, and otherwise float32."""
        if self.transform is None:
            return partial(prepare, preprocessing=self, size=size)
        transform = instantiate(self.definition(size), ID)
        _require_deterministic(transform)
        return partial(_run, transform)

    def cache_name(self, size: int) -> str:
        """Changes with anything that could change the pixels."""
        contrast = self.fundus_contrast if self.modality == "fundus" else None
        own = [] if self.transform is None else [self.definition(size), version("monai"), _source_code(self.transform)]
        return f"{self.modality}-{size}-{fingerprint(PIXELS_VERSION, contrast, *own)[: 24 if own else 8]}"

    def describe(self) -> str:
        names = [name.rpartition(".")[2] for name in targets(self.transform or _standard())]
        return ", ".join(name for name in names if name != "Compose")

    def _open_arguments(self, definition: Any, size: int) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """Our transforms in `definition`, each with the arguments that follow from the run."""
        keys = {"size": size} | self.part(Preprocessing).model_dump()
        found = [(step, keys) for step in _steps(definition, _SQUARE)]
        # A JPEG may be decoded at a fraction of its size only if no other transform sees it before it is resized.
        for steps in (item for item in walk(definition) if isinstance(item, list)):
            for first, second in itertools.pairwise(steps):
                if targets([first, second]) == [_READ, _SQUARE]:
                    found.append((first, {"at_least": OVERSAMPLING * (second.get("size") or size)}))
        return found


def choose_pipeline(config: Config, keys: Preprocessing, size: int, earlier: Mapping[str, Any] | None) -> Pipeline:
    """The config's `preprocessing`. If that is left as it is shipped, it follows a backbone's `earlier` one."""
    theirs = Pipeline.parse(earlier or {})
    chosen = Pipeline.parse(theirs.model_dump() | keys.stated(Preprocessing))
    if chosen.modality != "fundus" and keys.differing("fundus_contrast"):
        raise InputError(f"'fundus_contrast' does nothing with the modality {chosen.modality}.")
    if config.changed(ID, *AS_SHIPPED) is None:
        require_safe(theirs.transform, "The backbone")
        definition = config.definition(ID) or _standard()
        return Pipeline.of(definition, chosen, size).model_copy(update={"transform": theirs.transform})
    chosen = Pipeline.of(config.portable(ID), chosen, size)
    if theirs.transform not in (None, chosen.transform):
        say(f"The backbone was pretrained with another '{ID}' ({theirs.describe()}). This run uses its own.")
    return chosen


def build_preprocessing(size: int, **keys: Any) -> "Compose":
    """From {"image": path} to float32 (channels, size, size): exactly what the pixel cache gives a network.

    Args:
        keys: those of `Preprocessing`, or a model's `preprocessing.model_dump()`.
    """
    return instantiate(Pipeline.parse(keys).definition(size), ID)


def cached_pixels(
    manifest: Manifest, pipeline: Pipeline, size: int, cache_dir: Path, skip_unreadable: bool = False
) -> tuple[Manifest, Pixels]:
    """The pixels of `manifest`, decoding those that the cache lacks, and `manifest` without any skipped images.

    Every rank may call this: one decodes while the others wait.
    """
    name, preparer, paths = pipeline.cache_name(size), pipeline.preparer(size), manifest.paths()
    if pipeline.transform is None:
        store = PixelStore(Path(cache_dir), name, (pipeline.channels, size, size), preparer)
    else:
        first = first_image(preparer, paths)
        shape = (pipeline.channels, size, size) if first is None else (len(first), first.shape[1], first.shape[2])
        preparer = partial(_of_shape, preparer, shape)
        store = PixelStore(Path(cache_dir), f"{name}-{shape[0]}-{shape[1]}", shape, preparer, np.float32, False)
    pixels, reasons = store.fetch(paths)
    unreadable = {str(manifest.images[row]): reason for row, reason in reasons.items()}
    return manifest.without(unreadable, allowed=skip_unreadable), pixels


def first_image(preparer: Prepare, paths: list[str]) -> np.ndarray | None:
    """The pixels of the first file that can be read."""
    for path in paths:
        with suppress(UnreadableImage):
            return preparer(path)[0]
    return None


def require_size(pipeline: Pipeline, size: int, paths: list[str]) -> None:
    """A user's own transforms must end at the size that the network takes."""
    first = first_image(pipeline.preparer(size), paths) if pipeline.transform else None
    if first is not None and first.shape[1:] != (size, size):
        raise InputError(
            f"'{ID}' gives images of {first.shape[1]} × {first.shape[2]} pixels, and the network takes {size} × {size}."
            " Make the two agree: with --image_size in training, or with a last Resized."
        )


def _spelled_out(item: Any) -> Any:
    """A copy in which each `build_preprocessing`, as format 1 bundles have it, is the `Compose` that it builds."""
    if isinstance(item, list):
        return [_spelled_out(part) for part in item]
    if not isinstance(item, dict):
        return item
    if item.get(TARGET) == "hma_monai.build_preprocessing":
        compose = _standard(**{key: value for key, value in item.items() if key not in (TARGET, "transforms")})
        compose["transforms"] += _spelled_out(item.get("transforms", []))  # an overlay's "+preprocessing#transforms"
        return compose
    return {key: _spelled_out(value) for key, value in item.items()}


def _steps(definition: Any, target: str) -> list[dict[str, Any]]:
    return [item for item in walk(definition) if isinstance(item, dict) and item.get(TARGET) == target]


def _source_code(definition: Any) -> list[str]:
    """Of the modules of a user's own classes, which change more often than their names."""
    modules = [inspect.getmodule(resolve_target(target)) for target in targets(definition)]
    files = [module.__file__ for module in modules if module and not module.__name__.startswith("monai.")]
    return [fingerprint(Path(file).read_bytes()) for file in files if file]


def _require_deterministic(transform: Any) -> None:
    from monai.transforms import Compose, RandomizableTrait

    if type(transform) is Compose:
        for part in transform.transforms:
            _require_deterministic(part)
    elif isinstance(transform, RandomizableTrait):
        raise InputError(
            f"'{ID}' is cached and runs at prediction too, so it cannot hold the random {type(transform).__name__}. "
            "Augmentations go in 'train#preprocessing'."
        )


def _run(transform: Callable[[dict[str, Any]], Any], path: str) -> Prepared:
    try:
        with blaming(ID, f"(on {path})"):
            result = transform({"image": path})
            image = np.ascontiguousarray(result["image"], np.float32)
    except InputError:
        read_picture(path, at_least=1)  # if the fault is the file's, this says so, whichever reader found it
        raise
    if image.ndim != 3 or len(image) not in (1, 3):
        raise InputError(f"'{ID}' must give (1 or 3, height, width), but gives {image.shape} for {path}.")
    if not np.isfinite(image).all():
        raise UnreadableImage(path, f"'{ID}' gives NaN or infinity for it")
    return image, result.get("image_aspect", 1.0)


def _of_shape(preparer: Prepare, shape: tuple[int, ...], path: str) -> Prepared:
    if (prepared := preparer(path))[0].shape != shape or shape[1] != shape[2]:
        raise InputError(
            f"'{ID}' must give every image one square shape, but gives {prepared[0].shape} for {path}. "
            f"Add {_SQUARE} or a Resized to it."
        )
    return prepared[:2]
