"""A bundle's config as the workflows read it. They look its components up by MONAI's standard ids."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .definitions import (
    REFERENCE,
    TARGET,
    blaming,
    expressions,
    instantiate,
    is_json,
    public_name,
    references,
    require_portable,
    require_safe,
    targets,
    trust,
    walk,
)
from .errors import InputError
from .files import fingerprint, read_json

if TYPE_CHECKING:
    from monai.bundle import ConfigParser

STANDARD_IDS = ("network_def", "preprocessing", "inferer", "postprocessing", "handlers", "dataset", "evaluator")
SIMPLE_INFERER = {TARGET: "SimpleInferer"}
NO_TRANSFORMS = {TARGET: "Compose", "transforms": []}
FROM_BACKBONE = {TARGET: "hma_monai.load_backbone", "source": "@backbone"}
"""The `network_def` of the configs that fit a classifier, as they are shipped."""
_LOCAL = ("settings", "bundle_root", "dataset_dir", "output_dir", "cache_dir")
"""References to these are never filled in: they mean nothing on another machine, and may name patients."""


class Config:
    """A stored bundle's config, which is read but not trusted. Without content, it leaves every id as it is."""

    def __init__(self, content: Mapping[str, Any] | None = None, file: Path | None = None) -> None:
        self.content, self.file = content or {}, file

    @staticmethod
    def read(file: Path) -> "Config":
        return Config(read_json(file), file)

    def raw(self, name: str) -> Any:
        """What stands under an id such as "train#handlers", or None."""
        item: Any = self.content
        for key in name.replace("::", "#").split("#"):
            item = dict(enumerate(item)) if isinstance(item, list) else item
            item = item.get(key, item.get(int(key)) if key.isdigit() else None) if isinstance(item, dict) else None
        return item

    def definition(self, name: str) -> Any:
        """The item, with all that it refers to filled in."""
        return self._fill_in(self.raw(name), name.replace("#", "::"))

    def changed(self, name: str, *standards: Any) -> Any:
        """The item's definition, or None if it is absent or one of the `standards`."""
        definition = self.definition(name)
        return None if definition in standards or self.raw(name) in standards else definition

    def portable(self, name: str) -> Any:
        """A definition that may be built and stored."""
        definition = self.definition(name)
        require_portable(definition, name)
        require_safe(definition, self.file)
        return definition

    def build(self, name: str) -> Any:
        return instantiate(self.portable(name), name)

    def build_changed(self, name: str, standard: Any) -> Any:
        """The component, or None if it is the `standard` one, which a workflow may have a faster way to run."""
        return None if self.changed(name, standard) is None else self.build(name)

    def handlers(self, name: str) -> list[Any]:
        handlers = self.build_changed(name, []) or []
        handlers = handlers if isinstance(handlers, list) else [handlers]
        if not all(hasattr(handler, "attach") for handler in handlers):
            raise InputError(f"'{name}' takes a list of handlers, each with a `{TARGET}` that has `attach(engine)`.")
        return handlers

    def record(self, standards: Mapping[str, Any]) -> dict[str, str | None]:
        """For a run's record: a hash of each of these ids that differs from its standard."""
        changes = {name: self.changed(name, standard) for name, standard in standards.items()}
        return {name: None if change is None else fingerprint(change) for name, change in changes.items()}

    def is_in(self, bundle: Path) -> bool:
        """Whether this is that bundle's config, and is being run."""
        return False

    def decides(self, name: str, model: Path, *standards: Any) -> bool:
        """Whether this config's item is to run with the stored `model`, in place of the model's own."""
        return False

    def _fill_in(self, item: Any, at: str) -> Any:
        if isinstance(item, dict):
            filled = {key: self._fill_in(value, f"{at}::{key}") for key, value in item.items() if key != "_desc_"}
            if TARGET not in filled:
                return filled
            is_disabled = str(filled.pop("_disabled_", False)).lower().strip() in ("true", "1")
            return None if is_disabled else filled | {TARGET: public_name(filled[TARGET])}
        if isinstance(item, list | tuple):
            parts = [(part, self._fill_in(part, f"{at}::{index}")) for index, part in enumerate(item)]
            return [filled for part, filled in parts if filled is not None or not isinstance(part, dict)]
        if not isinstance(item, str) or any(name in _LOCAL for name in references(item)):
            return self._evaluate(item, at) if str(item).startswith("$@settings.") else item
        if item == "@device":  # what is stored or cached is made on the CPU
            return "cpu"
        if REFERENCE.fullmatch(item):
            return self.definition(item[1:])
        return self._evaluate(item, at) if item.startswith("$") else item

    def _evaluate(self, expression: str, at: str) -> Any:
        return expression


class RunningConfig(Config):
    """The config that the user runs, with its overlays and overrides."""

    def __init__(self, parser: "ConfigParser", folder: Path) -> None:
        """`folder` is the bundle of the first config file."""
        super().__init__(parser.get())
        self.parser, self.folder = parser, folder.resolve()

    def portable(self, name: str) -> Any:
        definition = self.definition(name)
        require_portable(definition, name)
        if expressions(definition) and isinstance(definition, dict):
            imports = [line for line in expressions(self.raw("imports")) if "import " in line]
            definition |= {"_requires_": imports} if imports else {}
        trust(definition)
        return definition

    def build(self, name: str) -> Any:
        with blaming(name):
            return self.parser.get_parsed_content(name)

    def is_in(self, bundle: Path) -> bool:
        return self.folder == bundle.resolve()

    def decides(self, name: str, model: Path, *standards: Any) -> bool:
        if self.raw(name) is None or self.is_in(model):
            return self.raw(name) is not None
        own = self.folder / "configs" / "inference.json"
        is_as_stored = (self.folder / "models").is_dir() and own.is_file()
        is_as_stored = is_as_stored and self.definition(name) == Config.read(own).definition(name)
        return not is_as_stored and self.changed(name, *standards) is not None

    def unused(self, roots: list[str]) -> list[str]:
        """The ids that none of `roots` leads to."""
        reached: set[str] = set()
        pending = [root.replace("#", "::") for root in roots]
        while pending:
            if (name := pending.pop()) not in reached:
                reached.add(name)
                pending += references(self.raw(name))
        # MONAI has replaced each macro by a copy, which is all that shows its original to be in use.
        copies = [item for name in reached for item in walk(self.raw(name)) if item and isinstance(item, dict | list)]

        def within(prefix: str, items: Mapping[str, Any]) -> list[str]:
            found = []
            for name, item in ((prefix + key, item) for key, item in items.items() if key != "_desc_"):
                if name in reached or (item in copies and name.rpartition("::")[2] not in STANDARD_IDS):
                    continue
                if not any(other.startswith(f"{name}::") for other in reached):
                    found.append(name.replace("::", "#"))
                elif isinstance(item, dict) and TARGET not in item:
                    found += within(f"{name}::", item)
            return found

        return within("", self.content)

    def _evaluate(self, expression: str, at: str) -> Any:
        """Its value if that is JSON, or else the expression with its references filled in."""
        if expression.startswith(("$import ", "$from ")):
            return expression
        if is_json(value := self.build(at)):
            return value
        filled = {name: self.definition(name) for name in REFERENCE.findall(expression)}
        text = REFERENCE.sub(lambda match: repr(filled[match[1]]), expression)
        if not targets(filled):
            return text
        # Such as "$@first + @second" for two lists of transforms: the same sum of their definitions.
        from monai.bundle import ConfigExpression

        try:
            value = ConfigExpression(text, globals=self.parser.globals).evaluate()
        except RuntimeError:
            return expression
        return value if is_json(value) else expression
