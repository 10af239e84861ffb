"""Copies are found in any format and size, and nothing else is taken for one."""

from pathlib import Path

import numpy as np
import pydicom
import pytest
from benchmarks.copies import jpeg, nearest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy.ndimage import gaussian_filter

from hma_monai.data import copies
from hma_monai.data.cache import PixelStore
from hma_monai.data.copies import COPY_DISTANCE, file_signatures, find_copies
from hma_monai.data.images.reader import read_picture
from hma_monai.data.images.signature import SIGNATURE, is_blank, signature

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def clouds(seed, size=(300, 260)):
    values = gaussian_filter(np.random.default_rng(seed).normal(size=(52, 60)), 2)
    return Image.fromarray((128 + 40 * values / values.std()).clip(0, 255).astype(np.uint8)).resize(size)


def signed(pictures):
    return np.array([signature(picture) for picture in pictures])


def images_of(folder):
    return sorted(map(str, (folder / "images").iterdir()))


REFERENCES = signed(map(clouds, range(50)))


@given(
    st.integers(0, 99), st.integers(96, 700), st.integers(96, 700), st.integers(70, 100), st.sampled_from([1, 2, 3, 5])
)
def test_a_copy_of_any_size_is_traced_to_its_original_and_no_other_picture_is(seed, width, height, quality, resampling):
    copy = jpeg(clouds(seed).resize((width, height), resampling).convert("RGB"), quality)
    assert find_copies(signed([copy]), REFERENCES).tolist() == [seed if seed < 50 else -1]


@pytest.mark.parametrize("turn", Image.Transpose)
def test_a_mirrored_turned_or_inverted_copy_is_found(turn):
    turned = [clouds(seed).transpose(turn) for seed in (7, 70)]
    assert find_copies(signed([*turned, *map(ImageOps.invert, turned)]), REFERENCES).tolist() == [7, -1, 7, -1]


def test_files_in_other_formats(tmp_path):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.ComputedRadiographyImageStorage
    file.set_pixel_data(3000 - np.asarray(clouds(1)) * np.uint16(5), "MONOCHROME1", 12)
    file.save_as(tmp_path / "IM1", enforce_file_format=True)
    clouds(2, (2111, 1837)).save(tmp_path / "large.jpg")
    clouds(3).convert("RGBA").save(tmp_path / "colour.png")
    clouds(4).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(tmp_path / "mirrored.png")
    names = ["IM1", "large.jpg", "absent.png", "colour.png", "mirrored.png"]
    found, reasons = file_signatures([str(tmp_path / name) for name in names])
    assert find_copies(found, REFERENCES).tolist() == [1, 2, -1, 3, 4]
    assert reasons == {2: "No such file or directory"}


@pytest.mark.parametrize("size", [32, 448])
def test_cached_signatures_do_not_depend_on_size_or_preprocessing(tmp_path, monkeypatch, size):
    def prepare(path):
        picture = read_picture(path, 2 * size)
        return 255 - np.asarray(picture.resize((size, size))).T[None], 1.0, picture

    monkeypatch.setattr("hma_monai.data.cache._SIGNATURES_AT_ONCE", 2)
    paths = [str(tmp_path / f"{seed}.jpg") for seed in range(4)]
    for seed, path in enumerate(paths):
        clouds(seed, (1033, 577)).save(path)
    pixels, _ = PixelStore(tmp_path, "a", (1, size, size), prepare).fetch(paths)
    np.save(tmp_path / "record.npy", pixels.select([3, 0, 2]).signatures())
    assert find_copies(np.load(tmp_path / "record.npy"), REFERENCES).tolist() == [3, 0, 2]


def test_blank_pictures_are_nobodys_copies():
    noise = np.random.default_rng(0).integers(100, 110, (512, 512), np.uint8)
    marked = np.zeros((512, 512), np.uint8)
    marked[20:44, 20:36] = 255
    blanks = signed([Image.new("RGB", (9, 7), "red"), Image.new("L", (1, 1)), *map(Image.fromarray, (noise, marked))])
    assert is_blank(blanks).all() and not is_blank(signature(clouds(0).point(lambda level: level // 12)))
    both = np.concatenate([blanks, REFERENCES[:1]])
    assert find_copies(both, both).tolist() == [-1, -1, -1, -1, 4]
    assert find_copies(both, blanks).tolist() == [-1] * 5


def test_no_queries_or_references():
    nothing = np.empty(0, SIGNATURE)
    assert find_copies(nothing, REFERENCES).shape == (0,)
    assert find_copies(REFERENCES[:2], nothing).tolist() == [-1, -1]


def test_among_look_alikes_each_query_is_compared_with_only_a_few(monkeypatch):
    random = np.random.default_rng(0)
    alike = (REFERENCES[0] + random.normal(0, 0.003, (3000, 256))).astype(np.float16)
    references = np.concatenate([alike[:1500], alike[:1].repeat(1000, axis=0)])
    queries = np.concatenate([alike[:1500] + random.normal(0, 0.0003, (1500, 256)), alike[1500:]])
    compared, distances = [], copies.distances
    monkeypatch.setattr(copies, "distances", lambda *pairs: compared.append(len(pairs[0])) or distances(*pairs))
    assert find_copies(queries, references).tolist() == [*range(1500), *[-1] * 1500]
    assert sum(compared) <= 4 * len(queries)


@pytest.mark.parametrize(
    "name", [f"{kind}_phantoms{site}" for kind in ("chest", "fundus") for site in ("", "_elsewhere")]
)
def test_phantoms_are_told_apart_and_their_copies_found(request, name):
    pictures = [read_picture(path) for path in images_of(request.getfixturevalue(name))]
    own = signed(pictures)
    assert nearest(own)[0].min() > 1.2 * COPY_DISTANCE
    altered = signed(jpeg(picture.resize((96, 96)), 90) for picture in pictures)
    assert find_copies(altered, own).tolist() == list(range(len(own)))


def test_stripes_are_told_apart():
    rows, columns = np.mgrid[:24, :24]
    own = signed(Image.fromarray((rows * (3 + index) + columns * index**2).astype(np.uint8)) for index in range(9))
    assert not is_blank(own).any() and nearest(own)[0].min() > 5 * COPY_DISTANCE


def test_real_images_are_neither_blank_nor_copies(real_data):
    paths = [path for name in ("nih", "kermany", "deepdrid", "idrid") for path in images_of(real_data / name)]
    own, reasons = file_signatures(paths)
    assert not reasons and not is_blank(own).any()
    assert nearest(own)[0].min() > 2 * COPY_DISTANCE
    originals = sorted((real_data / "native").iterdir())
    rows = find_copies(file_signatures(list(map(str, originals)))[0], own)
    known = {Path(path).stem: row for row, path in enumerate(paths)}
    assert rows.tolist() == [known.get(path.stem, -1) for path in originals] and (rows >= 0).any()
