"""The images to label. No request reaches a file outside their folder."""

import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..classifier.image_set import ImageSet
from ..core.distributed import say
from ..core.errors import InputError
from ..core.files import file_sha256, fingerprint, read_json, write_json
from ..data.cache_files import file_identity, make_private_folder, use_file
from ..data.datasets import list_images
from ..data.identities import with_table_facts
from ..data.images.archives import file_behind
from ..data.images.reader import UnreadableImage, read_picture
from ..data.manifest import Manifest
from ..data.names import listing
from ..data.policy import TablePolicy
from ..data.workers import map_files


class NoSuchImage(InputError):
    pass


class Studies:
    """Finds an image by its id, which is its path within the folder. No other text is ever taken for a path.

    An image's *picture* is the SHA-256 of its file: it survives a new name, and copies share it.
    """

    def __init__(self, images: ImageSet, cache_dir: Path) -> None:
        self.images, self.root, self._paths = images, images.manifest.root, images.manifest.paths()
        self.ids: list[str] = images.manifest.images.tolist()
        facts = with_table_facts(images.manifest, TablePolicy(), cache_dir)
        for note in facts.notes[len(images.manifest.notes) :]:
            say(note)
        self.patients = _patients(images.manifest, facts)
        self.study_ids, self.views = facts.studies, facts.groups.get("view", np.full(len(self.ids), "unknown"))
        self._identities = [file_identity(path) for path in self._paths]
        self.pictures = _content_hashes(self.root, self._paths, self._identities, cache_dir)
        self._rows = {image: row for row, image in enumerate(self.ids)}
        self._rows_of: dict[str, list[int]] = {}
        for row, picture in enumerate(self.pictures):
            self._rows_of.setdefault(picture, []).append(row)
        self.is_copy = np.array([self._rows_of[picture][0] != row for row, picture in enumerate(self.pictures)])

    def __contains__(self, image: str) -> bool:
        return image in self._rows

    def row(self, image: str) -> int:
        if image not in self._rows:
            raise NoSuchImage(f"The studies have no image '{image}'. New files are seen when the server starts.")
        return self._rows[image]

    def picture(self, image: str) -> str:
        return self.pictures[self.row(image)]

    def known_patient(self, row: int) -> str:
        """Empty where an image's name only stands for a patient."""
        return "" if (patient := str(self.patients[row])) in self else patient

    def rows_of(self, picture: str) -> list[int]:
        return self._rows_of.get(picture, [])

    def related(self, image: str) -> list[tuple[str, bool]]:
        """The patient's other images, each with whether it is of the same study. Those come first."""
        row = self.row(image)
        same_study = (self.study_ids == self.study_ids[row]) & bool(self.study_ids[row])
        rows = np.flatnonzero(same_study | (self.patients == self.patients[row]))
        rows = rows[np.argsort(~same_study[rows], kind="stable")]
        return [(self.ids[other], bool(same_study[other])) for other in rows.tolist() if other != row]

    def require_unchanged(self, image: str) -> None:
        """The image's file must still be the one that its features were made from."""
        row = self.row(image)
        path = self._paths[row]
        with suppress(UnreadableImage):
            is_inside = Path(path).resolve().is_relative_to(self.root)
            if is_inside and (
                file_identity(path) == self._identities[row] or _content_hash(path) == self.pictures[row]
            ):
                return
        raise InputError(f"{image} has changed or gone since the server started. Start the server again.")


def list_studies(folder: Path, cache_dir: Path) -> Manifest:
    """Every image in `folder`, but for links that lead out of it."""
    found = list_images(folder, cache_dir)
    outside = [image for image in found.images.tolist() if not (folder / image).resolve().is_relative_to(folder)]
    if len(outside) == len(found):
        raise InputError(f"All images in {folder} are links that lead out of it. Give the folder in which they lie.")
    if outside:
        say(f"Left out, because they are links that lead out of the studies folder:{listing(outside)}")
    return found.excluding(outside)


def _content_hashes(root: Path, paths: list[str], identities: list[str], cache_dir: Path) -> list[str]:
    """Cached, so that only the first start reads every file."""
    cache, keys = cache_dir / "hashes" / f"{fingerprint(root)}.json", list(map(fingerprint, paths, identities))
    known: dict[str, str] = {}
    use_file(cache)
    with suppress(InputError):
        known = read_json(cache)
    if new := {key: path for key, path in zip(keys, paths, strict=True) if key not in known}:
        for key, found in zip(new, map_files(_content_hash, [*new.values()], "Hashing", may_fork=False), strict=True):
            if isinstance(found, UnreadableImage):
                raise found
            known[key] = found
        make_private_folder(cache_dir, cache.parent.name)
        write_json(cache, {key: known[key] for key in keys})
    return [known[key] for key in keys]


def _content_hash(path: str) -> str:
    if file_behind(path) != path:  # one of an archive's pictures
        return hashlib.sha256(read_picture(path).tobytes()).hexdigest()
    try:
        return file_sha256(Path(path))
    except OSError as error:
        raise UnreadableImage(path, str(error.strerror)) from error


def _patients(found: Manifest, facts: Manifest) -> np.ndarray:
    """From the folder's table, or else from headers and names. Failing those, an image stands for a patient."""
    stated, known = (each.ids.get("patient", np.full(len(found), "")) for each in (found, facts))
    in_table = known != stated
    # An image that the table lacks belongs with those that it lists for the same patient.
    renamed = dict(zip(found.patients[in_table].tolist(), known[in_table].tolist(), strict=True))
    return np.where(in_table, known, [renamed.get(patient, patient) for patient in found.patients.tolist()])
