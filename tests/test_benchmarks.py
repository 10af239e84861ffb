"""Every benchmark, through its entry point, on inputs so small that its figures mean nothing."""

import re
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import benchmark
import pandas as pd
import pytest
import torch
from PIL import Image

from hma_monai import run_bundle
from hma_monai.classifier.backbones import DEFAULTS
from hma_monai.data.datasets import load_manifest
from hma_monai.networks.attention import VARIANTS

ROOT = Path(__file__).parents[1]
QUICK = {"report": False, "bootstrap_resamples": 20, "folds": 2}
NUMBER = r"\d+\.\d+"
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def run(name, *arguments, **options):
    with redirect_stdout(StringIO()) as printed:
        benchmark.main(name, *map(str, arguments), *(f"--{key}={value}" for key, value in options.items()))
    return printed.getvalue()


def count(pattern, text):
    return len(re.findall(pattern, text, re.MULTILINE))


@pytest.fixture(scope="module")
def fundus_keys(tiny_backbone):
    return {"modality": "fundus", "backbone": tiny_backbone(modality="fundus", attention="softmax"), "folds": 2}


@pytest.fixture(scope="module")
def model(chest_phantoms, tiny_backbone, tmp_path_factory):
    keys = {"dataset_dir": chest_phantoms, "output_dir": tmp_path_factory.mktemp("model"), "labels": "Cardiomegaly"}
    run_bundle("chest_xray_classification", "train", backbone=tiny_backbone(attention="softmax"), **keys, **QUICK)
    return keys["output_dir"]


@pytest.fixture
def tiny_default(tmp_path, monkeypatch):
    """A very small timm model in place of the default chest encoder."""
    import timm

    shape = {"img_size": 32, "patch_size": 16, "embed_dim": 12, "depth": 1, "num_heads": 2}
    network = timm.create_model("vit_tiny_patch16_224", num_classes=0, **shape)
    network.pretrained_cfg["input_size"] = (3, 32, 32)
    timm.models.save_for_hf(network, str(tmp_path / "timm"), model_args=shape, safe_serialization=True)
    monkeypatch.setitem(DEFAULTS, "chest_xray", (str(tmp_path / "timm"), 32, "standard"))
    monkeypatch.setattr(timm.layers.config, "_USE_FUSED_ATTN", timm.layers.config._USE_FUSED_ATTN)  # the peer sets it


def test_the_list_has_every_benchmark_that_the_manual_names():
    listed = set(re.findall(r"^  (\w+) ", run("--help"), re.MULTILINE))
    pages = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    assert set(re.findall(r"scripts/benchmark\.py (\w+)", pages)) <= listed == set(benchmark.BENCHMARKS)
    assert "scripts/benchmark_" not in pages
    with pytest.raises(SystemExit, match="no benchmark 'head'"):
        run("head")


def test_pretraining(monkeypatch):
    monkeypatch.setattr("benchmarks.pretraining.in_own_process", lambda work, start: work())
    monkeypatch.setattr("benchmarks.peer.fastest", _only_fp32)
    printed = run("pretraining", arch="vit_tiny", batch_size=1, rounds=1, device="cpu", prototypes=256, local_views=0)
    rows = re.findall(r"^(?:images/s, [a-z ]+|peak GB) +([\d.]+) +([\d.]+) +[\d.]+$", printed, re.MULTILINE)
    assert len(rows) == 3 and all(float(value) > 0 for row in rows for value in row)


def _only_fp32(measure, device, compile):
    from benchmarks.peer import Setting

    return (setting := Setting(torch.float32, True)), measure(setting)


def test_the_parts_of_a_step():
    assert count(rf"^jpeg +{NUMBER} +{NUMBER}", run("views", "jpeg", rounds=1)) == 1
    printed = run("attention", rounds=1, width=16, depth=1, heads=2, patch_size=32, prototypes=16, head_hidden=16)
    assert count(rf"^\w+ +{NUMBER} +{NUMBER}$", printed) == len(VARIANTS)


@pytest.mark.usefixtures("tiny_default")
@pytest.mark.parametrize(
    ("name", "options"), [("features", {"images": 8}), ("fine_tuning", {"steps": 2}), ("evaluation", {})]
)
def test_throughput(name, options, chest_phantoms_elsewhere):
    assert count(rf"ours .* the peer .* ratio {NUMBER}$", run(name, chest_phantoms_elsewhere, compile=False, **options))


def test_the_probe_and_the_bootstrap_agree_with_scikit_learn():
    assert max(map(float, re.findall(r"differ by (\S+)", run("probe", images=600, width=16, labels=2)))) < 0.02
    assert "with equal values" in run("metrics", images=200, labels=1, patients=80, peer_resamples=3)


