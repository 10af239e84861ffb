import argparse
import json
import re
from zipfile import ZipFile

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import SwiGLUPacked
from timm.models.vision_transformer import VisionTransformer as TimmViT
from timm.models.vision_transformer import checkpoint_filter_fn
from torchvision.transforms.functional import normalize

from hma_monai import InputError, build_backbone, load_backbone
from hma_monai.networks.state_dicts import weights_hash
from hma_monai.networks.weights import WeightsFileSettings, load_for_pretraining

SHAPE = dict(width=24, depth=2, patch_size=4, image_size=16)


@pytest.fixture
def weights():
    return build_backbone(**SHAPE, heads=3).state_dict()


def saved(path, content):
    torch.save(content, path)
    return path


def test_a_bundle_tells_its_heads_variant_and_preprocessing(tiny_backbone):
    folder = tiny_backbone(attention="gumbel_centroids", heads=2, modality="fundus")
    for source in (folder, folder / "models" / "model.pt"):
        backbone = load_backbone(source)
        assert (backbone.network.architecture.heads, backbone.network.architecture.attention) == (2, "gumbel_centroids")
        assert backbone.preprocessing == {"modality": "fundus"}
        assert not backbone.network.training


def test_an_official_checkpoint_gives_its_teacher(tmp_path, weights):
    checkpoint = {
        "student": {f"module.backbone.{name}": tensor + 1 for name, tensor in weights.items()},
        "teacher": {f"backbone.{name}": tensor for name, tensor in weights.items()}
        | {"head.mlp.0.bias": torch.ones(2)},
        "args": argparse.Namespace(arch="vit_tiny"),
    }
    backbone = load_backbone(saved(tmp_path / "checkpoint.pth", checkpoint))
    assert backbone.sha256 == weights_hash(weights) == weights_hash(backbone.network.state_dict())
    assert backbone.network.architecture.heads == 3


def test_a_bare_file_needs_its_heads_stated(tmp_path, weights):
    path = saved(tmp_path / "bare.pth", weights)
    with pytest.raises(InputError, match="--backbone_heads"):
        load_backbone(path)
    assert load_backbone(path, {"heads": 4}).network.architecture.heads == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"norm.bias": None}, "norm.bias is missing"),
        ({"extra": torch.ones(1)}, "extra has no place"),
        ({"norm.bias": torch.ones(5)}, r"norm.bias is \(5,\), not \(24,\)"),
        ({"norm.bias": torch.full((24,), torch.nan)}, "NaN"),
        ({"pos_embed": None}, "not a ViT"),
    ],
)
def test_mismatched_weights_are_refused(tmp_path, weights, change, message):
    changed = {name: tensor for name, tensor in (weights | change).items() if tensor is not None}
    with pytest.raises(InputError, match=message):
        load_backbone(saved(tmp_path / "bare.pth", changed), {"heads": 3})


def test_missing_damaged_and_pickled_files_are_refused(tmp_path):
    (tmp_path / "text.pt").write_text("not weights")
    saved(tmp_path / "object.pt", {"model": argparse.ArgumentParser})
    for name, message in [
        ("absent.pt", "no file or folder"),
        ("text.pt", "damaged"),
        ("object.pt", "more than tensors"),
    ]:
        with pytest.raises(InputError, match=message):
            load_backbone(tmp_path / name)


def test_a_timm_model_with_another_normalisation_gives_the_same_output(tmp_path):
    theirs = TimmViT(img_size=16, patch_size=4, embed_dim=24, depth=2, num_heads=2, num_classes=5).eval()
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": "vit_tiny_patch4_16", "model_args": {"num_heads": 2}}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}})
    )
    images = torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(load_backbone(tmp_path).network(images), theirs.forward_features(images * 2 - 1)[:, 0])


def test_a_start_carries_over_to_another_variant_and_size(tiny_backbone):
    source = load_backbone(folder := tiny_backbone())
    start = load_for_pretraining(folder, {}, image_size=64, variant={"attention": "gumbel_centroids", "centroids": 3})
    assert (start.sha256, start.network.image_size) == (source.sha256, 64)
    assert torch.equal(start.network.blocks[1].attn.qkv.weight, source.network.blocks[1].attn.qkv.weight)
    assert start.network.blocks[1].attn.centroids.shape == (8, 3)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"heads": 2}, r"'backbone_heads' \(2\) contradicts .* which has 4"),
        ({"attention": "gumbel"}, "which has hma"),
        ({"mean": (0.5,)}, "'backbone_mean' .* contradicts"),
        ({"architecture": "resnet18"}, "'backbone_architecture' .* does not apply"),
    ],
)
def test_a_stated_value_that_contradicts_the_source_is_refused(tiny_backbone, stated, message):
    folder = tiny_backbone()
    assert load_backbone(folder, {"heads": 4, "attention": "hma"}).network.architecture.heads == 4
    with pytest.raises(InputError, match=message):
        load_backbone(folder, stated)


