"""Validated settings. Each is a top-level key of a bundle's config."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeVar, cast, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from .errors import InputError, did_you_mean

if TYPE_CHECKING:
    from .config import Config

_SHORT_FORMS = {"lr": "learning_rate", "wd": "weight_decay", "bs": "batch_size"}


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float | Path) else value


def _as_text(value: Any) -> Any:
    if type(value) in (int, float):  # and its spelling is lost: 2027_01_02 arrives as 20270102
        raise ValueError("the command line took this name for a number, so put ./ before it")
    return str(value) if isinstance(value, Path) else value


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hma-monai"


T = TypeVar("T")
Many = Annotated[tuple[T, ...], BeforeValidator(_as_list)]
"""A list, which the command line may also give as one value or as ``a,b``."""
UserPath = Annotated[Path, BeforeValidator(_as_text), AfterValidator(lambda path: path.expanduser().resolve())]
"""A path, made absolute."""
Source = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
"""A path or a hub name."""
Share = Annotated[float, Field(ge=0, le=1)]
S = TypeVar("S", bound="Settings")


class Settings(BaseModel):
    """Immutable, validated values. Each field is a bundle key, and its docstring is that key's reference entry.

    A bundle's settings class inherits from the settings of each part that it uses, so all keys are flat.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, protected_namespaces=()
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate a user's values, with every problem in one `InputError`. Null stands for the default."""
        given = {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InputError("\n".join(cls._describe(problem) for problem in error.errors())) from None

    def part(self, kind: type[S]) -> S:
        """These settings narrowed to one of their base classes, for a stage that needs no more."""
        values = {name: getattr(self, name) for name in kind.model_fields}
        return cast(S, kind.model_construct(self.model_fields_set & values.keys(), **values))

    def __eq__(self, other: object) -> bool:
        """By value, whichever keys were stated."""
        return type(other) is type(self) and self.__dict__ == other.__dict__

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    def stated(self, kind: type["Settings"]) -> dict[str, Any]:
        """Those keys of a base class that the user gave. They override what a stored model brings along."""
        return self.model_dump(include=self.model_fields_set & kind.model_fields.keys())

    def differing(self, *keys: str) -> list[str]:
        """Those of `keys` that do not have their default."""
        return [key for key in keys if getattr(self, key) != type(self).model_fields[key].default]

    @classmethod
    def is_path(cls, key: str) -> bool:
        field = cls.model_fields[key]
        return _as_text.__name__ in repr((field.annotation, field.metadata))

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_bare_flag(cls, value: Any, info: ValidationInfo) -> Any:
        """``--epochs`` without a value arrives as True, which would pass for 1."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("it needs a value, not true or false")
        return value

    @classmethod
    def _describe(cls, problem: Mapping[str, Any]) -> str:
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return reason
        key = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            return f"Unknown key '{key}'.{did_you_mean(_SHORT_FORMS.get(key, key), cls.model_fields)}"
        if problem["type"] == "tuple_type" or (problem["type"] == "missing" and len(problem["loc"]) > 1):
            return f"'{key}' takes a list, like its default, {json.dumps(cls.model_fields[key].default, default=str)}."
        if problem["type"] == "missing":
            return f"'{key}' is required: add --{key} to the command."
        return f"'{key}' cannot be {problem['input']!r}: {reason[0].lower()}{reason[1:]}."


class RunSettings(Settings):
    """The keys that every bundle config has."""

    incidental: ClassVar[frozenset[str]] = frozenset({"output_dir", "cache_dir", "device", "distributed"})
    """Keys that do not decide the result, and so may differ when a command is run again."""
    component_ids: ClassVar[tuple[str, ...]] = ()
    """The ids that the workflow looks up in `bundle_config`."""
    _config: "Config | None" = PrivateAttr(None)

    dataset_dir: UserPath
    """A data set folder, or a plain folder of images where no labels are needed."""
    output_dir: UserPath
    """Where results go. Nothing is written anywhere else but the cache."""
    cache_dir: UserPath = Field(default_factory=default_cache_dir)
    """The pixel and feature cache; by default `hma-monai` in the user's cache folder."""
    seed: int = Field(0, ge=0)
    """Decides every random choice."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:N` or `mps`; `auto` takes this rank's GPU if it [can be used](devices.md)."""
    distributed: bool = False
    """Set by the `multi_gpu` overlays: refuse to run as a lone process, which would use one GPU unnoticed."""

    @property
    def bundle_config(self) -> "Config":
        """The config that these keys are from. Settings that were made in Python have an empty one."""
        from .config import Config

        return self._config or Config()

    def taken_from(self, config: "Config") -> Self:
        self._config = config
        return self

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?|mps", device):
            raise ValueError("it must be auto, cpu, cuda, cuda:N or mps")
        return device

    @property
    def idle_keys(self) -> frozenset[str]:
        """Those that this run does not read, so that a change of their defaults leaves it the same run."""
        return frozenset()

    @property
    def trains_encoder(self) -> bool:
        return False

    @model_validator(mode="after")
    def _check_mps(self) -> Self:
        if self.device == "mps" and self.trains_encoder:
            raise ValueError("mps runs frozen encoders only. To pretrain or fine-tune, use --device cpu or cuda.")
        return self

    @field_validator("distributed")
    @classmethod
    def _require_torchrun(cls, distributed: bool) -> bool:
        if distributed and "TORCHELASTIC_RUN_ID" not in os.environ:
            raise ValueError("a multi_gpu config needs `torchrun --nproc_per_node N -m monai.bundle run …`")
        return distributed
