"""What a classifier is to tell, and of what."""

from dataclasses import dataclass
from itertools import groupby
from typing import Self

from ..core.errors import InputError
from ..data.class_labels import is_grade, owner_of, split_name
from ..data.manifest import Manifest
from ..data.names import REFERABLE, label_key
from ..metrics.predictions import Unit
from .kinds import Binary, LabelKinds, Nominal, Ordinal


def require_threshold(kinds: LabelKinds) -> None:
    """For a `sensitivity` that the user has given."""
    if kinds.is_class.all():
        raise InputError(
            "'sensitivity' does nothing here, as grades and classes have no threshold. Leave it out, or train with a "
            "binary label too, as in --labels grade,referable."
        )


@dataclass(frozen=True)
class Task:
    kinds: LabelKinds
    unit: Unit = "image"

    @classmethod
    def of(cls, manifest: Manifest, referable_from: int = 2, unit: Unit = "image") -> Self:
        """From a data set whose labels are the outputs. A `referable` that follows the grades is read off them."""
        parts: list[Binary] = []
        tied = None
        for label, group in groupby(manifest.labels, lambda name: owner_of(manifest, name)):
            names = list(group)
            if not label:
                if tied and label_key(names[0]) == REFERABLE:
                    parts[-1], names = tied, names[1:]
                parts += [Binary(len(names))] if names else []
                continue
            classes, tied = [split_name(name)[1] for name in names], None
            parts.append((Ordinal if is_grade(label, classes) else Nominal)(len(classes)))
            if is_grade(label, classes) and str(referable_from) in classes[1:]:
                tied = Ordinal(len(classes), classes.index(str(referable_from)))
        return cls(LabelKinds(tuple(parts)), unit)
