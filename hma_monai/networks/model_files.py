"""Which files of a model's folder, here or on the hub, hold its weights."""

import re
from collections.abc import Collection
from pathlib import Path

from ..core import stored

CONFIG = "config.json"
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
WEIGHTS_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
_SHARD = re.compile(r"model-\d+-of-(\d+)\.safetensors")


def files_in(folder: Path) -> set[str]:
    names = {path.name for path in folder.iterdir() if path.is_file()}
    return names | {name for name in (stored.METADATA, stored.WEIGHTS) if (folder / name).is_file()}


def weights_files(files: Collection[str]) -> list[str]:
    """None if some are absent, or if it is unclear which are meant."""
    if stored.METADATA in files:
        return [stored.WEIGHTS] if stored.WEIGHTS in files else []
    if "model.safetensors" in files:
        return ["model.safetensors"]
    if shards := [match for name in sorted(files) if (match := _SHARD.fullmatch(name))]:
        return [shard[0] for shard in shards] if len(shards) == int(shards[0][1]) else []
    if "pytorch_model.bin" in files:
        return ["pytorch_model.bin"]
    others = [name for name in files if name.endswith(WEIGHTS_SUFFIXES) and "/" not in name]
    return others if len(others) == 1 and others != [stored.CHECKPOINT] else []  # that is an unfinished run
