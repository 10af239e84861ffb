"""Changing any id of any shipped config changes what the run computes, or is refused."""

import itertools
import json
import shutil

import pytest
from pydicom.data import get_testdata_file

from hma_monai import InputError
from hma_monai.core.bundles import BUNDLES

PRETRAINING, ZERO_SHOT = "hma_dino_pretraining", "chest_xray_zero_shot"
CONFIGS = [path for path in sorted(BUNDLES.glob("*/configs/*.json")) if path.stem != "metadata"]
STANDARD = [
    {"_target_": "hma_monai.ReadImaged", "keys": "image"},
    {"_target_": "hma_monai.Preprocessd", "keys": "image"},
]
FLIP = {"_target_": "Flipd", "keys": "image", "spatial_axis": 0}
WITNESS = [{"_target_": "own.Witness", "folder": "@output_dir"}]
SMALL_NET = {"_target_": "torch.nn.Conv2d", "in_channels": 3, "out_channels": 8, "kernel_size": 3}
FINE_TUNE = {"head": "fine_tune", "epochs": 2, "learning_rate": 0.01, "folds": 2, "labels": None}
FINE_TUNING_IDS = ("train#preprocessing", "train#inferer", "epochs")


class Refused:
    def __init__(self, value, message):
        self.value, self.message = value, message


def function(name):
    return {"_target_": f"own.{name}", "_mode_": "callable"}


def compose(*transforms):
    return {"_target_": "Compose", "transforms": list(transforms)}


# What each id is changed to. Those that need files are in `changes`.
VALUES = {
    "device": Refused("cuda:99", "no cuda:99"),
    "distributed": Refused(True, "torchrun"),
    "dicom_results": Refused(True, "is DICOM"),
    "heat_maps": True,
    "seed": 1,
    "preprocessing": compose(*STANDARD, FLIP),
    "postprocessing": compose({"_target_": "own.Invertd", "keys": "pred"}),
    "inferer": {"_target_": "own.MirrorInferer"},
    "handlers": WITNESS,
    "train#handlers": WITNESS,
    "train#preprocessing": compose({"_target_": "RandGaussianNoised", "keys": "image", "prob": 1, "std": 0.3}),
    "train#inferer": {"_target_": "own.MirrorInferer"},
    "train#dataset": function("fewer_labelled"),
    "dataset": function("every_other_image"),
    "network_def": SMALL_NET,
    "image_size": 24, "pooling": "mean_max", "head": "sgd", "folds": 3, "calibrate": False, "sensitivity": 0.5,
    "coverage": 0.5, "epochs": 3, "label_fractions": [0.5], "attention_images": 2, "unit": "patient",
    "cross_validate": 2,
    # zero-shot
    "unseen_labels": ["Pleural Effusion"], "synthesis": "wgan", "ablation": True, "rotate": True,
    "descriptions": {"Edema": "water in the lungs"}, "spec_weight": 9, "agn_weight": 9, "agn_spec_weight": 9,
    "dict_text_weight": 9, "dict_spe_weight": 9, "synthesis_weight": 9, "shipped_descriptions": False,
    "probe_share": 0,
    # pretraining
    "patch_size": 4, "attention": "gumbel", "masked_heads": 2, "mask_probability": 0.3, "drop_path": 0.5,
    "global_area": [0.9, 1], "local_area": [0.8, 0.9], "local_views": 2, "local_size": 16, "prototypes": 8,
    "teacher_temperature": 0.1, "student_temperature": 0.2, "teacher_momentum": 0.5, "centre_momentum": 0.1,
    "batch_size": 16, "learning_rate": 0.1, "final_learning_rate": 0.01, "weight_decay": [0.5, 0.5], "clip_norm": 1e-9,
    "freeze_prototypes_epochs": 0, "width": 8, "depth": 1, "heads": 2, "head_hidden": 4, "head_bottleneck": 8,
    "position_rate_factor": 3, "contrast_weight": 1, "flip_probability": 0, "solarise_probability": 1,
    "jitter": [0, 0, 0, 0], "backbone_rate_share": 0.5, "freeze_backbone_share": 0.5,
}  # fmt: skip


def ids_of(path):
    for name, item in json.loads(path.read_text()).items():
        yield from [f"train#{inner}" for inner in item] if name == "train" else [name]


def base_of(path):
    """An overlay's ids are tried on the config that it is for."""
    return (
        path.stem.rpartition("_")[2] if path.stem.endswith(("adapt", "evaluate", "inference", "distill")) else "train"
    )


CASES = sorted({(path.parts[-3], base_of(path), name) for path in CONFIGS for name in ids_of(path)})


@pytest.fixture(autouse=True)
def keep_the_last_epoch(monkeypatch):
    """On so few images, early stopping would keep the probe whatever fine-tuning did."""
    losses = itertools.count(0, -1)
    monkeypatch.setattr("hma_monai.classifier.fine_tuning._calibrated_loss", lambda *_: next(losses))


