"""From a path to a manifest: which data set lies there, and where its images are."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ..core.errors import InputError
from .assembly import build_manifest, join
from .class_folders import FOLDER, label_folder
from .folders import is_image, is_stray
from .given_splits import add_splits
from .inventory import Inventory
from .manifest import Manifest
from .names import CLASS, PHANTOM_MARKER, PHANTOM_NOTICE
from .patients import add_patients, drop_constant_ids, header_ids
from .policy import TablePolicy
from .tables.collection import Collection, Part, read_collection
from .tables.layouts import Layout
from .tables.medmnist import read_medmnist
from .tables.rows import Rows, concatenate
from .tables.sources import Source, refuse_unreadable_tables, root_of, tables_among, tables_near

_DEFAULT_POLICY = TablePolicy()
_MEDMNIST = Layout(name="medmnist", columns={})


@dataclass(frozen=True)
class Survey:
    """A data set as its tables describe it, whether or not the images are there."""

    manifest: Manifest
    missing: dict[str, str] = field(default_factory=dict)
    """The images that have no file, each with the row that names it."""


def load_manifest(
    path: str | Path, policy: TablePolicy = _DEFAULT_POLICY, cache_dir: Path | None = None, *, elsewhere: bool = False
) -> Manifest:
    """The data set in a folder, or the rows of one label table. A plain folder of images is all "train".

    Args:
        cache_dir: where DICOM headers are cached; by default the user's cache.
        elsewhere: `policy.columns` was written for another data set, so this one may lack its titles.
    """
    found = survey(path, policy, cache_dir, elsewhere=elsewhere)
    return found.manifest.without(found.missing, allowed=policy.skip_unreadable)


def list_images(path: str | Path, cache_dir: Path | None = None) -> Manifest:
    """Every image under a folder, or one image, whatever tables lie there."""
    path = _existing(path)
    if path.suffix.lower() == ".npz":
        inventory = Inventory(path.parent, cache_dir, read_medmnist(path)["image"].tolist())
    else:
        inventory = Inventory(path, cache_dir) if path.is_dir() else Inventory(path.parent, cache_dir, [path.name])
    if not len(inventory.images) and (archive := _archive_in(path)):
        return list_images(archive, cache_dir)
    return listed(inventory)


def listed(inventory: Inventory) -> Manifest:
    """Its images, with the patients and studies that their headers and names give."""
    rows, notes = inventory.require_images(), inventory.notes()
    stated = header_ids(rows)
    drop_constant_ids(rows)
    add_patients(rows, [], infer=True)
    rows.facts["split"] = np.full(len(rows), "train", object)
    manifest = build_manifest(rows, inventory.root, FOLDER, _DEFAULT_POLICY, notes)
    return replace(manifest.with_ids(stated), passed_over=inventory.passed_over)


def survey(
    path: str | Path, policy: TablePolicy = _DEFAULT_POLICY, cache_dir: Path | None = None, *, elsewhere: bool = False
) -> Survey:
    """`load_manifest`, but with the missing images still in it."""
    path = _existing(path)
    if path.is_file() and is_image(path.parent, path.name):
        return Survey(list_images(path, cache_dir))
    if path.is_dir() and not any(path.glob("labels.*")):
        path = _archive_in(path) or path
    if path.suffix.lower() == ".npz":
        return Survey(build_manifest(read_medmnist(path), path.parent, _MEDMNIST, policy, []))
    inventory = Inventory(path if path.is_dir() else root_of(path), cache_dir)
    tables = _read_tables(path, inventory, policy, elsewhere)
    columns, layout, notes = policy.columns or {}, tables.layout, tables.notes
    if tables.tables:
        rows = concatenate([_with_images(part, inventory, len(tables.tables) > 1) for part in tables.tables])
    else:
        rows = inventory.require_images()
    drop_constant_ids(rows)
    if not tables.tables:
        layout = label_folder(rows, columns, notes)
    notes += inventory.notes()
    for part in tables.joined:
        join(rows, part.rows, part.plan.key or "image")
    if tables.unless_patients_are_known and ((rows["header patient"] == "") & (rows["patient"] == "")).any():
        raise tables.unless_patients_are_known
    add_patients(rows, notes, infer=columns.get("patient") != [])
    rows = add_splits(rows, tables.lists, inventory, notes, has_test=tables.has_test_table)
    if layout is FOLDER and "split" not in rows.facts:
        rows.facts["split"] = np.full(len(rows), "train", object)
    elif unknown := len(set(rows["image"][rows["patient"] == ""])):
        notes.append(
            f"The patient is unknown for {unknown:,} of the images. If some patients have several, add a `patient` "
            "column: or one may be both trained on and scored, which biases every score optimistically."
        )
    if (inventory.root / PHANTOM_MARKER).exists():
        notes.insert(0, PHANTOM_NOTICE)
    manifest = build_manifest(rows, inventory.root, layout, policy, notes)
    if tables.tables:
        manifest = _with_table_facts(manifest, tables, inventory)
    kept = set(manifest.images.tolist()) if inventory.missing else set()
    return Survey(manifest, {image: why for image, why in inventory.missing.items() if image in kept})


def _read_tables(path: Path, inventory: Inventory, policy: TablePolicy, elsewhere: bool) -> Collection:
    """Empty only if nothing in the folder could define a test split."""
    root = inventory.root
    chosen = None if path.is_dir() else Source(root, path.relative_to(root).as_posix())
    sources = tables_near(root)
    if not chosen and all(source.folder or source.is_list for source in sources):
        sources = tables_among(root, inventory.files)
    if sources or chosen:
        return read_collection(sources, chosen, policy, inventory.identifies, elsewhere=elsewhere)
    refuse_unreadable_tables(root, inventory.files)
    titles = [title for titles in (policy.columns or {}).values() for title in titles if title != CLASS]
    if titles and not elsewhere:
        raise InputError(f"`columns` names '{titles[0]}', but {root} holds no table. Put it there, or give its path.")
    return Collection()


def _with_images(part: Part, inventory: Inventory, has_others: bool) -> Rows:
    if part.plan.key == "image":
        split = part.source.split or ("train" if has_others else "")
        return inventory.locate(part.rows, part.plan.layout, part.source.folder, split)
    return inventory.expand(part.rows, part.plan.key or "", part.plan.layout)


def _with_table_facts(manifest: Manifest, tables: Collection, inventory: Inventory) -> Manifest:
    plan, notes = tables.tables[0].plan, list(manifest.notes)
    is_shared = plan.key == "patient" or len(plan.roles.get("image", ())) > 1
    per_patient = is_shared and len(set(manifest.patients.tolist())) < len(manifest)
    if per_patient:
        notes.append("The labels are for each patient's images together.")
    if plan.key != "image":
        used = len(manifest.excluding(inventory.missing))
        notes.append(
            f"A row's labels go to every image of its {plan.key}. Images used: {used:,} of {len(inventory.images):,}."
        )
    return replace(manifest, format=tables.format, label_unit="patient" if per_patient else "image", notes=tuple(notes))


def _existing(path: str | Path) -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"There is no folder or file {path}.")
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name  # a linked table's images lie here


def _archive_in(folder: Path) -> Path | None:
    found = sorted(path for path in folder.glob("*.npz") if "mnist" in path.name.lower() and not is_stray(path.name))
    if len(found) > 1:
        raise InputError(f"{folder} holds both {found[0].name} and {found[1].name}. Give the path of one.")
    return found[0] if found else None