def test_the_keys_become_what_is_stated():
    settings = WeightsFileSettings.parse({"backbone_mean": 0.5, "backbone_std": "0.1,0.2,0.3", "backbone_heads": None})
    assert settings.stated_for_file() == {"mean": (0.5,), "std": (0.1, 0.2, 0.3)}
    with pytest.raises(InputError, match="one value, or three"):
        WeightsFileSettings.parse({"backbone_mean": [0.5, 0.5]})


def test_centroids_that_a_file_lacks_are_not_made_up(tmp_path, weights):
    with pytest.raises(InputError, match="centroids is missing"):
        load_backbone(
            saved(tmp_path / "bare.pth", weights), {"heads": 3, "attention": "gumbel_centroids"}, image_size=8
        )


def test_another_size_resamples_positions_as_timm_does(tmp_path, weights):
    ours = load_backbone(saved(tmp_path / "bare.pth", weights), {"heads": 3}, image_size=26).network
    theirs = timm_vit(img_size=26)
    theirs.load_state_dict(checkpoint_filter_fn(weights, theirs))
    assert_same_output(ours, theirs)


def timm_vit(**arguments):
    """Its norms, layer scales and tokens are far from their initial values, so that a misplaced one shows."""
    network = TimmViT(**dict(img_size=16, patch_size=4, embed_dim=24, depth=2, num_heads=3, num_classes=0) | arguments)
    for parameter in network.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return network.eval()