@pytest.fixture(scope="session")
def changes(run, data, backbones, tiny_encoder):
    def change(bundle, config, name):
        """The value for the id, and the keys under which it should matter."""
        modality, other = ("fundus", "chest_xray") if "fundus" in bundle else ("chest_xray", "fundus")
        is_inference, is_classifier = config == "inference", "classification" in bundle
        if is_classifier and name in FINE_TUNING_IDS:
            return VALUES[name], FINE_TUNE
        match name:
            case "dataset_dir" if config == "adapt":
                return Refused(str(data[modality, "home"]), "has already learned"), {}
            case "dataset_dir":
                return str(data[modality, "elsewhere"]), {}
            case "ood_dirs":
                return [str(data[modality, "elsewhere"])], {"labels": None}
            case "backbone" | "transfer_backbone" | "compare":
                return backbones[modality, 1], {}
            case "teacher":
                return backbones[modality, 0], {}
            case "train#inferer" if config == "distill":
                return VALUES[name], {}
            case "init_weights":
                return backbones[modality, 1], {}
            case "model" if is_inference or config == "adapt":
                return run.model(bundle, seed=1), {}
            case "model":
                return Refused(run.model(bundle), "scored as it is"), {}
            case "bundle_root" if is_inference:
                return run.model(bundle, seed=1), {
                    "model" if bundle != PRETRAINING else "backbone": None,
                    "bundle_root": run.model(bundle),
                }
            case "bundle_root":
                return Refused(str(data[modality, "home"]), "Nothing in this run reads"), {}
            case "modality" if bundle == ZERO_SHOT:
                return Refused(other, "'modality' cannot be"), {}
            case "modality":
                return other, {"labels": "referable"} if modality == "fundus" else {}
            case "labels":
                return Refused("Nothing", "no label 'Nothing'") if modality == "fundus" else [
                    "Cardiomegaly",
                    "Nodule",
                ], {}
            case "text_encoder":
                return tiny_encoder(pooler=False), {}
            case "no_finding":
                return "drop" if config == "train" else "keep", {}
            case "arch":
                return "vit_tiny", {"width": None, "heads": None, "depth": 1, "max_steps": 0}
            case "network_def" if is_inference:
                return Refused(SMALL_NET, "must be a hma_monai.build|do not fit"), {}
            case "network_def" if bundle == PRETRAINING:
                return SMALL_NET, dict.fromkeys(("width", "depth", "heads", "patch_size")) | {
                    "attention": "softmax",
                    "depth": 1,
                    "arch": "vit_tiny",
                    "local_views": 0,
                }
            case "network_def":
                return SMALL_NET, {"image_size": 16}
            case "train#inferer" if bundle == PRETRAINING:
                return {"_target_": "own.MirroredCrops"}, {}
            case "train#inferer":
                return Refused(VALUES[name], "does nothing"), {}
            case "train#dataset" if bundle == PRETRAINING:
                return Refused(VALUES[name], "must be a PretrainingData"), {}
            case "train#dataset" if bundle == ZERO_SHOT:
                return function("smaller_task"), {}
        return VALUES[name], {}

    return change


@pytest.fixture(scope="session")
def unchanged(run, results):
    known = {}

    def of(bundle, config, keys):
        if (key := json.dumps([bundle, config, keys])) not in known:
            known[key] = results(run(bundle, config, **keys))
        return known[key]

    return of


@pytest.mark.parametrize(("bundle", "config", "name"), CASES)
def test_a_changed_id_changes_the_run_or_is_refused(bundle, config, name, run, changes, results, unchanged, tmp_path):
    if (name, config) == ("cache_dir", "inference") and bundle != PRETRAINING:  # it caches only DICOM headers
        for file in ("a.dcm", "b.dcm"):
            shutil.copy(get_testdata_file("CT_small.dcm"), tmp_path / file)
        run(bundle, config, dataset_dir=str(tmp_path), cache_dir=str(tmp_path / "here"))
        assert any((tmp_path / "here").iterdir())
    elif name in ("output_dir", "cache_dir"):
        run(bundle, config, **{name: str(tmp_path / "here")})
        assert any((tmp_path / "here").iterdir())
    elif name in ("settings", "evaluator", "train#trainer", "run", "training"):  # MONAI itself builds and runs these
        with pytest.raises(ModuleNotFoundError, match="DoesNotExist"):
            run(bundle, config, **{name: {"_target_": "DoesNotExist"}}, run_id=name if name == "training" else "run")
    else:
        value, keys = changes(bundle, config, name)
        if isinstance(value, Refused):
            with pytest.raises(InputError, match=value.message):
                run(bundle, config, **keys | {name: value.value})
            return
        changed = keys | {name: value} | ({"backbone": None} if value is SMALL_NET and bundle != PRETRAINING else {})
        if value is SMALL_NET and bundle == PRETRAINING:
            changed |= {"depth": None, "arch": None}
        assert results(run(bundle, config, **changed)) != unchanged(bundle, config, keys)


@pytest.mark.parametrize(("bundle", "config"), sorted({case[:2] for case in CASES}))
def test_the_same_config_gives_the_same_results(bundle, config, run, results, unchanged):
    """Or the test above would show nothing."""
    assert results(run(bundle, config)) == unchanged(bundle, config, {})


COMPONENTS = ("network_def", "preprocessing", "inferer", "postprocessing", "handlers")


@pytest.mark.parametrize("name", [*COMPONENTS, *(f"train#{name}" for name in COMPONENTS), "validate"])
@pytest.mark.parametrize(
    ("bundle", "config"), sorted({case[:2] for case in CASES if "fundus" not in case[0] and case[1] != "distill"})
)
def test_a_component_that_does_not_exist_never_runs(bundle, config, name, run):
    value = {"_target_": "DoesNotExist"}
    if "#" in name and "train" not in run.config(bundle, config):
        name, value = "train", {name.partition("#")[2]: value}
    with pytest.raises((InputError, ModuleNotFoundError), match=r"DoesNotExist|Nothing in this run uses|does nothing"):
        run(bundle, config, **{name: value})
