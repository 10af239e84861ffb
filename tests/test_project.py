"""What holds for the project as a whole: its layers, its docs and its wheel."""

import ast
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hma_monai

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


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


def test_the_repository_has_no_symbolic_link():
    """Git for Windows checks a link out as a file that holds its target's name."""
    folders = (ROOT / name for name in (".ci", "bundles", "docs", "hma_monai", "scripts", "tests"))
    paths = [*ROOT.glob("[!.]*.*"), *(path for folder in folders for path in (folder, *folder.rglob("*")))]
    assert [path for path in paths if path.is_symlink()] == []


@pytest.fixture
def source(tmp_path):
    """A copy of all that a build reads, with the bytecode that a used clone has."""
    folder = tmp_path / "source"
    for name in ("hma_monai", "bundles"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    (folder / "hma_monai" / "core" / "__pycache__").mkdir()
    (folder / "hma_monai" / "core" / "__pycache__" / "files.cpython-311.pyc").touch()
    return folder


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def install(site, *arguments):
    """Install into the folder `site`, and return where a process that has only this copy finds the bundles."""
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    subprocess.run(
        [*pip, "--target", site, *arguments], check=True, capture_output=True, env=os.environ | {"PYTHONPATH": ""}
    )
    code = f"import site; site.addsitedir({str(site)!r}); from hma_monai.core.bundles import BUNDLES; print(BUNDLES)"
    return Path(subprocess.check_output([sys.executable, "-I", "-S", "-B", "-c", code], text=True).strip())


def test_the_wheel_holds_the_bundles_and_every_template(source, tmp_path):
    expected = files_in(source / "hma_monai") | {"bundles" / path for path in files_in(source / "bundles")}
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]  # by way of the sdist
    subprocess.run(build, check=True, capture_output=True)
    package = tmp_path / "site" / "hma_monai"
    assert install(package.parent, *tmp_path.glob("*.whl")) == package / "bundles"
    assert files_in(package) == expected
    assert not list(package.rglob("files.*.pyc"))


def test_an_editable_install_uses_the_bundles_of_its_clone(source, tmp_path):
    assert install(tmp_path / "site", "--editable", source) == source / "bundles"