def assert_same_output(ours, theirs, mean=IMAGENET_DEFAULT_MEAN, std=IMAGENET_DEFAULT_STD):
    images = torch.rand(2, 3, ours.image_size, ours.image_size)
    with torch.no_grad():
        expected = theirs.forward_head(theirs.forward_features(normalize(images, mean, std)), pre_logits=True)
        torch.testing.assert_close(ours(images), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("numpy_module", [b"numpy._core.multiarray", b"numpy.core.multiarray"])
def test_a_dino_training_checkpoint_may_hold_numpy_scalars(tmp_path, numpy_module):
    teacher = timm_vit()
    checkpoint = {
        "teacher": {f"module.backbone.{name}": tensor for name, tensor in teacher.state_dict().items()},
        "optimizer": {"param_groups": [{"lr": np.float64(1e-4), "weight_decay": np.float32(0.04)}]},
        "epoch": np.int64(3),
        "args": argparse.Namespace(arch="deit_tiny"),
    }
    with ZipFile(saved(tmp_path / "new.pth", checkpoint)) as new, ZipFile(tmp_path / "checkpoint.pth", "w") as copy:
        for name in new.namelist():
            copy.writestr(name, new.read(name).replace(b"numpy._core.multiarray", numpy_module))
    assert numpy_module in (tmp_path / "checkpoint.pth").read_bytes()
    assert_same_output(load_backbone(tmp_path / "checkpoint.pth").network, teacher)


@pytest.mark.parametrize(("registers", "gated", "is_teacher"), [(0, False, False), (4, True, False), (2, False, True)])
def test_dinov2_files_give_what_timm_makes_of_them(tmp_path, registers, gated, is_teacher):
    shape = dict(embed_dim=384, num_heads=6, init_values=1.0)
    shape |= dict(mlp_layer=SwiGLUPacked, act_layer=torch.nn.SiLU, mlp_ratio=2.66667 * 2) if gated else {}
    released = timm_vit(**shape).state_dict() | {"mask_token": torch.zeros(1, 384)}
    released |= {"register_tokens": torch.randn(1, registers, 384)} if registers else {}
    if gated:
        released = {name.replace("fc1", "w12").replace("fc2", "w3"): tensor for name, tensor in released.items()}
    theirs = timm_vit(**shape, reg_tokens=registers, no_embed_class=bool(registers))
    theirs.load_state_dict(checkpoint_filter_fn(dict(released), theirs))
    chunked = {"backbone." + re.sub(r"^blocks\.(\d)", r"blocks.\1.\1", name): value for name, value in released.items()}
    teacher = {"teacher": chunked | {"dino_head.mlp.0.bias": torch.ones(2), "ibot_head.mlp.0.bias": torch.ones(2)}}
    assert_same_output(load_backbone(saved(tmp_path / "file.pth", teacher if is_teacher else released)).network, theirs)


def test_an_mae_checkpoint_loses_its_decoder(tmp_path):
    encoder = timm_vit(embed_dim=32, num_heads=16)
    decoder = dict.fromkeys(["mask_token", "decoder_pos_embed", "decoder_blocks.0.norm1.bias"], torch.ones(2))
    checkpoint = {"model": encoder.state_dict() | decoder, "args": argparse.Namespace(model="mae_vit_large_patch16")}
    backbone = load_backbone(saved(tmp_path / "RETFound_mae_natureCFP.pth", checkpoint))
    assert_same_output(backbone.network, encoder)
    assert (backbone.pretrained_on, backbone.origin) == (("eyepacs",), None)


@pytest.mark.parametrize("pool", ["avg", "token"])
def test_a_fine_tuned_vit_pools_as_it_did_with_the_stated_normalisation(tmp_path, pool):
    theirs = timm_vit(global_pool=pool, num_classes=5)
    path = saved(tmp_path / "best.pth", {"model": theirs.state_dict()})
    assert_same_output(load_backbone(path, {"heads": 3, "mean": (0.4,), "std": (0.3,)}).network, theirs, 0.4, 0.3)


def test_retfound_green_is_a_bare_state_dict_of_a_named_architecture(tmp_path):
    name = "vit_small_patch14_reg4_dinov2"
    theirs = timm.create_model(name, img_size=392, num_classes=0, init_values=0.5).eval()
    path = saved(tmp_path / "retfoundgreen_statedict.pth", theirs.state_dict())
    with pytest.raises(InputError, match="--backbone_mean and --backbone_std"):
        load_backbone(path, {"architecture": name})
    backbone = load_backbone(path, {"architecture": name, "mean": (0.5,), "std": (0.5,)}, pooling="mean_max")
    assert (backbone.network.image_size, backbone.pretrained_on) == (392, ("airogs", "ddr", "odir"))
    image, theirs.global_pool = torch.rand(1, 3, 392, 392), "avg"  # as its authors pool it
    with torch.no_grad():
        last_mean = backbone.network.features(image)[:, -768:-384]
        torch.testing.assert_close(last_mean, theirs(image * 2 - 1), atol=1e-4, rtol=1e-4)


def test_a_named_convnet_may_take_grey_images_and_must_fit(tmp_path):
    theirs = timm.create_model("test_resnet", in_chans=1, num_classes=3).eval()
    path, pixels = saved(tmp_path / "grey.pth", theirs.state_dict()), {"mean": (0.5,), "std": (0.25,)}
    ours, grey = load_backbone(path, {"architecture": "test_resnet"} | pixels).network, torch.rand(2, 1, 64, 64)
    expected = theirs.forward_head(theirs.forward_features((grey - 0.5) / 0.25), pre_logits=True)
    for images in (grey, grey.expand(-1, 3, -1, -1)):
        torch.testing.assert_close(ours(images), expected)
    for name, message in [("test_efficientnet", "do not fit"), ("test_resent", "Did you mean 'test_resnet'")]:
        with pytest.raises(InputError, match=message):
            load_backbone(path, {"architecture": name} | pixels)


def test_a_named_vit_with_other_patches_is_refused_not_resampled(tmp_path):
    path = saved(tmp_path / "bare.pth", timm.create_model("test_vit", patch_size=8, img_size=32).state_dict())
    with pytest.raises(InputError, match=r"patch_embed\.proj\.weight is"):
        load_backbone(path, {"architecture": "test_vit.r160_in1k"})


def test_a_git_lfs_pointer_is_called_that(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit"}))
    for source in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(InputError, match="Git LFS pointer"):
            load_backbone(source)


def test_our_checkpoint_may_hold_a_library_encoder_with_a_head_of_its_own(tmp_path):
    network = build_backbone(library="timm", name="test_convnext", image_size=32, mean=[0.5] * 3, std=[0.5] * 3)
    teacher = {f"backbone.{name}": tensor for name, tensor in network.state_dict().items()}
    content = {"teacher": teacher | {"head.prototypes": torch.ones(2)}, "architecture": network.definition()}
    backbone = load_backbone(saved(tmp_path / "checkpoint.pt", content | {"origin": "a/b@1", "pretrained_on": ["nih"]}))
    assert weights_hash(backbone.network.state_dict()) == weights_hash(network.state_dict()) == backbone.sha256
    assert (backbone.origin, backbone.pretrained_on) == ("a/b@1", ("nih",))
