"""Prediction on a MONAI engine, for a config's `inferer`, `postprocessing` and `handlers`."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from ignite.engine import Events
from monai.data import MetaTensor
from monai.engines import Evaluator
from monai.engines.utils import IterationEvents
from torch import Tensor

from ..core.definitions import blaming
from ..core.distributed import gather
from ..core.errors import InputError
from ..networks.batches import Images, image_batches
from ..transforms.filters import as_float


class Job(NamedTuple):
    """Some of the images of a run."""

    predict: Callable[[np.ndarray, Tensor], Tensor]
    """From a batch's row numbers and its images to a prediction for each."""
    images: Images
    paths: Sequence[str]
    """Each image's file, for the `filename_or_obj` in its metadata."""
    deliver: Callable[[Tensor], None]
    """Takes (images, …): every image's "pred" after postprocessing. The ranks share the work and all get this."""


class ImageEvaluator(Evaluator):
    """Its batches and outputs are lists with a dictionary for each image: "image", and in the output "pred".

    All `jobs` make up one epoch, and each is taken only when the one before it is delivered.
    """

    def __init__(self, jobs: Iterable[Job], device: torch.device, postprocessing: Any, handlers: Sequence[Any]) -> None:
        self.predictions: list[Tensor] = []
        batches = self._batches(jobs, device)
        super().__init__(device, batches, postprocessing=postprocessing, val_handlers=handlers, decollate=False)
        self.logger.setLevel(logging.CRITICAL)
        self.add_event_handler(Events.ITERATION_COMPLETED, self._collect)

    def _batches(self, jobs: Iterable[Job], device: torch.device) -> Iterator[np.ndarray]:
        for job in jobs:
            self.job, self.predictions = job, []
            yield from image_batches(job.images, device)
            job.deliver(torch.stack([prediction for part in gather(self.predictions) for prediction in part]))

    @torch.no_grad()
    def _iteration(self, engine: Any, batchdata: np.ndarray) -> list[dict[str, Any]]:  # type: ignore[override]
        images = as_float(self.job.images[batchdata].to(self.state.device))
        with blaming("inferer"):
            predictions = self.job.predict(batchdata, images)
        if not isinstance(predictions, Tensor) or predictions.shape[:1] != images.shape[:1]:
            raise InputError("'inferer' must give a tensor with a row for each image of its batch.")
        metas = [{"filename_or_obj": self.job.paths[row]} for row in batchdata]
        self.state.batch = [
            {"image": MetaTensor(image, meta=meta), "image_meta_dict": meta}
            for image, meta in zip(images, metas, strict=True)
        ]
        self.state.output = [
            {"image": item["image"], "pred": pred} for item, pred in zip(self.state.batch, predictions, strict=True)
        ]
        self.fire_event(IterationEvents.FORWARD_COMPLETED)
        with blaming("postprocessing", "Its transforms get one image's output under the key 'pred'."):
            self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output

    def _collect(self) -> None:
        with blaming("postprocessing", "It must leave a tensor under the key 'pred'."):
            predictions = [torch.as_tensor(item["pred"]) for item in self.state.output]
        self.predictions += [prediction.as_subclass(Tensor).float().cpu() for prediction in predictions]
