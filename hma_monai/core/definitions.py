"""A component as JSON that stands alone: how it is built, and when that is safe.

A stored bundle may come from anyone. What is read from it may name our builders and any installed transform, inferer
or network, but no other function, and only those Python expressions that the user has run before.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from pydoc import locate
from typing import Any

from .. import _HOMES
from .errors import InputError, first_cause, input_error_behind
from .settings import default_cache_dir

TARGET = "_target_"
REFERENCE = re.compile(r"@(\w+(?:(?:::|#)\w+)*)")
_PACKAGE = __name__.rsplit(".", 2)[0]  # in a packed bundle, a subpackage of `scripts`
_OURS = re.compile(r"(?:hma_monai|scripts)\.(?:\w+\.)*(\w+)")
_BUILDERS = ("hma_monai.build_backbone", "hma_monai.build_classifier", "hma_monai.build_zero_shot")
_STANDARD = ("Compose", "hma_monai.ReadImaged", "hma_monai.Preprocessd", "hma_monai.build_preprocessing")
"""What nearly every model names. Looking these up would import MONAI, which takes seconds."""


def public_name(target: Any) -> Any:
    """`hma_monai.NAME` for any path to one of our public names, and any other target as it is."""
    match = _OURS.fullmatch(target) if isinstance(target, str) else None
    return f"hma_monai.{match[1]}" if match and match[1] in _HOMES else target


def walk(item: Any) -> Iterator[Any]:
    """`item`, and everything within it."""
    yield item
    for child in item.values() if isinstance(item, dict) else item if isinstance(item, list) else ():
        yield from walk(child)


def targets(definition: Any) -> list[Any]:
    return [item[TARGET] for item in walk(definition) if isinstance(item, dict) and TARGET in item]


def expressions(definition: Any) -> list[str]:
    return [item for item in walk(definition) if isinstance(item, str) and item.startswith(("$", "%"))]


def references(item: Any) -> list[str]:
    texts = (text for text in walk(item) if isinstance(text, str) and text.startswith(("@", "$")))
    return [name.replace("#", "::") for text in texts for name in REFERENCE.findall(text)]


def is_json(value: Any) -> bool:
    return all(isinstance(item, dict | list | tuple | str | int | float | None) for item in walk(value))


def resolve_target(target: str) -> Any:
    """The class or function that MONAI would call, or None."""
    if (name := public_name(target)).startswith("hma_monai."):
        return locate(_PACKAGE + name.removeprefix("hma_monai"))
    from monai.bundle import ConfigComponent

    return locate(ConfigComponent({TARGET: target}).resolve_module_name())


@contextmanager
def blaming(name: str, advice: str = "") -> Iterator[None]:
    """Turn a failure of the user's component `name` into an `InputError` with its first cause."""
    try:
        yield
    except Exception as error:  # a component can be anything, and so can its failure
        if type(error).__name__ == "OutOfMemoryError":  # which a smaller batch may mend
            raise
        if known := input_error_behind(error):
            raise known from None
        cause = first_cause(error)
        reason = " ".join(str(cause).split())[:300]
        raise InputError(
            f"'{name}' failed with {type(cause).__name__}: {reason.rstrip('.')}. {advice}".strip()
        ) from error


def instantiate(definition: Any, name: str) -> Any:
    """Build a definition that is the user's own, or has passed `require_safe`. Our networks need no MONAI."""
    with blaming(name):
        if isinstance(definition, dict) and definition.get(TARGET) in _BUILDERS:
            build = getattr(import_module(_PACKAGE), definition[TARGET].removeprefix("hma_monai."))
            return build(**{key: value for key, value in definition.items() if not key.startswith("_")})
        from monai.bundle import ConfigParser

        text = json.dumps(definition).replace(f'"{TARGET}": "hma_monai.', f'"{TARGET}": "{_PACKAGE}.')
        return ConfigParser({"component": json.loads(text)}).get_parsed_content("component")


def require_portable(definition: Any, name: str) -> None:
    """It must be able to go into a bundle that is shared."""
    if found := references(definition):
        raise InputError(f"'{name}' travels with the model, so it cannot refer to @{found[0]}. Give a plain value.")
    if not is_json(definition):
        raise InputError(f"'{name}' travels with the model, so give it as JSON with a `{TARGET}`, not as an object.")


def require_safe(definition: Any, source: object) -> None:
    """Refuse a stored definition that could run code which came with it."""
    advice = "If you trust it, run its own configs/inference.json once."
    for expression in expressions(definition):
        if not _trust_file(expression).exists():
            raise InputError(f"{source} holds Python code, which is not run unasked: {expression[:80]}\n{advice}")
    for target in targets(definition):
        if public_name(target) not in (*_BUILDERS, *_STANDARD):
            _require_component(target, source)


def trust(definition: Any) -> None:
    """Remember the expressions of a config that the user runs, so that a model which stores them can be loaded."""
    for file in map(_trust_file, expressions(definition)):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()


def _trust_file(expression: str) -> Path:
    return default_cache_dir() / "trusted" / hashlib.sha256(expression.encode()).hexdigest()


def _require_component(target: str, source: object) -> None:
    from monai.inferers import Inferer
    from monai.transforms import Transform
    from torch.nn import Module

    if (kind := resolve_target(target)) is None:
        raise InputError(f"{source} needs {target}, which cannot be imported. Install it, or put it on PYTHONPATH.")
    if not (isinstance(kind, type) and issubclass(kind, Transform | Inferer | Module)):
        raise InputError(
            f"{source} names {target}, which is not run: a stored model may name only subclasses of MONAI's "
            "Transform and Inferer, and of torch's Module."
        )
