"""Reading a study's data and weights before its first run, so that a mistake costs seconds, not a pretraining."""

from collections.abc import Sequence

from ..core.files import fingerprint, write_text
from ..data.phantoms import Site, write_phantoms
from ..pretraining.start import starting_point
from ..workflows.evaluate import load_evaluated
from ..workflows.train import backbones_for
from .plan import Run
from .settings import Study

_LOCATIONS = {"dataset_dir", "ood_dirs", "backbone"}


def write_synthetic_data(study: Study) -> None:
    """Once only: images that were written again would miss the cache."""
    assert study.phantoms is not None
    sites: dict[Site, int] = {"home": study.phantoms, "elsewhere": study.phantoms // 3}
    for folder, (site, images) in zip(study.data_folders, sites.items(), strict=True):
        if not (done := folder / f".{study.modality}-{images}").exists():
            write_phantoms(folder, study.modality, images=images, site=site)
            write_text(done, "")


def fingerprints(evaluations: Sequence[Run]) -> list[str]:
    """For each evaluation, a hash of everything that decides its results: keys, data and starting weights."""
    data: dict[tuple[object, ...], list[tuple[str, str]]] = {}
    hashes = []
    for run in evaluations:
        settings = run.settings
        if (task := (settings.labels, settings.unit, settings.cross_validate)) not in data:
            data[task] = _read_data(run)
        keys = settings.model_dump(mode="json", exclude=settings.incidental | settings.idle_keys | _LOCATIONS)
        backbones = [_recipe(member) for member in run.needs] or (backbones_for(settings.backbone, settings).hashes)
        hashes.append(fingerprint(keys, data[task], backbones))
    return hashes


def _read_data(run: Run) -> list[tuple[str, str]]:
    home, others = load_evaluated(run.settings)
    return [(manifest.name, manifest.fingerprint()) for manifest in (home, *others)]


def _recipe(run: Run) -> dict[str, object]:
    settings = run.settings
    start = (weights := starting_point(settings).weights) and weights.sha256
    return settings.model_dump(mode="json", exclude=settings.incidental - {"max_steps", "teacher"}) | {"start": start}
