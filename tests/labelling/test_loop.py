import errno
import io
import shutil
from copy import deepcopy
from functools import partial

import imagecodecs
import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

from hma_monai import InputError, load_model, run_bundle
from hma_monai.data.datasets import list_images, load_manifest
from hma_monai.data.images.reader import read_image
from hma_monai.export.packing import pack
from hma_monai.labelling.cases import open_case
from hma_monai.labelling.loop import LoopSettings, loop_settings, open_loop
from hma_monai.labelling.pictures import full_picture


@pytest.fixture
def site(make_studies, trained):
    """A function that opens the loop on a new folder of studies, that folder, and each image's true answers."""
    studies, truth = make_studies()
    defaults = {"model": trained, "dataset_dir": studies, "output_dir": studies / "labelling", "blind_share": 0}
    return lambda **keys: open_loop(LoopSettings.parse(defaults | keys)), studies, truth


def probabilities(loop, images):
    return np.array([[row["probability"] for row in loop.predict(image)] for image in images])


def shown(path):
    return Image.open(io.BytesIO(full_picture(path).body))


def label_all(loop, truth, turned=False):
    """`turned` answers disagree with the shipped model, so that retraining has to change it."""
    for image, answers in truth.items():
        loop.save_label(image, {name: answer ^ turned for name, answer in answers.items()})


def test_predictions_are_the_bundles_before_and_after_retraining(site, trained, bundle_predictions, contents):
    start, studies, truth = site
    images, shipped = contents(studies), contents(trained)

    def assert_served(loop, bundle):
        expected = bundle_predictions(bundle, studies).drop(columns=["patient", "study", "accession"], errors="ignore")
        for image in list(truth)[:5]:  # PNG, JPEG and DICOM
            for rows in (loop.predict(image), loop.predict_file(studies / image)):
                served = pd.DataFrame(rows).set_index("label").astype({"positive": "Int8"})
                pd.testing.assert_frame_equal(served, expected.loc[image], check_dtype=False, atol=1e-4)

    with start() as loop:
        assert_served(loop, trained)
        before = probabilities(loop, truth)
        label_all(loop, truth, turned=True)
        assert all(row["changed"] for row in loop.retrain()["labels"])
        after = probabilities(loop, truth)
        assert np.abs(after - before).mean() > 0.1
        assert_served(loop, loop.model_folder)
    with start() as again:
        assert len(again.labels.labelled()) == len(truth) and again.next_image() is None
        np.testing.assert_array_equal(probabilities(again, truth), after)
    assert contents(trained) == shipped
    assert {name: data for name, data in contents(studies).items() if not name.startswith("labelling/")} == images
    assert load_manifest(studies).format == "folder"  # our labels.csv does not pass for the folder's own


def test_the_label_table_trains_where_it_lies_with_default_settings(site, train):
    start, studies, truth = site
    truth["=1+1.png"] = truth.pop("4.png")
    (studies / "4.png").rename(studies / "=1+1.png")
    truth["5.png"] |= {"Cardiomegaly": None}
    with start() as loop:
        for image, answers in truth.items():
            loop.save_label(image, answers)
    table = load_manifest(studies / "labelling/labels.csv").with_labels(loop.model.labels)
    images = [image.removeprefix("../") for image in table.images]
    assert sorted(images) == sorted(truth)
    np.testing.assert_array_equal(table.targets, np.array([list(truth[image].values()) for image in images], float))
    splits = pd.read_csv(train(dataset_dir=studies / "labelling/labels.csv") / "splits.csv", index_col="image")
    patients = dict(zip(images, table.patients, strict=True))
    assert patients["film.dcm"] == patients["IM0001"] != patients["5.png"]
    assert splits.loc["../film.dcm", "split"] == splits.loc["../IM0001", "split"]


def test_fundus_photographs(train, tiny_backbone, fundus_phantoms, fundus_phantoms_elsewhere, write_dicom, tmp_path):
    model = train("fundus_dr_classification", dataset_dir=fundus_phantoms, backbone=tiny_backbone(modality="fundus"))
    studies = tmp_path / "studies"
    studies.mkdir()
    picture = Image.open(list_images(fundus_phantoms_elsewhere).paths()[0])
    picture.save(studies / "eye.png")
    write_dicom(studies / "eye.dcm", picture, "7")
    with open_loop(LoopSettings.parse({"model": model, "dataset_dir": studies, "output_dir": tmp_path / "o"})) as loop:
        assert loop.predict("eye.png") == loop.predict("eye.dcm")
        assert shown(studies / "eye.dcm").tobytes() == picture.tobytes()
        np.testing.assert_array_equal(loop.heat_map("eye.dcm", "referable"), loop.heat_map("eye.png", "referable"))
        loop.save_label("eye.png", {"referable": True})
        before = loop.predict("eye.dcm")[0]["probability"]
        loop.retrain()
        assert loop.predict("eye.dcm")[0]["probability"] > before


