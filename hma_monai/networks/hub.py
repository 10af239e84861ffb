"""Fetching weights from the Hugging Face hub. Only the model's name is sent."""

from pathlib import Path

from ..core import stored
from ..core.distributed import say
from ..core.errors import InputError

_LAYOUTS = (("config.json", "model.safetensors"), (stored.METADATA, stored.WEIGHTS))  # timm's, ours


def download(name: str) -> Path:
    """The folder that holds the model `name`. One that was fetched before needs no network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for layout in _LAYOUTS:
        found = [try_to_load_from_cache(name, file) for file in layout]
        if all(isinstance(path, str) for path in found):
            return _root(str(found[0]), layout[0])
    say(f"Downloading {name} from the Hugging Face hub, once.")
    failures = []
    for layout in _LAYOUTS:
        try:
            paths = [hf_hub_download(name, file) for file in layout]
        except Exception as error:  # the client's failures share no base class
            failures.append(error)
        else:
            return _root(paths[0], layout[0])
    reason = str(failures[0]).partition("\n")[0]
    raise InputError(
        f"'{name}' is not a local path, and could not be fetched from the Hugging Face hub ({reason}). "
        "Check the name, or copy the model's folder to this machine and give its path."
    ) from failures[0]


def _root(path: str, file: str) -> Path:
    return Path(path).parents[file.count("/")]
