"""Feature extraction, fine-tuning and a whole evaluation, each beside timm at its fastest setting in the same run.

--nocompile leaves the peer's compiled setting out, which takes minutes to try.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from ignite.engine import Events
from PIL import Image
from torch import Tensor, nn

from hma_monai import list_images, run_bundle
from hma_monai.classifier.backbones import DEFAULTS, BackboneSettings, load_backbones
from hma_monai.classifier.features import extract_features
from hma_monai.classifier.fine_tuning import FineTuner, FineTuningSettings
from hma_monai.classifier.heads.base import cross_entropy
from hma_monai.classifier.image_set import load_images
from hma_monai.classifier.model import BUNDLES
from hma_monai.classifier.rounding import settle_precision
from hma_monai.core.distributed import select_device
from hma_monai.data.splits import patient_folds, patient_subset
from hma_monai.pretraining.supervised import LinearOnEncoder, Supervision
from hma_monai.workflows.datasets import DataSettings, load_labelled

from .measuring import seconds, wall_clock
from .peer import Setting, fastest

DEVICE = select_device()
BATCH = 32


def rate(work: Callable[[], object], images: int, rounds: int = 3) -> float:
    """Images a second in the best round, after one of warm-up."""
    work()
    return images / min(seconds(work) for _ in range(rounds))


def timm_network(modality: str, setting: Setting, **options: Any) -> nn.Module:
    name, size, _ = DEFAULTS[modality]
    timm.layers.set_fused_attn(setting.fused_attention)
    source = "local-dir" if Path(name).is_dir() else "hf-hub"
    return timm.create_model(f"{source}:{name}", pretrained=True, img_size=size, **options).to(DEVICE)


def frozen_peer(modality: str, compile: bool) -> tuple[Callable[[Tensor], Tensor], int, float]:
    """timm's bare network with its weights in the fastest precision: the function, its batch and its images/s."""
    size, made = DEFAULTS[modality][1], {}

    @torch.inference_mode()
    def measure(setting: Setting) -> float:
        network: Any = timm_network(modality, setting).eval().to(setting.dtype)
        with torch._inductor.config.patch(freezing=True):
            network = torch.compile(network, dynamic=False) if setting.compile else network
            sizes = [256] if DEVICE.type == "cuda" else [max(1, batch * 224**2 // size**2) for batch in (8, 16)]
            batches = {n: torch.rand(n, 3, size, size, device=DEVICE, dtype=setting.dtype) for n in sizes}
            tried = list(batches.items())[: 1 if setting.compile else None]
            best, batch = max((rate(lambda: network(images), n), n) for n, images in tried)  # noqa: B023
        made[setting] = torch.inference_mode()(lambda images: network(images.to(DEVICE, setting.dtype))), batch
        return best

    setting, best = fastest(measure, DEVICE, compile)
    return *made[setting], best


def features(
    dataset_dir: str, modality: str = "chest_xray", images: int = 1024, compile: bool = True, openvino: bool = False
) -> None:
    """Ours goes from the files, through empty caches. The peer's network is given tensors, and loads nothing."""
    files = list_images(Path(dataset_dir)).select(slice(images))
    backbones = load_backbones([DEFAULTS[modality][0]], BackboneSettings.parse({"modality": modality}), "features", 0)

    def ours(settle: bool = False) -> None:
        with tempfile.TemporaryDirectory() as cache:
            chosen = files.select(slice(8)) if settle else files
            pixels = load_images(chosen, backbones.preprocessing, backbones.image_size, Path(cache)).pixels
            if settle:
                settle_precision(backbones.encoders, pixels, "auto", DEVICE, Path(cache))
            extract_features(backbones.encoders, pixels, DEVICE, Path(cache))

    print(f"Trying the precision on eight images, once a run, takes {seconds(lambda: ours(settle=True)):.1f} s.")
    own, peer = len(files) / min(seconds(ours) for _ in range(2)), frozen_peer(modality, compile)[2]
    print(f"images/s at {backbones.image_size} pixels: ours {own:.1f}, the peer {peer:.1f}, ratio {own / peer:.2f}")
    if openvino:
        _time_openvino(modality, backbones.image_size)


def _time_openvino(modality: str, size: int) -> None:
    """For reference. Install it with --no-deps, or it brings a telemetry package."""
    import openvino

    start, images = wall_clock(), torch.rand(1, 3, size, size)
    network = timm_network(modality, Setting(torch.float32, True)).eval()
    model = openvino.convert_model(network, example_input=images, input=list(images.shape))
    queue = openvino.AsyncInferQueue(openvino.compile_model(model, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"}))
    converting, count = wall_clock() - start, 64 * 224**2 // size**2

    def work() -> None:
        for _ in range(count):
            queue.start_async([images.numpy()])
        queue.wait_all()

    print(f"OpenVINO, on tensors: {rate(work, count):.1f} images/s, after {converting:.0f} s of conversion")


def fine_tuning(dataset_dir: str, steps: int = 6, compile: bool = True) -> None:
    """Steps of 32 chest X-rays. Ours crops them from the cache; the peer is given one batch of tensors."""
    backbones = load_backbones([DEFAULTS["chest_xray"][0]], BackboneSettings(), "features", 0)
    files, (encoder,), times = list_images(Path(dataset_dir)).select(slice(steps * BATCH)), backbones.encoders, []
    targets = (torch.rand(len(files), 5, device=DEVICE) < 0.3).float()

    with tempfile.TemporaryDirectory() as cache:
        pixels = load_images(files, backbones.preprocessing, backbones.image_size, Path(cache)).pixels
        network = LinearOnEncoder(encoder.network, torch.zeros(5, encoder.network.feature_width), torch.zeros(5))
        settings = FineTuningSettings(epochs=1, frozen_share=0, early_scale=1)  # as much work as the peer's
        supervision = Supervision(pixels=pixels, targets=targets, loss=cross_entropy)
        tuner = FineTuner(encoder, network.to(DEVICE), supervision, settings)
        tuner.add_event_handler(Events.ITERATION_COMPLETED, lambda: times.append(wall_clock()))
        tuner.run()
    own, size = BATCH / np.diff(times).min(), backbones.image_size

    def measure(setting: Setting) -> float:
        model = timm_network("chest_xray", setting, num_classes=5)
        optimiser, images = torch.optim.AdamW(model.parameters(), 2e-5, fused=True), torch.rand(BATCH, 3, size, size)
        forward, images = torch.compile(model) if setting.compile else model, images.to(DEVICE)

        def step() -> None:
            with setting.autocast(DEVICE):
                loss = nn.functional.binary_cross_entropy_with_logits(forward(images).float(), targets[:BATCH])
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()

        return rate(step, BATCH, 2)

    peer = fastest(measure, DEVICE, compile)[1]
    print(f"fine-tuning, images/s: ours {own:.1f}, the peer {peer:.1f}, ratio {own / peer:.2f}")


def evaluation(dataset_dir: str, modality: str = "chest_xray", compile: bool = False) -> None:
    """`evaluate.json` from an empty cache, beside features that timm extracts once and scikit-learn's tuned probes.

    The peer makes the same eleven fits, but no calibration, uncertainty, intervals or report.
    """
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.model_selection import PredefinedSplit
    from sklearn.preprocessing import StandardScaler

    with tempfile.TemporaryDirectory() as scratch:
        keys = {"dataset_dir": dataset_dir, "output_dir": f"{scratch}/out", "cache_dir": f"{scratch}/cache"}
        own = seconds(lambda: run_bundle(BUNDLES[modality], "evaluate", **keys))
    manifest = load_labelled(DataSettings.parse(keys | {"modality": modality}))
    (network, batch, _), size = frozen_peer(modality, compile), DEFAULTS[modality][1]

    def read(path: str) -> Tensor:
        return torch.from_numpy(np.array(Image.open(path).convert("RGB").resize((size, size)))).permute(2, 0, 1) / 255

    def peer() -> None:
        paths, training = manifest.paths(), manifest.split("train")
        batches = (torch.stack(list(map(read, paths[at : at + batch]))) for at in range(0, len(paths), batch))
        found = torch.cat([network(images).float().cpu() for images in batches]).numpy()
        fitted_on, scored = found[manifest.splits == "train"], found[manifest.splits == "test"]
        for fraction, seed in [(1, 0), *((fraction, seed) for fraction in (0.1, 0.01) for seed in range(5))]:
            rows = patient_subset(training, fraction, seed)
            scaler, folds = StandardScaler().fit(fitted_on[rows]), patient_folds(training.patients[rows], 5, seed)
            for truth in training.targets[rows].T:
                if all(len(np.unique(truth[folds != fold])) == 2 for fold in folds):
                    options = {"l1_ratios": [0], "use_legacy_attributes": False, "scoring": "neg_brier_score"}
                    probe = LogisticRegressionCV(Cs=np.logspace(-5, 0, 10), cv=PredefinedSplit(folds), **options)
                    probe.fit(scaler.transform(fitted_on[rows]), truth).predict_proba(scaler.transform(scored))

    theirs = seconds(peer)
    print(f"evaluation: ours {own:.0f} s, the peer {theirs:.0f} s, ratio {theirs / own:.2f}")
