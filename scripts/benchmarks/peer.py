"""The benchmarks' peer: lightly + timm, at the fastest of their settings on the machine at hand.

Its thesis recipe also has fused AdamW, one backbone pass per resolution, and a loader on every core.
"""

import os
from collections import OrderedDict
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import timm
import torch
from lightly.loss import DINOLoss
from lightly.models.modules import DINOProjectionHead
from lightly.models.utils import update_momentum
from lightly.transforms import DINOTransform
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

from hma_monai.networks.precision import is_native


class Setting(NamedTuple):
    dtype: torch.dtype
    fused_attention: bool
    compile: bool = False

    def autocast(self, device: torch.device) -> torch.autocast:
        half = self.dtype != torch.float32
        return torch.autocast(device.type, self.dtype if half else None, enabled=half)

    def __str__(self) -> str:
        attention = "fused" if self.fused_attention else "plain"
        return f"{str(self.dtype).removeprefix('torch.')}, {attention} attention{', compiled' * self.compile}"


def fastest(measure: Callable[[Setting], float], device: torch.device, compile: bool) -> tuple[Setting, float]:
    """Try each precision, then the best with timm's plain attention, then the best of all compiled."""
    rates: dict[Setting, float] = {}

    def best_after(setting: Setting) -> Setting:
        rates[setting] = measure(setting)
        print(f"  the peer in {setting}: {rates[setting]:.2f} images/s", flush=True)
        return max(rates, key=rates.__getitem__)

    best = best_after(Setting(torch.float32, fused_attention=True))
    if is_native("bf16", device) or is_native("fp16", device):
        best = best_after(best._replace(dtype=torch.bfloat16 if is_native("bf16", device) else torch.float16))
    best = best_after(best._replace(fused_attention=False))
    best = best_after(best._replace(compile=True)) if compile else best
    return best, rates[best]


class Views(Dataset):
    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.transform = DINOTransform(n_local_views=8)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> object:
        return self.transform(Image.open(self.files[index]).convert("RGB"))


def view_loader(files: list[Path], batch_size: int, on_gpu: bool) -> DataLoader:
    views = Views(files)
    return DataLoader(
        views,
        batch_size,
        sampler=RandomSampler(views, replacement=True, num_samples=10**9),
        num_workers=len(os.sched_getaffinity(0)),
        pin_memory=on_gpu,
        multiprocessing_context="fork",
    )


class Peer:
    def __init__(self, device: torch.device, arch: str, setting: Setting) -> None:
        self.device, self.setting = device, setting
        timm.layers.set_fused_attn(setting.fused_attention)
        backbone = timm.create_model(f"{arch}_patch16_224", num_classes=0, dynamic_img_size=True, drop_path_rate=0.1)
        head = DINOProjectionHead(backbone.num_features, freeze_last_layer=0)
        self.student = nn.Sequential(OrderedDict(backbone=backbone, head=head)).to(device)
        self.teacher = nn.Sequential(
            OrderedDict(backbone=deepcopy(backbone), head=DINOProjectionHead(backbone.num_features))
        )
        self.teacher.to(device).requires_grad_(False).eval()
        self.criterion = DINOLoss(warmup_teacher_temp_epochs=0).to(device)
        self.parameters = [parameter for parameter in self.student.parameters() if parameter.requires_grad]
        self.optimiser = torch.optim.AdamW(self.parameters, lr=1e-5, weight_decay=0.04, fused=True)
        self.loss = torch.compile(self._loss) if setting.compile else self._loss

    def step(self, views: list[Tensor]) -> None:
        views = [view.to(self.device, non_blocking=True) for view in views]
        self.optimiser.zero_grad()
        self.loss(torch.cat(views[:2]), torch.cat(views[2:])).backward()
        nn.utils.clip_grad_norm_(self.parameters, 3.0)  # one norm for all: cheaper than DINO's, in the peer's favour
        self.optimiser.step()
        update_momentum(self.student, self.teacher, 0.996)

    def _loss(self, global_views: Tensor, local_views: Tensor) -> Tensor:
        with self.setting.autocast(self.device):
            with torch.no_grad():
                teacher = self.teacher(global_views)
            backbone, head = self.student
            student = head(torch.cat([backbone(global_views), backbone(local_views)]))
            return self.criterion(list(teacher.chunk(2)), list(student.chunk(10)), epoch=0)
