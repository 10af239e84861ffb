"""What check_gpu.py compares: short jobs on phantoms, each run on the device and in a plainer way."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from ignite.engine import Engine, Events
from monai.inferers import Inferer

from hma_monai.classifier.heads.registry import HEADS
from hma_monai.classifier.storage import load_model
from hma_monai.core.bundles import config_path, run_bundle
from hma_monai.core.files import read_json, write_json
from hma_monai.core.stored import INFERENCE
from hma_monai.data.phantoms import write_phantoms
from hma_monai.labelling.loop import LoopSettings, open_loop
from hma_monai.networks.attention import VARIANTS
from hma_monai.networks.precision import is_native

PRETRAINING, CLASSIFIER = "hma_dino_pretraining", "chest_xray_classification"
Keys = dict[str, Any]

_SHAPE: Keys = {"width": 64, "depth": 2, "heads": 4, "patch_size": 8}
_PRETRAINING: Keys = _SHAPE | {"image_size": 32, "local_size": 16, "local_views": 2, "prototypes": 256}
_PRETRAINING |= {"head_hidden": 64, "epochs": 2, "batch_size": 24, "micro_batch_size": 12, "monitor_images": 16}
_PRETRAINING |= {"compile": False}
_CLASSIFIER: Keys = {"labels": ["Cardiomegaly"], "folds": 3, "report": False, "bootstrap_resamples": 20}
_FINE_TUNING: Keys = {"head": "fine_tune", "epochs": 2, "batch_size": 16, "learning_rate": 1e-5, "penalty": 1.0}
_FINE_TUNING |= {"refit": False}  # a second fit's length follows from the first's best epoch
_PREPROCESSING: Keys = {"+preprocessing#transforms": [{"_target_": "Flipd", "keys": "image", "spatial_axis": 1}]}
_NOISE = {"_target_": "RandGaussianNoised", "keys": "image", "prob": 1}
_TURN = {"_target_": "RandRotated", "keys": "image", "prob": 1, "range_x": 0.2}
_AUGMENTATION: Keys = {"+train#preprocessing#transforms": [_NOISE, _TURN]}
_OWN_OUTPUT: Keys = {
    "inferer": {"_target_": f"{__name__}.MirrorInferer"},
    "+postprocessing#transforms": [
        {"_target_": "ScaleIntensityRanged", "keys": "pred", "a_min": -1, "a_max": 1, "b_min": 0, "b_max": 1}
    ],
}
_CONTRAST: Keys = {"contrast_weight": 5, "contrast_group": 6}
_AUTO: Keys = {"precision": "auto"}
_EXACT, _FITTED, _ROUNDED = 0.005, 0.02, 0.1
"""Tolerances. A barely trained encoder's features hardly differ between images, so a head magnifies their rounding."""


class MirrorInferer(Inferer):
    def __call__(self, inputs: torch.Tensor, network: Callable[..., torch.Tensor], *_: Any, **__: Any) -> torch.Tensor:
        return network(inputs.flip(-1))


