import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from torchvision.transforms import InterpolationMode, RandomResizedCrop

from hma_monai.transforms.multicrop import MultiCropd
from hma_monai.transforms.views import ViewRecipe

SMALL = ViewRecipe(image_size=32, local_size=16, local_views=3)


def torchvision_view(image, view, size):
    image = TF.resized_crop(image.expand(3, -1, -1), *view.box.tolist(), [size, size], InterpolationMode.BICUBIC)
    image = TF.horizontal_flip(image.clamp(0, 1)) if view.flip else image.clamp(0, 1)
    changes = [TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue]
    for change in view.jitter_order.argsort():
        image = changes[change](image, float(view.jitter[change]))
    image = TF.rgb_to_grayscale(image, 3) if view.greyscale else image
    image = TF.gaussian_blur(image, [13, 13], [float(view.blur_sigma)] * 2) if view.blur_sigma else image
    return TF.solarize(image.clamp(0, 1), 0.5) if view.solarise else image


def assert_matches_torchvision(recipe, channels, height, width, seed):
    images = torch.from_numpy(np.random.default_rng(seed).integers(256, size=(2, channels, height, width), dtype="u1"))
    drawn = recipe.draw_views(np.random.default_rng(seed), np.full(2, width / height), height, width)
    result = MultiCropd(recipe=recipe)({"image": images, "view_parameters": drawn})
    for view, stack in enumerate([*result["global_views"], *result["local_views"]]):
        for row, ours in enumerate(stack):
            theirs = torchvision_view(images[row] / 255, drawn.map(lambda field: field[row, view]), ours.shape[-1])  # noqa: B023
            # torchvision's grey weights sum to 0.9999, so its grey image drifts a little with each change.
            torch.testing.assert_close(ours.expand(3, -1, -1), theirs, atol=5e-4, rtol=0)


@given(st.sampled_from([1, 3]), st.integers(12, 90), st.integers(12, 90), st.integers(0, 999))
def test_views_match_torchvision(channels, height, width, seed):
    assert_matches_torchvision(SMALL, channels, height, width, seed)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_thesis_views_match_torchvision(channels):
    assert_matches_torchvision(ViewRecipe(), channels, 320, 320, seed=1)


@pytest.mark.parametrize(("height", "width"), [(320, 390), (603, 200)])
def test_crops_of_a_stretched_picture_are_distributed_as_torchvisions_of_the_original(height, width):
    torch.manual_seed(0)
    original = torch.empty(1, height, width)
    theirs = np.array([RandomResizedCrop.get_params(original, (0.4, 1), (3 / 4, 4 / 3)) for _ in range(1000)])
    ours = ViewRecipe().draw_views(np.random.default_rng(0), np.full(1000, width / height), 6000, 6000).box[:, 0]
    ours = (ours * torch.tensor([height, width] * 2) / 6000).round()
    assert min(ks_2samp(ours[:, column], theirs[:, column]).pvalue for column in range(4)) > 0.001


def test_each_change_happens_as_often_as_in_dino():
    drawn = ViewRecipe().draw_views(np.random.default_rng(0), np.ones(5000), 320, 320)
    for happened, expected in [
        (drawn.flip, [0.5] * 10),
        (drawn.jitter[..., 0] != 1, [0.8] * 10),
        (drawn.greyscale, [0.2] * 10),
        (drawn.blur_sigma > 0, [1.0, 0.1] + [0.5] * 8),
        (drawn.solarise, [0, 0.2] + [0] * 8),
    ]:
        assert happened.float().mean(0).tolist() == pytest.approx(expected, abs=0.025)
    assert drawn.jitter.amax((0, 1)).tolist() == pytest.approx([1.4, 1.4, 1.2, 0.1], abs=0.001)
    areas = drawn.box[..., 2:].prod(-1) / 320**2
    assert [areas[:, :2].min(), areas[:, 2:].min(), areas[:, 2:].max()] == pytest.approx([0.4, 0.05, 0.4], abs=0.005)


def test_without_parameters_it_follows_monais_random_state():
    images = torch.rand(1, 1, 40, 40).expand(2, -1, -1, -1)
    first, again, other = (
        MultiCropd(recipe=SMALL).set_random_state(seed)({"image": images})["global_views"] for seed in (0, 0, 1)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert not torch.equal(first[:, 0], first[:, 1])
