"""The DICOM headers of many files: read once, on all cores, and cached."""

import gzip
import json
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...core.errors import InputError
from ...core.files import fingerprint, private_opener, replacing
from ...core.settings import default_cache_dir
from ..cache_files import file_identity, make_private_folder, use_file
from ..workers import map_files
from .archives import file_behind
from .reader import NOT_DICOM_SUFFIXES, UnreadableImage, is_dicom

HEADERS_VERSION = 3
"""Raise this with any change to the `Header` that a file gives, so that no cache serves the old one."""
OTHER_MODALITIES = "images of other modalities"
MANUFACTURER = "hma-monai"
"""Of the DICOM objects that we write, which are never read as images."""
_SAMPLE = 64


class Header(NamedTuple):
    """Each field is "" where the file does not say."""

    patient: str = ""
    study: str = ""
    """The StudyInstanceUID."""
    accession: str = ""
    view: str = ""
    """As DICOM's ViewPosition: PA, AP, LL, RL and so on, or LATERAL."""
    laterality: str = ""
    """L or R; B for both, U for an unpaired organ."""
    sex: str = ""
    """M, F or O."""
    age: str = ""
    """In whole years."""
    passed_over: str = ""
    """For what is neither a radiograph nor a photograph, what such files are called: "structured reports"."""


def read_headers(paths: Sequence[str], cache_dir: Path | None = None) -> pd.DataFrame:
    """A row for each path, with the fields of `Header`. All are "" for a file that is not DICOM, or is damaged.

    CT, MR and the like are passed over only among other images: on their own they are what the user means.
    """
    cells = np.full((len(paths), len(Header._fields)), "", object)
    if rows := _may_be_dicom(paths):
        absolute = [os.path.abspath(paths[row]) for row in rows]  # noqa: PTH100
        cells[rows] = _cached(absolute, Path(cache_dir or default_cache_dir()))
        kinds = cells[:, -1]
        if not (kinds == "").any():
            kinds[kinds == OTHER_MODALITIES] = ""
    return pd.DataFrame(cells, columns=list(Header._fields), dtype=object)


def _may_be_dicom(paths: Sequence[str]) -> list[int]:
    """Files named .png or .jpg are taken at their word, unless a sample of them holds DICOM."""
    named = np.array([path.lower().endswith(NOT_DICOM_SUFFIXES) or file_behind(path) != path for path in paths], bool)
    sample = np.flatnonzero(named)[:: 1 + named.sum() // _SAMPLE]
    for row in sample.tolist():
        with suppress(OSError):
            if is_dicom(paths[row]):
                return list(range(len(paths)))
    return np.flatnonzero(~named).tolist()


def _cached(paths: list[str], cache_dir: Path) -> list[list[str]]:
    """A data set's cache is one file, which maps each path to its identity and its header. gzip checks it."""
    file = cache_dir / "headers" / f"{fingerprint(HEADERS_VERSION, os.path.commonpath(paths))}.json.gz"
    use_file(file)
    try:
        known: dict[str, list[str]] = json.loads(gzip.decompress(file.read_bytes()))
    except (OSError, EOFError, ValueError, zlib.error):
        known = {}
    identities = {path: file_identity(path) for path in paths}
    failed = set()
    if new := sorted(path for path, identity in identities.items() if known.get(path, [""])[0] != identity):
        from .tags import read_header  # importing pydicom takes longer than reading the cache

        for header, path in zip(map_files(read_header, new, "Reading DICOM headers"), new, strict=True):
            if isinstance(header, UnreadableImage):
                failed.add(path)  # perhaps a disk that was away, so it is not remembered
            else:
                known[path] = [identities[path], *header]
        if len(failed) < len(new) and len(paths) > 1:  # files that are asked for one by one would each leave a cache
            _save(known, file)
    return [list(Header()) if path in failed else known[path][1:] for path in paths]


def _save(known: dict[str, list[str]], file: Path) -> None:
    with suppress(OSError, InputError):  # a cache that cannot be written only costs time
        make_private_folder(file.parents[1], file.parent.name)
        with replacing(file) as partial, open(partial, "wb", opener=private_opener) as stream:
            stream.write(gzip.compress(json.dumps(known).encode(), compresslevel=1))
