"""The store, the blind draw and the statistics, without a server."""

import errno
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_1samp
from sklearn.metrics import cohen_kappa_score

from hma_monai import InputError, load_model, run_bundle
from hma_monai.labelling.agreement import agreement, cohens_kappa
from hma_monai.labelling.cases import open_case
from hma_monai.labelling.comparison import held_out_logits, verdict
from hma_monai.labelling.labels import LabelStore
from hma_monai.labelling.loop import loop_settings, open_loop
from hma_monai.labelling.questions import Question
from hma_monai.labelling.votes import majority

STORED = Path(__file__).parents[1] / "stored"
GRADE = Question("grade", tuple(range(5)), tuple("01234"), ordinal=True)


@pytest.fixture(scope="module")
def studies(make_studies, trained):
    with open_loop(loop_settings(make_studies()[0], {"model": trained})) as loop:
        return loop.studies


@pytest.fixture
def open_store(studies, tmp_path):
    def start(*asked):
        questions = [Question(each, (0,)) if isinstance(each, str) else each for each in asked or ("Edema", "Mass")]
        return LabelStore(tmp_path, questions, studies)

    return start


def save(store, image, answers, reader="", blind=False):
    return store.save(image, answers, store.reader(reader), None, None, blind)


def cells(path):
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    return {
        Path(row.pop("image")).name: row for row in table.drop(columns="patient", errors="ignore").to_dict("records")
    }


@pytest.fixture
def earlier(tmp_path):
    """A copy of a folder that was labelled and retrained without a journal, and a function that opens it."""
    folder = shutil.copytree(STORED / "labelling/studies", tmp_path / "studies")
    return folder, lambda: open_loop(loop_settings(folder, {"model": STORED / "v2/classifier"}))


def test_a_folder_without_a_journal_opens_whole(earlier):
    folder, start = earlier
    expected, table = (
        json.loads((STORED / "labelling/expected.json").read_text()),
        cells(folder / "labelling/labels.csv"),
    )
    agreed = {"Cardiomegaly": None, "Edema": 0}  # these two are one picture, which was labelled twice and differently
    for _ in range(2):
        with start() as loop:
            assert loop.labels.labelled() == expected["answers"] | {"1.png": agreed, "copy.png": agreed}
            assert [row["image"] for row in loop.worklist.search("", "disputed", "a", 0)["rows"]] == [
                "1.png",
                "copy.png",
            ]
            for image, probabilities in expected["probabilities"].items():
                np.testing.assert_allclose(
                    [row["probability"] for row in loop.predict(image)], probabilities, atol=1e-3
                )
    entries = list(map(json.loads, (folder / "labelling/answers.jsonl").read_text().splitlines()[1:]))
    assert {each["image"]: each["answers"] for each in entries if each["picture"]} == expected["answers"]
    for image in ("1.png", "copy.png"):
        table[image]["Cardiomegaly"] = "cannot tell"
    assert cells(folder / "labelling/labels.csv") == table
    with start() as loop:
        loop.save_label("3.png", {"Cardiomegaly": 0, "Edema": 1}, "Anna")  # anyone may correct an answer without a name
        assert loop.labels.answers("3.png") == {"Cardiomegaly": 0, "Edema": 1}
        loop.save_label("5.png", {"Cardiomegaly": 0, "Edema": 1})
        assert "7 images, 1 of them new" in loop.retrain()["summary"]


def test_answers_follow_the_picture_and_wait_for_one_that_is_away(earlier, tmp_path, capsys):
    folder, start = earlier
    (folder / "7.png").rename(tmp_path / "7.png")
    with start():
        assert "7.png" in capsys.readouterr().out
    (tmp_path / "7.png").rename(folder / "7.png")
    (folder / "3.png").rename(folder / "renamed.png")
    (folder / "5.png").rename(folder / "3.png")
    (folder / "4.png").unlink()
    with start() as loop:
        assert "4.png" in capsys.readouterr().out
        assert loop.labels.answers("7.png") == {"Cardiomegaly": 0, "Edema": 1} and not loop.labels.answers("3.png")
    assert set(cells(folder / "labelling/labels.csv")) == {
        "1.png",
        "2.png",
        "7.png",
        "a.png",
        "copy.png",
        "renamed.png",
    }
    assert json.loads((folder / "labelling/labels/renamed.png.json").read_text()) == {"Cardiomegaly": 1, "Edema": 1}
    assert not (folder / "labelling/labels/3.png.json").exists()


