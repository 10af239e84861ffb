"""The splits that a data set defines outside its table: in lists and in folders."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..core.errors import InputError
from .folders import Index, split_of_file
from .inventory import Inventory
from .names import DEVELOPMENT, listing
from .tables.cells import id_key
from .tables.collection import Part
from .tables.rows import Rows, mapped


def add_splits(rows: Rows, lists: Sequence[Part], inventory: Inventory, notes: list[str], *, has_test: bool) -> Rows:
    """`rows` with a split each, or with none. Only a folder without a table loses rows: those that no list names.

    Args:
        has_test: the data set has a test split, even if it is not among `rows`.
    """
    if lists and (rows["split"] == "").any():
        rows = _from_lists(rows, lists, inventory, notes)
    if (rows["split"] == "").any():
        folders = mapped(split_of_file, rows["image"])
        present = np.array([image not in inventory.missing for image in rows["image"].tolist()], bool)
        in_folders = set(folders[present])
        if len({*in_folders, *rows["split"]} - {""}) > 1 or {""} < in_folders - {"train"}:  # or some are held out
            rows.fill("split", folders)
            notes.append("The splits are taken from the folders' names.")
    given = set(rows["split"].tolist())
    if given <= {""}:
        rows.facts.pop("split", None)
        return rows
    meanings = {"": "train", DEVELOPMENT: "valid" if given & {"train", ""} else "train"}
    if not has_test and "test" not in given and "valid" in {meanings.get(split, split) for split in given}:
        meanings = {split: "test" if meanings.get(split, split) == "valid" else "train" for split in given}
        notes.append("There is no test split, so the validation split is scored.")
    rows.facts["split"] = mapped(lambda split: meanings.get(split, split), rows["split"])
    return rows


def _from_lists(rows: Rows, lists: Sequence[Part], inventory: Inventory, notes: list[str]) -> Rows:
    """With a list of training images alone, the rest are test images. With other lists alone, they are for training."""
    index = Index(inventory.root, set(rows["image"].tolist()))
    splits = defaultdict(set)
    used = []
    for part in lists:
        if members := _members(part, rows, index):
            used.append(part)
        for image in members:
            splits[image].add(part.source.split)
    if not used:
        _refuse_unmatched_lists(lists, inventory)
        notes += [
            f"{part.source.file} is not read: it names none of the labelled images."
            for part in lists
            if not part.rows.is_labelled
        ]
        return rows
    named = {part.source.split for part in lists}
    rest = "train" if "train" not in named else "test" if "test" not in named else ""
    open_rows = np.flatnonzero(rows["split"] == "")
    found = [splits.get(image) or {rest} for image in rows["image"][open_rows].tolist()]
    found = [each - {"train"} if each == {"train", "valid"} else each for each in found]  # as in train_val and val
    wrong = [
        f"{rows['image'][row]} ({rows.place(row)}) is in {' and '.join(sorted(each)) or 'none'}"
        for row, each in zip(open_rows, found, strict=True)
        if len(each) > 1 or (each == {""} and "table" in rows.facts)
    ]
    files = ", ".join(part.source.file for part in lists)
    if wrong:
        raise InputError(f"Each image must be in exactly one of {files} in {inventory.root}, but:{listing(wrong)}")
    rows.facts["split"] = rows["split"].copy()
    rows.facts["split"][open_rows] = [min(each) for each in found]
    if (unlisted := rows["split"] == "").any():
        notes.append(f"Images that are in none of {files} are left out ({unlisted.sum():,}).")
    return rows.take(~unlisted)


def _members(part: Part, rows: Rows, index: Index) -> set[str]:
    """The images that a list names: by their paths, or else by their names, studies or patients."""
    names = part.rows[part.plan.key or "image"].tolist()
    in_its_folder = [lambda file: split_of_file(file) == part.source.split]
    found = {
        image
        for name in (names if part.plan.key == "image" else ())
        for image in index.fitting(name, in_its_folder) or _only(index.fitting(name.rpartition("/")[2], in_its_folder))
    }
    keys = set() if found else set(map(id_key, names))
    for role in ("patient", "header patient", "study", "accession") if keys else ():
        if not found and role in rows.facts:
            found = set(rows["image"][mapped(lambda name: id_key(name) in keys, rows[role]).astype(bool)])
    return found


def _only(images: list[str]) -> list[str]:
    return images if len(images) == 1 else []


def _refuse_unmatched_lists(lists: Sequence[Part], inventory: Inventory) -> None:
    """A list of text that names nothing in the folder may name test patients in a way that we do not see."""
    for part in lists:
        names = part.rows["image"].tolist()
        if part.source.is_list and names and not any(map(inventory.index.fitting, names)):
            raise InputError(
                f"{part.source.path} seems to list the {part.source.split} split, but its lines, such as '{names[0]}', "
                "name no image, study or patient here. Correct them, or move the file away."
            )
