"""The part of this package that a bundle needs, and the packages that this part needs in turn."""

import ast
import sys
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import Any

from .. import _HOMES
from ..core.definitions import targets, walk
from ..core.errors import InputError

PACKAGE = Path(__file__).parents[1]
_LOADED_BY = {
    "monai": ("fire",),
    "pydicom": ("pylibjpeg", "pylibjpeg-openjpeg"),
}
"""What a package loads for us although we never import it: MONAI's command line, and DICOM's decoders."""
_ONLY_FOR = {
    "timm": ("library", "timm"),
    "transformers": ("library", "transformers"),
    "skimage": ("modality", "fundus"),
}
"""Our code imports these only for a model whose description has this key and value."""
_ONLY_FOR_TRAINING = {"jinja2"}
_ON_REQUEST = {
    "export/dicom": "`--dicom_results true` also needs `pip install highdicom matplotlib`.",
    "data/tables/workbooks.py": "Taking patients and studies from an Excel workbook also needs `pip install openpyxl`.",
}
"""Code that few runs reach, with what the model card says in place of requiring its packages."""
_providers = cache(packages_distributions)  # it reads the file list of every installed package


def needed_files(names: Iterable[str]) -> list[Path]:
    """The source files behind the public `names`: their modules, and all that those import, however late."""
    names = {*names, "ReadImaged"}  # `build_preprocessing` names it without importing it
    if unknown := names - set(_HOMES):
        raise InputError(f"The bundle names {', '.join(sorted(unknown))}, which this release lacks. Upgrade hma-monai.")
    pending = [PACKAGE.joinpath(*_HOMES[name].split(".")).with_suffix(".py") for name in names]
    found: set[Path] = set()
    while pending:
        if (file := pending.pop()) not in found and file.is_file():
            found.add(file)
            pending += [folder / "__init__.py" for folder in file.parents if folder.is_relative_to(PACKAGE)]
            pending += _own_imports(file)
    return sorted(found)


def needed_packages(files: Iterable[Path], config: dict[str, Any], spec: dict[str, Any]) -> list[str]:
    """What `files` and the components of a model's `config` need from PyPI."""
    always = [file for file in files if not any(file.is_relative_to(PACKAGE / part) for part in _ON_REQUEST)]
    modules = {module for file in always for module in _other_imports(file)} - {*_ONLY_FOR, *_ONLY_FOR_TRAINING}
    stated = [pair for item in walk([config, spec]) if isinstance(item, dict) for pair in item.items()]
    modules |= {module for module, pair in _ONLY_FOR.items() if pair in stated}
    modules |= {"monai", *map(_home_of, {name for name in targets(config) if not name.startswith("scripts.")})}
    providers = _providers()
    # An optional package that is not installed was not needed to train the model.
    packages = {providers[module][0] for module in modules - sys.stdlib_module_names if module in providers}
    packages |= {plugin for package in packages for plugin in _LOADED_BY.get(package, ())}
    return sorted(packages, key=str.lower)


def on_request(files: Collection[Path]) -> list[str]:
    """A sentence for each use of `files` that takes more than `needed_packages`."""
    return [text for part, text in _ON_REQUEST.items() if any(file.is_relative_to(PACKAGE / part) for file in files)]


def _home_of(target: str) -> str:
    """The installed package that a component comes from. MONAI's own go by their bare names."""
    module = target.partition(".")[0] if "." in target else "monai"
    if module not in _providers():
        raise InputError(
            f"The bundle names {target}, which is in no installed package, so no one else could run it. "
            f"Make {module} a package that pip can install."
        )
    return module


def _own_imports(file: Path) -> Iterator[Path]:
    """Each file that a relative import may mean. `from .a import b` names a.py, or a/b.py."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level:
            origin = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            if node.module:
                yield origin.with_suffix(".py")
            yield from (origin / f"{alias.name}.py" for alias in node.names)


def _other_imports(file: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
