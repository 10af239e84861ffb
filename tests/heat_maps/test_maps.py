"""Maps for every kind of encoder, head and label."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from hma_monai import InputError, build_backbone, draw_heat_map, load_model, load_zero_shot
from hma_monai.classifier.attribution import UNCALLED, Attribution
from hma_monai.classifier.heat_maps import HeatMapper
from hma_monai.classifier.kinds import LabelKinds, Nominal, Ordinal
from hma_monai.classifier.passes import SampledEncoder
from hma_monai.networks.attention import VARIANTS
from hma_monai.networks.taps import Taps, frozen_twin

STORED = Path(__file__).parents[1] / "stored"
VIT = dict(width=16, depth=3, heads=2, patch_size=4, image_size=32)
TIMM = dict(library="timm", mean=[0.5], std=[0.25], image_size=32)
TRANSFORMERS = TIMM | dict(library="transformers", mean=[0.5] * 3, std=[0.25] * 3)
SMALL = dict(embed_dim=16, depth=2, num_heads=2, patch_size=4)


def encoder(passes=0, **definition):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if "module" in definition:
            definition = definition | {"module": definition["module"](), "image_size": 32}
        return SampledEncoder(build_backbone(**definition), passes).eval()


def convolutions(*after):
    relu = nn.ReLU(inplace=True)  # shared and in place, as in torchvision
    return nn.Sequential(nn.Conv2d(1, 8, 2, 2), relu, nn.Conv2d(8, 8, 2, 2), relu, *after)


class OwnVit(nn.Module):
    """Only its first token is read, and its attention weights look like a map."""

    def __init__(self):
        super().__init__()
        self.patches, self.norm, self.softmax = nn.Conv2d(1, 16, 4, 4), nn.LayerNorm(16), nn.Softmax(-1)
        self.last = nn.Linear(16, 16)

    def forward(self, images):
        tokens = self.norm(nn.functional.pad(self.patches(images).flatten(2).mT, (0, 0, 1, 0)))[:, None]
        return self.last((self.softmax(0.1 * tokens @ tokens.mT) @ tokens)[:, 0])[:, 0]


ENCODERS = {name: VIT | {"attention": name, "passes": 2} for name in VARIANTS} | {
    # In an untrained network, colder noise would decide where it looks.
    **{name: VIT | dict(attention=name, passes=2, gumbel_temperature=9) for name in ("gumbel", "gumbel_centroids")},
    "deep": VIT | {"depth": 6},
    "mean_max": VIT | {"pooling": "mean_max"},
    "timm ViT": TIMM | dict(name="vit_small_patch14_reg4_dinov2", model_args=SMALL, pooling="mean_max"),
    "timm ConvNet": TIMM | dict(name="resnet10t", model_args=dict(channels=[8] * 4, output_stride=8)),
    "timm Swin": TIMM
    | dict(
        name="swin_tiny_patch4_window7_224", model_args=dict(embed_dim=16, depths=[1], num_heads=[2], window_size=4)
    ),
    "transformers ViT": TRANSFORMERS
    | dict(config=dict(model_type="vit", hidden_size=16, num_hidden_layers=2, num_attention_heads=2, patch_size=4)),
    "transformers ResNet": TRANSFORMERS
    | dict(config=dict(model_type="resnet", embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic")),
    "own map": dict(module=convolutions, pooling="mean_max"),
    "own vector": dict(module=lambda: convolutions(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 8))),
    "own ViT": dict(module=OwnVit),
}


def peak(heat_map):
    return np.array(np.unravel_index(heat_map.argmax(), heat_map.shape))


def assert_finds_the_spot(model, spotted, label="spot"):
    for place in ((16, 72), (48, 24)):
        (heat_map,) = model.heat_maps(spotted(*place), [label], faded=False)
        assert (heat_map.shape, heat_map.dtype, heat_map.max()) == ((64, 96), np.float32, 1) and heat_map.min() >= 0
        assert (abs(peak(heat_map) - place) <= (8, 12)).all()


@pytest.fixture(scope="module")
def model(fitted):
    return fitted(encoder(**VIT))


@pytest.mark.parametrize("name", ENCODERS)
def test_the_peak_lies_on_the_finding_with_any_encoder(name, fitted, spotted):
    if "transformers" in name:
        pytest.importorskip("transformers")
    assert_finds_the_spot(fitted(encoder(**ENCODERS[name])), spotted)


@pytest.mark.parametrize("head", ["sgd", "knn", "sngp", "heteroscedastic"])
def test_and_with_any_head(head, fitted, spotted, monkeypatch):
    monkeypatch.setattr("hma_monai.classifier.heads.sngp.RANDOM_FEATURES", 512)
    keys = {"learning_rate": 0.1} if head == "sgd" else {}
    assert_finds_the_spot(fitted(encoder(**VIT), head=head, **keys), spotted)


@pytest.mark.parametrize("ensemble", ["probabilities", "features"])
def test_an_ensemble_of_two_sizes_has_one_map(ensemble, fitted, spotted):
    assert_finds_the_spot(fitted(encoder(**VIT), encoder(**VIT | {"image_size": 24}), ensemble=ensemble), spotted)


def test_a_network_without_a_map_is_explained_at_its_pixels(fitted, spotted):
    class Brightness(nn.Module):
        def forward(self, images):
            return images.flatten(1).square().mean(1, keepdim=True).expand(-1, 2)

    assert_finds_the_spot(fitted(encoder(module=Brightness)), spotted)


def test_a_network_without_gradients_is_refused(fitted, spotted):
    class Detached(nn.Conv2d):
        def forward(self, images):
            return super().forward(images).detach()

    with pytest.raises(InputError, match="needs gradients"):
        fitted(encoder(module=lambda: Detached(1, 4, 4, 4))).heat_maps(spotted())


def test_under_mean_pooling_and_a_linear_head_it_is_a_weighted_class_activation_map(fitted):
    from scipy.ndimage import gaussian_filter

    model = fitted(encoder(module=lambda: nn.Conv2d(1, 6, 1)))
    image, network = torch.rand(1, 32, 32, generator=torch.Generator().manual_seed(1)), model.classifier.encoders[0]
    weights = model.classifier.readout.heads[0].linear.weight[0]
    parts = (weights[:, None, None] * network.network.patch_tokens(image[None])[0]).detach().numpy()
    parts -= parts.mean((1, 2), keepdims=True)
    loss, length = (gaussian_filter(each, 1.25, mode="constant") for each in (parts.sum(0), np.sqrt((parts**2).sum(0))))
    expected, found = loss.clip(0) * length**2, Attribution(model.classifier)(image, [0])[0][0].numpy()
    np.testing.assert_allclose(found / found.max(), expected / expected.max(), atol=2e-3)


def test_pixels_beyond_the_last_patch_get_nothing():
    taps = Taps(frozen_twin(encoder(**VIT | {"image_size": 35}).network), torch.device("cpu"))
    cells = torch.zeros(8, 8)
    cells[2, 5] = 1
    smoothed = taps.smoothed(cells, 35)
    assert not smoothed[32:].any() and not smoothed[:, 32:].any()
    torch.testing.assert_close(smoothed[9, 21], smoothed[10, 22])  # that patch's centre is their common corner


def test_maps_change_when_the_head_is_randomised(model, spotted):
    path, other = spotted(), replace(model, classifier=deepcopy(model.classifier))
    own, changes = model.heat_maps(path, faded=False)[0], []
    for seed in range(8):
        other.classifier.readout.heads[0].linear.weight.normal_(0, 0.1, generator=torch.Generator().manual_seed(seed))
        changes.append(abs(own - other.heat_maps(path, faded=False)[0]).max())
    assert min(changes) > 0.02 and max(changes) > 0.9  # half of all heads take the spot for evidence too


def test_only_a_call_reaches_one_and_an_abstention_shows_nothing(model, spotted):
    model = replace(model, classifier=deepcopy(model.classifier))
    model.classifier.readout.calibration.threshold.zero_()
    assert model.heat_maps(spotted())[0].max() == 1
    clear = spotted(0)
    row = model.predict(clear).iloc[0]
    assert row["positive"] == 0
    assert model.heat_maps(clear)[0].max() == pytest.approx(UNCALLED * row["probability"] / row["threshold"], rel=1e-3)
    model.classifier.readout.novelty.limit.fill_(1e-6)
    assert not model.heat_maps(spotted()).any()


def test_a_grade_shows_the_evidence_for_it_or_worse(fitted, spotted):
    grades = torch.tensor([2, 0, 1, 0] * 12)
    kinds, labels = LabelKinds((Ordinal(3, 1),)), ("grade=0", "grade=1", "grade=2", "referable")
    model = fitted(encoder(**VIT), kinds=kinds, targets=(grades[:, None] > torch.arange(2)).float(), labels=labels)
    assert_finds_the_spot(model, spotted, "grade=1")
    assert model.heat_maps(spotted())[1].max() == 1
    maps = model.heat_maps(spotted(), faded=False)
    assert not maps[0].any() and HeatMapper(model).labels == list(labels[1:])
    np.testing.assert_allclose(maps[1], maps[3], atol=1e-3)


def test_each_class_has_its_own_map(fitted, spotted):
    classes = torch.eye(3)[[0, 1, 0, 2] * 12]
    model = fitted(encoder(**VIT), kinds=LabelKinds((Nominal(3),)), targets=classes, labels=("a=0", "a=1", "a=2"))
    assert_finds_the_spot(model, spotted, "a=0")
    assert (model.heat_maps(spotted()).max((1, 2)) > UNCALLED).tolist() == [True, False, False]


def test_a_label_that_was_not_learned_has_no_map(fitted, spotted):
    model = fitted(encoder(**VIT), targets=torch.tensor([[1.0, 0], [0, 0]] * 24))
    assert model.heat_maps(spotted(), faded=False).any((1, 2)).tolist() == [True, False]


@pytest.mark.parametrize("bundle", ["v1/classifier", "v2/classifier", "v1/zero_shot", "v2/zero_shot"])
def test_stored_bundles_give_maps(bundle, spotted):
    model = (load_zero_shot if "zero" in bundle else load_model)(STORED / bundle)
    maps = model.heat_maps(spotted(), faded=False)
    assert maps.shape == (len(model.labels), 64, 96) and np.isfinite(maps).all() and maps.max() == 1


def test_the_model_is_left_as_it_was_in_any_mode_of_autograd(model, spotted):
    path = spotted()
    before, expected = model.predict(path), model.heat_maps(path)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            np.testing.assert_array_equal(model.heat_maps(path), expected)
    assert model.predict(path).equals(before)
    assert all(weight.grad is None and weight.requires_grad for weight in model.classifier.encoders.parameters())
    assert not any(module._forward_pre_hooks for module in model.classifier.modules())


def test_bf16_gives_nearly_the_same_map(model, spotted):
    rounded = replace(model, classifier=deepcopy(model.classifier))
    rounded.classifier.encoders[0].precision, rounded.classifier.encoders[0].is_precision_forced = "bf16", True
    assert 0 < abs(rounded.heat_maps(spotted())[0] - model.heat_maps(spotted())[0]).max() < 0.05


def test_bad_arguments_are_named(model, spotted, tmp_path):
    with pytest.raises(InputError, match=r"no label 'spots'.*spot"):
        model.heat_maps(spotted(), ["spots"])
    with pytest.raises(InputError, match="height and a width"):
        model.heat_maps(spotted(), shape=(0, 4))
    with pytest.raises(InputError, match="Cannot read"):
        model.heat_maps(tmp_path / "absent.png")
    with pytest.raises(InputError, match="one label's"):
        draw_heat_map(spotted(), model.heat_maps(spotted()))


def test_drawing_leaves_the_picture_clear_where_the_map_is_faint():
    drawn = np.asarray(draw_heat_map(Image.new("L", (3, 1), 100), np.array([[0, 0.19, 1]])))[0]
    np.testing.assert_allclose(drawn, [[100] * 3, [100] * 3, [185, 185, 45]], atol=1)  # 55% of yellow
