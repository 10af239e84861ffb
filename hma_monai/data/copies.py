"""Which images are copies of others: the same picture, perhaps in another format, size, contrast or orientation."""

from collections.abc import Sequence

import numpy as np

from .images.reader import UnreadableImage
from .images.signature import FREQUENCIES, SIGNATURE, file_signature, is_blank, orientations
from .workers import map_files

COPY_DISTANCE = 0.04
"""The most that `distances` gives for a copy. docs/images.md has what it gives for copies and for other pairs."""
_SEARCHED, _RADIUS = 16, 0.04
"""The tree holds this many coefficients, in which no copy is farther than this from its original."""
_CANDIDATES, _SLACK = 4, 3
"""The tree may pass over a neighbour unless it is 1 + `_SLACK` times nearer than the last candidate."""
_QUERIES_AT_ONCE = 1024


def file_signatures(paths: Sequence[str]) -> tuple[np.ndarray, dict[int, str]]:
    """float16 (files, 256), and the position of each unreadable file with the reason. Its row is zeros."""
    found, reasons = np.zeros(len(paths), SIGNATURE), {}
    for row, result in enumerate(map_files(file_signature, paths, "Checking images")):
        if isinstance(result, UnreadableImage):
            reasons[row] = result.reason
        else:
            found[row] = result
    return found, reasons


def find_copies(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """For each of the signatures in `queries`, the row of `references` that it copies, or −1. Blanks copy nothing.

    A k-d tree over the lowest frequencies proposes a few candidates, and `distances` decides. The tree's search is
    approximate, which keeps it quick where images are all alike: a copy is far nearer than any other neighbour.
    """
    from scipy.spatial import KDTree  # slow to import

    found = np.full(len(queries), -1)
    # A tree cannot split equal points, and would search all the copies of one picture for each query.
    coarse = np.ascontiguousarray(references[:, :_SEARCHED])
    _, distinct = np.unique(coarse.view(f"V{_SEARCHED * coarse.itemsize}"), return_index=True)
    distinct = distinct[~is_blank(references)[distinct]]
    tree = KDTree(coarse[distinct])
    asked = np.flatnonzero(~is_blank(queries))
    for start in range(0, len(asked), _QUERIES_AT_ONCE):
        rows = asked[start : start + _QUERIES_AT_ONCE]
        for turned in orientations(queries[rows]):
            _, near = tree.query(turned[:, :_SEARCHED], _CANDIDATES, _SLACK, distance_upper_bound=_RADIUS)
            query, rank = np.nonzero((near < tree.n) & (found[rows, None] < 0))
            apart = np.full(near.shape, np.inf)
            apart[query, rank] = distances(turned[query], references[distinct[near[query, rank]]])
            copies = apart.min(axis=1) <= COPY_DISTANCE
            found[rows[copies]] = distinct[near[copies, apart[copies].argmin(axis=1)]]
    return found


def distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row: the difference between two pictures that resizing does not explain, as a share of their detail.

    Resizing blurs, which takes from each coefficient in proportion to its frequency squared. A NaN in `first`
    counts as no difference.
    """
    first, second = np.where(np.isnan(first), second, first).astype(np.float32), second.astype(np.float32)
    mean, difference = (first + second) / 2, first - second
    gain = _unit(mean)
    blur = _unit(_without(mean * FREQUENCIES**2, gain))
    unexplained = _without(_without(difference, gain), blur)
    return np.linalg.norm(unexplained, axis=1) / np.linalg.norm(mean * np.sqrt(FREQUENCIES), axis=1).clip(1e-6)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-6)


def _without(rows: np.ndarray, directions: np.ndarray) -> np.ndarray:
    return rows - np.vecdot(rows, directions)[:, None] * directions
