import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch

from hma_monai import InputError
from hma_monai.classifier.features import extract_features
from hma_monai.classifier.passes import SampledEncoder
from hma_monai.core import in_use
from hma_monai.data.cache_command import cache
from hma_monai.data.cache_entries import entries_in
from hma_monai.data.datasets import list_images
from hma_monai.data.images.headers import read_headers
from hma_monai.labelling.studies import _content_hashes
from hma_monai.networks.build import build_backbone
from hma_monai.transforms.pipeline import Pipeline, cached_pixels

HASH, PARTIAL = "0123456789abcdef01234567", ".partial-" + "a" * 32
DAY = 86_400


@pytest.fixture
def pixels(chest_phantoms, tmp_path):
    images = list_images(chest_phantoms).select(np.arange(10))
    return lambda size=32: cached_pixels(images, Pipeline(), size, tmp_path)[1]


@pytest.fixture
def fill(pixels, tmp_path, tmp_path_factory):
    """Use each of the caches as a run does."""
    from pydicom import examples

    encoder = SampledEncoder(build_backbone(image_size=32, patch_size=16, width=8, depth=1, heads=2))
    folder = tmp_path_factory.mktemp("dicom")
    paths = [str(folder / name) for name in ("a.dcm", "b.dcm")]
    for path in paths:
        examples.ct.save_as(path)

    def run():
        read_headers(paths, tmp_path)
        _content_hashes(folder, paths, ["1", "2"], tmp_path)
        return extract_features([encoder], pixels(), torch.device("cpu"), tmp_path)[0]

    return run


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def age(folder, days):
    for path in files_in(folder):
        os.utime(path, (time.time() - days * DAY,) * 2)


def contents(folder):
    return [entry.content for entry in entries_in(folder)]


def test_every_cache_is_shown_and_can_be_removed_and_made_again(fill, tmp_path, capsys):
    features = fill()
    before = files_in(tmp_path)
    assert contents(tmp_path) == ["pixels: chest_xray at 32", "features", "DICOM headers", "file hashes"]
    cache(cache_dir=tmp_path)
    assert f"{sum(map(len, before.values())) / 1000:.1f} kB in {tmp_path}" in capsys.readouterr().out
    cache("prune", cache_dir=tmp_path, all=True, dry_run=True)
    assert files_in(tmp_path) == before and "which leaves 0.0 kB" in capsys.readouterr().out
    cache("prune", cache_dir=tmp_path, all=True)
    assert not list(tmp_path.glob("*/*"))
    assert torch.equal(fill(), features)


def test_reading_counts_as_use(fill, pixels, tmp_path):
    fill(), pixels(16)
    age(tmp_path, 31)
    fill()
    cache("prune", cache_dir=tmp_path, unused_days=32)
    assert len(contents(tmp_path)) == 5
    cache("prune", cache_dir=tmp_path, unused_days=30)
    assert contents(tmp_path) == ["pixels: chest_xray at 32", "features", "DICOM headers", "file hashes"]


def test_a_size_limit_takes_what_was_used_longest_ago(pixels, tmp_path):
    for size, days in ((16, 2), (32, 3), (48, 1)):  # 7.9, 15.6 and 28.4 kB
        pixels(size)
        age(*tmp_path.glob(f"pixels/*-{size}-*"), days)
    cache("prune", cache_dir=tmp_path, max_gb=40e-6)
    assert contents(tmp_path) == ["pixels: chest_xray at 16", "pixels: chest_xray at 48"]


def test_no_one_elses_file_is_removed(fill, tmp_path):
    fill()
    ours = files_in(tmp_path)
    [store], [shard] = tmp_path.glob("pixels/*"), tmp_path.glob("features/*/*.npz")
    for name in (
        *("notes.txt", "pixels/index", "pixels/mine/pixels", "headers/a.json.gz", f"trusted/{HASH}", store / "notes"),
        *(f"hashes/{HASH}.json", f"headers/{HASH}.json.gz", "headers/.partial-thoughts", f"features/{HASH}/a.npz"),
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text("{}")
    np.savez(tmp_path / "features" / HASH / HASH, features=[1])
    (tmp_path / "pixels" / "fundus-64-01234567").symlink_to(tmp_path / "pixels" / "mine")
    theirs = {path: content for path, content in files_in(tmp_path).items() if path not in ours}
    age(tmp_path, 9)
    cache("prune", cache_dir=tmp_path, all=True)
    assert files_in(tmp_path) == theirs and not shard.parent.exists()


def test_what_a_running_job_uses_is_kept(pixels, tmp_path):
    running, _ = pixels().select([3]), len(pixels(16))
    command = ["from hma_monai.cli import main; main()", "cache", "prune", "--all", "--cache_dir", tmp_path]
    assert "that a running job uses" in subprocess.check_output([sys.executable, "-c", *command], text=True)
    assert contents(tmp_path) == ["pixels: chest_xray at 32"]
    del running
    cache("prune", cache_dir=tmp_path, all=True)
    assert not contents(tmp_path)


def test_a_job_that_starts_during_a_prune_gets_a_folder_that_stays(tmp_path):
    folder, marks = tmp_path / "entry", []
    in_use.use(folder).close()
    job = threading.Thread(target=lambda: marks.append(in_use.use(folder)))
    with in_use.clearing(folder):
        job.start()
        job.join(0.1)
        assert not marks
    job.join()
    with marks[0]:
        assert in_use.is_in_use(folder)
    assert not in_use.is_in_use(folder)


def test_the_next_run_clears_what_a_killed_one_was_writing(fill, tmp_path):
    fill()
    folders = [tmp_path / "headers", tmp_path / "hashes", *tmp_path.glob("features/*")]
    for folder in folders:
        (folder / f"{PARTIAL}.old").touch()
    age(tmp_path, 1)
    for folder in folders:
        (folder / f"{PARTIAL}.being_written").touch()
    fill()
    assert [path.suffix for path in tmp_path.rglob(".partial-*")] == [".being_written"] * 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"action": "prune"}, "Say what to remove"),
        ({"action": "prune", "all": "false"}, "Say what to remove"),
        ({"action": "prune", "max_gb": True}, "needs a value"),
        ({"action": "prune", "unused_days": -1}, "'unused_days' cannot be"),
        ({"all": True}, "are for `hma-monai cache prune`"),
        ({"cache_dir": "no/such/folder"}, "There is no folder"),
    ],
)
def test_an_unclear_request_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        cache(**keys)
