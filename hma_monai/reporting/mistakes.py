"""`mistakes.html`: each label's worst mistakes, with images and heat maps. It names files: never share it."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.special import expit

from ..classifier.heat_maps import draw_heat_map
from ..core.errors import InputError
from ..core.files import replacing
from ..data.images.reader import UnreadableImage, read_picture
from ..metrics.predictions import Predictions
from .page import REPORT, Link, Section, render
from .wording import probability, result_name

MISTAKES = "mistakes.html"
_SIDE = 480


class Picture(NamedTuple):
    address: str
    """Empty if there is none. The caption then says why."""
    caption: str


@dataclass(frozen=True)
class Mistake:
    text: str
    pictures: Mapping[str, Sequence[Picture]]
    """For each of its images by name, the pictures to show side by side."""


def write_mistakes(output_dir: Path, results: Sequence[Predictions], most: int) -> Section:
    """Write the page for those `results` whose images can be found. Return the report's section that points to it."""

    def mistake(result: Predictions, label: str, row: int) -> Mistake:
        assert result.root is not None
        pictures = {name: _pictures(result, label, row, result.root / name) for name in result.images_of(row)}
        return Mistake(_text(result, label, row), pictures)

    labels = {
        f"{label} on {result_name(result.key)}": {
            kind: [mistake(result, label, row) for row in rows[:most]] for kind, rows in kinds.items()
        }
        for result in results
        if result.root and most
        for label in result.label_columns
        if (kinds := worst_rows(result, label))
    }
    if labels:
        with replacing(output_dir / MISTAKES) as partial:
            partial.touch(0o600)
            has_maps = any(result.heat_mappers for result in results)
            page = render(MISTAKES, output_dir, title="Worst mistakes", labels=labels, report=REPORT, has_maps=has_maps)
            partial.write_text(page, encoding="utf-8")
    else:
        (output_dir / MISTAKES).unlink(missing_ok=True)  # an earlier attempt's
    text = "Each label's worst mistakes are on a private page, which shows the images and is not for sharing:"
    return Section("Worst mistakes", [Link(text, MISTAKES)] if labels else [])


def worst_rows(result: Predictions, label: str) -> dict[str, np.ndarray]:
    """The rows of each kind of mistake, the worst first. A patient stands once, so that one cannot fill the page."""
    assert result.truth is not None
    columns = result.label_columns[label]
    logits, truth, called = (values[:, columns] for values in (result.logits, result.truth, result.called))
    if not (known := ~np.isnan(logits + truth).any(1) & ~result.abstains[:, columns[0]]).any():
        return {}
    if classes := result.class_label(label):
        steps = called.argmax(1) - truth.argmax(1)
        order = np.lexsort(((logits * truth).sum(1), -np.abs(steps) * classes.ordinal))
        kinds = (
            {"Graded too low": steps < 0, "Graded too high": steps > 0} if classes.ordinal else {"Confused": steps != 0}
        )
    else:
        positive = truth[:, 0] == 1
        order = np.argsort(np.where(positive, logits[:, 0], -logits[:, 0]), kind="stable")
        kinds = {"Missed": positive & ~called[:, 0], "False alarms": ~positive & called[:, 0]}
        if result.thresholds is None:  # scores that only rank
            kinds = {"Positive, with the lowest scores": positive, "Negative, with the highest scores": ~positive}
    worst = {kind: order[(wrong & known)[order]] for kind, wrong in kinds.items()}
    return {
        kind: rows[np.sort(np.unique(result.patient_numbers[rows], return_index=True)[1])]
        for kind, rows in worst.items()
    }


def _text(result: Predictions, label: str, row: int) -> str:
    assert result.truth is not None
    columns = result.label_columns[label]
    probabilities = expit(result.logits[row, columns])
    if classes := result.class_label(label):
        truth, called = (values[row, columns].argmax() for values in (result.truth, result.called))
        chance = probability(probabilities[truth])
        parts = [f"Truly {classes.outputs[truth]} (probability {chance}), called {classes.outputs[called]}"]
    else:
        parts = [f"{'Score' if result.thresholds is None else 'Probability'} {probability(probabilities[0])}"]
    if result.patients is not None and result.knows_patients:
        parts.append(f"patient {result.patients[row]}")
    parts += [f"{group} {values[row]}" for group, values in result.groups.items()]
    return ", ".join(parts)


def _outputs_to_explain(result: Predictions, label: str, row: int) -> dict[str, str]:
    """Each with its caption: the label itself, or of its classes the one that was called and the true one."""
    assert result.truth is not None
    if not result.heat_mappers:
        return {}
    if not (classes := result.class_label(label)):
        return {label: f"Evidence for {label}"}
    outputs = {
        classes.outputs[place]: role
        for role, values in (("called", result.called), ("true", result.truth))
        if (place := values[row, result.label_columns[label]].argmax()) or not classes.ordinal
    }
    return {name: f"Evidence for {name}{' or worse' * classes.ordinal} ({role})" for name, role in outputs.items()}


def _pictures(result: Predictions, label: str, row: int, path: Path) -> list[Picture]:
    """The image, then its heat maps. A file that has gone since it was scored must not cost the run its results."""
    pictures: list[Picture] = []
    try:
        image = read_picture(path, _SIDE)
        image.thumbnail((_SIDE, _SIDE))
        pictures.append(Picture(_address(image), ""))
        if captions := _outputs_to_explain(result, label, row):
            mapper = result.heat_mappers[0 if result.folds is None else result.folds[row]]
            maps = mapper(path, list(captions), (image.height, image.width), faded=False)
            pictures += map(Picture, (_address(draw_heat_map(image, each)) for each in maps), captions.values())
    except UnreadableImage:
        return [Picture("", f"The image cannot be read: {path.name}")]
    except InputError as error:  # nor must a network or a transform of the user's own that allows no map
        pictures.append(Picture("", str(error)))
    return pictures


def _address(picture: Image.Image) -> str:
    picture.save(content := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
