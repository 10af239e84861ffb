"""The study file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from ..core.bundles import BUNDLES
from ..core.errors import InputError, did_you_mean
from ..core.files import read_json
from ..core.settings import Many, Settings, Source, UserPath
from ..data.policy import TablePolicy

PRETRAINING = "hma_dino_pretraining"
SHIPPED_STUDIES = BUNDLES / PRETRAINING / "studies"
# A run that read the table its own way could be pretrained on another run's test patients.
_STUDY_WIDE = frozenset({"dataset_dir", "ood_dirs", "output_dir", "modality", *TablePolicy.model_fields})
_FROM_THE_METHOD = frozenset({"seed", "backbone", "transfer_backbone", "model"})


class RunKeys(Settings):
    """What the study gives to all its runs, and a method to its own."""

    overlays: Many[str] = ()
    """Overlays of the pretraining bundle, such as `small_data`. A method's come after the study's."""
    pretraining: dict[str, Any] = Field(default_factory=dict)
    """Keys of the pretraining bundle. They override every overlay, and a method's override the study's."""
    evaluation: dict[str, Any] = Field(default_factory=dict)
    """Keys of the classifier bundle's `evaluate` config."""

    @model_validator(mode="after")
    def _refuse_keys_of_the_study(self) -> Self:
        for key in (*self.pretraining, *self.evaluation):
            if key in _STUDY_WIDE:
                raise ValueError(f"'{key}' must be the same for all runs: put it at the top of the study file.")
            if key in _FROM_THE_METHOD:
                raise ValueError(
                    f"The study sets '{key}' itself, from `seeds` and a method's `backbone` or `transfer`."
                )
        return self


class Method(RunKeys):
    name: str = Field("", pattern=r"^[a-z0-9][a-z0-9_.-]*$", validate_default=True)
    """Its folder's name, and how the rest of the file refers to it."""
    title: str | None = None
    """Its row's name in the tables; by default `name`."""
    seeds: Many[NonNegativeInt] | None = Field(None, min_length=1)
    """In place of the study's."""
    backbone: Source | None = None
    """Weights to evaluate as they are, with no pretraining."""
    ensemble: dict[str, Many[NonNegativeInt]] = Field(default_factory=dict)
    """The pretrained runs to combine, as `{"method": [seeds]}`. It is evaluated once."""
    transfer: bool = False
    """Report it in the transfer setting. It needs `init_weights`."""
    baseline: str | None = None
    """The method to compare it with, in place of the study's. A method that names itself is compared with none."""

    @property
    def is_pretrained(self) -> bool:
        return not self.backbone and not self.ensemble

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if sum(map(bool, (self.backbone, self.ensemble, self.pretraining or self.overlays))) > 1:
            raise ValueError("Give only one of `backbone`, `ensemble` and `pretraining` (with `overlays`).")
        if self.ensemble and sum(len(set(seeds)) for seeds in self.ensemble.values()) < 2:
            raise ValueError("An ensemble needs at least two runs.")
        return self


class Study(RunKeys, TablePolicy):
    title: str
    """The report's heading; by default the file's name."""
    output_dir: UserPath
    """Where all runs and tables go; by default `runs/` and the file's name."""
    modality: Literal["chest_xray", "fundus"] = "chest_xray"
    """Decides the classifier bundle and the tables."""
    dataset_dir: UserPath | None = None
    """The data set to pretrain, fit and test on."""
    ood_dirs: Many[UserPath] = ()
    """Data sets from elsewhere, never fitted on."""
    phantoms: int | None = Field(None, ge=40)
    """Without a `dataset_dir`: generate this many synthetic images, and a third as many from a second site."""
    cache_dir: UserPath | None = None
    """As in the bundles."""
    device: str | None = None
    """As in the bundles."""
    seeds: Many[NonNegativeInt] = Field((0, 1, 2), min_length=1)
    """Each method is pretrained and evaluated once with each."""
    methods: tuple[Method, ...]
    """The rows of the tables, in order."""
    baseline: str | None = None
    """The method that the others are compared with; by default the first."""
    radar: tuple[tuple[str, str], ...] | None = None
    """Pairs of methods, one for each radar chart; by default every method and its baseline."""
    only: Many[str] = ()
    """Run only these methods now. The tables still show every finished run."""
    dry_run: bool = False
    """Check every run's keys and list the runs, but start none."""

    @field_validator("seeds")
    @classmethod
    def _refuse_repeated_seeds(cls, seeds: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("each seed may occur once")
        return seeds

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [method.name for method in self.methods]
        for shown in (names, [self.title_of(name) for name in names]):
            if twice := [name for name in shown if shown.count(name) > 1]:
                raise ValueError(f"Two methods are called '{twice[0]}'.")
        members = [name for method in self.methods for name in method.ensemble]
        charted = [name for pair in self.radar or () for name in pair]
        for name in (self.baseline, *(method.baseline for method in self.methods), *members, *charted, *self.only):
            if name is not None and name not in names:
                raise ValueError(f"There is no method '{name}'.{did_you_mean(name, names)}")
        if fixed := [name for name in members if not self.method(name).is_pretrained]:
            raise ValueError(f"'{fixed[0]}' is not pretrained by this study, so it cannot be in an ensemble.")
        return self

    @property
    def is_synthetic(self) -> bool:
        return self.phantoms is not None and self.dataset_dir is None

    @property
    def data_folders(self) -> tuple[Path, ...]:
        """The home data set, then the others. One that is still to be named stands as a placeholder."""
        if self.is_synthetic:
            return tuple(self.output_dir / "phantoms" / site for site in ("home", "elsewhere"))
        return self.dataset_dir or Path("DATASET_DIR"), *self.ood_dirs

    def method(self, name: str) -> Method:
        return next(method for method in self.methods if method.name == name)

    def title_of(self, name: str) -> str:
        return self.method(name).title or name

    def baseline_of(self, name: str) -> str:
        return self.method(name).baseline or self.baseline or self.methods[0].name


def read_study(file: str | Path, overrides: Mapping[str, Any]) -> Study:
    """From a path or the name of a shipped study. Overrides of `pretraining` and `evaluation` add to the file's."""
    shipped = {path.stem: path for path in sorted(SHIPPED_STUDIES.glob("*.json"))}
    path = Path(file).expanduser()
    if not path.is_file():
        if str(file) not in shipped:
            raise InputError(f"There is no study file {file}. The shipped studies are {', '.join(shipped)}.")
        path = shipped[str(file)]
    content = read_json(path)
    methods = content.get("methods") if isinstance(content, dict) else None
    if not (isinstance(methods, list) and methods and all(isinstance(method, dict) for method in methods)):
        raise InputError(f'{path} needs a list of methods, such as "methods": [{{"name": "hma"}}].')
    values = {"title": path.stem, "output_dir": f"runs/{path.stem}"} | content
    for key, value in overrides.items():
        both_are_keys = isinstance(value, dict) and isinstance(values.get(key), dict)
        values[key] = values[key] | value if both_are_keys else value
    where = path.name
    try:
        for index, method in enumerate(methods):
            where = f"{path.name}, method {method.get('name', index + 1)}"
            methods[index] = Method.parse(method)
        where = path.name
        return Study.parse(values)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
