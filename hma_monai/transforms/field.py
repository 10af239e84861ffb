"""Finding the circular field of view in a fundus photograph."""

from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage.measure import label

_WORKING_SIDE = 256
_RIM_TOLERANCE = 1.0
_TRIAL_CIRCLES = 96


@dataclass(frozen=True)
class Field:
    """In pixels from the picture's top left corner."""

    x: float
    y: float
    radius: float
    box: tuple[float, float, float, float]
    """Left, top, right and bottom of the part that shows retina. Many cameras clip the circle."""
    stretch: float = 1.0
    """The field's height / width, which is not 1 in a copy that was resized out of proportion. `radius` is across."""


def find_field(picture: Image.Image) -> Field:
    """The field of an RGB `picture`. Where no rim can be seen, it is the circle as wide as what the picture shows."""
    factor = -(-max(picture.size) // _WORKING_SIDE)
    pixels = np.asarray(picture.reduce(factor)).transpose(2, 0, 1).astype(np.int16, order="C")
    region = _retina(pixels)
    rows, columns = _extent(region)
    if region[rows, columns].mean() > 0.97 and min(region[rows, columns].shape) > 8:
        # A rectangle: what we took for the surround was a frame, and the real one may lie within it.
        inner = np.s_[rows.start + 1 : rows.stop - 1, columns.start + 1 : columns.stop - 1]
        within = _retina(pixels[(..., *inner)])
        if not within.all():
            region = np.zeros_like(region)
            region[inner] = within
            rows, columns = _extent(region)
    left, top, right, bottom = columns.start, rows.start, columns.stop, rows.stop
    rim = _rim(region[rows, columns])
    stretch = _stretch(rim)
    span = max(right - left, (bottom - top) / stretch)
    circle = _fit_circle(rim / (1, stretch), span) or ((right - left) / 2, (bottom - top) / 2 / stretch, span / 2)
    x, y, radius = (left + circle[0]) * factor, (top + circle[1] * stretch) * factor, circle[2] * factor
    box = (left * factor, top * factor, min(right * factor, picture.width), min(bottom * factor, picture.height))
    return Field(x, y, radius, box, stretch)


def _retina(pixels: np.ndarray) -> np.ndarray:
    """The largest patch that differs from the surround; everything, if there is no surround or no such patch."""
    everything = np.ones(pixels.shape[1:], bool)
    if (surround := _surround(pixels)) is None:
        return everything
    contrast = np.abs(pixels - surround[:, None, None]).max(axis=0)
    # Low enough for the dim side of an underexposed eye, and above the glow and JPEG ripples round a bright one.
    threshold = max(4, 0.08 * np.percentile(contrast[::4, ::4], 90))
    solid = ndimage.maximum_filter(ndimage.minimum_filter(contrast > threshold, 5), 5)  # removes lettering
    patches = label(solid, connectivity=1)
    areas = np.bincount(patches.ravel())[1:]
    return patches == areas.argmax() + 1 if areas.max(initial=0) > 0.03 * patches.size else everything


def _surround(pixels: np.ndarray) -> np.ndarray | None:
    """The black, white or grey on which the corners agree best. Text or retina may cover some of them."""
    ends = (slice(None, 5), slice(-5, None))
    corners = np.median([pixels[:, rows, columns].reshape(3, -1) for rows in ends for columns in ends], axis=2)
    neutral = corners[np.ptp(corners, axis=1) < 16].astype(np.int16)
    if not len(neutral):  # a tinted black or white counts only if it is the same all round
        even = np.ptp(corners, axis=0).max() < 6 and (corners.max() < 48 or corners.min() > 220)
        return corners[0].astype(np.int16) if even else None
    return neutral[np.abs(neutral[:, None] - neutral).sum(axis=(1, 2)).argmin()]


def _extent(region: np.ndarray) -> tuple[slice, slice]:
    rows, columns = np.flatnonzero(region.any(axis=1)), np.flatnonzero(region.any(axis=0))
    return slice(int(rows[0]), int(rows[-1]) + 1), slice(int(columns[0]), int(columns[-1]) + 1)


def _rim(region: np.ndarray) -> np.ndarray:
    """(points, 2) of x and y: where each row and column enters and leaves `region`, but for its straight edges."""
    points = []
    for lines, order in ((region, 1), (region.T, -1)):
        across = np.arange(len(lines)) + 0.5
        for along in (lines.argmax(axis=1), lines.shape[1] - lines[:, ::-1].argmax(axis=1)):
            points.append(np.column_stack([along, across][::order]))
    rim = np.concatenate(points)
    return rim[((rim > 1) & (rim < np.array(region.shape[::-1]) - 1)).all(axis=1)]


def _stretch(rim: np.ndarray) -> float:
    """Height / width of the upright ellipse on which nearly all of `rim` lies; 1 if there is none, or it is round."""
    if len(rim) < 100:
        return 1.0
    x, y = rim.T
    terms = np.column_stack([-(y**2), 2 * x, 2 * y, np.ones(len(rim))])  # x² + ky² = 2ax + 2by + c
    near = np.ones(len(rim), bool)
    for tolerance in (3 * _RIM_TOLERANCE, 1.5 * _RIM_TOLERANCE):  # the second fit leaves out any notch
        k, a, b, _ = solution = np.linalg.lstsq(terms[near], x[near] ** 2)[0]
        slopes = 2 * np.hypot(x - a, k * y - b)
        near = np.abs(x**2 - terms @ solution) < tolerance * slopes
    return float(k**-0.5) if near.mean() > 0.9 and (0.2 < k < 0.8 or 1.25 < k < 5) else 1.0


def _fit_circle(rim: np.ndarray, span: float) -> tuple[float, float, float] | None:
    """RANSAC with all trials at once, so that a shadow, a notch or a label at the rim does not pull the circle."""
    if len(rim) < max(12, span / 4):
        return None
    terms, squares = np.column_stack([2 * rim, np.ones(len(rim))]), (rim**2).sum(axis=1)

    def circles(solutions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Centres, radii, and how far outside each circle each point lies; from x² + y² = 2ax + 2by + c."""
        centres = solutions[:, :2]
        radii = np.sqrt(np.abs(solutions[:, 2] + (centres**2).sum(axis=1)))
        distances = np.sqrt((rim[:, 0] - centres[:, :1]) ** 2 + (rim[:, 1] - centres[:, 1:]) ** 2)
        return centres, radii, distances - radii[:, None]

    # The legacy generator's stream is frozen, so a stored model's preprocessing is the same with any NumPy.
    trials = np.random.RandomState(0).randint(len(rim), size=(_TRIAL_CIRCLES, 3))
    trials = trials[np.abs(np.linalg.det(terms[trials])) > 1]
    _, radii, outside = circles(np.linalg.solve(terms[trials], squares[trials, None])[..., 0])
    on_rim = np.abs(outside) < _RIM_TOLERANCE
    # Shadows bite into the field, but little lies outside it.
    votes = (
        (on_rim.sum(axis=1) - 0.5 * (outside > 2 * _RIM_TOLERANCE).sum(axis=1)) * (radii / span > 0.4) * (radii < span)
    )
    if votes.max(initial=0) < 0.2 * len(rim):
        return None
    chosen = np.abs(outside[votes.argmax()]) < 1.5 * _RIM_TOLERANCE
    centres, radii, _ = circles(np.linalg.lstsq(terms[chosen], squares[chosen])[0][None])
    return float(centres[0, 0]), float(centres[0, 1]), float(radii[0])
