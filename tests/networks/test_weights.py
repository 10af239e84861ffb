import argparse
import json

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file
from timm.models.vision_transformer import VisionTransformer as TimmViT

from hma_monai import InputError, build_backbone, load_backbone
from hma_monai.networks.weights import start_from, weights_hash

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
        ({"reg_token": torch.ones(1)}, "reg_token has no place"),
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


def test_a_mistyped_local_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    asked = []

    def refuse(name, file):
        asked.append(name)
        raise OSError("no such model")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(InputError, match="no file or folder runs/typo"):
        load_backbone("runs/typo")
    with pytest.raises(InputError, match="could not be fetched"):
        load_backbone("someone/model")
    assert set(asked) == {"someone/model"}


def test_a_timm_model_with_another_normalisation_gives_the_same_output(tmp_path):
    theirs = TimmViT(img_size=16, patch_size=4, embed_dim=24, depth=2, num_heads=2, num_classes=5).eval()
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": "vit_tiny_patch4_16", "model_args": {"num_heads": 2}}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}})
    )
    images = torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(load_backbone(tmp_path).network(images), theirs.forward_features(images * 2 - 1)[:, 0])


def test_a_start_carries_over_to_another_variant_and_size_but_not_another_head_count(tiny_backbone):
    folder, shape = tiny_backbone(), dict(width=32, depth=2, patch_size=8)
    network = build_backbone(**shape, heads=4, image_size=64, attention="gumbel_centroids")
    source = load_backbone(folder)
    assert start_from(network, folder) == source.sha256
    assert torch.equal(network.blocks[1].attn.qkv.weight, source.network.blocks[1].attn.qkv.weight)
    with pytest.raises(InputError, match="its heads is 4, but 'heads' here is 2"):
        start_from(build_backbone(**shape, heads=2, image_size=32), folder)
