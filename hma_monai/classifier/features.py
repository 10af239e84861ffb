"""Features of many images, extracted once for each backbone, sampled pass and image."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

from ..core.distributed import gather, on_main_rank, rank, world_size
from ..core.files import fingerprint, replacing
from ..data.cache import Pixels
from ..data.cache_files import use_folder
from ..networks.batches import Images, map_images
from ..networks.custom import CustomEncoder
from ..networks.masks import ForwardMasks
from ..networks.precision import computing_in
from ..networks.state_dicts import weights_hash
from .passes import SampledEncoder

_VERSION = 1
_SHARD_IMAGES = {"cpu": 256, "mps": 1024, "cuda": 8192}  # per rank; an interruption loses seconds of work


def extract_features(
    encoders: Iterable[SampledEncoder],
    pixels: Pixels,
    device: torch.device,
    cache_dir: Path,
    with_passes: bool = True,
) -> list[Tensor]:
    """What each encoder gives for `pixels`, on the CPU. Every rank must call this; they share the missing images.

    Args:
        with_passes: False leaves out the sampled passes, which fitting does not read.
    """
    return [_encode(encoder.to(device).eval(), pixels, device, cache_dir, with_passes) for encoder in encoders]


def uncached_features(
    encoders: Iterable[SampledEncoder],
    images: Images,
    device: torch.device,
    with_passes: bool = True,
    progress: str | None = "Features",
) -> list[Tensor]:
    """The same, keeping nothing: for weights or images that will not be met again."""
    features = []
    for encoder in encoders:
        run = computing_in(
            encoder.precision_on(device), device, partial(encoder.to(device).eval(), with_passes=with_passes)
        )
        features.append(map_images(run, images, device, progress, not isinstance(encoder.network, CustomEncoder)))
    return features


def _encode(
    encoder: SampledEncoder, pixels: Pixels, device: torch.device, cache_dir: Path, with_passes: bool
) -> Tensor:
    network = encoder.network
    if isinstance(network, CustomEncoder):  # a user's own code may change under the same name and weights
        return uncached_features([encoder], pixels, device, with_passes)[0]
    identity = (_VERSION, weights_hash(network.state_dict()), network.definition())
    precision = encoder.precision_on(device)
    arithmetic = () if precision == "fp32" else (precision, device.type)  # each device rounds in its own way

    def run(masks: ForwardMasks) -> Tensor:
        mask = None if masks.head_scale is None else masks.head_scale.tolist()
        folder = cache_dir / "features" / fingerprint(*identity, mask, masks.seed, *arithmetic)
        function = computing_in(precision, device, partial(encoder.features, masks=masks))
        with use_folder(folder):
            return _cached(folder, function, network.feature_width, pixels, device)

    return encoder.collect(run, with_passes)


def _cached(
    folder: Path, function: Callable[[Tensor], Tensor], width: int, pixels: Pixels, device: torch.device
) -> Tensor:
    """Shards are written whole and never changed, so runs can share a folder without a lock."""
    place, keys = pd.factorize(pixels.keys)
    features, missing = torch.empty(len(keys), width), np.ones(len(keys), dtype=bool)
    for rows, found in _read_shards(folder, pd.Index(keys)):
        features[rows], missing[rows] = torch.from_numpy(found), False
    wanted = np.flatnonzero(np.any(gather(missing), axis=0))  # ranks on other machines may see another cache
    first_row = np.unique(place, return_index=True)[1]
    size = _SHARD_IMAGES.get(device.type, _SHARD_IMAGES["cpu"]) * world_size()
    with tqdm(total=len(wanted), desc="Features", unit="image", delay=1, disable=rank() > 0) as bar:

        def counted(images: Tensor) -> Tensor:
            bar.update(min(len(images) * world_size(), len(wanted) - bar.n))
            return function(images)

        for start in range(0, len(wanted), size):
            rows = wanted[start : start + size]
            shard = pixels.select(first_row[rows])
            features[rows] = extracted = map_images(counted, shard, device, thread_safe=True)
            on_main_rank(partial(_write_shard, folder, shard.keys, extracted))
    return features if len(keys) == len(place) else features[place]


def _read_shards(folder: Path, wanted: pd.Index) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each shard that has any of `wanted`: their positions in it, and their features."""
    for path in sorted(folder.glob("[!.]*.npz")):
        try:
            with path.open("rb") as file, np.load(file) as shard:
                rows = wanted.get_indexer(shard["keys"])
                if (rows >= 0).any():
                    yield rows[rows >= 0], shard["features"][rows >= 0]
        except (BadZipFile, EOFError, OSError, ValueError):
            continue  # damaged, as its checksum tells: those images are extracted again


def _write_shard(folder: Path, keys: np.ndarray, features: Tensor) -> None:
    with replacing(folder / f"{fingerprint(keys.tolist())}.npz") as partial_file:
        np.savez(partial_file, keys=keys, features=features.numpy())
