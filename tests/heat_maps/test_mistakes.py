"""The maps on the page of mistakes."""

import re
from dataclasses import replace

import numpy as np
import pytest

from hma_monai import InputError, run_bundle
from hma_monai.classifier.heat_maps import HeatMapper
from hma_monai.metrics.predictions import ClassLabel, Predictions
from hma_monai.reporting.mistakes import write_mistakes

GRADES = ("grade=0", "grade=1", "grade=2")


@pytest.fixture
def graded(spotted):
    """Grade 2 called 0 in the second fold, and grade 1 called 2 in the first."""
    paths, calls = [spotted(name=f"{number}.png") for number in range(2)], np.eye(3)[[0, 2]]
    return Predictions(
        labels=GRADES, classes=(ClassLabel("grade", GRADES, True),), images=np.array([path.name for path in paths]),
        root=paths[0].parent, logits=4 * calls - 2, calls=calls == 1, truth=np.eye(3)[[2, 1]], folds=np.array([1, 0]),
    )  # fmt: skip


def captions(folder, result):
    write_mistakes(folder, [result], 1)
    return re.findall(r'<p class="note">(.*)</p>', (folder / "mistakes.html").read_text())


def test_the_called_and_the_true_grade_are_shown_from_the_fold_that_was_tested(graded, tmp_path):
    asked = []

    def mapper(fold):
        def maps(path, labels, shape, faded):
            asked.append((fold, path.name, labels, faded))
            return np.ones((len(labels), *shape))

        return maps

    assert captions(tmp_path, replace(graded, heat_mappers=(mapper(0), mapper(1)))) == [
        "0.png", "Evidence for grade=2 or worse (true)",
        "1.png", "Evidence for grade=2 or worse (called)", "Evidence for grade=1 or worse (true)",
    ]  # fmt: skip
    assert asked == [(1, "0.png", ["grade=2"], False), (0, "1.png", ["grade=2", "grade=1"], False)]


def test_a_model_that_allows_no_map_still_gets_its_page(graded, tmp_path):
    def refuse(*_, **__):
        raise InputError("No <map>.")

    assert captions(tmp_path, replace(graded, heat_mappers=(refuse, refuse)))[:2] == ["0.png", "No &lt;map&gt;."]


def test_an_evaluation_in_folds_shows_a_map_beside_each_mistake(fundus_phantoms, tiny_backbone, tmp_path, monkeypatch):
    models, maps = set(), HeatMapper.__call__
    monkeypatch.setattr(HeatMapper, "__call__", lambda self, *a, **k: models.add(id(self.model)) or maps(self, *a, **k))
    keys = dict(backbone=tiny_backbone(modality="fundus"), cross_validate=2, bootstrap_resamples=20)
    run_bundle("fundus_dr_classification", "evaluate", dataset_dir=fundus_phantoms, output_dir=tmp_path, **keys)
    page = (tmp_path / "mistakes.html").read_text()
    assert page.count('alt="Evidence for referable"') == page.count("<figure>") > 0 and len(models) == 2
