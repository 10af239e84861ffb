"""The files in a data set's folder: which are images, what their headers say, and which a table's rows mean."""

# ruff: noqa: PTH113, PTH118

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from ..core.errors import InputError
from .folders import Index, is_image, is_mask, split_of_file, stem, walk
from .images.headers import read_headers
from .images.reader import SUFFIXES
from .names import listing
from .patients import add_headers, sides
from .tables.cells import id_key
from .tables.layouts import Layout
from .tables.reader import read_names
from .tables.rows import Rows, mapped
from .tables.table import Column

MASKS = "masks"


class Inventory:
    """Each list is made on first use: a table that gives whole paths needs none of them."""

    def __init__(self, root: Path, cache_dir: Path | None, only: list[str] | None = None) -> None:
        """`only` stands in for the folder's images."""
        self.root, self.cache_dir, self.only = root, cache_dir, only
        self.passed_over: dict[str, str] = {}
        """The files that are neither radiographs nor photographs, each with what such files are called."""
        self.missing: dict[str, str] = {}
        """The images that have no file, each with the row that names it."""

    @cached_property
    def files(self) -> list[str]:
        return sorted(walk(self.root))

    @cached_property
    def index(self) -> Index:
        return Index(self.root, self.files)

    @cached_property
    def images(self) -> Rows:
        """A row for each radiograph or photograph, with what its header says."""
        files = self.only or [file for file in self.files if is_image(self.root, file)]
        if garbled := [ascii(file) for file in files if re.search("[\ud800-\udfff]", file)]:
            raise InputError(
                f"Some file names in {self.root} are not UTF-8, so no table can hold them. Rename:{listing(garbled)}"
            )
        # A folder that holds them all, such as images_and_masks/, says nothing.
        shared = len(top) + 1 if files and (top := os.path.commonpath(files)) else 0
        if len(masks := {file: MASKS for file in files if is_mask(file[shared:])}) < len(files):
            self.passed_over |= masks
            files = [file for file in files if file not in masks]
        return self.with_headers(Rows.of_files(files))

    def require_images(self) -> Rows:
        if not len(self.images):
            raise InputError(
                f"There are no images in {self.root}. We read PNG, JPEG, TIFF, DICOM and NIfTI; unpack any archives. "
                + " ".join(self.notes())
            )
        return self.images.take(np.arange(len(self.images)))

    def with_headers(self, rows: Rows) -> Rows:
        """Those of `rows` that are images, with what their headers say."""
        root, files = os.fspath(self.root), rows["image"]
        headers = read_headers(
            [f"{root}/{file}" if file[0] != "/" else file for file in files.tolist()], self.cache_dir
        )
        kinds = headers.pop("passed_over").to_numpy(object)
        if (others := kinds != "").any():
            self.passed_over |= dict(zip(files[others], kinds[others], strict=True))
            rows, headers = rows.take(~others), headers[~others]
        add_headers(rows, headers)
        return rows

    def notes(self) -> list[str]:
        return passed_over_notes(self.passed_over)

    def locate(self, rows: Rows, layout: Layout, folder: str, split: str) -> Rows:
        """`rows` with each image's file, relative to the root. `folder` and `split` are those of their table."""
        inside, start = f"{self.root}/", os.path.join(self.root, folder, "")
        names, splits = rows["image"].tolist(), rows["split"].tolist()
        files, ambiguous = list(names), []
        for row, name in enumerate(names):
            if os.path.isfile(name if name[0] == "/" else start + name):
                if folder or name[0] == "/" or "./" in name or "//" in name:  # most are already as they should be
                    files[row] = os.path.normpath(os.path.join(folder, name)).removeprefix(inside)
                continue
            preferences = _preferences(splits[row] or split, folder, layout.image_folders)
            fitting = self.index.fitting(name, preferences)
            if layout.telling_parts and not fitting:
                fitting = self.index.fitting("/".join(name.split("/")[-layout.telling_parts :]), preferences)
            if not fitting:
                self.missing.setdefault(name, f"no such file ({rows.place(row)})")
                continue
            files[row] = fitting[0]
            if len(fitting) > 1:
                ambiguous.append(f"'{name}' fits {fitting[0]} and {fitting[1]} ({rows.place(row)})")
        if ambiguous:
            raise InputError(
                f"Some images in {self.root} fit more than one file:{listing(ambiguous)}\n"
                "Write the whole path in the table, or remove the extra files."
            )
        rows.facts["image"] = np.array(files, object)
        return self.with_headers(rows)

    def expand(self, rows: Rows, key: str, layout: Layout) -> Rows:
        """For rows that stand for a study or a patient (the `key`), a row for each of its images."""
        keys = [id_key(name) for name in rows[key].tolist()]
        lookups = self._lookups(key, layout)
        lookup = max(lookups, key=lambda lookup: sum(each in lookup for each in keys))
        found = [lookup.get(each, []) for each in keys]
        if (eyes := np.flatnonzero(np.isin(rows["laterality"], ("left", "right")))).size:  # a row for each eye
            side_of = sides(self.images)
            for row in eyes:
                if unknown := [image for image in found[row] if not side_of[image]]:
                    raise InputError(
                        f"{rows.place(row)} is for one eye, but neither header nor name tells which eye "
                        f"{self.images['image'][unknown[0]]} shows. Add a column `image` with each file's path."
                    )
                found[row] = [image for image in found[row] if side_of[image] == rows["laterality"][row]]
        pairs = [(row, image) for row, images in enumerate(found) for image in images or [-1]]
        ours, theirs = np.array(pairs).T
        if (theirs < 0).all() and len(self.images):
            raise InputError(
                f"No image in {self.root} is of the {key} {rows[key][0]} ({rows.place(0)}) or of any other there, "
                "by its DICOM header, its folder or its name. Add a column `image` with each file's path."
            )
        rows = rows.take(ours)
        for role in {*self.images.facts, "image", "name"}:
            rows.fill(role, np.append(self.images[role], "")[theirs])
        absent = mapped(str.strip, f"{key} " + rows[key] + " " + rows["laterality"])
        rows.fill("image", absent)
        rows.fill("name", absent)
        for row in np.flatnonzero(theirs < 0):
            self.missing.setdefault(absent[row], f"it has no image ({rows.place(row)})")
        return rows

    def identifies(self, column: Column) -> str:
        """Whether most of a column's cells are the data set's images, studies or patients; or else ""."""
        if column.share(lambda text: text.lower().endswith(SUFFIXES)) > 0.5:
            return "image"
        if column.share(lambda text: 0 < len(self.index.fitting(text.replace("\\", "/"))) < 10) > 0.5:
            return "image"
        in_headers = [("study", "accession"), ("study", "header study"), ("patient", "header patient")]
        lookups = [(key, self._by_fact(fact)) for key, fact in in_headers] + [("patient", by) for by in self._by_path]
        ids = [id_key(text) for text in column.texts if text]
        return next((key for key, lookup in lookups if sum(map(lookup.__contains__, ids)) > len(ids) / 2), "")

    def _lookups(self, key: str, layout: Layout) -> list[dict[str, list[int]]]:
        """The ways in which a study or patient may be known, each from an id to its rows of `images`."""
        if layout.names:
            named = Rows.of_files(self.images["image"].tolist())
            read_names(named, layout)
            return [_grouped([name] for name in named[key].tolist())]
        facts = ("accession", "header study") if key == "study" else ("header patient",)
        return [*map(self._by_fact, facts), *self._by_path]

    def _by_fact(self, fact: str) -> dict[str, list[int]]:
        return _grouped([name] for name in self.images[fact].tolist())

    @cached_property
    def _by_path(self) -> list[dict[str, list[int]]]:
        """By the folder at each depth, by the file's name, and by what that begins with."""
        paths = [stem(file.lower()).split("/") for file in self.images["image"].tolist()]
        depths = range(max(map(len, paths), default=1) - 1)
        return [
            *(_grouped(parts[:-1][depth : depth + 1] for parts in paths) for depth in depths),
            _grouped({parts[-1], parts[-1].partition("_")[0]} for parts in paths),
        ]


def passed_over_notes(files: dict[str, str]) -> list[str]:
    counts = ", ".join(f"{kind} ({count:,})" for kind, count in Counter(files.values()).most_common())
    return [f"These files are not radiographs or photographs, and are passed over: {counts}."] if counts else []


@cache
def _preferences(split: str, folder: str, image_folders: tuple[str, ...]) -> list[Callable[[str], bool]]:
    """Among files of one name: that in the row's split, then beside its table, then where the layout keeps images."""
    return [
        lambda file: bool(split) and split_of_file(file) == split,
        lambda file: file.startswith(f"{folder}/"),
        lambda file: file.partition("/")[0] in image_folders,
    ]


def _grouped(names: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    """From each id to the rows that have it among their names."""
    rows = defaultdict(list)
    for row, each in enumerate(names):
        for name in filter(None, each):
            rows[id_key(name)].append(row)
    return dict(rows)
