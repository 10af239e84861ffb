"""What the page shows a reader of one image. A blind reader is sent nothing that the model or anyone else says."""

from typing import Any

from .loop import Loop
from .questions import Question

Json = dict[str, Any]
_MOST_RELATED = 24


def open_case(loop: Loop, image: str, holder: str, reader: str, blind: bool) -> Json:
    labels, studies = loop.labels, loop.studies
    studies.require_unchanged(image)
    row, picture = studies.row(image), studies.picture(image)
    with labels.lock:
        unseen = picture not in labels.seen[reader]
        kept_back = unseen and loop.worklist.is_kept_back(row) and reader not in labels.readers.get(picture, ())
        blind |= kept_back
        if not blind:
            labels.note_seen(image, reader)
        case = labels.version(image) | {
            "image": image,
            "patient": "" if (patient := str(studies.patients[row])) == image else patient,
            "related": [{"image": each, "same_study": same} for each, same in studies.related(image)[:_MOST_RELATED]],
            "also_open": loop.worklist.hold(image, holder, reader),
            "blind": blind,
            "kept_back": kept_back,
            "seen_before": not unseen,
        }
        questions = [_question(loop, question, picture, reader, blind) for question in loop.questions]
    if blind:
        return case | {"questions": questions}
    rows = loop.predict(image)
    for entry, question in zip(questions, loop.questions, strict=True):
        entry["model"] = _suggestion(question, rows)
    return case | {"questions": questions, "novel": bool(rows[0].get("novel"))}


def _question(loop: Loop, question: Question, picture: str, reader: str, blind: bool) -> Json:
    """`saved` is the reader's own answer. An answer without a name stands in for it, so that anyone can correct it."""
    name, entries = question.name, loop.labels.votes.on(picture, question.name)
    own = [each for each in entries if each.reader == reader]
    if not (own or blind) and len(entries) == 1 and not entries[0].reader:
        own = entries
    saved = {"saved": own[0].answers[name]} if own and own[0].answers[name] in (*question.options, None) else {}
    readings = [
        {"reader": each.reader, "answer": each.answers[name], "time": each.time, "blind": each.blind}
        for each in (own if blind else entries)
    ]
    return {"name": name, "options": question.options, "readings": readings, **saved}


def _suggestion(question: Question, rows: list[Json]) -> Json:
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
        "map": (binary or likeliest)["label"],
    }
