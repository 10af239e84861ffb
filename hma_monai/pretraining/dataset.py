"""The images that a run pretrains on."""

from functools import cached_property
from pathlib import Path

from ..core.errors import InputError
from ..core.files import fingerprint
from ..core.stored import CHECKPOINT
from ..data.cache import Pixels
from ..data.datasets import load_manifest
from ..data.manifest import Manifest
from ..data.policy import TablePolicy
from ..transforms.preprocessing import Preprocessing, cached_pixels, look_like_fundus
from .settings import PretrainingSettings


class PretrainingData:
    """The training patients' images, and no others. They are decoded on first use, after all quick checks."""

    def __init__(self, settings: PretrainingSettings) -> None:
        self.settings = settings
        self.all_splits = load_manifest(settings.dataset_dir, settings.part(TablePolicy))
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
        return fingerprint(self.listed.with_labels(()).fingerprint(), sizes)

    @cached_property
    def readable_fingerprint(self) -> str:
        """Of the images that remain under `skip_unreadable`. The schedule and the shuffle depend on these."""
        return self.manifest.with_labels(()).fingerprint()

    @cached_property
    def _decoded(self) -> tuple[Manifest, Pixels]:
        settings = self.settings
        preprocessing = settings.part(Preprocessing)
        return cached_pixels(
            self.listed, preprocessing, settings.cached_side, settings.cache_dir, settings.skip_unreadable
        )
