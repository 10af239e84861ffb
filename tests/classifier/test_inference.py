import shutil

import numpy as np
import pandas as pd
import pytest

from hma_monai import InputError, run_bundle
from hma_monai.core import stored
from hma_monai.core.bundles import config_path

OUTPUTS = ["probability", "threshold", "total_uncertainty", "data_uncertainty", "model_uncertainty", "novelty"]


def by_image(folder):
    return pd.read_csv(folder / "predictions.csv").set_index(["image", "label"])


def test_every_way_to_run_it_gives_the_training_runs_predictions(trained, run_chest, chest_phantoms, tmp_path):
    for name in stored.BUNDLE_FILES:
        (tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(trained / name, tmp_path / "copy" / name)
    run_bundle(tmp_path / "copy", "inference", dataset_dir=chest_phantoms, output_dir=tmp_path / "own")
    expected = by_image(trained)
    for folder in (
        tmp_path / "own",
        run_chest("inference", model=trained),
        run_chest("inference", bundle_root=trained),
    ):
        result = by_image(folder)
        assert len(result) == 240 * 5
        np.testing.assert_allclose(result.loc[expected.index, OUTPUTS], expected[OUTPUTS], atol=1e-4)
        assert result.loc[expected.index, "conformal_set"].equals(expected["conformal_set"])


def test_one_file(trained, run_chest, chest_phantoms):
    expected = by_image(trained).head(5)
    result = by_image(run_chest("inference", model=trained, dataset_dir=chest_phantoms / expected.index[0][0]))
    np.testing.assert_allclose(result[OUTPUTS], expected[OUTPUTS], atol=1e-4)


def test_fundus_phantoms_are_flagged_by_the_chest_model(trained, run_chest, fundus_phantoms, capsys):
    assert by_image(run_chest("inference", model=trained, dataset_dir=fundus_phantoms))["novel"].mean() > 0.95
    assert "abstains on 160 of 160 images" in capsys.readouterr().out
    assert by_image(trained)["novel"].mean() < 0.1


def test_an_unreadable_image_stops_the_run_or_is_recorded(trained, run_chest, chest_phantoms, tmp_path):
    shutil.copy(next(chest_phantoms.glob("images/*")), tmp_path / "good.png")
    (tmp_path / "broken.png").write_bytes(b"not a picture")
    with pytest.raises(InputError, match=r"broken\.png"):
        run_chest("inference", model=trained, dataset_dir=tmp_path)
    folder = run_chest("inference", model=trained, dataset_dir=tmp_path, skip_unreadable=True)
    assert pd.read_csv(folder / "skipped.csv")["image"].tolist() == ["broken.png"]
    assert set(by_image(folder).index.get_level_values(0)) == {"good.png"}


def test_a_missing_or_wrong_model_is_named(run_chest, trained, backbone):
    with pytest.raises(InputError, match="--model"):
        run_chest("inference")
    with pytest.raises(InputError, match="holds a backbone model"):
        run_chest("inference", model=backbone)
    with pytest.raises(InputError, match="different run"):
        run_chest("inference", model=trained, output_dir=trained)


@pytest.mark.parametrize("bundle", ["chest_xray_classification", "fundus_dr_classification"])
def test_the_shipped_network_matches_its_metadata(bundle):
    from monai.bundle import verify_net_in_out

    files = {"config_file": str(config_path(bundle, "inference")), "meta_file": str(config_path(bundle, "metadata"))}
    verify_net_in_out("network_def", device="cpu", **files)  # raises on any mismatch
