"""What a zero-shot report says: first whether the text was worth anything, then why."""

from collections.abc import Mapping, Sequence

import pandas as pd

from ..metrics.estimates import MEAN, Scoring, rows_of
from ..metrics.predictions import Predictions
from ..reporting.figures import roc_charts
from ..reporting.metric_grids import difference_cell, label_table, value_cell
from ..reporting.page import Block, Cell, Section, Table, Verdict
from ..reporting.sections import definitions
from ..reporting.wording import joined, result_name, size_of_rows, with_interval
from .baselines import CEILING, OURS, PEER, SEEN_MEAN, SHUFFLED, SHUFFLES, TEXT_MEAN
from .figures import dictionary_chart, feature_charts, label_map
from .optimising import cosines
from .realism import Cloud
from .scoring import HARMONIC, SEEN, UNSEEN
from .trial import Sample, Trial
from .verdict import conclusion, finding_statement

_TERMS = {
    "Seen, unseen, harmonic": "The mean over the labels with training images, the mean over those known only by "
    "their text, and 2 · seen · unseen / (seen + unseen).",
    "Controls": f"The {SEEN_MEAN}, the {TEXT_MEAN} and {SHUFFLED}. A sick chest scores higher on most findings, so a "
    "score can beat guessing and still owe nothing to its finding's text. Only a lead over these shows that it does.",
    "Lead": f"{OURS} minus that method, on the same resampled patients.",
    "Precision, recall and F1 at k": "Each image is given its k highest labels, seen or unseen. The counts are pooled "
    "over all images and labels.",
    SEEN_MEAN: "Scores every unseen label by the image's mean seen probability: how abnormal it looks.",
    TEXT_MEAN: "The same mean, weighted towards the seen labels with the most similar text.",
    SHUFFLED: f"The whole method, with each finding given another's text; the mean of {SHUFFLES} shuffles. Its "
    "interval leaves out the variation between shuffles.",
    PEER: "Hayat et al. 2021: images and texts in one space, trained with a margin ranking loss on the same features.",
    CEILING: "A probe that is trained with the unseen labels, on all training images. It is not zero-shot.",
}


def as_text(table: pd.DataFrame, labels: Sequence[str]) -> str:
    """For the terminal: a line per method, with its AUROC on these labels."""
    rows = table[(table["metric"] == "auroc") & table["label"].isin(labels)]
    cells = rows.assign(cell=[with_interval(row) for row in rows.to_dict("records")])
    lines = {method: group.set_index("label")["cell"] for method, group in cells.groupby("method", sort=False)}
    return pd.DataFrame(lines).T.rename_axis(columns="AUROC").to_string()


def score_sections(comparison: pd.DataFrame, result: Predictions, unseen: Sequence[str]) -> list[Section]:
    """Labels that this test set says nothing about are named once, and get no row and no figure."""
    ours = rows_of(comparison, method=OURS)
    untested = [label for label in result.labels if rows_of(ours, label=label, metric="auroc")["value"].isna().all()]
    scored = ours[~ours["metric"].str.contains("_at_") & ours["value"].notna()]
    blocks: list[Block] = []
    if tested := {label: (label, "auroc") for label in unseen if label not in untested}:
        blocks.append(_grid(comparison, tested, "AUROC of each unseen label"))
    if len(scored):
        kinds = {label: UNSEEN if label in unseen else SEEN for label in result.labels}
        blocks.append(label_table(scored, [MEAN, SEEN, UNSEEN, HARMONIC], OURS, details=kinds))
        blocks.append(roc_charts([result], ours, {label: f"{label} ({kind})" for label, kind in kinds.items()}))
    if untested:
        blocks.append(f"Not scored, for want of positive and negative images: {joined(untested)}.")
    findings = Verdict(
        title=result_name(result.key),
        detail=size_of_rows(rows_of(ours, label=MEAN).to_dict("records")[0], "image"),
        answers={
            f"{label} (unseen): does its text beat the controls?": [finding_statement(comparison, label)]
            for label in unseen
        },
    )
    return [
        Section("Verdict", [Verdict(answers={"": [conclusion(comparison, unseen)]}), findings]),
        Section("Summary", _method_tables(comparison)),
        Section("Each label", blocks),
    ]


