"""Install the lowest version that we allow of each dependency, and run a part of the tests with those.

python scripts/check_lower_bounds.py

Run it in the environment that scripts/test.sh makes. That is left as it is: the old versions go into a scratch folder,
first on the path. torch and torchvision stay as they are installed, since another pair takes gigabytes.
"""

import json
import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
CORE_TESTS = [
    "tests/test_cli.py",  # with the demo: pretraining, evaluation and the report
    "tests/core",
    "tests/data/test_formats.py",
    "tests/data/test_images.py",
    "tests/data/test_tables.py",
    "tests/networks/test_library.py::test_each_kind_exports_to_torchscript[eva02_tiny_patch14_224]",
    "--deselect=tests/data/test_tables.py::test_any_dialect_gives_back_what_was_written",  # it is slow
]
EXTRA_TESTS = [
    "tests/networks/test_library.py::test_each_family_gives_its_librarys_output_and_rebuilds_from_its_definition",
    "tests/zero_shot/test_text.py",
    "tests/inference/test_dicom_results.py",
]


def lowest(requirements: Iterable[str]) -> list[str]:
    pins = {name: version(name) for name in ("torch", "torchvision")}
    for requirement in map(Requirement, requirements):
        if requirement.name != "hma-monai":
            (bound,) = (specifier.version for specifier in requirement.specifier if specifier.operator == ">=")
            pins.setdefault(requirement.name, bound)
    return [f"{name}=={bound}" for name, bound in pins.items()]


def passes_with(pins: list[str], tests: list[str]) -> bool:
    """pip resolves the `pins` against this environment, so that only what differs from it is fetched."""
    plan = subprocess.run([*PIP, "--dry-run", "--report", "-", *pins], check=True, stdout=subprocess.PIPE).stdout
    changes = ["{name}=={version}".format(**item["metadata"]) for item in json.loads(plan)["install"]]
    print("Testing with", *sorted(changes, key=str.lower), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        if changes:
            subprocess.run([*PIP, "--no-deps", "--no-compile", "--target", folder, *changes], check=True)
        # The new packages' pytest plugins would be sought in the old ones.
        variables = {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        pytest = [sys.executable, "-m", "pytest", "--quiet", "--disable-warnings", *tests]
        return subprocess.call(pytest, cwd=ROOT, env=os.environ | variables) == 0


def main() -> None:
    """The extras have a round of their own, because they raise some of the core's bounds."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    core = passes_with(lowest((ROOT / "requirements.txt").read_text().split()), CORE_TESTS)
    sys.exit(not (passes_with(lowest(extras["dicom"] + extras["text"] + extras["transformers"]), EXTRA_TESTS) and core))


if __name__ == "__main__":
    main()
