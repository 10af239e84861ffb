"""`hma-monai pack`: a copy of a trained model that stands alone, and holds nothing private."""

import json
import platform
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from pydantic import Field

from ..core import in_use, stored
from ..core.definitions import TARGET, public_name, walk
from ..core.errors import InputError
from ..core.files import explaining_write_errors, file_sha256, fingerprint, read_json, write_json, write_text
from ..core.settings import Settings, UserPath
from .sources import PACKAGE, needed_files, needed_packages, on_request

_LOCAL_KEYS = ("dataset_dir", "output_dir", "cache_dir", "model", "backbone")
_CARD_HEADING = "\n## Running this copy\n"
_CARD_SECTION = """
The code is in `scripts/`, so hma-monai need not be installed. Run MONAI's commands from inside this folder, or put it
on `PYTHONPATH`. It was packed under Python {python}, with these versions:

    pip install {packages}
"""
_OURS = "hma_monai."


class _Options(Settings):
    model: UserPath
    destination: UserPath
    url: str = Field("", pattern=r"^(https?://\S+)?$")


def pack(model: str | Path, destination: str | Path, *, url: str = "") -> None:
    """Copy a trained model for sharing, with the code that it needs and without the run's private records.

    Args:
        model: the output_dir of a training run.
        destination: a new .zip file, for the model zoo; or a new folder, for the Hugging Face hub.
        url: where you will host models/model.pt, for the zoo's large_files.yml.
    """
    options = _Options.parse({"model": model, "destination": destination, "url": url})
    source, target = options.model, options.destination
    stored.read_description(source)
    if missing := [name for name in stored.BUNDLE_FILES if not (source / name).is_file()]:
        raise InputError(f"{source} lacks {', '.join(missing)}. Run its training command again to restore them.")
    stored.load_tensors(source / stored.WEIGHTS)  # a damaged file is not passed on
    if target.exists():
        raise InputError(f"{target} exists already, and is never overwritten. Remove it, or choose another name.")
    as_zip = target.suffix.lower() == ".zip"
    with explaining_write_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with _staging(target.parent) as staging:
            bundle = Path(staging, target.stem if as_zip else target.name)
            _assemble(source, bundle, options.url)
            (_zipped(bundle) if as_zip else bundle).rename(target)
    print(f"Packed for sharing: {target}\nRead its {stored.CARD} first, and check that your data's terms allow it.")


@contextmanager
def _staging(parent: Path) -> Iterator[Path]:
    """A folder to work in. Any that a killed `pack` has left beside it goes first, as the disk may be full."""
    for mark in parent.glob(f".packing-*/{in_use.MARK}"):
        with suppress(OSError), in_use.clearing(mark.parent):
            shutil.rmtree(mark.parent)
    folder = parent / f".packing-{uuid.uuid4().hex}"
    try:
        with in_use.use(folder):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _assemble(source: Path, bundle: Path, url: str) -> None:
    for name in stored.BUNDLE_FILES:
        _copy(source / name, bundle / name)
    config = read_json(bundle / stored.INFERENCE)
    config |= {key: None for key in _LOCAL_KEYS if key in config} | {"bundle_root": "."}  # the user's folders
    files = _add_code(bundle, config)
    write_json(bundle / stored.INFERENCE, config)
    _state_requirements(bundle, files, config)
    digest = file_sha256(bundle / stored.WEIGHTS)
    entry = {"path": stored.WEIGHTS, "url": url, "hash_val": digest, "hash_type": "sha256"}
    lines = (f"{key}: {json.dumps(value)}" for key, value in entry.items())
    write_text(bundle / "large_files.yml", "large_files:\n  - " + "\n    ".join(lines) + "\n")


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def _add_code(bundle: Path, config: dict[str, Any]) -> list[Path]:
    """Copy the source behind our components in `config`, and point them to that copy. Returns the originals."""
    components = [
        (item, public_name(item[TARGET])) for item in walk(config) if isinstance(item, dict) and TARGET in item
    ]
    ours = [(item, name.removeprefix(_OURS)) for item, name in components if name.startswith(_OURS)]
    files = needed_files(name for _, name in ours)
    package = f"hma_{fingerprint([file_sha256(file) for file in files])[:8]}"
    _copy(Path(__file__).with_name("scripts_init.py"), bundle / "scripts" / "__init__.py")
    for file in files:
        _copy(file, bundle / "scripts" / package / file.relative_to(PACKAGE))
    for item, name in ours:
        item[TARGET] = f"scripts.{package}.{name}"
    return files


def _state_requirements(bundle: Path, files: list[Path], config: dict[str, Any]) -> None:
    packages = needed_packages(files, config, stored.read_description(bundle)["spec"])
    write_json(bundle / stored.METADATA, read_json(bundle / stored.METADATA) | stored.version_entries(packages))
    card = (bundle / stored.CARD).read_text(encoding="utf-8").partition(_CARD_HEADING)[0]
    pins = " ".join(f"{package}=={stored.installed_version(package)}" for package in packages)
    section = _CARD_SECTION.format(packages=pins, python=".".join(platform.python_version_tuple()[:2]))
    section += "".join(f"\n{sentence}\n" for sentence in on_request(files))
    write_text(bundle / stored.CARD, card + _CARD_HEADING + section)


def _zipped(bundle: Path) -> Path:
    """One top folder, as `monai.bundle.download` expects. No dates or owners, so the same model gives the same zip."""
    path = bundle.with_name(f"{bundle.name}.zip")
    with ZipFile(path, "w") as archive:
        for file in sorted(file for file in bundle.rglob("*") if file.is_file()):
            entry = ZipInfo(file.relative_to(bundle.parent).as_posix())
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, file.read_bytes(), None if file.suffix == ".pt" else ZIP_DEFLATED)
    return path
