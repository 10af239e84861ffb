"""Telling a hub name from a path, and fetching a model from the Hugging Face hub. Only its name is sent."""

import re
from collections.abc import Callable
from pathlib import Path

from ..core import stored
from ..core.distributed import say
from ..core.errors import InputError
from .library import first_line
from .model_files import CONFIG, PROCESSOR_CONFIGS, WEIGHTS_SUFFIXES, files_in, weights_files

_NAME = re.compile(r"(?P<prefix>hf[-_]hub:)?(?:(?P<owner>\w[\w.-]*)/)?(?P<model>\w[\w.-]*)(?P<revision>@[\w./-]+)?")
_PUBLISHERS = ("timm", "facebook", "google", "microsoft")
_USUAL_FOLDERS = ("runs", "models", "output", "outputs", "results", "checkpoints", "weights", "data")
_DESCRIPTIONS = (CONFIG, *PROCESSOR_CONFIGS, "model.safetensors.index.json", stored.METADATA)


def hub_name(source: str) -> str | None:
    """ "owner/name", with any "@revision", for a `source` that is no local path. None if it looks meant as one."""
    if not (match := _NAME.fullmatch(source)):
        return None
    owner, model, revision = match["owner"], match["model"], match["revision"] or ""
    if match["prefix"]:
        return source.removeprefix(match["prefix"])
    if model.endswith(WEIGHTS_SUFFIXES):
        return None
    if owner is None:
        from .timm_encoder import is_architecture, pretrained_config

        name = pretrained_config(model).hf_hub_id if is_architecture(model) else None
        return name + revision if name else None
    is_folder = owner in _USUAL_FOLDERS or (owner not in _PUBLISHERS and Path(owner).exists())
    return None if is_folder else source


def download(name: str, check_config: Callable[[Path, str], None] | None = None) -> Path:
    """The folder of "owner/name" or "owner/name@revision", named after its commit. Once fetched, it needs no network.

    Args:
        check_config: sees the folder before the weights are fetched, and may refuse it.
    """
    repository, _, revision = name.partition("@")
    cached = _cached(repository, revision or None)
    if cached and _is_complete(cached):
        return cached
    try:
        return _fetch(repository, revision or None, check_config)
    except InputError:
        raise
    except Exception as error:  # the client's failures share no base class
        if cached and weights_files(files_in(cached)) and (cached / CONFIG).is_file():
            return cached
        raise InputError(
            f"'{name}' is not a local path, and could not be fetched from the Hugging Face hub: "
            f"{_explain(error, repository)}, or copy the model's folder to this machine and give its path."
        ) from error


def _cached(repository: str, revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, local_files_only=True, ignore_patterns="*"))
    except (OSError, ValueError):
        return None


def _is_complete(folder: Path) -> bool:
    """We fetch weights last, but timm and transformers share the cache, and fetch them without all that we read."""
    files = files_in(folder)
    weights = weights_files(files)
    if not weights or not weights[0].startswith(("model.", "model-", "pytorch_model.")):
        return bool(weights)
    return CONFIG in files and (
        not files.isdisjoint(PROCESSOR_CONFIGS) or b'"architecture"' in (folder / CONFIG).read_bytes()
    )


def _fetch(repository: str, revision: str | None, check_config: Callable[[Path, str], None] | None) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(repository, file, revision=revision)).parents[file.count("/")]

    files = list_repo_files(repository, revision=revision)
    folders = [fetch(file) for file in _DESCRIPTIONS if file in files]
    if check_config and folders:
        check_config(folders[0], repository)
    if not (weights := weights_files(files)):
        raise InputError(
            f"It is unclear which file of {repository} holds the weights. Download that file, and give its path."
        )
    say(f"Downloading {repository} from the Hugging Face hub, once.")
    return [fetch(file) for file in weights][-1]


def _explain(error: BaseException, repository: str) -> str:
    """The cause, and the start of a sentence with the remedy."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return f"it is gated. Accept its terms at https://huggingface.co/{repository} and run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision. Check the part after the @"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such model, or it is private. Check the name, run `hf auth login`"
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
        return f"access was refused ({first_line(error)}). Check the name, run `hf auth login`"
    return f"the hub is unreachable ({first_line(error)}). Check the connection"
