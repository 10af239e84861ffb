"""What the page shows a reader of one image. A blind reader is sent nothing that the model or anyone else says."""

from typing import Any

from ..classifier.heat_maps import HeatMapper
from ..reporting.wording import joined
from .loop import Loop
from .questions import Answers, Question

Json = dict[str, Any]
_MOST_RELATED = 24


def open_case(loop: Loop, image: str, holder: str, reader: str, blind: bool) -> Json:
    labels, studies = loop.labels, loop.studies
    studies.require_unchanged(image)
    row, picture = studies.row(image), studies.picture(image)
    with labels.lock:
        unseen = picture not in labels.seen[reader]
        has_answered = reader in labels.votes.readers.get(picture, ())
        reserved = not blind and unseen and not has_answered and loop.worklist.is_reserved(row)
        blind |= reserved
        if not blind:
            labels.note_seen(image, reader)
        case = labels.version(image) | {
            "image": image,
            "patient": studies.known_patient(row),
            "related": [{"image": each, "same_study": same} for each, same in studies.related(image)[:_MOST_RELATED]],
            "also_open": loop.worklist.hold(image, holder, reader),
            "blind": blind,
            "reserved": reserved,
            "seen_before": not unseen,
        }
        questions = [_question(loop, question, picture, reader, blind) for question in loop.questions]
    if blind:
        return case | {"questions": questions}
    rows, mapped = loop.predict(image), HeatMapper(loop.model).labels
    for entry, question in zip(questions, loop.questions, strict=True):
        entry["model"] = _suggestion(question, rows, mapped)
    return case | {"questions": questions, "novel": bool(rows[0].get("novel"))}


def tell_dissent(loop: Loop, image: str, reader: str, given: Answers) -> str:
    """Which of a reader's saved answers the table does not hold. Whoever is told this is no longer blind."""
    agreed = loop.labels.answers(image)
    if not (outvoted := [name for name, answer in given.items() if answer not in (None, agreed[name])]):
        return ""
    loop.labels.note_seen(image, reader)
    return f"Readers disagree on {joined(outvoted)}, so the table does not hold your answer. Go back to see theirs."


def _question(loop: Loop, question: Question, picture: str, reader: str, blind: bool) -> Json:
    """`saved` is the reader's own answer. One without a name stands in for it, so that anyone can correct it.

    Where those two differ the question is open again, and answering it replaces both.
    """
    name, entries = question.name, loop.labels.votes.on(picture, question.name)
    own = [each for each in entries if each.reader == reader]
    shown = own if blind else entries
    standing = {each.answers[name] for each in shown if each.reader in (reader, "") and (own or len(entries) == 1)}
    saved = {"saved": standing.pop()} if len(standing) == 1 and standing <= {*question.options, None} else {}
    readings = [
        {"reader": each.reader, "answer": each.answers[name], "time": each.time, "blind": each.blind} for each in shown
    ]
    return {"name": name, "options": question.options, "readings": readings, **saved}


def _suggestion(question: Question, rows: list[Json], mapped: list[str]) -> Json:
    """For a binary label, the likelier answer: the threshold is for screening, and says yes far more often."""
    own = [rows[place] for place in question.outputs]
    if own[0]["probability"] is None:
        return {"abstained": "it has not learned this label"}
    if own[0].get("abstained"):
        return {"abstained": own[0]["abstained"]}
    likeliest = max(own, key=lambda row: (row["positive"] or 0, row["probability"]))
    answer = question.classes[own.index(likeliest)] if question.classes else int(likeliest["probability"] >= 0.5)
    binary = likeliest if not question.classes else None if question.implied is None else rows[question.implied]
    return {
        "answer": answer,
        "shares": [row["probability"] for row in own] if question.classes else [],
        "finding": binary and {key: binary[key] for key in ("label", "probability", "threshold", "positive")},
        "uncertainty": likeliest["model_uncertainty"],
        "map": label if (label := (binary or likeliest)["label"]) in mapped else None,
    }
