import numpy as np
import pytest
import torch
from scipy.ndimage import rotate
from torch import nn

from hma_monai import build_backbone
from hma_monai.pretraining.supervised import LinearOnEncoder, SupervisedRecipe, layer_shares, standardised_layer
from hma_monai.transforms.affine import AffineRecipe, affine_views


@pytest.fixture
def vit():
    torch.manual_seed(0)
    return build_backbone(width=16, depth=4, heads=2, patch_size=8, image_size=16)


@pytest.mark.parametrize(("frozen", "shares"), [(0, [1 / 16, 1 / 8, 1 / 4, 1, 1]), (0.25, [0, 0, 1 / 4, 1, 1])])
def test_rates_fall_block_by_block_down_to_those_that_are_frozen(vit, frozen, shares):
    found = layer_shares(vit, SupervisedRecipe(layer_decay=0.5, frozen_share=frozen))
    names = ["pos_embed", "blocks.0.mlp.fc1.bias", "blocks.1.attn.qkv.weight", "blocks.3.norm1.bias", "norm.weight"]
    assert [found[vit.get_parameter(name)] for name in names] == shares


@torch.no_grad()
def test_the_layer_is_batch_norm_in_groups_and_folds_back_into_a_plain_one(vit):
    layer, images = nn.Linear(vit.feature_width, 3), torch.rand(16, 1, 16, 16)
    features = torch.randn(16, vit.feature_width) + 5
    network = LinearOnEncoder(vit, *standardised_layer(layer, features))
    expected = nn.functional.batch_norm(features, None, None, training=True) @ network.head["weight"].T
    torch.testing.assert_close(network.read(features), expected + network.head["bias"], atol=5e-3, rtol=0)
    torch.testing.assert_close(network.read(features), layer(features), atol=1e-4, rtol=0)
    network.write(plain := nn.Linear(vit.feature_width, 2), features)
    torch.testing.assert_close(plain(features[:1]), layer(features[:1])[:, :2], atol=1e-4, rtol=0)
    network.group_size = 8
    torch.testing.assert_close(network(images)[8:], network(images[8:]), atol=1e-3, rtol=0)


def test_views_are_rotations_of_crops_within_their_limits():
    images, rng = torch.rand(4, 1, 21, 21) - 0.2, np.random.default_rng(0)
    none = AffineRecipe(crop_area=1, rotation_degrees=0, log_gamma=0)
    torch.testing.assert_close(affine_views(images, *none.draw_affine(rng, 4), 21), images, atol=1e-5, rtol=0)

    maps, gamma = AffineRecipe(crop_area=1, rotation_degrees=30).draw_affine(rng, 4)
    for image, view, turn, power in zip(
        images.abs(), affine_views(images.abs(), maps, gamma, 21), maps, gamma, strict=True
    ):
        expected = rotate(image[0], np.degrees(np.arcsin(float(turn[1, 0]))), reshape=False, order=1) ** float(power)
        np.testing.assert_allclose(view[0, 5:16, 5:16], expected[5:16, 5:16], atol=1e-4)

    maps, gamma = AffineRecipe(rotation_degrees=0).draw_affine(rng, 1000)
    assert 0.7 <= maps[:, :, :2].det().min() < 0.71 and maps.abs().sum(2).max() <= 1 + 1e-6
    assert 0.29 < gamma.log().abs().max() <= 0.3