def test_an_imported_answer_that_was_given_up_goes_to_no_later_picture(earlier):
    folder, start = earlier
    (folder / "7.png").unlink()
    with start():
        (folder / "labelling/labels/7.png.json").unlink()
    (folder / "5.png").rename(folder / "7.png")
    with start() as loop:
        assert not loop.labels.answers("7.png")


@pytest.mark.parametrize("text", ['{"Edema": "1"}', '{"Mass": 2}', "[1]"])
def test_a_label_file_that_cannot_be_imported_is_named(text, open_store, tmp_path):
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/4.png.json").write_text(text)
    with pytest.raises(InputError, match=r"4\.png\.json cannot be imported"):
        open_store("Edema")
    assert not (tmp_path / "answers.jsonl").exists()


def test_an_edited_table_or_file_is_kept(open_store, contents, tmp_path):
    save(store := open_store("Edema"), "4.png", {"Edema": 1})
    save(store := open_store("Edema"), "5.png", {"Edema": 1})
    assert not (tmp_path / "replaced").exists()
    (tmp_path / "labels.csv").write_text("edited while it runs")
    assert store.table("labels.csv").startswith(b"image,Edema\n")
    (tmp_path / "labels.csv").write_text("edited overnight")
    (tmp_path / "labels/4.png.json").write_text('{"Edema": 0}')
    assert open_store("Edema").answers("4.png") == {"Edema": 1} and len(cells(tmp_path / "labels.csv")) == 2
    kept = set(contents(tmp_path / "replaced").values())
    assert kept == {b"edited while it runs", b"edited overnight", b'{"Edema": 0}'}


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ({"Edema": 1}, "no answer for Mass"),
        ({"Edema": 1, "Mas": 0}, "Did you mean 'Mass'"),
        ({"Edema": 0.5, "Mass": 0}, "1, 0 or null"),
        ({"Edema": "1", "Mass": 0}, "1, 0 or null"),
        ([1, 0], "must be JSON such as"),
    ],
)
def test_a_bad_label_is_refused_and_the_old_one_kept(answers, message, open_store):
    save(store := open_store(), "4.png", {"Edema": False, "Mass": None})
    with pytest.raises(InputError, match=message):
        save(store, "4.png", answers)
    assert open_store().labelled() == {"4.png": {"Edema": 0, "Mass": None}}


def test_labels_outlast_a_model_with_other_labels(open_store, tmp_path):
    first = open_store("Edema", "referable")
    for image, answer in zip(("4.png", "5.png", "6.png"), (1, None, 0), strict=True):
        save(first, image, {"Edema": answer, "referable": 0})
    first.remove("6.png")
    second = open_store("Mass", GRADE)
    assert second.labelled() == {}
    save(second, "5.png", {"Mass": 1, "grade": 3}, "Anna")
    assert cells(tmp_path / "labels.csv") == {
        "4.png": {"Edema": "1", "Mass": "cannot tell", "grade": ""},
        "5.png": {"Edema": "cannot tell", "Mass": "1", "grade": "3"},
    }
    assert set(open_store("referable").labelled()) == {"4.png", "5.png"}


def test_labels_saved_at_once_are_all_kept(open_store, tmp_path):
    images, store = [f"{number}.png" for number in range(4, 28)], open_store("Edema")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda image: save(store, image, {"Edema": 1}), images))
    assert set(cells(tmp_path / "labels.csv")) == set(open_store("Edema").labelled()) == set(images)


def test_a_kill_at_any_byte_of_a_save_loses_no_earlier_answer(open_store, tmp_path):
    journal = tmp_path / "answers.jsonl"
    save(store := open_store("Edema"), "4.png", {"Edema": 1}, "Zoë")
    start = journal.stat().st_size
    save(store, "5.png", {"Edema": 1}, "Zoë")
    whole = journal.read_bytes()
    for end in (start + 1, whole.rindex("ë".encode()) + 1, whole.rindex(b"},") + 1, len(whole) - 2, len(whole) - 1):
        journal.write_bytes(whole[:end])
        save(open_store("Edema"), "6.png", {"Edema": 0})
        assert set(open_store("Edema").labelled()) == {"4.png", "6.png", *["5.png"] * (end == len(whole) - 1)}
    journal.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n"))  # mended in a Windows editor
    assert set(open_store("Edema").labelled()) == {"4.png", "5.png"}
    for content, message in (
        (whole.replace(b"answered", b"x", 1), "Line 2"),
        (whole.replace(b"1", b"2", 1), "later release"),
    ):
        journal.write_bytes(content)
        with pytest.raises(InputError, match=message):
            open_store()
        assert journal.read_bytes() == content


