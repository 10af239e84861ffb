"""One prediction in words, and what all DICOM objects about it share."""

import json
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd
from pydicom import Dataset

from ... import __version__
from ...data.class_labels import split_name
from ...data.images.headers import MANUFACTURER
from ...metrics.predictions import Unit
from ...reporting.wording import probability
from .source import UTF_8, Source

RESEARCH_ONLY = "RESEARCH ONLY. Not a medical device, and not for diagnosis or treatment."
_NAMESPACE = uuid.UUID("0b6c5f0e-6f0d-4c58-9a39-7a1f4be2d5c3")
_LONG_STRING_BYTES = 64


class ModelIdentity(NamedTuple):
    name: str
    version: str
    sha256: str
    """Of its weights' file."""
    fingerprint: str
    """Of all that decides its predictions."""
    notes: tuple[str, ...]


class Output(NamedTuple):
    """A row of `predictions.csv`. What that leaves empty is None."""

    name: str
    label: str
    """The same as `name`, unless that is one of a label's classes."""
    probability: float | None
    threshold: float | None
    positive: bool | None
    conformal_set: str | None
    score: float | None
    """Of a zero-shot finding, which has nothing else."""
    abstained: str
    """The reason, or ""."""
    verdict: str | None = None
    """How a zero-shot score did against its controls."""

    @classmethod
    def of(cls, row: dict[str, Any], label: str) -> "Output":
        cells: dict[str, Any] = {name: None if pd.isna(row.get(name)) else row[name] for name in cls._fields[2:]}
        cells["positive"] = None if cells["positive"] is None else bool(cells["positive"])
        cells["score"] = cells["score"] if row.get("zero_shot") else None
        return cls(row["label"], label, **cells)

    def describe(self) -> str:
        if self.abstained:
            return f"{self.label}: no decision ({self.abstained})"
        if self.score is not None:
            return f"{self.name}: zero-shot score {self.score:.3g}, which only ranks images ({self.verdict})"
        if self.probability is None:
            return f"{self.name}: not learned"
        call = "positive" if self.positive else "negative"
        figures = f"probability {probability(self.probability)}"
        figures += "" if self.threshold is None else f", threshold {probability(self.threshold)}"
        unsure = "" if self.conformal_set == call else ", unsure"
        if self.positive and self.name != self.label:
            return f"{self.label}: {split_name(self.name)[1]}{unsure} ({figures})"
        return f"{self.name}: {call}{unsure} ({figures})"


class Case(NamedTuple):
    """An image, a study or a patient."""

    model: ModelIdentity
    unit: Unit
    inputs: Sequence[str]
    """A hash of each image as the network saw it."""
    outputs: Sequence[Output]

    def reasons(self) -> list[str]:
        """Why any output has no decision."""
        return list(dict.fromkeys(output.abstained for output in self.outputs if output.abstained))

    def summary(self) -> list[str]:
        """A line for each label, or one for all if none is decided."""
        if self.reasons() and all(output.positive is None for output in self.outputs):
            return [f"No decision: {'; '.join(self.reasons())}"]
        called = {output.label for output in self.outputs if output.positive}
        shown = [output for output in self.outputs if output.positive or output.label not in called]
        return list(dict.fromkeys(output.describe() for output in shown))

    def scope(self) -> str:
        count = len(self.inputs)
        return "this image" if self.unit == "image" else f"this {self.unit}, from {count} image{'s' * (count > 1)}"

    def uid(self, sources: Sequence[Source], *role: str) -> str:
        """The same whenever this model comes to these decisions on these images, wherever their files lie."""
        images = sorted({(*source.owner, source.reference.SOPInstanceUID) for source in sources})
        decisions = [(output.abstained, output.positive) for output in self.outputs]
        model = self.model
        return stable_uid(
            model.name, model.version, model.fingerprint, self.unit, sorted(self.inputs), images, decisions, role
        )

    def equipment(self) -> dict[str, Any]:
        """Arguments for any of highdicom's objects."""
        return {
            "manufacturer": MANUFACTURER,
            "manufacturer_model_name": long_string(self.model.name),
            "software_versions": [long_string(self.model.version), f"{MANUFACTURER} {__version__}"],
            "device_serial_number": self.model.sha256,
        }


def stable_uid(*parts: Any) -> str:
    """Under the root that DICOM sets aside for UUIDs."""
    return f"2.25.{uuid.uuid5(_NAMESPACE, json.dumps(parts)).int}"


def long_string(text: str) -> str:
    """As DICOM's LO can hold it: short, on one line, and without the backslash that parts values."""
    return " ".join(text.replace("\\", "/").split()).encode()[:_LONG_STRING_BYTES].decode(errors="ignore")


def file_with(result: Dataset, source: Source) -> Dataset:
    """Give `result` the source's patient and study, in the source's character set if that can hold our own text."""
    is_ascii = all(
        str(element.value).isascii() for element in result.iterall() if element.VR in ("LO", "ST", "LT", "UT")
    )
    result.update(source.study)
    result.SpecificCharacterSet = source.character_set if is_ascii else UTF_8
    return result