class LossRecorder:
    """A handler that appends each step's loss to a file."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._record)

    def _record(self, engine: Any) -> None:
        with self.path.open("a") as file:
            print(float(engine.state.output["loss"]), file=file)


class Jobs:
    """Each job takes a config's keys, with `device` and `precision` among them, and gives the numbers to compare."""

    def __init__(self, scratch: Path) -> None:
        self.scratch, self._runs = scratch, count()
        self.data = write_phantoms(scratch / "phantoms", "chest_xray", images=100, size=48)
        self.finished: dict[str, Path] = {}

    def run(self, bundle: str | Path, configs: list[str], keys: Keys) -> Path:
        """The output of a run, which is made once. Any `overlay` among the keys is merged into its config."""
        if (name := json.dumps([bundle, configs, keys], sort_keys=True, default=str)) not in self.finished:
            keys = self._folders() | keys
            overlay = self.scratch / "overlay.json"
            overlay.write_text(json.dumps(keys.pop("overlay", {})))
            run_bundle(bundle, [*configs, overlay], **keys)
            self.finished[name] = keys["output_dir"]
        return self.finished[name]

    def _folders(self) -> Keys:
        """With a cache of its own, or one device would read the features of another."""
        folder = self.scratch / str(next(self._runs))
        return {"dataset_dir": self.data, "output_dir": folder / "output", "cache_dir": folder / "cache"}

    def backbone(self, **keys: Any) -> Path:
        return self.run(PRETRAINING, ["train", "smoke"], _PRETRAINING | {"device": "cpu", "precision": "fp32"} | keys)

    def classifier(self, **keys: Any) -> Path:
        usual = {"backbone": str(self.backbone()), "device": "cpu", "precision": "fp32"}
        return self.run(CLASSIFIER, ["train"], _CLASSIFIER | usual | keys)

    @cached_property
    def elsewhere(self) -> Path:
        return write_phantoms(self.scratch / "elsewhere", "chest_xray", images=100, site="elsewhere", size=48)

    @cached_property
    def timm_encoder(self) -> str:
        import timm

        torch.manual_seed(0)
        shape: dict[str, Any] = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 4}
        shape["init_values"] = 1.0
        network: Any = timm.create_model("vit_small_patch14_reg4_dinov2", **shape)
        network.pretrained_cfg["input_size"] = (3, 32, 32)
        timm.models.save_for_hf(network, str(self.scratch / "timm"), model_args=shape, safe_serialization=True)
        return str(self.scratch / "timm")

    def pretrain(self, **keys: Any) -> np.ndarray:
        return _losses(self.backbone(**keys))

    def distill(self, **keys: Any) -> np.ndarray:
        networks = {"init_weights": str(self.backbone()), "teacher": self.timm_encoder, "image_size": 32}
        usual = {"epochs": 2, "compile": False, "monitor_images": 0, "device": "cpu", "precision": "fp32"}
        return _losses(self.run(PRETRAINING, ["train", "distill"], networks | usual | keys))

    def resume(self, **keys: Any) -> np.ndarray:
        keys |= self._folders()
        self.backbone(**keys, max_steps=4)
        return self.pretrain(**keys)

    def torchrun(self, ranks: int, **keys: Any) -> np.ndarray:
        keys = self._folders() | _PRETRAINING | keys
        configs = [str(config_path(PRETRAINING, config)) for config in ("train", "smoke", "multi_gpu_train")]
        meeting = ["--rdzv_backend=c10d", "--local_addr=127.0.0.1", "--rdzv_endpoint=127.0.0.1:0"]
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}", *meeting]
        options = [f"--{key}={value}" for key, value in (keys | {"config_file": configs}).items()]
        subprocess.run([*launcher, "-m", "monai.bundle", "run", *options], check=True)
        return _losses(keys["output_dir"])

    def train(self, **keys: Any) -> np.ndarray:
        return _probabilities(self.classifier(**keys))

    def evaluate(self, **keys: Any) -> np.ndarray:
        usual = {"backbone": str(self.backbone()), "label_fractions": [0.5], "repeats": 1}
        return _probabilities(self.run(CLASSIFIER, ["evaluate"], _CLASSIFIER | usual | keys))

    def predict(self, model: Keys | None = None, **keys: Any) -> np.ndarray:
        """`model` has the keys of its training, which is on the CPU."""
        return _probabilities(self.run(self.classifier(**model or {}), ["inference"], keys))

    def predict_with_ensemble(self, **keys: Any) -> np.ndarray:
        members = [str(self.backbone(attention=name, max_steps=1)) for name in VARIANTS]
        return self.predict({"backbone": [*members, self.timm_encoder], "passes": 2}, **keys)

    def heat_maps(self, device: str, precision: str) -> np.ndarray:
        model = load_model(self.classifier())
        model.classifier.to(device)
        return model.heat_maps(min(self.data.glob("images/*")), faded=False)

    def adapt(self, **keys: Any) -> np.ndarray:
        usual = {"model": self.classifier(), "dataset_dir": self.elsewhere, "folds": 2, "report": False}
        return _probabilities(self.run(CLASSIFIER, ["adapt"], usual | {"bootstrap_resamples": 20} | keys))

    def embed(self, **keys: Any) -> np.ndarray:
        output = self.run(self.backbone(), ["inference"], {"attention_images": 1} | keys)
        embeddings = np.load(output / "embeddings.npz")["embeddings"]
        return embeddings / np.abs(embeddings).max()

    def label(self, device: str, precision: str) -> np.ndarray:
        """What the labelling server does, without the server, for a model with an inferer of its own."""
        model = shutil.copytree(self.classifier(), self._folders()["output_dir"])
        write_json(model / INFERENCE, read_json(model / INFERENCE) | {"inferer": _OWN_OUTPUT["inferer"]})
        settings = LoopSettings.parse(self._folders() | {"model": model, "device": device})
        with open_loop(settings) as loop:
            images = loop.studies.ids[:12]
            for row, image in enumerate(images):
                loop.save_label(image, {"Cardiomegaly": row % 2})
            loop.retrain()
            loop.heat_map(images[0], "Cardiomegaly")
            rows = [*loop.predict(images[0]), *loop.predict_file(self.data / images[1])]
        return np.array([row["probability"] for row in rows])

    def pretrain_timm(self, **keys: Any) -> np.ndarray:
        return self.pretrain(**dict.fromkeys(_SHAPE), init_weights=self.timm_encoder, **keys)

    def fine_tune(self, overlay: Keys | None = None, **keys: Any) -> np.ndarray:
        """Each step's loss: the probabilities would be the probe's own if early stopping kept that."""
        record = self.scratch / f"losses{next(self._runs)}.txt"
        handlers = {"+train#handlers": [{"_target_": f"{__name__}.LossRecorder", "path": str(record)}]}
        self.classifier(**_FINE_TUNING, overlay=handlers | (overlay or {}), **keys)
        return np.loadtxt(record)

    def fine_tune_timm(self, **keys: Any) -> np.ndarray:
        return self.fine_tune(backbone=self.timm_encoder, **keys)


