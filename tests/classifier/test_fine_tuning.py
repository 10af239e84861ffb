import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from ignite.engine import Events

from hma_monai import InputError, load_backbone, load_model
from hma_monai.classifier.auxiliary import auxiliary_targets
from hma_monai.classifier.features import uncached_features
from hma_monai.classifier.fine_tuning import FineTuner, TrainingComponents
from hma_monai.classifier.image_set import ImageSet, load_images
from hma_monai.classifier.learner import FitSettings, Learner
from hma_monai.classifier.passes import SampledEncoder
from hma_monai.core.bundles import config_path
from hma_monai.data.datasets import load_manifest
from hma_monai.networks.state_dicts import weights_hash
from hma_monai.transforms.pipeline import Pipeline

QUICK = {"head": "fine_tune", "epochs": 2, "learning_rate": 1e-3, "penalty": 3e5, "folds": 3}
"""The penalty leaves a probe that six steps can beat."""


@pytest.fixture(scope="module")
def table(chest_phantoms):
    return load_manifest(chest_phantoms)


@pytest.fixture(scope="module")
def images(table, tmp_path_factory):
    manifest = table.with_labels(["Cardiomegaly", "Pleural Effusion"]).split("train")
    return load_images(manifest, Pipeline(), 32, tmp_path_factory.mktemp("pixels"))


@pytest.fixture(scope="module")
def fit(backbone, images, tmp_path_factory):
    cache = tmp_path_factory.mktemp("features")

    def fit(images=images, auxiliary=None, handlers=(), output_dir=None, **keys):
        encoders, settings = [SampledEncoder(load_backbone(backbone).network)], FitSettings(**QUICK | keys)
        components = TrainingComponents(handlers=handlers, output_dir=output_dir)
        return Learner(encoders, images, settings, torch.device("cpu"), cache, components, None, auxiliary).fit()

    return fit


@pytest.fixture(scope="module")
def reference(fit):
    return fit()


def encoder_hash(fit):
    return weights_hash(fit.classifier.encoders[0].network.state_dict())


def test_held_back_patients_calibrate_a_network_that_never_saw_them_and_then_train_the_final_one(
    fit, reference, images
):
    held_back, patients = reference.held_out[:, 0].isfinite().numpy(), images.manifest.patients
    assert reference.best_epochs == (2,) and 50 <= held_back.sum() <= 62
    assert not set(patients[held_back]) & set(patients[~held_back])

    first = fit(refit=False)
    assert torch.equal(first.held_out.nan_to_num(), reference.held_out.nan_to_num())
    assert torch.equal(
        first.classifier.readout.calibration.threshold, reference.classifier.readout.calibration.threshold
    )

    targets = images.manifest.targets.copy()
    targets[np.flatnonzero(held_back)[:6]] = np.nan
    fewer = ImageSet(replace(images.manifest, targets=targets), images.pixels)
    assert encoder_hash(fit(fewer, refit=False)) == encoder_hash(first)
    assert encoder_hash(fit(fewer)) != encoder_hash(reference)


def test_unseen_patients_set_the_limit_of_novelty(fit, images, monkeypatch):
    def stretched(encoders, pixels, *arguments, **keys):
        """As if the encoder had drawn the images that it trained on together."""
        features = uncached_features(encoders, pixels, *arguments, **keys)[0]
        return [torch.where(held_back[:, None, None], 3 * features - 2 * features.mean(0), features)]

    held_back = (first := fit(refit=False)).held_out[:, 0].isfinite()
    monkeypatch.setattr("hma_monai.classifier.learner.uncached_features", stretched)
    assert fit(refit=False).classifier.readout.novelty.limit > 1.5 * first.classifier.readout.novelty.limit


def test_auxiliary_labels_train_the_encoder_and_give_no_output(fit, reference, table, images):
    auxiliary = auxiliary_targets(table, images.manifest, None)
    assert set(auxiliary.labels) == set(table.labels) - set(images.manifest.labels)
    edema = auxiliary.targets[:, auxiliary.labels.index("Edema")]
    np.testing.assert_array_equal(edema, table.split("train").with_labels(["Edema"]).targets[:, 0])
    helped = fit(auxiliary=auxiliary)
    assert helped.classifier(torch.rand(1, 1, 32, 32)).shape == (1, 2)
    assert encoder_hash(helped) != encoder_hash(reference)
    for asked, message in ((["cardiomegaly"], "is one of `labels`"), (["Edma"], "no label 'Edma'")):
        with pytest.raises(InputError, match=message):
            auxiliary_targets(table, images.manifest, asked)


def test_a_grade_is_an_auxiliary_target_of_referable(fundus_phantoms):
    table = load_manifest(fundus_phantoms)
    training = table.with_labels(["referable"]).select(slice(None, None, -3))
    auxiliary = auxiliary_targets(table, training, None)
    assert auxiliary.labels == ("grade",) and auxiliary.targets.shape == (len(training), 4)
    np.testing.assert_array_equal(auxiliary.targets[:, 0], table.classes["grade"][::-3] != "0")


