"""The phantoms' anatomy. Coordinates run from −1 to 1, x to the right and y down."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class _Canvas:
    x: np.ndarray
    """(1, width)"""
    y: np.ndarray
    """(height, 1)"""

    @classmethod
    def posed(cls, width: int, height: int, zoom: float, random: np.random.Generator) -> "_Canvas":
        right, down = random.normal(0, 0.015, 2).tolist()
        x = np.linspace(-1, 1, width, dtype=np.float32)[None]
        y = np.linspace(-1, 1, height, dtype=np.float32)[:, None] * (height / width)
        return cls((x - right) / float(zoom), (y - down) / float(zoom))

    def oval(self, x: float, y: float, half_width: float, half_height: float, edge: float = 0.12) -> np.ndarray:
        """1 inside and 0 outside, fading over `edge` of the radius."""
        radius = np.sqrt(((self.x - x) / half_width) ** 2 + ((self.y - y) / half_height) ** 2)
        return _step(1 - radius, edge)


def _step(values: np.ndarray, width: float) -> np.ndarray:
    return (values / width + 0.5).clip(0, 1)


def _paint(image: np.ndarray, cover: np.ndarray, colour: float | tuple[float, float, float]) -> None:
    image += cover * (np.array(colour, np.float32).reshape(-1, 1, 1) - image)


def _exposed(image: np.ndarray, noise: float, random: np.random.Generator) -> np.ndarray:
    grain = noise * random.standard_normal(image.shape[1:], np.float32)
    return (image * random.normal(1, 0.025) + grain).clip(0, 1)


def draw_chest(
    findings: Collection[str], build: float, size: int, elsewhere: bool, random: np.random.Generator
) -> np.ndarray:
    """float32 (1, size, size). Findings vary from faint to gross, so that a classifier has reason to doubt."""

    def strength(finding: str) -> float:
        return random.uniform(0.45, 1) if finding in findings else 0

    canvas = _Canvas.posed(size, size, build * (0.95 if elsewhere else 1), random)
    x, y, oval = canvas.x, canvas.y, canvas.oval
    image = 0.06 + 0.56 * oval(0, 0.25, 0.95, 1.25)[None]
    floor = 0.62 + 0.5 * (abs(x) - 0.4) ** 2  # the diaphragm
    lungs = (oval(-0.42, 0.1, 0.36, 0.88) + oval(0.42, 0.1, 0.36, 0.88)) * _step(floor - y, 0.05)
    _paint(image, lungs, 0.2 - 0.12 * strength("Emphysema"))
    image += lungs * 0.035 * np.sin(24 * (y - 0.45 * x**2) + random.uniform(0, 1))  # ribs

    haze = oval(-0.25, -0.05, 0.3, 0.42, 1) + oval(0.25, -0.05, 0.3, 0.42, 1)
    _paint(image, lungs * haze * strength("Edema") * 0.9, 0.62 + 0.08 * random.random())
    patch = oval(random.normal(0.45, 0.02), random.normal(-0.42, 0.03), 0.24, 0.26, 0.5)
    _paint(image, lungs * patch * strength("Consolidation"), 0.95 if "Pneumonia" in findings else 0.85)
    band = _step(0.11 - abs(y + 0.45 + 0.3 * (x + 0.42) + random.normal(0, 0.02)), 0.06) * (x < 0)
    _paint(image, lungs * band * strength("Atelectasis"), 0.9)
    if fluid := strength("Effusion"):
        _paint(image, lungs * _step(y - 0.62 + 0.42 * fluid + 0.25 * x**2, 0.08) * (x < 0), 0.85)
    _paint(image, lungs * _step(x - 0.64, 0.03) * (y < 0.2) * strength("Pneumothorax"), 0.02)
    _paint(image, oval(random.uniform(-0.65, -0.5), random.uniform(-0.2, 0.1), 0.07, 0.07) * strength("Nodule"), 0.8)
    image += lungs * _step(y, 0.4) * 0.12 * strength("Fibrosis") * np.sin(30 * x) * np.sin(30 * y)

    _paint(image, oval(0, -0.1, 0.1, 1.1, 0.6), 0.74)  # spine
    growth = strength("Cardiomegaly") + random.normal(0, 0.08)
    _paint(image, oval(0.1 + 0.16 * growth, 0.36, 0.23 + 0.26 * growth, 0.25 + 0.1 * growth), 0.82)
    if elsewhere:  # a flatter, brighter and noisier detector, and a side marker
        image = 0.14 + 0.78 * image.clip(0) ** 0.85
        _paint(image, oval(0.82, -0.86, 0.06, 0.08), 1.0)
    return _exposed(image, 0.035 if elsewhere else 0.015, random)


def draw_fundus(
    grade: int, pigment: float, right_eye: bool, size: int, elsewhere: bool, random: np.random.Generator
) -> np.ndarray:
    """float32 (3, height, width). The camera elsewhere is yellower, and cuts off the top and bottom of the field."""
    width, height = (size * 5 // 4, size) if elsewhere else (size, size)
    canvas = _Canvas.posed(width, height, random.uniform(0.88, 0.94), random)
    x, y, oval = canvas.x, canvas.y, canvas.oval
    colour = np.array((0.78, 0.44, 0.14) if elsewhere else (0.72, 0.33, 0.18), np.float32)
    image = colour[:, None, None] * float(pigment) * (1 - 0.3 * (x**2 + y**2))
    _paint(image, 0.45 * oval(0.12, 0, 0.2, 0.2, 1.5), (0.35, 0.12, 0.08))  # macula
    for bend in (0.45, 2.2, -3.0):  # arcades of vessels that leave the disc
        curve = bend * random.normal(1, 0.1)
        distance = abs(x + 0.55 - curve * y**2) / np.sqrt(1 + (2 * curve * y) ** 2)
        _paint(image, 0.6 * _step(0.014 - distance, 0.03), (0.42, 0.08, 0.06))
    _paint(image, oval(-0.55, 0, 0.13, 0.15, 0.4), (0.98, 0.82, 0.5))

    bleeds, exudates = ((0, 0), (2, 0), (5, 5), (9, 8), (13, 11))[grade]
    exudates += 2 * (random.random() < 0.12)  # drusen, which look alike and mean nothing
    for count, radius, tint in ((bleeds, 0.03 + 0.018 * grade, (0.25, 0.02, 0.02)), (exudates, 0.1, (1, 0.95, 0.55))):
        for _ in range(round(count * random.uniform(0.3, 1.3))):
            across, down, scale = random.normal(0.15, 0.3), random.normal(0, 0.33), random.uniform(0.7, 1.3)
            _paint(image, oval(across, down, radius * scale, radius * scale, 0.5), tint)
    image = _exposed(image, 0.025 if elsewhere else 0.012, random) * oval(0, 0, 1, 1, 0.02)
    return image[..., ::-1] if right_eye else image
