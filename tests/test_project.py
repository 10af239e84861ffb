"""What holds for the project as a whole: its layers, its docs and its wheel."""

import ast
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import hma_monai

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_packages_import_only_those_above_them_in_the_architecture_page():
    table = (ROOT / "docs" / "architecture.md").read_text().split("| package | job |")[1].split("\n\n")[0]
    order = [name for line in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", line.split("|")[1])]
    assert set(order) == {path.parent.name for path in (ROOT / "hma_monai").glob("*/__init__.py")}
    for place, package in enumerate(order):
        for path in (ROOT / "hma_monai" / package).rglob("*.py"):
            depth = len(path.relative_to(ROOT / "hma_monai").parts)
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and node.level == depth and node.module:
                    assert node.module.split(".")[0] in order[: place + 1], f"{path} imports {node.module}"


@pytest.mark.parametrize("name", hma_monai.__all__)
def test_every_public_name_loads(name):
    assert callable(getattr(hma_monai, name))


def test_the_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts" / "write_reference.py"))
    assert script["PAGE"].read_text() == script["page"](), "run `python scripts/write_reference.py`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_wheel_holds_the_bundles_and_every_template(tmp_path):
    source, caches = tmp_path / "source", shutil.ignore_patterns("__pycache__")
    for name in ("hma_monai", "bundles"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=caches)
    for name in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {path.relative_to(source) for path in (source / "hma_monai").rglob("*") if path.is_file()}
    expected |= {"hma_monai" / path.relative_to(source) for path in (source / "bundles").rglob("*") if path.is_file()}
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {Path(name) for name in wheel.namelist() if name.startswith("hma_monai/")} == expected
