"""What the workflows hand to the report."""

import pandas as pd

from hma_monai import run_bundle
from hma_monai.export.packing import pack

FUNDUS = "fundus_dr_classification"


def test_a_stored_models_report_knows_its_target_and_no_copy_holds_the_mistakes(
    fundus_phantoms, fundus_phantoms_elsewhere, tiny_backbone, tmp_path, capsys
):
    model, away, quick = tmp_path / "model", tmp_path / "away", {"bootstrap_resamples": 20, "mistakes": 1}
    home = tmp_path / "home"
    keys = {"backbone": tiny_backbone(modality="fundus"), "sensitivity": 0.75, "report": False}
    run_bundle(FUNDUS, "train", dataset_dir=fundus_phantoms, output_dir=model, **quick, **keys)
    run_bundle(FUNDUS, "evaluate", dataset_dir=fundus_phantoms_elsewhere, output_dir=away, model=model, **quick)
    assert f"On {fundus_phantoms_elsewhere.name}: The " in capsys.readouterr().out
    report = (away / "report.html").read_text()
    assert "target is a sensitivity of 0.75" in report
    assert "in distribution" not in report
    assert "abstains on" in report
    run_bundle(FUNDUS, "evaluate", dataset_dir=fundus_phantoms, output_dir=home, model=model, **quick)
    report, private = ((home / name).read_text() for name in ("report.html", "mistakes.html"))
    images = pd.read_csv(home / "predictions.csv")["image"]
    assert any(image in private for image in images)
    assert not any(image in report for image in images)

    (home / "mistakes.html").rename(model / "mistakes.html")
    pack(model, tmp_path / "packed")
    assert not list((tmp_path / "packed").rglob("*.html"))