def ablation_section(ablation: pd.DataFrame) -> Section:
    text = "Each row leaves out one part, or changes the synthesis. The seen outputs are the same in all."
    return Section("Ablation", [text, *_method_tables(ablation)] if len(ablation) else [])


def method_sections(trial: Trial, test: Sample, realism: pd.DataFrame) -> list[Section]:
    words, unseen, classes = trial.vocabulary, trial.unseen, [*trial.learner.classes, *trial.unseen]
    shown = [name for name in words.names if name in classes]  # in Dict_Text's order, to compare the two
    centroids = trial.unseen_head.centroids[[classes.index(name) for name in shown]]
    of_text = "The cosines between the labels' mean-centred text embeddings."
    of_images = "The cosines between the class centroids in the images, after Dict_Text has placed the unseen ones."
    dictionaries = [
        label_map(words, unseen, trial.seed),
        dictionary_chart("Dict_Text", words.names, words.dictionary, unseen, of_text),
        dictionary_chart("Dict_Spe", shown, cosines(centroids, centroids), unseen, of_images),
    ]
    blocks: list[Block] = [feature_charts(Cloud.real(trial, test), Cloud.synthetic(trial), trial.seed)]
    if len(realism):
        blocks.append(_realism_table(realism))
    blocks.append("The real images nearest to synthetic features are in nearest_images.csv, which is not for sharing.")
    return [Section("Dictionaries", dictionaries), Section("Synthetic features", blocks)]


def definition_section(comparison: pd.DataFrame, scoring: Scoring) -> Section:
    return definitions(comparison[comparison["metric"].isin(scoring.metrics)], scoring, _TERMS)


def _method_tables(table: pd.DataFrame) -> list[Table]:
    means = {name.capitalize(): (name, "auroc") for name in (SEEN, UNSEEN, HARMONIC)}
    defined = set(table.dropna(subset="value")["label"])
    means = {heading: score for heading, score in means.items() if score[0] in defined}
    at_k = {name.replace("_", " ").capitalize(): (MEAN, name) for name in table["metric"] if "_at_" in name}
    tables = [_grid(table, means, "Mean AUROC, with 95% intervals", lead=UNSEEN)] if means else []
    return [*tables, _grid(table, at_k, "With each image given its k highest labels")] if at_k else tables


def _grid(table: pd.DataFrame, columns: Mapping[str, tuple[str, str]], caption: str, lead: str = "") -> Table:
    """A line per method, and a column for each heading's (label, metric). `lead` adds ours on that label's AUROC."""
    lines = []
    for method, rows in table.groupby("method", sort=False):
        found, strong = {(row["label"], row["metric"]): row for row in rows.to_dict("records")}, method == OURS
        cells = [value_cell(found[key], strong) if key in found else Cell("") for key in columns.values()]
        cells += [difference_cell(found[lead, "auroc"], "lead")] if lead else []
        lines.append([Cell(str(method), strong=strong), *cells])
    header = [Cell("Method"), *map(Cell, columns), *([Cell("Lead", f"on {lead}")] if lead else [])]
    return Table(caption=caption, header=header, rows=lines)


def _realism_table(realism: pd.DataFrame) -> Table:
    return Table(
        caption="Can a random forest tell them apart?",
        header=[Cell("Features"), Cell("Against"), Cell("AUROC")],
        rows=[[Cell(row["features"]), Cell(row["against"]), value_cell(row)] for row in realism.to_dict("records")],
        note=(
            "At 0.5 it cannot. Two sets of real images show how much comes from the split alone. A synthetic feature "
            "takes all but its findings from a real image, so it can look real even if its findings are wrong."
        ),
    )
