"""Folders, files on disk, splits, and the manifest's own operations."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hma_monai import InputError
from hma_monai.data.datasets import list_images, load_manifest, survey
from hma_monai.data.policy import TablePolicy
from hma_monai.data.records import write_splits
from hma_monai.data.splits import hashed_splits, patient_folds, patient_subset

STRAYS = dict.fromkeys([".DS_Store", "._a.png", "Thumbs.db", "README.txt", "__MACOSX/a.png", "._labels.csv"], "x")


def test_a_plain_folder_is_searched_recursively_for_images_only(dataset):
    dicom = bytes(128) + b"DICM"
    run = {"out/run.json": "{}", "out/.lock": "", "out/splits.csv": "image", "out/figure.png": ""}
    folder = dataset(STRAYS | run | {"s/1.2.840": dicom, "DICOMDIR": dicom}, ["b/c/d.JPG", "a.png", "f.jfif"])
    (folder / "b" / "loop").symlink_to(folder)
    (folder / "linked").symlink_to(dataset({}, ["e.tif"]))
    manifest = load_manifest(folder)
    assert manifest.images.tolist() == ["a.png", "b/c/d.JPG", "f.jfif", "linked/e.tif", "s/1.2.840"]
    assert (manifest.format, manifest.labels, set(manifest.splits)) == ("folder", (), {"train"})
    assert list_images(folder / "a.png").paths() == [str(folder / "a.png")]
    with pytest.raises(InputError, match="has no labels"):
        manifest.with_labels(["Edema"])


@pytest.mark.parametrize(
    "tables",
    [
        {"metadata.csv": "scan,set\na.png,test"},
        {"labels.xlsx": "not a workbook"},
        {"labels.xls": "old"},
        {"trainLabels.csv.zip": "packed"},
        {"test_list.txt": "Jane Doe"},
        {"renamed.npz": "packed"},
        {"inner/sheet.csv": "scan,split\na.png,test"},
        {"labels.csv": "image\nb.png", "labels.tsv": "image\na.png"},
    ],
    ids=",".join,
)
def test_a_table_that_we_cannot_use_never_makes_every_image_a_training_image(dataset, tables):
    folder = dataset(tables, ["a.png", "b.png"])
    with pytest.raises(InputError, match=next(iter(tables))):
        load_manifest(folder)
    assert len(list_images(folder)) == 2


def test_absent_empty_and_garbled_folders(dataset, tmp_path):
    with pytest.raises(InputError, match="no folder or file"):
        load_manifest(tmp_path / "absent")
    with pytest.raises(InputError, match="no images"):
        load_manifest(dataset(STRAYS))
    with pytest.raises(InputError, match="not UTF-8"):
        load_manifest(dataset({}, [os.fsdecode(b"caf\xe9.png")]))


@pytest.mark.parametrize("files", [["a.jpg", "a.tif"], ["x/a.png", "y/a.png"]])
def test_two_files_that_fit_one_id(dataset, files):
    with pytest.raises(InputError, match=f"'a.png' fits {files[0]} and {files[1]}.*labels.csv, row 2"):
        load_manifest(dataset({"labels.csv": "image\na.png"}, files))


def test_the_exact_name_wins_and_accents_match_in_either_encoding(dataset):
    folder = dataset({"labels.csv": "image\na.png\né.png"}, ["x/a.png", "x/a.jpg", "e\u0301.png"])
    assert load_manifest(folder).images.tolist() == ["x/a.png", "e\u0301.png"]


def test_skipped_images_are_recorded_and_names_stay_text(dataset, tmp_path):
    folder = dataset({"labels.csv": "image,patient,split\n=a.png,@1,train\nb.png,2,test"}, ["=a.png"])
    manifest = load_manifest(folder, TablePolicy(skip_unreadable=True))
    assert manifest.skipped == {"b.png": "no such file (labels.csv, row 3)"}
    write_splits(tmp_path, manifest.split("train"), {})
    assert (tmp_path / "splits.csv").read_text() == "image,patient,split\n'=a.png,'@1,train\nb.png,,skipped\n"


def visits(patients):
    return "image,patient,view,Edema\n" + "".join(
        f"{p}a,{p},PA,1\n{p}b,{p},{'LL' if p % 3 else 'AP'},\n" for p in patients
    )


def test_a_made_split_depends_on_the_patient_and_split_seed_alone(dataset):
    def tested(patients, **policy):
        folder = dataset({"labels.csv": visits(patients)})
        manifest = survey(folder, TablePolicy(**policy)).manifest
        assert [path.name for path in folder.iterdir()] == ["labels.csv"]
        assert set(manifest.split("test").patients).isdisjoint(manifest.split("train").patients)
        assert len(manifest.for_scoring()) == len(manifest)
        return set(map(int, manifest.split("test").patients))

    everyone = tested(range(300))
    assert 40 < len(everyone) < 80
    assert tested(range(299, -1, -1), frontal_only=True, uncertain="ignore", blank="ignore") == everyone
    assert tested(range(0, 300, 2)) == {patient for patient in everyone if patient % 2 == 0}
    assert tested(range(300), split_seed=1) != everyone


def test_hashed_splits_never_change_between_releases():
    """Or a backbone from one release would have seen the test patients of the next."""
    assert np.flatnonzero(hashed_splits(np.arange(30).astype(str), 0) == "test").tolist() == [2, 3, 13, 19, 20, 22]


def test_copies_of_a_file_do_not_straddle_a_made_split(dataset):
    table = "id_code,diagnosis\n" + "".join(f"{kind}{number},0\n" for kind in "ab" for number in range(30))
    folder = dataset({"train.csv": table}, [f"a{number}.png" for number in range(30)])
    for number in range(30):
        shutil.copy(folder / f"a{number}.png", folder / f"b{number}.png")
    manifest = load_manifest(folder)
    assert manifest.splits[:30].tolist() == manifest.splits[30:].tolist()
    assert (len(set(manifest.patients)), set(manifest.splits)) == (30, {"train", "test"})


def test_subsets_are_nested_whole_patients(dataset):
    manifest = survey(dataset({"labels.csv": visits(range(200))})).manifest
    tiny, small, large = (patient_subset(manifest, fraction, seed=3) for fraction in (0.001, 0.1, 0.5))
    assert (len(tiny), len(small), len(large), len(patient_subset(manifest, 1, 3))) == (2, 40, 200, 400)
    assert set(tiny) < set(small) < set(large)
    assert set(pd.Series(manifest.patients[small]).value_counts()) == {2}
    assert set(small) != set(patient_subset(manifest, 0.1, seed=4))


@given(st.lists(st.integers(0, 20), min_size=1, max_size=40), st.integers(2, 5), st.integers(0, 9))
def test_folds_are_even_by_patient_and_ignore_row_order(numbers, count, seed):
    patients = np.array(numbers).astype(str)
    folds = patient_folds(patients, count, seed)
    pairs = set(zip(patients, folds, strict=True))
    assert len(pairs) == len(set(numbers))
    assert np.ptp(np.bincount([fold for _, fold in pairs], minlength=count)) <= 1
    assert patient_folds(patients[::-1], count, seed).tolist() == folds[::-1].tolist()


def test_label_names_match_across_data_sets(dataset):
    manifest = survey(dataset({"labels.csv": "image,effusion,Rib_Fracture\na,1,0"})).manifest
    assert manifest.shared_labels(["Edema", "rib fracture", "Pleural Effusion"]) == ("rib fracture", "Pleural Effusion")
    assert manifest.with_labels(["rib fracture", "Effusion"]).targets.tolist() == [[0, 1]]
    with pytest.raises(InputError, match="Did you mean 'Pleural Effusion'"):
        manifest.with_labels(["Plural Effusion"])
    with pytest.raises(InputError, match="twice"):
        manifest.with_labels(["Effusion", "Pleural Effusion"])


def test_the_fingerprint_follows_the_content_not_the_folder(dataset):
    table = "image,patient,split,Edema\na,p,train,1"
    changes = [("", ""), ("", ""), ("\na", "\nb"), (",p,", ",q,"), ("train", "test"), ("1", "0"), ("Edema", "Mass")]
    prints = [survey(dataset({"labels.csv": table.replace(*change)})).manifest.fingerprint() for change in changes]
    assert prints[0] == prints[1] and len(set(prints)) == len(changes) - 1