def test_images_come_by_model_uncertainty_and_wait_once_passed_over(site):
    start, _, truth = site
    with start() as loop:
        doubt = {image: sum(row["model_uncertainty"] for row in loop.predict(image)) for image in truth}
        first, *others = sorted(truth, key=doubt.get, reverse=True)
        loop.save_label(first, truth[first])
        offered = [loop.next_image() for _ in others]
        np.testing.assert_allclose([doubt[image] for image in offered], [doubt[image] for image in others], atol=1e-4)
        assert loop.next_image() == offered[0]
        at_random = [loop.next_image("random") for _ in others[1:]]
        assert at_random != offered[1:] and set(at_random) == set(offered[1:])


def test_patients_come_from_dicom_headers_and_the_folders_table(site, write_dicom):
    start, studies, _ = site
    for number in range(51):
        write_dicom(studies / f"anonymised{number}.dcm", Image.new("L", (8, 8), number), "ANONYMOUS")
    (studies / "labels.csv").write_text("image,patient\n4.png,anna\n5.png,anna\n6.png,ben\n7.png,\nfilm.dcm,cleo\n")
    with start() as loop:
        patient = dict(zip(loop.studies.ids, loop.studies.patients, strict=True))
    assert (
        patient["film.dcm"] == patient["IM0001"] == "cleo" != patient["4.png"] == patient["5.png"] != patient["6.png"]
    )
    assert patient["7.png"] != patient["8.png"] and patient["anonymised0.dcm"] != patient["anonymised1.dcm"]


def test_a_table_without_patients_makes_none_up(site):
    start, studies, truth = site
    (studies / "labels.csv").write_text("image,Edema\n4.png,0\n5.png,1\n")
    with start() as loop:
        label_all(loop, {image: truth[image] for image in ("4.png", "6.png")})
        assert open_case(loop, "4.png", "tab", "Anna", blind=True)["patient"] == ""
    assert not load_manifest(studies / "labelling/labels.csv").knows_patients


def test_the_pictures_of_a_medmnist_archive_can_be_labelled(trained, tmp_path):
    studies, pictures = tmp_path / "studies", np.random.default_rng(0).integers(0, 256, (3, 2, 28, 28), np.uint8)
    studies.mkdir()
    arrays = {f"{part}_images": images for part, images in zip(("train", "val", "test"), pictures, strict=True)}
    arrays |= {f"{part}_labels": np.zeros((2, 14), np.uint8) for part in ("train", "val", "test")}
    np.savez(studies / "chestmnist.npz", **arrays)
    keys = {"model": trained, "dataset_dir": studies, "output_dir": tmp_path / "labelling"}
    with open_loop(LoopSettings.parse(keys)) as loop:
        image = "chestmnist.npz/val/000001"
        np.testing.assert_array_equal(shown(studies / image), pictures[1, 1])
        loop.save_label(image, dict.fromkeys(loop.model.labels, 1))
        assert [row["positives"] for row in loop.retrain()["labels"]] == [1, 1]