def test_a_failed_write_says_whether_the_answer_is_kept(open_store, monkeypatch, tmp_path):
    def failing(number):
        def fail(*_, **__):
            raise OSError(number, "refused")

        return fail

    store = open_store("Edema")
    with monkeypatch.context() as patch, pytest.raises(InputError, match="disk is full"):
        patch.setattr("os.fsync", failing(errno.ENOSPC))
        save(store, "4.png", {"Edema": 1})
    with monkeypatch.context() as patch:
        patch.setattr("pandas.DataFrame.to_csv", failing(errno.EACCES))
        assert "are kept in answers.jsonl" in save(store, "5.png", {"Edema": 1})
    assert set(open_store("Edema").labelled()) == set(cells(tmp_path / "labels.csv")) == {"5.png"}


@given(st.lists(st.sampled_from([None, "0", "2", "4"]), max_size=7))
def test_the_table_holds_only_what_most_readers_said(answers):
    definite = sorted(filter(None, answers))
    winners = [each for each in definite if definite.count(each) > len(definite) / 2]
    assert majority(answers) == majority(answers[::-1]) == (winners[0] if winners else None)


def test_readers_are_kept_apart_and_compared_on_their_blind_answers(open_store):
    store = open_store(GRADE)
    readings = {"4.png": (0, 0), "5.png": (1, 3), "6.png": (4, 4), "7.png": (2, 1), "8.png": (2, None)}
    for image, grades in readings.items():
        for reader, grade in zip(("Anna", "Ben"), grades, strict=True):
            save(store, image, {"grade": grade}, reader, blind=True)
    assert [store.answers(image)["grade"] for image in readings] == ["0", None, "4", None, "2"]
    store.note_seen("5.png", "Ben")
    save(store, "5.png", {"grade": 1}, " ben", blind=True)
    save(store, "7.png", {"grade": 2}, "Cleo")
    store = open_store(GRADE)
    assert [store.answers(image)["grade"] for image in ("5.png", "7.png")] == ["1", "2"]
    row = agreement(store)[0]
    assert (row["readers"], row["images"], row["both_blind"], row["agreement"]) == (("Anna", "Ben"), 4, 4, 0.5)
    assert row["kappa"] == pytest.approx(cohen_kappa_score([0, 1, 4, 2], [0, 3, 4, 1], weights="quadratic"))


@given(st.integers(0, 999), st.integers(2, 5), st.booleans())
def test_kappa_is_scikit_learns(seed, classes, quadratic):
    first, second = np.random.default_rng(seed).integers(classes, size=(2, 20))
    expected = cohen_kappa_score(first, second, labels=range(classes), weights="quadratic" if quadratic else None)
    assert cohens_kappa(first, second, quadratic) == pytest.approx(expected)
    assert cohens_kappa(first * 0, second * 0, quadratic) is None


@given(st.integers(0, 999), st.floats(-1, 1), st.integers(1, 4))
def test_a_verdict_is_a_t_test_that_copies_of_a_patient_do_not_sway(seed, gain, copies):
    gains = np.random.default_rng(seed).normal(gain, size=12)
    expected = ("" if ttest_1samp(gains, 0).pvalue < 0.05 else "maybe ") + ("better" if gains.mean() > 0 else "worse")
    assert verdict(5 + gains.repeat(copies), np.full(12 * copies, 5), np.arange(12).repeat(copies)) == expected


def test_each_new_image_is_scored_once_and_with_its_patient():
    patients, is_new, seen = np.arange(40) % 9, np.arange(40) % 4 > 0, []

    def fit_and_score(left_out):
        seen.extend(set(patients[left_out]))
        return torch.arange(40)[left_out]

    assert held_out_logits(fit_and_score, is_new, patients, 0).tolist() == np.flatnonzero(is_new).tolist()
    assert sorted(seen) == list(range(9))