@pytest.mark.parametrize(
    "keys",
    [{"head_masks": True}, {"frozen_share": 0.5}, {"early_scale": 1}, {"rotation_degrees": 0}, {"log_gamma": 0},
     {"crop_area": 1}, {"norm_group": 8}, {"layer_decay": 0.5}, {"weight_decay": 5},
     {"drop_path": 0}, {"head_rate_share": 1}],
    ids=lambda keys: next(iter(keys)),
)  # fmt: skip
def test_each_key_takes_effect(fit, reference, keys):
    changed = fit(**keys, refit=False)
    assert not torch.allclose(changed.held_out.nan_to_num(), reference.held_out.nan_to_num(), atol=1e-5)
    assert all(parameter.requires_grad for parameter in changed.classifier.encoders[0].parameters())


def test_micro_batches_change_only_the_rounding(fit, reference):
    torch.testing.assert_close(fit(micro_batch_size=1).held_out, reference.held_out, atol=2e-3, rtol=0, equal_nan=True)


def test_keys_that_would_do_nothing_are_refused(fit):
    for keys, message in (({"mask_probability": 0.3}, "Add --head_masks"), ({"batch_size": 1}, "at least 2")):
        with pytest.raises(InputError, match=message):
            fit(**keys)
    with pytest.raises(InputError, match="Add --head fine_tune"):
        FitSettings.parse({"refit": False})
    assert (FitSettings(head="sgd").epochs, FitSettings(head="fine_tune").epochs) == (10, 6)


def test_harmful_fine_tuning_stops_early_and_keeps_the_probe_of_all_patients(fit, backbone, capsys):
    kept = fit(learning_rate=1, patience=2, epochs=10, penalty=None)
    assert kept.best_epochs == (0,) and kept.held_out.isfinite().all()
    assert "Epoch 2/10" in (said := capsys.readouterr().out) and "Epoch 3" not in said
    assert encoder_hash(kept) == load_backbone(backbone).sha256


def test_divergence_is_an_error(fit, images):
    with pytest.raises(InputError, match=r"diverged|NaN"):
        fit(images.select(np.arange(16)), learning_rate=1e30)


class Interruption:
    """Before the given step of the whole fit, counting from 1."""

    def __init__(self, step):
        self.left = step

    def attach(self, tuner: FineTuner):
        tuner.add_event_handler(Events.ITERATION_STARTED, self.count)

    def count(self):
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt


def test_a_fit_that_is_interrupted_again_and_again_ends_the_same(fit, reference, images, tmp_path):
    interruptions = 0
    while True:
        try:
            resumed = fit(handlers=[Interruption(5)], output_dir=tmp_path, checkpoint_minutes=0)
            break
        except KeyboardInterrupt:
            interruptions += 1
    assert interruptions == 3  # of 6 and 10 steps: within each fit, and after the first has finished
    assert weights_hash(resumed.classifier.state_dict()) == weights_hash(reference.classifier.state_dict())
    with pytest.raises(InputError, match="no longer those"):
        fit(images.select(np.arange(160)), output_dir=tmp_path)


def test_a_killed_run_resumes_bit_for_bit(run_chest, chest_phantoms, backbone, tmp_path, capsys):
    keys = QUICK | {"head_masks": True, "checkpoint_minutes": 0, "labels": "Cardiomegaly", "report": False}
    whole, keys["output_dir"] = run_chest("train", **keys), tmp_path / "run"
    fault = {"train#handlers": [{"_target_": "faults.Fault", "kind": "sigkill", "step": 8}]}
    given = keys | {"dataset_dir": chest_phantoms, "backbone": backbone, "bootstrap_resamples": 20}
    (overlay := tmp_path / "fault.json").write_text(json.dumps(given | fault, default=str))
    configs = str([str(config_path("chest_xray_classification", "train")), str(overlay)])
    tests = Path(__file__).parents[1]
    path = {"PYTHONPATH": os.pathsep.join(map(str, (tests / "pretraining", tests.parent)))}
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", configs]
    killed = subprocess.run(command, env=os.environ | path, capture_output=True, text=True, timeout=600)
    assert killed.returncode == -signal.SIGKILL, killed.stderr

    resumed = run_chest("train", **keys)
    assert "checkpoint, at step 7 of 10" in capsys.readouterr().out
    assert (resumed / "predictions.csv").read_text() == (whole / "predictions.csv").read_text()
    ours, theirs = (load_model(folder).classifier for folder in (resumed, whole))
    assert weights_hash(ours.state_dict()) == weights_hash(theirs.state_dict()) and ours.encoders[0].masks
    assert "Edema" in load_model(resumed).facts["Fine-tuning"]  # an auxiliary target
    first, second = sorted((resumed / "fine_tuning").iterdir())
    assert {path.name for path in second.iterdir()} == {"log.jsonl", "tensorboard"}
    log = [json.loads(line) for line in (first / "log.jsonl").read_text().splitlines()]
    assert log[-1]["held_back_nll"] < log[-1]["held_back_nll_at_start"] and len(log[0]["masks_per_head"]) == 4


def test_evaluate_counts_its_fits_beforehand(run_chest, capsys, monkeypatch):
    fits, real = [], Learner.fit
    monkeypatch.setattr(Learner, "fit", lambda *arguments, **keys: fits.append(1) or real(*arguments, **keys))
    keys = {"cross_validate": 2, "label_fractions": [0.2], "repeats": 1, "labels": "Cardiomegaly", "epochs": 1}
    run_chest("evaluate", **QUICK | keys)
    before = capsys.readouterr().out.partition("Fine-tuning on")[0]
    assert len(fits) == 4 and "makes 4 fits" in before and "at most 8 fine-tuning runs" in before
