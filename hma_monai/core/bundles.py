"""The bundles that ship with the package, and running them from Python."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .errors import InputError, did_you_mean, input_error_behind

_PACKAGE = Path(__file__).resolve().parents[1]
BUNDLES = (_PACKAGE if (_PACKAGE / "bundles").is_dir() else _PACKAGE.parent) / "bundles"
"""Inside the package when that came from a wheel, and beside it in a clone."""


class OnDisk(NamedTuple):
    """A run's result that may be large. `run_bundle` loads it for its caller, and a command never does."""

    read_from_disk: Callable[[], Any]


def config_path(bundle: str | Path, config: str) -> Path:
    """The file of a config such as "train", in a shipped bundle (by name) or a stored one (by `Path`)."""
    folder = bundle if isinstance(bundle, Path) else BUNDLES / bundle
    if not folder.is_dir():
        raise InputError(f"There is no bundle '{bundle}'.{did_you_mean(str(bundle), shipped_bundles())}")
    path = folder / "configs" / f"{config}.json"
    if not path.is_file():
        known = [file.stem for file in path.parent.glob("*.json")]
        raise InputError(f"The bundle '{bundle}' has no config '{config}'.{did_you_mean(config, known)}")
    return path


def shipped_bundles() -> list[str]:
    return sorted(folder.parent.name for folder in BUNDLES.glob("*/configs"))


def run_bundle(bundle: str | Path, configs: str | Sequence[str | Path], /, **overrides: Any) -> Any:
    """Do what ``python -m monai.bundle run`` does, in this process, and return the run's result.

    Args:
        configs: the bundle's configs by name, and any overlays of your own as a `Path`.

    Example:
        >>> run_bundle("hma_dino_pretraining", ["train", "smoke"], dataset_dir="nih", output_dir="runs/smoke")
    """
    from monai.bundle import ConfigWorkflow

    configs = [configs] if isinstance(configs, str) else configs
    files = [str(config if isinstance(config, Path) else config_path(bundle, config)) for config in configs]
    # The caller's logging is left as it is, and MONAI need not warn of that.
    logging.getLogger(ConfigWorkflow.__module__).setLevel(logging.ERROR)
    # MONAI would take a path that begins with % for a macro, and fail before any of our code runs.
    overrides = {key: f"./{value}" if _is_like_a_macro(value) else value for key, value in overrides.items()}
    if overrides.get("tracking") and "output_dir" in overrides:
        overrides["output_dir"] = str(overrides["output_dir"])  # MONAI adds text to it
    workflow = ConfigWorkflow(files, logging_file=False, **overrides)
    try:
        workflow.initialize()
        results = workflow.run()
    except RuntimeError as error:
        if cause := input_error_behind(error):
            raise cause from None
        raise
    workflow.finalize()
    result = results[-1]  # a packed bundle has an `OnDisk` class of its own
    return result.read_from_disk() if hasattr(result, "read_from_disk") else result


def _is_like_a_macro(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("%") and Path(value).exists()


def bundles() -> str:
    """Print the folder that holds the bundles, for `--config_file` outside a checkout."""
    return str(BUNDLES)