def test_failed_training_keeps_the_old_model(site, monkeypatch, contents):
    start, _, truth = site
    truth = dict(list(truth.items())[:16])
    with start() as loop:
        with pytest.raises(InputError, match="Label some images first"):
            loop.retrain()
        label_all(loop, truth, turned=True)
        loop.retrain()
        served, stored = probabilities(loop, truth), contents(loop.model_folder.parent)
        label_all(loop, truth)

        def full_disk(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch, pytest.raises(InputError, match="disk is full"):
            patch.setattr("torch.save", full_disk)
            loop.retrain()
        np.testing.assert_array_equal(probabilities(loop, truth), served)
        assert contents(loop.model_folder.parent) == stored
        loop.retrain()
        assert np.abs(probabilities(loop, truth) - served).mean() > 0.1


def test_the_retrained_model_says_so_packs_and_is_not_scored_on_its_labels(site, contents, tmp_path):
    start, studies, truth = site
    with start() as loop:
        label_all(loop, dict(list(truth.items())[:40]), turned=True)
        loop.retrain()
    assert "on 40 images of 39 patients" in load_model(loop.model_folder).facts["Retrained in MONAI Label"]
    pack(loop.model_folder, tmp_path / "packed")
    files = contents(tmp_path / "packed")
    assert b"NLL before" in files["docs/README.md"] and b"On the test split" not in files["docs/README.md"]
    assert not [name for name, data in files.items() if b"film.dcm" in data or b"pid-wv0042" in data]

    copy = shutil.copytree(studies, tmp_path / "copy")
    pd.DataFrame(truth).T.rename_axis("image").to_csv(copy / "labels.csv")
    keys = {"dataset_dir": copy, "output_dir": tmp_path / "scores", "report": False, "bootstrap_resamples": 20}
    run_bundle("chest_xray_classification", "evaluate", model=loop.model_folder, **keys)
    assert set(pd.read_csv(tmp_path / "scores/predictions.csv")["image"]) == set(list(truth)[40:])


def test_nothing_outside_the_studies_is_read(site):
    start, studies, truth = site
    with start() as loop:
        assert set(loop.studies.ids) == set(truth)
        for image in ("link.png", "../outside.png", str(studies.parent / "outside.png"), "labelling/run.json"):
            for action in (loop.predict, partial(loop.heat_map, label=""), partial(loop.save_label, answers={})):
                with pytest.raises(InputError, match="have no image"):
                    action(image)
        (studies / "4.png").unlink()
        (studies / "4.png").symlink_to(studies.parent / "outside.png")
        shutil.copy(studies / "6.png", studies / "5.png")
        for image in ("4.png", "5.png"):
            with pytest.raises(InputError, match="has changed or gone"):
                loop.predict(image)
        (studies / "6.png").touch()  # as a backup may: its content is what counts
        assert loop.predict("6.png")


def test_folders_that_cannot_be_used(site, trained, make_studies, tmp_path):
    start, studies, truth = site

    def refused(message, **keys):
        with pytest.raises(InputError, match=message), start(**keys):
            pass

    refused("holds no trained model", model=tmp_path)
    refused("There is no folder", dataset_dir=tmp_path / "absent")
    refused("inside the model's folder", output_dir=trained / "labels")
    for folder in (studies, studies.parent, studies / "ward 7"):
        refused("holds other files", output_dir=folder)
    (studies / "broken.png").write_bytes(b"not a picture")
    refused("broken.png")
    with start(skip_unreadable=True) as loop:
        refused("Another run is writing")
        loop.save_label("4.png", truth["4.png"])
        loop.retrain()
    assert "broken.png" in (studies / "labelling/skipped.csv").read_text()
    refused("Give the model that you started with", model=loop.model_folder)
    refused("a different run", dataset_dir=make_studies()[0])
    moved = studies.rename(tmp_path / "moved")
    with start(dataset_dir=moved, output_dir=moved / "labelling", skip_unreadable=True) as loop:
        assert loop.labels.labelled() == {"4.png": truth["4.png"]}


def test_a_round_is_judged_on_what_the_model_in_use_has_not_learned(site):
    start, _, truth = site
    first, later = dict(list(truth.items())[:50]), dict(list(truth.items())[50:])
    with start() as loop:
        label_all(loop, first, turned=True)
        assert {row["verdict"] for row in loop.retrain()["labels"]} == {"better"}
        label_all(loop, later, turned=True)
        given = 1 - np.array([list(answers.values()) for answers in later.values()])
        expected = -np.log(np.abs(1 - given - probabilities(loop, later))).mean(0)
    with start() as loop:
        report = loop.retrain()
        assert "80 images, 30 of them new" in report["summary"] and not report["repeated"]
        np.testing.assert_allclose([float(row["nll_before"]) for row in report["labels"]], expected, atol=1e-3)
        assert loop.retrain() == report | {"repeated": True} and len(loop.history.rounds) == 2
    shutil.rmtree(loop.model_folder)
    with start() as loop:
        assert "80 of them new" in loop.retrain()["summary"] and loop.is_retrained


def test_a_clearly_worse_model_is_not_served(site, monkeypatch):
    start, _, truth = site

    def spoiled(shipped, *_):
        readout = deepcopy(shipped)
        readout.heads[0].linear.bias += 20
        return readout

    monkeypatch.setattr("hma_monai.labelling.retraining.updated", spoiled)
    with start() as loop:
        before = probabilities(loop, truth)
        label_all(loop, truth)
        report = loop.retrain()
        assert "worse, so the previous one stays" in report["summary"] and not loop.is_retrained
        assert all(row["text"].startswith("worse than the previous model (") for row in report["labels"])
        np.testing.assert_array_equal(probabilities(loop, truth), before)


@pytest.mark.parametrize("label", ["grade", "class"])
def test_grades_and_classes_are_answered_learned_and_tabled(label, graded, train, fundus_phantoms, tmp_path):
    source, studies = load_manifest(fundus_phantoms), tmp_path / "studies"
    studies.mkdir()
    names = [*"01234"] if label == "grade" else ["clear", "mild", "mild", "severe", "severe"]
    truth = {f"{row}.png": names[int(grade)] for row, grade in enumerate(source.classes["grade"])}
    for path, name in zip(source.paths(), truth, strict=True):
        Image.open(path).save(studies / name)
    if label == "class":
        pd.DataFrame({"image": list(truth), "class": list(truth.values())}).to_csv(studies / "own.csv", index=False)
    model = graded if label == "grade" else train(dataset_dir=studies / "own.csv", labels="class")
    given = dict.fromkeys(list(truth)[:30], names[-1]) | dict.fromkeys(list(truth)[30:35], names[0]) | {"40.png": None}
    with open_loop(loop_settings(studies, {"model": model})) as loop:
        for answer in ("7", 1.0, True):
            with pytest.raises(InputError, match=f"must be {names[0]}, "):
                loop.save_label("0.png", {label: answer})
        for image, answer in given.items():
            loop.save_label(image, {label: int(answer) if answer and label == "grade" else answer})
        places = [loop.model.labels.index(f"{label}={given[f'{row}.png']}") for row in range(35)]
        before = probabilities(loop, given)[range(35), places]
        (row,) = loop.retrain()["labels"]
        assert row["verdict"] == "better" and row["images"] == 35
        assert float(row["nll_before"]) == pytest.approx(-np.log(before).mean(), abs=1e-3)
        after = probabilities(loop, given)
        assert np.log(after[range(35), places]).mean() > np.log(before).mean() + 0.1
        np.testing.assert_allclose(after[:, loop.questions[0].outputs].sum(1), 1, atol=1e-4)
    table = load_manifest(studies / "labelling/labels.csv")
    assert dict(zip(table.images, table.classes[label], strict=True)) == {f"../{k}": v or "" for k, v in given.items()}


@pytest.mark.parametrize("name", ["turned.jpg", "deep.png", "deep_colour.png", "clear.png", "inverse.dcm"])
def test_the_viewer_is_sent_what_the_model_reads(name, write_dicom, tmp_path):
    path, levels = tmp_path / name, np.random.default_rng(0).integers(4096, size=(12, 20, 3), dtype=np.uint16)
    picture, exif = Image.fromarray((levels >> 4).astype(np.uint8)), Image.Exif()
    exif[0x0112] = 6
    if name.startswith("deep"):
        path.write_bytes(imagecodecs.png_encode(levels if "colour" in name else levels[..., 0].copy()))
    elif name.endswith("dcm"):
        write_dicom(path, picture, "7")
        film = pydicom.dcmread(path)
        film.set_pixel_data(levels[..., 0].copy(), "MONOCHROME1", 12)
        film.WindowCenter, film.WindowWidth = 1500, 1000
        film.save_as(path)
    else:
        picture.save(path, **({"exif": exif} if name == "turned.jpg" else {"transparency": picture.getpixel((0, 0))}))
    response = full_picture(path)
    if "x-levels" in response.headers:
        *shape, black, white = map(float, response.headers["x-levels"].split(","))
        sent = (np.frombuffer(response.body, "<u2").reshape(*map(int, shape)) - black) / (white - black)
    else:
        sent = np.asarray(shown(path).convert("RGBA")) / 255
        assert (sent[..., 3] == 1).all()
    np.testing.assert_allclose(sent[..., :3].clip(0, 1).transpose(2, 0, 1), read_image(path), atol=1e-4)
    if name.endswith("dcm"):  # beyond the window too
        np.testing.assert_allclose(sent[..., 0], 0.5 - (levels[..., 0] - 1499.5) / 999, atol=1e-3)


def test_a_frontal_model_abstains_on_a_lateral_view_and_does_not_learn_from_it(site, train):
    start, studies, truth = site
    film = pydicom.dcmread(studies / "film.dcm")
    film.ViewPosition = "LL"
    film.save_as(studies / "film.dcm")
    (studies / "labels.csv").write_text("image,view\n4.png,lateral\n5.png,PA\n")
    with start(model=train(frontal_only=True)) as loop:
        rows = [*map(loop.predict, ("film.dcm", "4.png", "5.png")), loop.predict_file(studies / "film.dcm")]
        assert [each[0]["abstained"] == "lateral view" for each in rows] == [True, True, False, True]
        label_all(loop, {image: truth[image] for image in ("film.dcm", "4.png", "5.png")})
        assert "on 1 image," in loop.retrain()["summary"]
    assert load_manifest(studies / "labelling/labels.csv").groups["view"].tolist() == ["lateral", "PA", "lateral"]
