"""From the config that MONAI is running to a workflow's settings, with nothing in it left unused."""

import gc
import inspect
import itertools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from .config import STANDARD_IDS, RunningConfig
from .definitions import blaming, references
from .distributed import select_device
from .errors import InputError, did_you_mean, show_input_errors_plainly
from .settings import RunSettings

if TYPE_CHECKING:
    from monai.bundle import ConfigWorkflow

S = TypeVar("S", bound=RunSettings)
_ENTRY_POINTS = ("_meta_", "imports", "initialize", "run", "training", "finalize")
_GROUPS = ("train", "validate")


def bundle_settings(kind: type[S]) -> S:
    """The top-level keys of the running bundle config, validated as `kind`, with the config as `bundle_config`.

    MONAI accepts any override silently and shows a component only the keys that are wired to it. To refuse a
    mistyped key we must see them all, so this finds the workflow that is calling it.
    """
    show_input_errors_plainly()
    if _is_monais_command():
        gc.freeze()  # MONAI's imports last as long as the process, and each full collection would walk them all
    workflow = _calling_workflow()
    config = RunningConfig(workflow.parser, workflow.config_root_path.resolve().parent)
    entry_points = [*_ENTRY_POINTS, workflow.init_id, workflow.run_id, workflow.final_id]
    unused = config.unused([*entry_points, *kind.component_ids, *kind.model_fields])
    values = {key: _value(config, key, kind) for key in config.content if key in kind.model_fields}
    if "bundle_root" in kind.model_fields and values.get("bundle_root") in (None, "."):
        values["bundle_root"] = config.folder
    if "bundle_root" in unused:
        unused.remove("bundle_root")
        _require_own_root(config)
    for name in unused:
        if "#" in name or name in (*_GROUPS, *STANDARD_IDS):
            raise InputError(
                f"Nothing in this run uses '{name}'.{did_you_mean(name, kind.component_ids)} "
                f"It takes the components {', '.join(kind.component_ids)}."
            )
    settings = kind.parse(values | dict.fromkeys(unused)).taken_from(config)
    if "device" in references(config.content):  # a component cannot take our "auto"
        config.parser.ref_resolver.resolved_content["device"] = select_device(settings.device)
    return settings


def _value(config: RunningConfig, key: str, kind: type[RunSettings]) -> Any:
    raw = config.content[key]
    if kind.is_path(key) and (typed := _as_typed(key) or _as_written(raw)) is not None:
        if Path(typed).exists() or not typed.startswith(("@", "$")):
            return typed
        with blaming(key, f"MONAI takes '{typed}' for an instruction. If it is a path, put ./ before it."):
            config.parser.get_parsed_content(key)
    value = config.build(key)
    if kind.is_path(key) and isinstance(value, list | tuple):
        return [_as_written(part) or part for part in value]
    return None if isinstance(value, str) and value == "null" else value  # JSON's null, typed on the command line


def _is_monais_command() -> bool:
    return Path(sys.argv[0]).parts[-3:] == ("monai", "bundle", "__main__.py")


def _as_typed(key: str) -> str | None:
    """A path as it stands on the command line, where fire reads `scans#2` and `2024_01` as Python."""
    if _is_monais_command():
        words = [part for word in sys.argv for part in (word.split("=", 1) if word.startswith("--") else [word])]
        given = [text for flag, text in itertools.pairwise(words) if flag.replace("-", "_") == f"__{key}"]
        if given and given[-1] not in ("null", "None") and not given[-1].startswith(("[", "(", "'", '"', "--")):
            return given[-1]
    return None


def _as_written(raw: Any) -> str | None:
    """A path as it stood in the config, where MONAI has turned each # into ::."""
    if not isinstance(raw, str) or raw == "null":
        return None
    return raw if Path(raw).exists() else raw.replace("::", "#")


def _require_own_root(config: RunningConfig) -> None:
    """MONAI's tools set it for every config, but only inference reads anything from there."""
    root = config.build("bundle_root")
    if root not in (None, ".") and Path(str(root)).resolve() != config.folder:
        raise InputError(f"Nothing in this run reads from 'bundle_root', so it can only be {config.folder}.")


def _calling_workflow() -> "ConfigWorkflow":
    from monai.bundle import ConfigWorkflow

    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), ConfigWorkflow):
            return caller
        frame = frame.f_back
    raise InputError("Run this config with `python -m monai.bundle run`, `monai.bundle.run` or a `ConfigWorkflow`.")
