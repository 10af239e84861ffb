import numpy as np
import pandas as pd
import pytest
from scipy import stats

from hma_monai.metrics.bootstrap import Estimate
from hma_monai.study.comparison import differences, seed_margin, summarise
from hma_monai.study.error_detection import auroc_for_errors
from hma_monai.study.layouts import LAYOUTS
from hma_monai.study.tables import write_layout

LUCK = np.linspace(-0.1, 0.1, 199)  # of the test set, which all runs share


def runs(method, values, luck=LUCK, **columns):
    score = {"setting": "id", "dataset": "home", "label_fraction": 1.0, "label": "mean", "metric": "accuracy"}
    row = {"method": method, **score, "n_labels": 1, "pairing": "same"} | columns
    return pd.DataFrame([row | {"estimate": Estimate(value, np.array([value + luck] * 2))} for value in values])


def compare(*methods):
    summary = summarise(pd.concat(methods, ignore_index=True))
    return summary, differences(summary, lambda method: "base")


def test_seeds_are_averaged_and_the_luck_of_the_test_set_cancels():
    ours, theirs = [0.84, 0.86, 0.91], [0.80, 0.82]
    summary, gaps = compare(runs("base", theirs), runs("hma", ours))
    assert list(summary["value"]) == pytest.approx([0.81, 0.87])
    assert list(summary["seed_sd"]) == pytest.approx([stats.tstd(theirs), stats.tstd(ours)])
    assert (summary["ci_high"] - summary["ci_low"] > 0.18).all()
    (gap,) = gaps.to_dict("records")
    assert [gap["difference"], gap["ci_low"], gap["ci_high"]] == pytest.approx([0.06] * 3)
    welch = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    assert (gap["seeds_ci_low"], gap["seeds_ci_high"]) == pytest.approx(welch)


def test_only_the_interval_with_seeds_covers_a_difference_between_methods():
    rng, covered = np.random.default_rng(0), []
    for _ in range(100):  # equal methods, whose seeds differ by more than the paired test noise
        methods = [
            runs(name, rng.normal(0.8 + rng.normal(0, 0.002), 0.01, 3), rng.normal(0, 0.002, 199))
            for name in ("base", "hma")
        ]
        gap = compare(*methods)[1].iloc[0]
        covered.append([gap[f"{kind}_low"] < 0 < gap[f"{kind}_high"] for kind in ("ci", "seeds_ci")])
    patients, with_seeds = np.mean(covered, 0)
    assert patients < 0.7
    assert with_seeds > 0.92


def test_the_seed_margin_needs_two_seeds_of_each():
    assert np.isnan(seed_margin((np.nan, 0.1), (1, 3)))
    assert seed_margin((0, 0), (2, 2)) == 0


def test_a_transfer_is_compared_in_distribution_and_unlike_scores_are_not_compared():
    _, gaps = compare(
        runs("base", [0.8]),
        runs("warm", [0.9], setting="transfer"),
        runs("other_patients", [0.9], pairing="other"),
        runs("other_labels", [0.9], n_labels=2),
    )
    assert gaps[["method", "setting"]].to_numpy().tolist() == [["warm", "transfer"]]


def test_the_three_forms_of_a_table(tmp_path):
    methods = [
        runs(name, values, metric=metric, setting="ood")
        for name, values in {"base": [0.8, 0.82], "hma": [0.75]}.items()
        for metric in ("accuracy", "auroc")
    ]
    titles = {"base": "=Base | <b>", "hma": "50% h_p & τ"}
    write_layout(tmp_path, LAYOUTS["fundus"][1], *compare(*methods), titles)
    table = pd.read_csv(tmp_path / "6.8_ood.csv")
    assert list(table["method"]) == ["'=Base | <b>", titles["hma"]]
    numbers = table[["Accuracy", "Accuracy sd", "Accuracy difference"]]
    np.testing.assert_allclose(numbers, [[0.81, 0.02 / 2**0.5, np.nan], [0.75, np.nan, -0.06]])
    assert (tmp_path / "6.8_ood.md").read_text().splitlines()[-2:] == [
        r"| =Base \| \<b\> | 2 | **0.810 ± 0.014** | **0.810 ± 0.014** |  |",
        r"| 50% h\_p \& τ | 1 | 0.750 | 0.750 | −0.060 (−0.060, −0.060) |",
    ]
    latex = (tmp_path / "6.8_ood.tex").read_text()
    assert latex.isascii()
    assert r"\caption{Out of distribution (home); $\Delta$ is against =Base \textbar{} $<$b$>$}" in latex
    assert r"50\% h\_p \& $\tau$ & 1 & 0.750 & 0.750 & $-$0.060 ($-$0.060, $-$0.060) \\" in latex
    assert r"\begin{tabular}{lrrrr}" in latex


def test_each_method_may_have_its_own_baseline(tmp_path):
    values = {"short": 0.7, "long": 0.8, "short_hma": 0.75, "long_hma": 0.79}
    methods = [
        runs(name, [value], metric=metric, setting="transfer" if "hma" in name else "id")
        for name, value in values.items()
        for metric in ("accuracy", "ece", "nll", "auroc")
    ]
    summary = summarise(pd.concat(methods, ignore_index=True))
    gaps = differences(summary, lambda method: method.removesuffix("_hma"))
    table = write_layout(tmp_path, LAYOUTS["fundus"][3], summary, gaps, {name: name for name in values})
    assert [(row[-2].text, row[-1].text) for row in table.rows] == [("+0.050", "short"), ("−0.010", "long")]
    assert [row[3].strong for row in table.rows] == [True, False]  # the lower ECE


def test_uncertainty_finds_errors_in_a_case_worked_by_hand():
    rows = [  # b has no error, and so no score
        *[("a", 2.0, 1, 0.1, 0.4), ("a", -1.0, 0, 0.3, 0.2), ("a", 0.5, 0, 0.6, 0.3), ("a", 3.0, None, 0.9, 0.9)],
        *[("b", 1.0, 1, 0.5, 0.5), ("b", -1.0, 0, 0.2, 0.2)],
    ]
    table = pd.DataFrame(rows, columns=["label", "logit", "truth", "total_uncertainty", "model_uncertainty"])
    assert auroc_for_errors(table) == {"entropy": 1.0, "model_uncertainty": 0.5}
