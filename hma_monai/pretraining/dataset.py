"""The images that a run pretrains on."""

from functools import cached_property
from pathlib import Path

from ..core.errors import InputError
from ..core.files import fingerprint
from ..core.stored import CHECKPOINT, load_tensors
from ..data.cache import Pixels
from ..data.datasets import load_manifest
from ..data.manifest import Manifest
from ..data.policy import TablePolicy
from ..data.records import LeftOut
from ..networks.weights import Backbone
from ..transforms.pipeline import Pipeline, cached_pixels, choose_pipeline, first_image, require_size
from ..transforms.preprocessing import Preprocessing, look_like_fundus
from .settings import PretrainingSettings

_OVERSHOOT = 0.25  # of a sharpening or a bicubic resize, which the views clip


class PretrainingData:
    """The training patients' images, and no others. They are decoded on first use, after all quick checks."""

    def __init__(self, settings: PretrainingSettings) -> None:
        self.settings, self._side = settings, settings.cached_side
        self.pipeline = Pipeline.parse(settings.stated(Preprocessing))
        self.all_splits = load_manifest(settings.dataset_dir, settings.part(TablePolicy), settings.cache_dir)
        self.listed = self.all_splits.split("train")
        if len(self.listed) < 2:
            raise InputError(
                f"{settings.dataset_dir} has {len(self.listed)} images in its training split, and pretraining needs "
                "at least 2. Validation and test images are never pretrained on."
            )
        is_new = not (settings.output_dir / CHECKPOINT).exists()
        if is_new and "modality" not in settings.model_fields_set and look_like_fundus(self.listed):
            raise InputError(
                f"The images in {settings.dataset_dir} are red, as fundus photographs are, and the default "
                "modality would turn them grey. Add --modality fundus, or --modality chest_xray if they are X-rays."
            )

    def prepare_for(self, image_size: int, cached_side: int, weights: Backbone | None) -> None:
        """Settle the preprocessing. Images are cached at `cached_side`, and the backbone will take `image_size`."""
        settings, paths, self._side = self.settings, self.listed.paths(), cached_side
        earlier = {"transform": weights.preprocessing.get("transform")} if weights and weights.preprocessing else None
        self.pipeline = choose_pipeline(settings.bundle_config, settings, image_size, earlier)
        self.__dict__.pop("_decoded", None)
        require_size(self.pipeline, image_size, paths)
        first = first_image(self.pipeline.preparer(image_size), paths) if self.pipeline.transform else None
        if first is not None and not -_OVERSHOOT < first.min() <= first.max() < 1 + _OVERSHOOT:
            raise InputError(
                f"The views are made of pixels in [0, 1], but 'preprocessing' gives [{first.min():.3g}, "
                f"{first.max():.3g}]. The network normalises them itself."
            )

    @property
    def manifest(self) -> Manifest:
        return self._decoded[0]

    @property
    def pixels(self) -> Pixels:
        return self._decoded[1]

    def __len__(self) -> int:
        return len(self.manifest)

    def fingerprint(self) -> str:
        """Of the training images' names and sizes, which survive a copy to another disk."""
        sizes = [path.stat().st_size if path.is_file() else None for path in map(Path, self.listed.paths())]
        return fingerprint(_names(self.listed), sizes)

    @cached_property
    def readable_fingerprint(self) -> str:
        """Of the images that remain under `skip_unreadable`. The schedule and the shuffle depend on these."""
        return _names(self.manifest)

    @cached_property
    def _decoded(self) -> tuple[Manifest, Pixels]:
        settings = self.settings
        keys = self.pipeline, self._side, settings.cache_dir, settings.skip_unreadable
        manifest, pixels = cached_pixels(self.listed, *keys)
        checkpoint = settings.output_dir / CHECKPOINT
        if not pixels.blank.any() or (checkpoint.exists() and load_tensors(checkpoint)["images"] == _names(manifest)):
            return manifest, pixels  # a format 1 run goes on with its blank images, or its schedule would change
        if (~pixels.blank).sum() < 2:
            raise InputError(f"The images in {settings.dataset_dir} are blank, so there is nothing to pretrain on.")
        blank = dict.fromkeys(manifest.images[pixels.blank].tolist(), LeftOut.BLANK)
        return manifest.without(blank, allowed=True), pixels.select(~pixels.blank)


def _names(manifest: Manifest) -> str:
    return manifest.with_labels(()).fingerprint()
