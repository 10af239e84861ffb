"""Blanks, uncertain cells, and codes that could mean two things."""

import numpy as np
import pytest

from hma_monai import InputError
from hma_monai.data.datasets import survey
from hma_monai.data.names import CHEXPERT_LABELS
from hma_monai.data.policy import TablePolicy

NAN = np.nan


@pytest.fixture
def read(dataset):
    def manifest(title, cells, **policy):
        table = f"image,patient,{title}\n" + "".join(f"{n},{n},{cell}\n" for n, cell in enumerate(cells))
        return survey(dataset({"labels.csv": table}), TablePolicy(**policy)).manifest

    return manifest


@pytest.mark.parametrize(
    ("cells", "policy", "expected", "note"),
    [
        (["1", "0", ""], {}, [1, 0, NAN], "(1) count as unlabelled"),
        (["1", "0", ""], {"blank": "zeros"}, [1, 0, 0], ""),
        (["x", "", ""], {}, [1, 0, 0], "(2) count as negative"),
        (["x", "", ""], {"blank": "ignore"}, [1, NAN, NAN], ""),
        (["", "", ""], {}, [NAN, NAN, NAN], "(3) count as unlabelled"),
        (["1", "0", "-1"], {}, [1, 0, NAN], "Uncertain label cells (1) count as unlabelled"),
        (["yes", "uncertain"], {"uncertain": "ones"}, [1, 1], ""),
        (["yes", "cannot tell"], {"uncertain": "ones", "blank": "zeros"}, [1, NAN], ""),
        (["+1", "-1", ""], {"uncertain": "zeros"}, [1, 0, NAN], "(1) count as unlabelled"),
    ],
)
def test_blank_and_uncertain_cells_in_ones_own_table(read, cells, policy, expected, note):
    manifest = read("Edema", cells, **policy)
    np.testing.assert_array_equal(manifest.targets[:, 0], expected)
    assert [note in each for each in manifest.notes] == [True] * bool(note)


def test_a_table_from_chexperts_labeller_keeps_its_policy(read):
    manifest = read(",".join(CHEXPERT_LABELS), [cell + "," * 13 for cell in ("1", "0", "-1", "")])
    assert manifest.targets[:, 0].tolist() == [1, 0, 1, 0] and not manifest.targets[:, 1:].any()


def test_plus_and_minus_one_is_a_doubt(read):
    with pytest.raises(InputError, match=r"−1 but no 0 in 'Edema'.*--uncertain zeros"):
        read("Edema", ["+1", "-1"])


def test_grades_without_a_zero_are_a_doubt(read):
    grades = [1, 2, 3, 4] * 5
    with pytest.raises(InputError, match=r"from 1 to 4, with no 0.*--healthy_grade 1"):
        read("grade", grades)
    assert read("grade", grades, healthy_grade=1).targets[:4, 0].tolist() == [0, 0, 1, 1]
    assert read("grade", grades, healthy_grade=1).classes["grade"][:4].tolist() == [*"0123"]
    assert read("grade", grades, healthy_grade=0).targets[:4, 0].tolist() == [0, 1, 1, 1]
    assert read("grade", [0, *grades], healthy_grade=1).targets[:4, 0].tolist() == [0, 0, 1, 1]  # another site's table
    assert read("grade", grades, grade_threshold=3).targets[:4, 0].tolist() == [0, 0, 1, 1]
    assert read("grade", grades, grade_threshold=2).targets[:4, 0].tolist() == [0, 1, 1, 1]
    assert read("grade", grades[:4]).targets[:, 0].tolist() == [0, 1, 1, 1]


def test_the_grade_is_also_a_class(read):
    manifest = read("grade", [0, 3, ""])
    assert manifest.classes["grade"].tolist() == ["0", "3", ""]
    with pytest.raises(InputError, match="has classes"):
        manifest.with_labels(["grade"])


@pytest.mark.parametrize(("last", "blank"), [("Mass", 0), ("No Finding", NAN)])
def test_an_empty_list_of_findings_is_healthy_unless_others_say_so(read, last, blank):
    manifest = read("findings", ["edema|Mass", "", last]).with_labels(["Edema"])
    np.testing.assert_array_equal(manifest.targets[:, 0], [1, blank, 0])


@pytest.mark.parametrize("separator", ["|", "; ", ", "])
def test_findings_with_any_separator(read, separator):
    cells = [f"edema{separator}Mass", "Goitre", f"Goitre{separator}stent", "opacity, left"]
    manifest = read("findings", [f'"{cell}"' for cell in cells])
    assert manifest.labels == ("Edema", "Goitre", "Mass", "opacity, left", "stent")
    assert manifest.targets.tolist() == [[1, 0, 1, 0, 0], [0, 1, 0, 0, 0], [0, 1, 0, 0, 1], [0, 0, 0, 1, 0]]


def test_a_comma_within_a_class_name(read):
    classes = ["Pneumonia, viral", "Pneumonia, bacterial", "normal"]
    assert read("diagnosis", [f'"{name}"' for name in classes]).classes["diagnosis"].tolist() == classes


def test_accents_in_either_encoding_are_one_class(read, dataset):
    whole, in_parts = "\u00d6dem", "O\u0308dem"
    assert read("diagnosis", [whole, in_parts, "Erguss"]).classes["diagnosis"].tolist() == [whole, whole, "Erguss"]
    folders = survey(dataset({}, [f"{in_parts}/a.png", "Erguss/b.png"])).manifest
    assert folders.classes["class"].tolist() == ["Erguss", whole]
