"""Dividing patients. The split is by a hash of each id, so the order of a table's rows never matters."""

import hashlib

import numpy as np
import pandas as pd

from .manifest import Manifest

TEST_SHARE = 0.2


def hashed_splits(patients: np.ndarray, seed: int) -> np.ndarray:
    """A split per row. A patient keeps theirs when others are added or removed, so test patients stay unseen."""
    return np.where(patient_hashes(patients, f"split {seed}") < TEST_SHARE, "test", "train")


def patient_hashes(patients: np.ndarray, purpose: str) -> np.ndarray:
    """For each row, its patient's number in [0, 1). Those of two purposes are independent."""
    codes, hashes = _hashes(patients, purpose)
    return hashes[codes]


def patient_subset(manifest: Manifest, fraction: float, seed: int) -> np.ndarray:
    """The rows of `fraction` of the patients, and at least one. A smaller subset lies within a larger one."""
    ranks = _ranks(manifest.patients, f"subset {seed}")
    return np.flatnonzero(ranks < max(1, round(fraction * (ranks.max(initial=-1) + 1))))


def patient_folds(patients: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """A fold number per row. The folds' numbers of patients differ by at most one."""
    return _ranks(patients, f"folds {seed}") % folds


def _ranks(patients: np.ndarray, purpose: str) -> np.ndarray:
    """For each row, its patient's rank in a hash-based shuffle."""
    codes, hashes = _hashes(patients, purpose)
    return hashes.argsort().argsort()[codes]


def _hashes(patients: np.ndarray, purpose: str) -> tuple[np.ndarray, np.ndarray]:
    """Each row's patient as an index, and for each patient a number in [0, 1)."""
    codes, distinct = pd.factorize(np.asarray(patients, dtype=object))
    texts = (f"{purpose} {patient}".encode() for patient in distinct)
    digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts)
    return codes, np.frombuffer(digests, "<u8") / 2.0**64