def test_commands(monkeypatch):
    """The jobs are run from Python only, as each command would start MONAI anew."""
    monkeypatch.setattr("benchmarks.commands.command_seconds", lambda command: 0.0)
    assert count(rf"^[a-z -]+ 0\.0 +{NUMBER}$", run("commands", images=60)) == 11


def test_inference(model):
    assert count(rf"^8 files: [\d,]+ MB, {NUMBER} CPU seconds", run("inference", model, files=8)) == 1


def test_data(monkeypatch):
    monkeypatch.setattr("benchmarks.data.in_own_process", lambda work: work())
    monkeypatch.setattr("benchmarks.data.CHEXPERT_ROWS", 8)
    monkeypatch.setattr("benchmarks.data.REPEATS", 1)
    monkeypatch.setattr("benchmarks.data.DECODED", [("dcm", 50, 40, "chest_xray", 2), ("jpg", 60, 40, "fundus", 2)])
    assert count(rf"s, CPU {NUMBER} s", run("data")) == 2 + 2 + 2 + 3


def test_dicom(monkeypatch, tmp_path):
    monkeypatch.setattr("benchmarks.dicom.in_own_process", lambda work: work())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # so that it is put back
    assert count(r"found (\d+) of \1 copies, and 0 others", run("dicom", 100)) == 2


def test_labelling(model, chest_phantoms):
    pytest.importorskip("monailabel", reason="needs scripts/install_monai_label.sh")
    assert count(rf": {NUMBER} ms", run("server", model, chest_phantoms, labels=21, repeats=1)) == 5
    assert count(rf": {NUMBER} ms", run("worklist", model, images=40, repeats=1)) == 8


def test_classifiers(fundus_phantoms, fundus_keys, monkeypatch):
    monkeypatch.setattr("hma_monai.classifier.heads.sngp.RANDOM_FEATURES", 128)
    backbone, scores = fundus_keys["backbone"], " / ".join([NUMBER] * 3)
    assert count(scores, run("heads", fundus_phantoms, ood_dir=fundus_phantoms, **fundus_keys)) == 6 * 3
    assert count(scores, run("uncertainty", fundus_phantoms, second_backbone=backbone, passes=2, **fundus_keys)) == 8
    printed = run("encoders", fundus_phantoms, f"{backbone}:32", modality="fundus", seeds=1)
    assert count(rf"(standard|mean_max) +{NUMBER} +{NUMBER}$", printed) == 2


def test_heat_maps(model, chest_phantoms, tmp_path):
    """Regions that cover the whole image cannot be missed."""
    manifest = load_manifest(chest_phantoms)
    images = [*manifest.split("train").images[[0, -1]], manifest.split("test").images[0]]
    boxes = pd.DataFrame({"image": images, "label": "Cardiomegaly", "left": 0, "top": 0, "right": 1, "bottom": 1})
    boxes.to_csv(tmp_path / "boxes.csv", index=False)
    for number, image in enumerate(images):
        Image.open(chest_phantoms / image).save(tmp_path / f"{number}.jpg")
        Image.new("L", (64, 64), 255).save(tmp_path / f"{number}_mask.png")
    for data in ([chest_phantoms, tmp_path / "boxes.csv"], [tmp_path]):
        assert count(r"^mean .*100 \(100 to 100\) +100 \(100 to 100\) .* 1$", run("heat_maps", model, *data)) == 1


def test_copies(chest_phantoms_elsewhere):
    assert count(r"^less contrast +100\.0%", run("copies", chest_phantoms_elsewhere, altered=4)) == 1


def test_labels_spent(fundus_phantoms, fundus_phantoms_elsewhere, fundus_keys, monkeypatch):
    monkeypatch.setattr("benchmarks.active_learning.ROUNDS", [10])
    printed = run("active_learning", fundus_phantoms, elsewhere=fundus_phantoms_elsewhere, seeds=2, **fundus_keys)
    assert count(rf"^(0|10) +{NUMBER} ± {NUMBER}", printed) == 4
    sites = fundus_phantoms, fundus_phantoms_elsewhere
    printed = run("adaptation", *sites, spent=[20], positives=8, draws=1, **fundus_keys)
    assert count(r"(as it is|adapt|new head) +[01]\.\d+ ", printed) == 3


def test_zero_shot(chest_phantoms, tiny_backbone, tiny_encoder, tmp_path):
    method = {"text_encoder": tiny_encoder(), "epochs": 2, "components": 4, "report": False, "bootstrap_resamples": 20}
    run("zero_shot", chest_phantoms, tmp_path, zero_shot_keys=method, backbone=tiny_backbone(), epochs=1, **QUICK)
    assert "Edema" not in pd.read_csv(tmp_path / "seen" / "labels.csv")
    assert "Edema" in set(pd.read_csv(tmp_path / "evaluate" / "metrics.csv")["label"])
