"""What a reader is asked of each image: yes or no for a binary label, and which class for a label with classes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..classifier.kinds import Ordinal
from ..classifier.model import Model
from ..core.errors import InputError, did_you_mean
from ..data.class_labels import split_name

Answer = int | str | None
"""1 or 0, the name of a class, or None for "cannot tell"."""
Answers = dict[str, Answer]


@dataclass(frozen=True)
class Question:
    name: str
    outputs: tuple[int, ...]
    """Its places among the model's outputs."""
    classes: tuple[str, ...] = ()
    ordinal: bool = False
    implied: int | None = None
    """The place of an output that follows from the answer, as `referable` does from a grade. It is never asked."""

    @property
    def options(self) -> tuple[int | str, ...]:
        return self.classes or (1, 0)

    def parse(self, given: Any) -> Answer:
        answer = str(given) if self.classes and type(given) is int else given
        if answer is not None and answer not in self.options:
            raise InputError(f"The answer for {self.name} must be {', '.join(map(str, self.options))} or null.")
        return answer if answer is None or self.classes else int(answer)

    def targets(self, answer: Answer) -> list[float]:
        """One for each of its outputs; NaN unless the answer is one of the options."""
        if answer not in self.options:
            return [np.nan] * len(self.outputs)
        return [float(answer == option) for option in self.classes or (1,)]


def questions_of(model: Model) -> tuple[Question, ...]:
    found = {place: Question(label, (place,)) for place, label in enumerate(model.labels)}
    for kind, places in model.classifier.readout.kinds.with_classes():
        names, classes = zip(*(split_name(found.pop(place).name) for place in places), strict=True)
        implied = found.pop(places.stop).outputs[0] if kind.outputs > kind.count else None
        found[places.start] = Question(names[0], tuple(places), classes, isinstance(kind, Ordinal), implied)
    return tuple(found[place] for place in sorted(found))


def parse_answers(questions: Iterable[Question], given: Any, image: str) -> Answers:
    """An answer to every question, and nothing else."""
    asked = {question.name: question for question in questions}
    if not isinstance(given, dict):
        raise InputError(f'The label of {image} must be JSON such as {{"Edema": 1}}, with null for "cannot tell".')
    if unknown := [name for name in given if name not in asked]:
        raise InputError(f"The model has no label '{unknown[0]}' to answer.{did_you_mean(unknown[0], asked)}")
    if missing := [name for name in asked if name not in given]:
        raise InputError(f'The label of {image} has no answer for {", ".join(missing)}. Null means "cannot tell".')
    return {name: question.parse(given[name]) for name, question in asked.items()}


def output_targets(questions: Iterable[Question], answers: Iterable[Mapping[str, Answer]], outputs: int) -> np.ndarray:
    """float32 (images, outputs): 1, 0 or NaN. An implied output is left NaN."""
    answers = list(answers)
    targets = np.full((len(answers), outputs), np.nan, np.float32)
    for question in questions if answers else ():
        targets[:, question.outputs] = [question.targets(each.get(question.name)) for each in answers]
    return targets