def _losses(folder: Path) -> np.ndarray:
    return np.array([json.loads(line)["loss"] for line in (folder / "log.jsonl").read_text().splitlines()])


def _probabilities(folder: Path) -> np.ndarray:
    return pd.read_csv(folder / "predictions.csv")["probability"].to_numpy()


@dataclass(frozen=True)
class Check:
    """`job` with `keys` on the device must be within `tolerance` of the same on the CPU in fp32."""

    name: str
    job: Callable[..., np.ndarray]
    tolerance: float
    keys: Keys = field(default_factory=dict)
    only_on_device: Keys = field(default_factory=dict)
    plain_job: Callable[..., np.ndarray] | None = None
    """For the reference, if that is not `job`."""
    same_device: bool = False
    """Whether the reference is run on the device too, as each device draws its own noise."""

    def difference(self, jobs: Jobs, device: str) -> float:
        plain = {"device": device if self.same_device else "cpu", "precision": "fp32"} | self.keys
        found = self.job(jobs, **plain | {"device": device} | self.only_on_device)
        return float(np.abs(found - (self.plain_job or self.job)(jobs, **plain)).max())


def checks_for(device: torch.device) -> list[Check]:
    """On a GPU, `auto` is bf16, or fp16 on a card without it."""
    half = "bf16" if is_native("bf16", device) else "fp16" if is_native("fp16", device) else "fp32"
    forced = {"precision": half}  # under `auto`, a model that was trained in fp32 stays in it
    heads = [head for head in HEADS if head not in ("knn", "fine_tune")]
    frozen = [
        *(Check(f"head {head}, fp32", Jobs.train, _FITTED, {"head": head}) for head in heads),
        Check("head linear, auto", Jobs.train, _ROUNDED, {"penalty": 1.0}, _AUTO),
        Check("training with own preprocessing, fp32", Jobs.train, _FITTED, {"overlay": _PREPROCESSING}),
        Check("evaluation with the head knn, fp32", Jobs.evaluate, _FITTED, {"head": "knn"}),
        Check("inference, fp32", Jobs.predict, _EXACT),
        Check("inference with own inferer and postprocessing, fp32", Jobs.predict, _EXACT, {"overlay": _OWN_OUTPUT}),
        Check(f"inference with every attention and timm, {half}", Jobs.predict_with_ensemble, _ROUNDED, {}, forced),
        Check(f"embeddings, {half}", Jobs.embed, _ROUNDED, {}, forced),
        Check("heat maps, fp32", Jobs.heat_maps, _FITTED),
        Check("adaptation, fp32", Jobs.adapt, _FITTED),
        Check("labelling", Jobs.label, _FITTED),
    ]
    return frozen if device.type == "mps" else [*_training_checks(), *frozen, *_slow_checks(device)]


def _training_checks() -> list[Check]:
    augmented = {"overlay": _AUGMENTATION}
    return [
        Check("pretraining, fp32", Jobs.pretrain, _EXACT),
        *(
            Check(
                f"pretraining with {name}, auto", Jobs.pretrain, _ROUNDED, {"attention": name}, _AUTO, same_device=True
            )
            for name in VARIANTS
        ),
        Check("pretraining with the contrastive term, auto", Jobs.pretrain, _ROUNDED, _CONTRAST, _AUTO),
        Check("pretraining with own augmentation, auto", Jobs.pretrain, _ROUNDED, augmented, _AUTO),
        Check("pretraining a timm encoder, auto", Jobs.pretrain_timm, _ROUNDED, {}, _AUTO),
        Check("pretraining resumed, auto", Jobs.resume, _EXACT, _AUTO, plain_job=Jobs.pretrain, same_device=True),
        Check("distillation, auto", Jobs.distill, _ROUNDED, {}, _AUTO),
        Check("fine-tuning, fp32", Jobs.fine_tune, _FITTED),
        Check("fine-tuning, auto", Jobs.fine_tune, _ROUNDED, {}, _AUTO),
        Check(
            "fine-tuning a timm encoder with own augmentation, auto", Jobs.fine_tune_timm, _ROUNDED, augmented, _AUTO
        ),
    ]


def _slow_checks(device: torch.device) -> list[Check]:
    if device.type == "cpu":
        return [Check("torchrun on 2 × cpu, fp32", Jobs.torchrun, _EXACT, {}, {"ranks": 2}, Jobs.pretrain)]
    ranks, compiled = min(2, torch.cuda.device_count()), _AUTO | {"compile": True}
    launched = compiled | {"ranks": ranks, "device": "cuda"}
    return [
        Check("compiled, fp32", Jobs.pretrain, _EXACT, {}, {"compile": True}),
        Check("compiled with the contrastive term, auto", Jobs.pretrain, _ROUNDED, _CONTRAST, compiled),
        Check("compiled with CUDA graphs, auto", Jobs.pretrain, _ROUNDED, {}, compiled | {"cuda_graphs": True}),
        Check(f"torchrun on {ranks} × cuda, compiled, auto", Jobs.torchrun, _ROUNDED, {}, launched, Jobs.pretrain),
    ]
