"""The labels that fine-tuning learns beside a classifier's own, because they teach the encoder the same images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..core.errors import InputError
from ..data.class_labels import output_names, split_name, with_class_columns
from ..data.manifest import Manifest
from ..data.names import label_key
from .task import Task


@dataclass(frozen=True)
class AuxiliaryTargets:
    labels: tuple[str, ...]
    targets: Tensor
    """(images, problems): 0, 1 or NaN, with a label's classes as the binary problems that a head would have."""


def auxiliary_targets(table: Manifest, training: Manifest, asked: Sequence[str] | None) -> AuxiliaryTargets | None:
    """For the images of `training`, from the `table` with all its labels: those `asked` for, or all that it lacks."""
    own = {label_key(name) for label in training.labels for name in (label, split_name(label)[0])}
    if twice := [name for name in asked or () if label_key(name) in own]:
        raise InputError(f"'{twice[0]}' is one of `labels`, so leave it out of 'auxiliary_labels'.")
    places = pd.Index(table.images, dtype=object).get_indexer(training.images.tolist())
    table = table.select(places[places >= 0])
    if asked is None:
        with_classes = [name for name, found in table.classes.items() if len(set(found.tolist()) - {""}) > 1]
        asked = [name for name in (*table.labels, *with_classes) if label_key(name) not in own]
    if not asked:
        return None
    outputs = output_names(table, asked)
    table = with_class_columns(table, outputs).with_labels(outputs)
    targets = np.full((len(training), len(outputs)), np.nan, np.float32)
    targets[places >= 0] = table.targets
    return AuxiliaryTargets(tuple(asked), Task.of(table).kinds.problem_targets(torch.from_numpy(targets)))
