"""What a study writes once its runs are done."""

from collections.abc import Sequence

import pandas as pd

from ..core.files import write_csv
from ..data.names import PHANTOM_NOTICE
from ..metrics.predictions import Provenance
from ..metrics.scores import METRICS
from ..reporting.page import FIGURES, REPORT, Section, Table, write_page
from ..reporting.resamples import read_resamples
from ..reporting.wording import counted
from .comparison import SCORE, differences, summarise
from .error_detection import error_detection
from .layouts import LAYOUTS, radar_spokes
from .plan import Run
from .radar import radar_charts
from .settings import Study
from .tables import write_layout

STUDY_FILES = ("runs.csv", "summary.csv", "differences.csv", "error_detection.csv", "tables", FIGURES, REPORT)
_READING = (
    "A cell is the mean ± standard deviation over seeds, and the best of a column is bold. Δ is the method minus its "
    "baseline, with two 95% intervals. The one in round brackets resamples the same test patients for both, and "
    "compares these trained models. The one in square brackets adds the spread between seeds, and so compares the "
    "methods; it needs two seeds or more of each. An interval that holds 0 leaves the question open, and among many "
    "comparisons one in twenty may miss 0 by chance. Noise inflates ECE, so NLL is the sharper test of probabilities."
)


def write_results(study: Study, finished: Sequence[Run], planned: int) -> list[Table]:
    """Write the tables, the radar charts and the report of the `finished` evaluations, and return the tables."""
    folder = study.output_dir
    runs = pd.concat(
        [
            read_resamples(run.folder).assign(method=method.name, seed=run.seed)
            for method in study.methods
            for run in finished
            if run.method.name == method.name
        ],
        ignore_index=True,
    )
    is_transfer = runs["method"].isin([method.name for method in study.methods if method.transfer])
    reported = runs.assign(setting=runs["setting"].mask(is_transfer & (runs["setting"] == "id"), "transfer"))
    summary = summarise(reported)
    gaps = differences(summary, study.baseline_of)
    write_csv(folder / "runs.csv", reported[["method", "seed", *SCORE, "value", "n_labels"]])
    write_csv(folder / "summary.csv", summary.drop(columns=["estimate", "pairing"]))
    write_csv(folder / "differences.csv", gaps)
    write_csv(folder / "error_detection.csv", error_detection(finished))
    titles = {name: study.title_of(name) for name in summary["method"].unique()}
    written = [write_layout(folder / "tables", layout, summary, gaps, titles) for layout in LAYOUTS[study.modality]]
    tables = [table for table in written if table]
    shown = {column.score["metric"] for layout in LAYOUTS[study.modality] for column in layout.columns(summary)}
    sections = [
        Section("Tables", [_READING, *tables]),
        _radar_section(study, summary, titles),
        Section(
            "Definitions", [{metric.title: metric.definition for name, metric in METRICS.items() if name in shown}]
        ),
    ]
    write_page(folder, _provenance(study, len(finished), planned), sections)
    return tables


def _radar_section(study: Study, summary: pd.DataFrame, titles: dict[str, str]) -> Section:
    wanted = [(name, study.baseline_of(name)) for name in titles] if study.radar is None else study.radar
    pairs = [pair for pair in wanted if pair[0] != pair[1] and set(pair) <= titles.keys()]
    # A transfer is scored on the same test set as the others, so it shares their spokes.
    summary = summary.assign(setting=summary["setting"].replace("transfer", "id"))
    charts = [radar_charts(summary, radar_spokes(summary, study.modality), pairs, titles)] if pairs else []
    return Section("Radar charts", charts)


def _provenance(study: Study, finished: int, planned: int) -> Provenance:
    notes = []
    if study.is_synthetic:
        notes.append(PHANTOM_NOTICE)
    if finished < planned:
        notes.append(f"Only {finished} of the study's {counted(planned, 'evaluation')} have finished.")
    home, *others = (folder.name for folder in study.data_folders)
    facts = {"Data": home + (f"; out of distribution: {', '.join(others)}" if others else "")}
    facts["Single runs"] = "Each has its model, settings and tables in runs/METHOD/seed_N."
    settings = {"overlays": study.overlays} | {
        f"{stage}: {key}": value
        for stage in ("pretraining", "evaluation")
        for key, value in getattr(study, stage).items()
    }
    return Provenance(title=study.title, facts=facts, notes=tuple(notes), settings=settings)
