import inspect
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path
from shutil import copytree
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
import torch
from monai import bundle as monai_bundle
from packaging.requirements import Requirement

from hma_monai import InputError, load_backbone, load_model, run_bundle
from hma_monai.core import in_use
from hma_monai.core.errors import _show
from hma_monai.core.files import read_json, write_json
from hma_monai.core.stored import BUNDLE_FILES, read_description
from hma_monai.export.packing import pack
from hma_monai.export.sources import _providers
from hma_monai.zero_shot.model import load_zero_shot

ROOT = Path(__file__).parents[2]
KINDS = ["trained", "pretrained", "zero_shot"]
CONFIGS = {"config_file": "configs/inference.json", "meta_file": "configs/metadata.json"}


def packed(source, folder):
    pack(source, folder)
    return folder


@pytest.fixture(scope="session")
def pretrained(private_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private-pretraining")
    run_bundle("hma_dino_pretraining", ["train", "smoke"], dataset_dir=private_data, output_dir=folder, max_steps=2)
    return folder


@pytest.fixture(scope="session")
def hardest(train, tiny_backbone):
    """Everything that is awkward to export, in one model."""
    members = [tiny_backbone(attention="gumbel_centroids", depth=1), tiny_backbone(attention="sinkhorn", depth=1)]
    return train(backbone=[str(member) for member in members], head="sngp_heteroscedastic", passes=2)


@pytest.fixture(scope="session")
def zero_shot(train, chest_phantoms, tiny_encoder):
    return train(
        "chest_xray_zero_shot", dataset_dir=chest_phantoms, text_encoder=tiny_encoder(), epochs=2, components=8
    )


@pytest.fixture
def inside(monkeypatch):
    """Go into a bundle, as `python -m monai.bundle` would be run there, and forget its `scripts` afterwards."""

    def enter(folder):
        monkeypatch.chdir(folder)
        monkeypatch.syspath_prepend(folder)
        return folder

    yield enter
    for name in [name for name in sys.modules if name.partition(".")[0] == "scripts"]:
        del sys.modules[name]


def package_of(folder):
    return read_json(folder / "configs/inference.json")["evaluator"]["_target_"].rpartition(".")[0]


def network_of(folder):
    kind = read_description(folder)["kind"]
    if kind == "backbone":
        return load_backbone(folder).network
    return (load_zero_shot if kind == "zero_shot" else load_model)(folder).classifier


def assert_same_outputs(exported, network):
    torch.manual_seed(0)
    for batch in (1, 3):
        images = torch.rand(batch, 1, *network.example_input().shape[2:])
        with torch.no_grad():
            torch.testing.assert_close(torch.as_tensor(exported(images)), network(images), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("run", KINDS)
def test_no_byte_of_a_packed_bundle_is_private(run, request, private_data, contents, tmp_path):
    source = copytree(request.getfixturevalue(run), tmp_path / "private-copy")
    config = read_json(source / "configs/inference.json")
    write_json(source / "configs/inference.json", config | {"dataset_dir": str(private_data)})
    (source / "docs/notes.txt").write_text("mrn-xk0001 was odd")
    images = pd.read_csv(source / "splits.csv")["image"]

    pack(source, tmp_path / "shared.zip")
    with ZipFile(tmp_path / "shared.zip") as archive:
        files = {name.removeprefix("shared/"): archive.read(name) for name in archive.namelist()}
    assert {name for name in files if not re.fullmatch(r"scripts/.*\.py", name)} == {*BUNDLE_FILES, "large_files.yml"}
    private = [*images[:9], "scan-zq", "mrn-xk", "st-secret", "private-", f"{tmp_path.parent}/", f"{ROOT}/"]
    for name, content in files.items():
        assert not [word for word in private if word.encode() in content], name
    assert files == contents(packed(source, tmp_path / "folder"))


@pytest.mark.parametrize("run", KINDS)
@pytest.mark.parametrize("shared", [False, True], ids=["output_dir", "packed"])
def test_the_zoos_checks_and_torchscript(run, shared, request, inside, tmp_path):
    source = request.getfixturevalue(run)
    folder = inside(packed(source, tmp_path / "bundle") if shared else copytree(source, tmp_path / "bundle"))
    monai_bundle.verify_net_in_out("network_def", **CONFIGS, device="cpu")
    workflow = monai_bundle.create_workflow(**CONFIGS, workflow_type="inference", logging_file=False)
    assert workflow.check_properties() == []
    assert type(workflow.network_def).__module__.startswith("scripts." if shared else "hma_monai.")
    monai_bundle.ckpt_export(**CONFIGS)
    assert_same_outputs(torch.jit.load(folder / "models/model.ts"), network_of(source))


@pytest.mark.parametrize("run", KINDS)
def test_metadata_fits_the_zoos_schema(run, request, real_data, tmp_path):
    source = request.getfixturevalue(run)
    for folder in (source, packed(source, tmp_path / "bundle")):
        monai_bundle.verify_metadata(f"{folder}/configs/metadata.json", f"{real_data}/meta_schema_20240725.json")


@pytest.mark.parametrize("run", ["hardest", "pretrained"])
def test_the_documented_exports_give_the_same_outputs(run, request, inside, tmp_path):
    import fire
    import onnxruntime

    source = request.getfixturevalue(run)
    network, folder = network_of(source), inside(packed(source, tmp_path / "bundle"))
    size = str(network.example_input().shape[2])
    page = (ROOT / "docs/sharing.md").read_text().replace("\\\n", "").replace("224", size)
    commands = re.findall(r"^python -m monai\.bundle ((?:verify_net|ckpt|onnx).*)", page, re.MULTILINE)
    assert len(commands) == 3
    for command in commands:
        fire.Fire(monai_bundle, shlex.split(command))
    assert_same_outputs(torch.jit.load(folder / "models/model.ts"), network)
    runtime = onnxruntime.InferenceSession(folder / "models/model.onnx")
    assert_same_outputs(lambda images: runtime.run(None, {"image": images.numpy()})[0], network)


def test_download_and_load(trained, inside, tmp_path):
    pack(trained, tmp_path / "chest.zip", url="https://example.org/model.pt")
    monai_bundle.download(name="chest", url=(tmp_path / "chest.zip").as_uri(), bundle_dir=tmp_path / "zoo")
    folder = inside(tmp_path / "zoo/chest")
    loaded = monai_bundle.load("chest", bundle_dir=folder.parent, workflow_type="inference", device="cpu")
    assert_same_outputs(loaded, network_of(trained))

    # As in the zoo's repository, which holds no weights. A local copy stands in for the hosted one.
    hosted = (folder / "models/model.pt").rename(tmp_path / "hosted.pt")
    listed = folder / "large_files.yml"
    listed.write_text(listed.read_text().replace("https://example.org/model.pt", hosted.as_uri()))
    monai_bundle.download_large_files(str(folder))
    assert_same_outputs(network_of(folder), network_of(trained))


def test_one_process_loads_several_bundles_each_with_its_own_code(trained, pretrained, inside, tmp_path):
    for name, source in (("first", trained), ("second", pretrained)):
        folder = inside(packed(source, tmp_path / name))
        loaded = monai_bundle.load(name, bundle_dir=tmp_path, workflow_type="inference", device="cpu")
        assert Path(inspect.getfile(type(loaded))).is_relative_to(folder)
        assert_same_outputs(loaded, network_of(source))
    assert sys.modules["scripts"].load_model(tmp_path / "first").labels == load_model(trained).labels


def test_a_packed_backbone_loads_strictly_into_timm(pretrained, tmp_path):
    from timm.models import VisionTransformer

    folder, ours = packed(pretrained, tmp_path / "bundle"), network_of(pretrained)
    shape = ours.architecture
    sizes = {"embed_dim": shape.width, "depth": shape.depth, "num_heads": shape.heads}
    theirs = VisionTransformer(shape.image_size, shape.patch_size, num_classes=0, **sizes)
    theirs.load_state_dict(torch.load(folder / "models/model.pt"), strict=True)
    assert_same_outputs(lambda images: theirs.eval()((images - ours.patch_embed.mean) / ours.patch_embed.std), ours)


def listed_packages(bundle):
    return {"monai", "torch", "numpy", *read_json(bundle / "configs/metadata.json")["required_packages_version"]}


def link_packages(names, site):
    """Install `names` and what they require into `site`, as links to this environment's copies."""
    for package in map(distribution, names):
        entries = {file.parts[0] for file in package.files} - {"..", "__pycache__"}
        if missing := [entry for entry in entries if not (site / entry).exists()]:
            for entry in missing:
                (site / entry).symlink_to(package.locate_file(entry))
            needs = map(Requirement, package.requires or [])
            link_packages([need.name for need in needs if not need.marker or need.marker.evaluate()], site)


def run_without_hma_monai(bundle, images, scratch):
    """Run a packed bundle in a new environment that has only what its metadata lists. Returns its predictions."""
    venv.create(scratch / "env", symlinks=True)
    link_packages(listed_packages(bundle), Path(sysconfig.get_path("purelib", vars={"base": scratch / "env"})))
    python, environment = scratch / "env/bin/python", {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    absent = subprocess.run([python, "-c", "import hma_monai"], cwd=scratch, env=environment, capture_output=True)
    assert b"No module named 'hma_monai'" in absent.stderr
    # From outside the bundle, beside a `scripts` folder that is not its own.
    (scratch / "scripts").mkdir()
    command = [python, "-m", "monai.bundle", "run", "--config_file", bundle / "configs/inference.json"]
    keys = ["--dataset_dir", images, "--output_dir", scratch / "out", "--cache_dir", scratch / "cache"]
    subprocess.run([*command, *keys], cwd=scratch, env=environment, check=True)
    return pd.read_csv(scratch / "out/predictions.csv").set_index(["image", "label"])


def test_a_fundus_classifier_scores_idrid_as_before_without_hma_monai(
    real_data, train, tiny_backbone, bundle_predictions, tmp_path
):
    backbone = tiny_backbone(modality="fundus")
    run = train("fundus_dr_classification", dataset_dir=real_data / "deepdrid", backbone=backbone)
    pack(run, tmp_path / "fundus.zip")
    ZipFile(tmp_path / "fundus.zip").extractall(tmp_path)
    before = bundle_predictions(run, real_data / "idrid")
    after = run_without_hma_monai(tmp_path / "fundus", real_data / "idrid", tmp_path)
    assert len(after) == 403 and before["probability"].std() > 0.01
    np.testing.assert_allclose(after["probability"], before["probability"], atol=1e-6)


@pytest.mark.parametrize("run", ["trained", "zero_shot"])
def test_a_packed_model_predicts_with_its_own_code(run, request, make_studies, bundle_predictions, inside, tmp_path):
    trained, (studies, _) = request.getfixturevalue(run), make_studies()
    after = bundle_predictions(inside(packed(trained, tmp_path / "chest")), studies)
    pd.testing.assert_frame_equal(after, bundle_predictions(trained, studies))
    assert f"{package_of(tmp_path / 'chest')}.data.images.dicom" in sys.modules


def test_a_packed_backbone_embeds_with_its_own_code(pretrained, private_data, inside, tmp_path):
    def embeddings(bundle, output):
        run_bundle(bundle, "inference", dataset_dir=private_data, output_dir=output, attention_images=1)
        return np.load(output / "embeddings.npz")["embeddings"]

    folder = inside(packed(pretrained, tmp_path / "bundle"))
    np.testing.assert_array_equal(embeddings(folder, tmp_path / "after"), embeddings(pretrained, tmp_path / "before"))
    assert f"{package_of(folder)}.workflows.embed" in sys.modules


@pytest.mark.parametrize("run", KINDS)
def test_the_metadata_lists_all_that_the_code_imports(run, request, tmp_path):
    folder = packed(request.getfixturevalue(run), tmp_path / "bundle")
    listed = listed_packages(folder)
    code = "\n".join(file.read_text() for file in folder.rglob("*.py") if file.parent.name != "dicom")
    imported = set(re.findall(r"^ *(?:import (\w+)|from (\w+)\S* import )", code, re.MULTILINE))
    providers = _providers()
    needed = {providers[a or b][0] for a, b in imported if (a or b) not in sys.stdlib_module_names}
    assert needed - listed == {
        "timm",
        "transformers",
        "scikit-image",
        "openpyxl",
        "Jinja2",
    }  # for other models and uses
    assert {"fire", "pydicom", "imagecodecs", "pylibjpeg-openjpeg"} <= listed
    assert listed.isdisjoint(
        {"hma-monai", "hma_monai", "tensorboard", "timm", "monailabel", "transformers", "highdicom"}
    )


def test_a_classifier_carries_nothing_for_training_and_parses_as_the_zoos_python(trained, tmp_path):
    folder = packed(trained, tmp_path / "bundle")
    assert listed_packages(folder) == {
        *("monai", "torch", "numpy", "fire", "pytorch-ignite", "pandas", "scipy", "pydantic", "filelock", "tqdm"),
        *("pillow", "imagecodecs", "nibabel", "pydicom", "pylibjpeg", "pylibjpeg-openjpeg", "charset-normalizer"),
    }
    files = list(folder.rglob("*.py"))
    assert {"hub", "backbones", "leakage", "learner", "trainer", "scores", "page"}.isdisjoint(f.stem for f in files)
    check = ["check", "--isolated", "--no-cache", "--target-version", "py310", "--select", "E9", folder]
    subprocess.run([sys.executable, "-m", "ruff", *check], check=True)


def test_a_workbook_is_not_passed_over_for_want_of_openpyxl(trained, make_studies, monkeypatch, tmp_path, capsys):
    studies, _ = make_studies()
    pd.DataFrame({"image": ["1.png"], "patient": ["a"]}).to_excel(studies / "patients.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    monkeypatch.delitem(sys.modules, "hma_monai.data.tables.workbooks", raising=False)
    with pytest.raises(RuntimeError) as raised:
        run_bundle(trained, "inference", dataset_dir=studies, output_dir=tmp_path / "out")
    _show(raised.type, raised.value, raised.tb)
    assert capsys.readouterr().err.endswith("error: This needs the module openpyxl, which is not installed.\n")


def test_a_packed_bundle_refuses_bad_input_with_our_error(trained, inside, tmp_path):
    with pytest.raises(InputError, match="Did you mean 'heat_maps'"):
        run_bundle(inside(packed(trained, tmp_path / "bundle")), "inference", heat_map=True)


def test_a_packed_bundle_packs_to_the_same(trained, contents, tmp_path):
    once = packed(trained, tmp_path / "once")
    assert contents(packed(once, tmp_path / "twice")) == contents(once)


def test_pack_clears_what_a_killed_pack_left_and_nothing_else(trained, tmp_path):
    killed, running, mine = (tmp_path / f".packing-{name}" for name in ("killed", "running", "list"))
    in_use.use(killed).close()
    copytree(trained, killed / "bundle")
    mine.mkdir()
    with in_use.use(running):
        pack(trained, tmp_path / "new.zip")
    assert set(tmp_path.iterdir()) == {running, mine, tmp_path / "new.zip"}


def test_pack_refuses_and_leaves_nothing_behind(trained, tmp_path):
    (tmp_path / "taken.zip").write_text("precious")
    broken, newer = copytree(trained, tmp_path / "broken"), copytree(trained, tmp_path / "newer")
    (broken / "models/model.pt").unlink()
    config = (newer / "configs/inference.json").read_text()
    (newer / "configs/inference.json").write_text(config.replace("hma_monai.Predictor", "hma_monai.Oracle"))
    before = set(tmp_path.iterdir())
    for source, target, keys, message in (
        (trained, "taken.zip", {}, "never overwritten"),
        (trained, "broken", {}, "never overwritten"),
        (tmp_path, "new.zip", {}, "holds no trained model"),
        (broken, "new.zip", {}, "lacks models/model.pt"),
        (newer, "new.zip", {}, "Oracle, which this release lacks"),
        (trained, "new.zip", {"url": "/home/me/model.pt"}, "'url' cannot be"),
    ):
        with pytest.raises(InputError, match=message):
            pack(source, tmp_path / target, **keys)
    assert set(tmp_path.iterdir()) == before
    assert (tmp_path / "taken.zip").read_text() == "precious"
