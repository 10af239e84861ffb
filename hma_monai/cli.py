"""The `hma-monai` command."""

import inspect
import sys
from collections.abc import Callable
from importlib import import_module

import fire

from . import __version__
from .core.errors import InputError, did_you_mean, show_input_errors_plainly

# name: (module, summary). Only the chosen command's module is imported, because importing MONAI takes seconds.
COMMANDS = {
    "demo": ("demo", "run the whole main job, offline, on synthetic images"),
    "inspect": ("workflows.inspect.command", "show what would be read from a data set, and its problems"),
    "study": ("study.command", "compare methods over seeds"),
    "pack": ("export.packing", "copy a trained model for sharing, without its private records"),
    "label": ("labelling.command", "label images and improve a classifier, in MONAI Label"),
    "cache": ("data.cache_command", "show the caches, or prune them"),
    "bundles": ("core.bundles", "print the folder that holds the bundles"),
}
# Taken as they are typed: fire would read `scans#2` and `2024_01` as Python.
_PATHS = ("path", "sheet", "file", "model", "destination", "studies", "dataset_dir", "output_dir", "cache_dir")
_BUNDLE_HINT = """Pretraining, training, evaluation and prediction are MONAI bundles. For example:
  python -m monai.bundle run --config_file "$(hma-monai bundles)/chest_xray_classification/configs/train.json" \\
      --dataset_dir DATA --output_dir RUN"""


def main() -> None:
    show_input_errors_plainly()
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name in ("--help", "-h"):
        print(f"hma-monai {__version__}\n\nusage: hma-monai COMMAND [--help]\n")
        print("\n".join(f"  {command:9}{summary}" for command, (_, summary) in COMMANDS.items()))
        print(f"\n{_BUNDLE_HINT}")
    elif name == "--version":
        print(__version__)
    elif name in COMMANDS:
        command = getattr(import_module(f".{COMMANDS[name][0]}", __package__), name)
        _refuse_unknown_options(command, sys.argv[2:])
        fire.decorators.SetParseFn(str, *_PATHS)(command)
        fire.Fire({name: command}, name="hma-monai")
    else:
        raise InputError(
            f"Unknown command '{name}'.{did_you_mean(name, COMMANDS)} See `hma-monai --help`.\n{_BUNDLE_HINT}"
        )


def _refuse_unknown_options(command: Callable[..., object], arguments: list[str]) -> None:
    """fire would run the command first, and complain of a mistyped option afterwards."""
    parameters = inspect.signature(command).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for argument in arguments:
        option = argument[2:].partition("=")[0].replace("-", "_")
        if argument.startswith("--") and {option, option.removeprefix("no")}.isdisjoint({*parameters, "help", ""}):
            raise InputError(f"Unknown option '--{option}'.{did_you_mean(option, parameters)}")
