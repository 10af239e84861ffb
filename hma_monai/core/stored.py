"""The stored bundle format: what a training run leaves in its `output_dir`, and how it is read back."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from zipfile import ZipFile, is_zipfile

import torch

from .. import __version__
from .bundles import BUNDLES
from .distributed import say
from .errors import InputError
from .files import fingerprint, read_json, replacing, save_tensors, write_json, write_text

FORMAT_VERSION = 2
METADATA = "configs/metadata.json"
INFERENCE = "configs/inference.json"
WEIGHTS = "models/model.pt"
CARD = "docs/README.md"
_NEW_CARD = "docs/README.new.md"
CHECKPOINT = "checkpoint.pt"
_COPIED = ("LICENSE", "configs/logging.conf")
BUNDLE_FILES = (METADATA, INFERENCE, WEIGHTS, CARD, *_COPIED)
"""Every file of a stored bundle. None may hold a path, a file name or anything about a single patient."""


@dataclass(frozen=True, kw_only=True)
class StoredBundle:
    kind: str
    """"backbone", "classifier" or "zero_shot"."""
    spec: dict[str, Any]
    """What is known of the model beside its weights and its inference config."""
    weights: dict[str, torch.Tensor]


def write_bundle(
    folder: Path,
    stored: StoredBundle,
    *,
    template: str,
    components: Mapping[str, Any],
    image_shape: tuple[int, int],
    output: Mapping[str, Any],
    card: str,
) -> None:
    """Make `folder` a complete MONAI bundle. If the same run has made it before, the user's edits to that are kept.

    Args:
        template: the shipped bundle whose licence, metadata and inference config are the starting point.
        components: the inference config's `network_def`, `preprocessing` and any others. Each must stand on its
            own: MONAI's export commands and MONAI Label build them without our settings.
        image_shape: the channels and the side of the network's input.
        output: the metadata's description of its output, from `vector_output`.
        card: the model card, in Markdown.
    """
    source, (channels, size) = BUNDLES / template, image_shape
    data_format = {"inputs": {"image": _image_input(channels, size)}, "outputs": {"pred": output}}
    for name in (name for name in _COPIED if not (folder / name).exists()):
        with replacing(folder / name) as partial:
            shutil.copyfile(source / name, partial)
    earlier = read_json((folder if (folder / METADATA).exists() else source) / METADATA)
    written = earlier.get("hma_monai", {})
    config = read_json(source / INFERENCE) | dict(components)
    if (folder / INFERENCE).exists():
        config |= read_json(folder / INFERENCE)
    if written.get("network") != fingerprint(components.get("network_def")):  # it must fit the new weights
        config["network_def"] = components.get("network_def")
    write_json(folder / INFERENCE, config)
    _write_card(folder, card, written.get("card"))
    save_tensors(folder / WEIGHTS, {name: tensor.detach().cpu().clone() for name, tensor in stored.weights.items()})
    ours = {"format_version": FORMAT_VERSION, "written_by": __version__, "kind": stored.kind, "spec": stored.spec}
    ours |= {"card": fingerprint(card), "network": fingerprint(components.get("network_def"))}
    metadata = earlier | version_entries() | {"network_data_format": data_format, "hma_monai": ours}
    write_json(folder / METADATA, metadata)  # last, as it is what marks the folder as a bundle


def version_entries(packages: Iterable[str] | None = None) -> dict[str, Any]:
    """For the metadata: the versions that have keys of their own, and those of any other `packages`."""
    own = {"monai": "monai_version", "torch": "pytorch_version", "numpy": "numpy_version"}
    entries: dict[str, Any] = {key: installed_version(package) for package, key in own.items()}
    if packages is not None:
        entries["required_packages_version"] = {name: installed_version(name) for name in packages if name not in own}
    return entries


def installed_version(package: str) -> str:
    """Without a local part such as +cpu, which no one else could install."""
    return version(package).partition("+")[0]


def _write_card(folder: Path, card: str, last_written: str | None) -> None:
    """`last_written` is the hash of the card as we left it."""
    existing = (folder / CARD).read_text(encoding="utf-8") if (folder / CARD).exists() else card
    if existing == card or fingerprint(existing) == last_written:
        write_text(folder / CARD, card)
        (folder / _NEW_CARD).unlink(missing_ok=True)
    elif fingerprint(card) != last_written:
        write_text(folder / _NEW_CARD, card)
        say(f"{CARD} is out of date, but is kept as you may have edited it. This run's model card is {_NEW_CARD}.")


def _image_input(channels: int, size: int) -> dict[str, Any]:
    """The metadata's `network_data_format.inputs.image`: one channel for chest X-rays, three for the fundus."""
    return {
        "type": "image",
        "format": "magnitude" if channels == 1 else "RGB",
        "modality": "X-ray" if channels == 1 else "fundus photograph",
        "num_channels": channels,
        "spatial_shape": [size, size],
        "dtype": "float32",
        "value_range": [0, 1],
        "is_patch_data": False,
        "channel_def": {"0": "grey"} if channels == 1 else {"0": "red", "1": "green", "2": "blue"},
    }


