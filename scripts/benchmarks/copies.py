"""How well copies are told from other images."""

import io
from collections.abc import Callable

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from hma_monai.data.copies import distances, file_signatures, find_copies
from hma_monai.data.datasets import load_manifest
from hma_monai.data.images.reader import read_picture
from hma_monai.data.images.signature import orientations, signature


def jpeg(picture: Image.Image, quality: int) -> Image.Image:
    picture.save(stream := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(stream)


def shrunk(picture: Image.Image, side: int) -> Image.Image:
    scale = side / max(picture.size)
    return picture.resize((round(picture.width * scale), round(picture.height * scale)))


ALTERATIONS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG 30": lambda picture: jpeg(picture, 30),
    "256 px, JPEG 75": lambda picture: jpeg(shrunk(picture, 256), 75),
    "224², grey, JPEG 90": lambda picture: jpeg(picture.convert("L").resize((224, 224), Image.Resampling.BILINEAR), 90),
    "128 px, JPEG 75": lambda picture: jpeg(shrunk(picture, 128), 75),
    "64 px, PNG": lambda picture: shrunk(picture, 64),
    "less contrast": lambda picture: picture.point(lambda level: round(20 + 0.7 * level)),
    "224², nearest": lambda picture: picture.resize((224, 224), Image.Resampling.NEAREST),
    "mirrored negative, JPEG 90": lambda picture: jpeg(ImageOps.invert(ImageOps.mirror(picture)), 90),
    "quarter turn, JPEG 90": lambda picture: jpeg(picture.transpose(Image.Transpose.ROTATE_90), 90),
}


def nearest(signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image's distance from the most similar other one in any orientation, and that one's row."""
    values, apart, others = signatures.astype(np.float32), [], []
    for turned in orientations(values):
        similarity = np.nan_to_num(turned) @ values.T
        np.fill_diagonal(similarity, -1)
        for rows in similarity.argpartition(-8, axis=1)[:, -8:].T:
            apart.append(distances(turned, values[rows]))
            others.append(rows)
    return np.min(apart, axis=0), np.array(others)[np.argmin(apart, axis=0), np.arange(len(values))]


def copies(*folders: str, altered: int = 200) -> None:
    """Each data set's nearest pairs of images, and the share of altered test images that are traced to their originals.

    Pairs are compared exhaustively, and originals are sought in all the data sets. The threshold was chosen on training
    splits, so the other splits are reported apart. At most `altered` test images of each data set are altered.
    """
    manifests = [load_manifest(folder) for folder in folders]
    parts = [file_signatures(manifest.paths())[0] for manifest in manifests]
    everything, start, table = np.concatenate(parts), 0, {}
    for manifest, own in zip(manifests, parts, strict=True):
        apart, other = nearest(own)
        for row in apart.argsort()[:12]:
            if row < other[row]:
                print(f"{apart[row]:.3f} {manifest.name}: {manifest.images[row]}, {manifest.images[other[row]]}")
        held_out = manifest.splits != "train"
        rows = np.flatnonzero(held_out)[:: 1 + held_out.sum() // altered]
        pictures = map(read_picture, manifest.select(rows).paths())
        changed = np.array([[signature(alter(picture)) for alter in ALTERATIONS.values()] for picture in pictures])
        column = {"images": f"{len(own):,}", "altered": str(len(rows))}
        for name, chosen in (("training", ~held_out), ("other", held_out)):
            column[f"nearest pair, {name}"] = f"{apart[chosen].min(initial=np.inf):.3f}"
        for name, signatures in zip(ALTERATIONS, changed.swapaxes(0, 1), strict=True):
            found = find_copies(signatures, everything) == start + rows
            least = np.min([distances(turned, own[rows]) for turned in orientations(signatures)], axis=0)
            column[name] = f"{found.mean():.1%} ({least.max():.3f})"
        table[manifest.name], start = column, start + len(own)
    print(pd.DataFrame(table).to_string())
