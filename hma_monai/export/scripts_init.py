"""A packed bundle's code, which stands in a subpackage that is named after its content.

Every bundle has a `scripts` package, and Python imports only the first. So that one also finds the subpackages of the
others, and one process can run bundles of any kind and release, each with its own code.
"""

from importlib import import_module
from pathlib import Path
from pkgutil import extend_path
from typing import Any

_PREFIX = "hma_"


def __getattr__(name: str) -> Any:
    if name.startswith(_PREFIX):
        scripts = import_module(__name__)
        scripts.__path__ = extend_path(scripts.__path__, __name__)
        return import_module(f".{name}", __name__)
    (own,) = Path(__file__).parent.glob(f"{_PREFIX}*")
    if name not in (package := import_module(f".{own.name}", __name__)).__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(package, name)