def read(loop, truth, mode, reader, count):
    """As the page does. Returns the images, and whether each came without suggestions."""
    found = {}
    while len(found) < count and (image := loop.next_image(mode, reader, reader, page=True)):
        found[image] = open_case(loop, image, reader, reader, blind=mode in ("blind", "second"))["blind"]
        loop.save_label(image, truth[image], reader, page=True)
    return found


def test_the_draw_owes_nothing_to_what_was_labelled_by_uncertainty(make_studies, trained, tmp_path):
    folder, truth = make_studies()

    def start(name, **keys):
        return open_loop(loop_settings(folder, {"model": trained, "output_dir": tmp_path / name} | keys))

    with start("fresh", seed=1) as loop:
        order = list(read(loop, truth, "blind", "Anna", 99))
        kept = len([row for row in range(len(truth)) if loop.worklist._share[row]])
        assert sorted(order) == sorted(truth) and abs(order.index("film.dcm") - order.index("IM0001")) == 1
        with pytest.raises(InputError, match="kept for thresholds and testing"):
            loop.retrain()
    with start("used") as loop:
        assisted = read(loop, truth, "epistemic", "Anna", len(truth) - kept)
        assert set(assisted) == set(order[kept:]) and not any(assisted.values())
        assert open_case(loop, order[-1], "tab", "Ben", blind=False)["questions"][0]["model"]
        assert "model" not in open_case(loop, order[kept - 1], "tab", "Anna", blind=False)["questions"][0]
        loop.save_label(order[kept - 1], truth[order[kept - 1]], "Anna", page=True)
        assert not (tmp_path / "used/blind.csv").exists()  # it was picked by hand, and the draw has not reached it
        loop.worklist.hold(None, "tab", "Anna")
    with start("used") as loop:
        assert list(read(loop, truth, "blind", "Anna", kept - 1)) == order[: kept - 1]
        with pytest.raises(InputError, match="only another reader can go on"):
            loop.next_image("blind", "Anna", "Anna", page=True)
        assert list(read(loop, truth, "blind", "Ben", 3)) == order[kept : kept + 3]
        assert set(cells(tmp_path / "used/blind.csv")) == {Path(image).name for image in order[: kept + 3]}
        assert loop.retrain()["labels"][0]["images"] == len(truth) - kept - 3


def test_a_drawn_image_that_is_passed_over_comes_back(make_studies, trained):
    folder, truth = make_studies()
    with open_loop(loop_settings(folder, {"model": trained})) as loop:
        first, second = (loop.next_image("blind", "tab", "Anna", page=True) for _ in range(2))
        loop.save_label(second, truth[second], "Anna", page=True)
        assert loop.worklist.draw_counts() == {"drawn": 2, "read": 1}
        assert loop.next_image("blind", "tab", "Anna", page=True) == first != second


def test_a_lease_ends(make_studies, trained, monkeypatch):
    with open_loop(loop_settings(make_studies()[0], {"model": trained})) as loop:
        first = loop.next_image("blind", "one", "Anna", page=True)
        monkeypatch.setattr("hma_monai.labelling.leases.SECONDS", 0)
        assert loop.next_image("blind", "two", "Ben", page=True) != first
        loop.worklist.hold(first, "one", "Anna")
        assert loop.next_image("blind", "three", "Cleo", page=True) == first


def test_blind_answers_set_thresholds_and_give_a_test_score(make_studies, trained, tmp_path):
    folder, truth = make_studies()
    with open_loop(loop_settings(folder, {"model": trained, "blind_share": 0.75})) as loop:
        read(loop, truth, "epistemic", "Anna", 8)
        blind = read(loop, truth, "blind", "Anna", 50)
        loop.retrain()
    keys = {"model": loop.model_folder, "dataset_dir": folder / "labelling/blind.csv", "output_dir": tmp_path / "new"}
    run_bundle("chest_xray_classification", "adapt", **keys, report=False, bootstrap_resamples=20)
    scored = pd.read_csv(tmp_path / "new/predictions.csv")
    found = {(row.image.removeprefix("../"), row.label): row.truth for row in scored.itertuples()}
    assert found == {(image, label): answer for image in blind for label, answer in truth[image].items()}
    assert "auroc" in set(pd.read_csv(tmp_path / "new/metrics.csv")["metric"])
    old, new = (load_model(model).predict(folder / "4.png")["threshold"] for model in (trained, tmp_path / "new"))
    assert old[0] != new[0]