def vector_output(form: str, length: int, names: Sequence[str], value_range: Sequence[float] = ()) -> dict[str, Any]:
    """The metadata's `network_data_format.outputs.pred`, for a network that returns one vector per image."""
    return {
        "type": "probabilities" if form == "classes" else "tuples",
        "format": form,
        "num_channels": length,
        "spatial_shape": [],
        "dtype": "float32",
        "value_range": list(value_range),
        "is_patch_data": False,
        "channel_def": {str(index): name for index, name in enumerate(names)},
    }


def render_card(template: Path, /, **facts: Any) -> str:
    """A model card from a Jinja template of Markdown."""
    from jinja2 import StrictUndefined, Template

    text = template.read_text(encoding="utf-8")
    return Template(text, undefined=StrictUndefined, keep_trailing_newline=True).render(facts)


def read_description(folder: Path) -> dict[str, Any]:
    """Our entry in a stored bundle's metadata: `format_version`, `written_by`, `kind` and `spec`."""
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Give the output_dir of a finished training run.")
    description = read_json(folder / METADATA).get("hma_monai") if (folder / METADATA).is_file() else None
    if (folder / CHECKPOINT).is_file() and not (description and (folder / WEIGHTS).is_file()):
        raise InputError(
            f"The pretraining in {folder} has not finished. Repeat its command, or give {folder / CHECKPOINT} to use "
            "the weights that it has reached."
        )
    if description is None:
        raise InputError(f"{folder} holds no trained model. Give the output_dir of a finished training run.")
    check_format(folder, description["format_version"], FORMAT_VERSION)
    return description


def read_bundle(folder: Path, kind: str) -> StoredBundle:
    description = read_description(folder)
    if description["kind"] != kind:
        hint = " To use a trained classifier, give it as --model." if kind == "backbone" else ""
        raise InputError(f"{folder} holds a {description['kind']} model, but a {kind} model is needed here.{hint}")
    return StoredBundle(kind=kind, spec=description["spec"], weights=load_tensors(folder / WEIGHTS))


def check_format(path: Path, found: int, newest: int) -> None:
    if found > newest:
        raise InputError(f"{path} has format {found}, but this release reads up to {newest}. Upgrade hma-monai.")


def load_tensors(path: Path) -> Any:
    """`torch.load` that runs no code from the file, and that checks the archive's CRCs, as torch does not."""
    try:
        if is_zipfile(path):
            with ZipFile(path) as archive:
                if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                    raise ValueError("a checksum does not match")
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged archive or pickle can fail in almost any way
        reason = str(error).partition("\n")[0][:160] or type(error).__name__
        raise InputError(
            f"Cannot read {path}: it is missing, damaged, or holds more than tensors ({reason})."
        ) from error
