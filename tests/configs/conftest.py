"""Every shipped config, run on very small inputs, and all that a run can be seen to do."""

import hashlib
import json
import sys
from pathlib import Path

import pytest

from hma_monai.core.bundles import config_path, run_bundle
from hma_monai.data.phantoms import write_phantoms

PRETRAINING = "hma_dino_pretraining"
CLASSIFIERS = {"chest_xray_classification": "chest_xray", "fundus_dr_classification": "fundus"}
QUICK = {"report": False, "bootstrap_resamples": 20}
TINY_PRETRAINING = dict(
    width=16, depth=2, heads=4, patch_size=8, image_size=16, local_size=8, local_views=1, prototypes=16, head_hidden=8,
    head_bottleneck=4, epochs=2, batch_size=24, learning_rate=0.5, teacher_momentum=0.9, mask_probability=1.0,
    monitor_images=8, warmup_epochs=0,
)  # fmt: skip


@pytest.fixture(scope="session", autouse=True)
def own_components():
    """`own`, beside this file, stands for a user's module."""
    sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("configs")
    return {
        (modality, site): write_phantoms(root / modality / site, modality, images=images, site=site, size=32)
        for modality in ("chest_xray", "fundus")
        for site, images in (("home", 100), ("elsewhere", 90))
    }


@pytest.fixture(scope="session")
def backbones(tiny_backbone):
    return {
        (modality, seed): str(tiny_backbone(seed, modality, attention="softmax", width=16, image_size=16))
        for modality in ("chest_xray", "fundus")
        for seed in (0, 1)
    }


@pytest.fixture(scope="session")
def run(data, backbones, tiny_encoder, tmp_path_factory):
    """Runs a shipped config, or a stored bundle's, with any `overlay`. Returns its output_dir."""
    text_encoder, models = tiny_encoder(), {}

    def model(bundle, seed=0):
        if (bundle, seed) not in models:
            models[bundle, seed] = (
                run(bundle, "train", seed=seed, folds=3 + seed)
                if bundle in CLASSIFIERS
                else run(bundle, "train", seed=seed)
            )
        return str(models[bundle, seed])

    def usual_keys(bundle, config):
        modality = CLASSIFIERS.get(bundle, "chest_xray")
        keys = {"dataset_dir": str(data[modality, "home"])}
        if isinstance(bundle, Path):
            return keys
        if config == "adapt":
            return {"dataset_dir": str(data[modality, "elsewhere"]), "model": model(bundle), "folds": 2} | QUICK
        if config == "inference":
            return keys | {"backbone" if bundle == PRETRAINING else "model": model(bundle)}
        if config == "distill":
            networks = {"init_weights": backbones[modality, 0], "teacher": backbones[modality, 1]}
            return keys | networks | dict(image_size=16, epochs=1, learning_rate=0.5, monitor_images=0)
        if bundle == PRETRAINING:
            return keys | TINY_PRETRAINING
        keys |= {"backbone": backbones[modality, 0]} | QUICK
        if bundle in CLASSIFIERS:
            keys |= {"label_fractions": []} if config == "evaluate" else {}
            return keys | ({"labels": ["Cardiomegaly"]} if modality == "chest_xray" else {})
        seen = ["Cardiomegaly", "Atelectasis", "Consolidation"]
        return keys | dict(text_encoder=text_encoder, labels=seen, unseen_labels=["Edema"], epochs=1, components=4)

    def run(bundle, config, overlay=None, **keys):
        folder = tmp_path_factory.mktemp("run")
        keys = usual_keys(bundle, config) | {"output_dir": str(folder / "out")} | keys
        configs = ["train", config] if config == "distill" else [config]
        if overlay is None:
            run_bundle(bundle, configs, **keys)
        else:
            (folder / "overlay.json").write_text(json.dumps(overlay))
            run_bundle(bundle, [*configs, folder / "overlay.json"], **keys)
        return Path(keys["output_dir"])

    run.model, run.config = model, lambda bundle, config: json.loads(config_path(bundle, config).read_text())
    return run


@pytest.fixture(scope="session")
def results():
    """Hashes of a run's numbers. Its records and its card are left out, as they would only repeat a setting."""

    def of(folder):
        import numpy as np
        import torch

        from hma_monai.networks.state_dicts import weights_hash

        found = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.glob("*.csv")}
        if (weights := folder / "models" / "model.pt").exists():
            found["weights"] = weights_hash(torch.load(weights))
        if (folder / "embeddings.npz").exists():
            found["embeddings"] = hashlib.sha256(np.load(folder / "embeddings.npz")["embeddings"]).hexdigest()
        return found | {"files": sorted(path.name for path in folder.rglob("*") if "tfevents" not in path.name)}

    return of
