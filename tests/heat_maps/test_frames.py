"""A place in the network's input leads back to the same place in the original picture."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hma_monai import InputError
from hma_monai.transforms.inverse import prepare_invertibly
from hma_monai.transforms.pipeline import Pipeline

READ, SQUARE = ({"_target_": f"hma_monai.{name}", "keys": "image"} for name in ("ReadImaged", "Preprocessd"))
ROWS, COLUMNS = np.mgrid[:120, :180] + 0.5


def step(name, **arguments):
    return {"_target_": name, "keys": "image", **arguments}


def round_trip(path, pixels, modality, *steps):
    """The centre of a white dot, as the network sees it and as that is brought back; and all that was seen."""
    Image.fromarray(pixels.astype(np.uint8)).save(path)
    transform = {"_target_": "Compose", "transforms": list(steps)} if steps else None
    seen, undo = prepare_invertibly(str(path), Pipeline(modality=modality, transform=transform), 64)
    dot = undo((seen[-1:] - 0.75 * seen[-1].max()).clamp(min=0), (120, 180))[0].numpy()
    return [(dot * axis).sum() / dot.sum() for axis in (ROWS, COLUMNS)], undo(1 + 0 * seen[:1], (120, 180))[0].numpy()


def within(row, column, radius):
    return np.hypot(ROWS - row, COLUMNS - column) < radius


@settings(max_examples=8)
@given(st.integers(45, 75), st.integers(60, 120), st.integers(-20, 20), st.integers(-25, 25), st.booleans())
def test_the_fundus_crop_is_undone_even_if_the_field_is_clipped(tmp_path_factory, row, column, down, across, own):
    field, dot = within(row, column, 56), within(row + down, column + across, 5)
    pixels = np.where(dot[..., None], 255, field[..., None] * np.array([160, 80, 30]))
    steps = (READ, SQUARE, step("Flipd", spatial_axis=1)) if own else ()
    found, seen = round_trip(tmp_path_factory.mktemp("eye") / "eye.png", pixels, "fundus", *steps)
    np.testing.assert_allclose(found, (row + down, column + across), atol=0.6)
    assert seen[dot].min() > 0.99 and not seen[~within(row, column, 59)].any()


PIPELINES = {
    "standard": (),
    "intensities": (READ, SQUARE, step("HistogramNormalized", max=1), step("AdjustContrastd", gamma=40)),
    "a function": (READ, SQUARE, step("Lambdad", func="$lambda image: image**2")),
    "turned": (READ, step("Rotate90d"), SQUARE, step("Flipd", spatial_axis=0)),
    "cropped": (READ, step("SpatialCropd", roi_start=[10, 40], roi_end=[100, 170]), SQUARE),
    "padded": (READ, step("SpatialPadd", spatial_size=[180, 180]), step("Resized", spatial_size=[64, 64])),
    "foreground": (READ, step("CropForegroundd", source_key="image"), SQUARE),
    "rotated": (READ, SQUARE, step("Rotated", angle=0.3), step("Zoomd", zoom=1.2)),
    "MONAI's reader": (
        step("LoadImaged"), step("EnsureChannelFirstd"), step("ScaleIntensityd"), step("Resized", spatial_size=[64, 64])
    ),
}  # fmt: skip
CHEST = np.where(within(40, 130, 6), 255, (30 + ROWS / 2 + COLUMNS / 4) * (COLUMNS > 20))


@pytest.mark.parametrize("name", PIPELINES)
def test_a_users_own_transforms_are_undone(name, tmp_path):
    found, seen = round_trip(tmp_path / "chest.png", CHEST, "chest_xray", *PIPELINES[name])
    np.testing.assert_allclose(found, (40, 130), atol=1.5)
    assert seen[:, :20].any() == (name not in ("cropped", "foreground")) or name == "rotated"


def test_a_transform_that_moves_pixels_without_an_inverse_is_refused(tmp_path):
    mirror = step("Lambdad", func="$lambda image: image.flip(2)")
    with pytest.raises(InputError, match="Lambdad in 'preprocessing' moves pixels"):
        round_trip(tmp_path / "chest.png", CHEST, "chest_xray", READ, SQUARE, mirror)
