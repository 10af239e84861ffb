"""Write docs/reference.md from the settings classes: `python scripts/write_reference.py`."""

import inspect
import json
from collections import defaultdict
from pathlib import Path
from pydoc import locate
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from hma_monai.core.bundles import config_path
from hma_monai.core.settings import Settings

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
SECTIONS = {
    "Pretraining": ("hma_dino_pretraining", "train"),
    "Distillation": ("hma_dino_pretraining", "distill"),
    "Embeddings": ("hma_dino_pretraining", "inference"),
    "Classifier training": ("chest_xray_classification", "train"),
    "Classifier evaluation": ("chest_xray_classification", "evaluate"),
    "Classifier inference": ("chest_xray_classification", "inference"),
    "Classifier adaptation": ("chest_xray_classification", "adapt"),
    "Zero-shot training": ("chest_xray_zero_shot", "train"),
    "Zero-shot evaluation": ("chest_xray_zero_shot", "evaluate"),
    "Zero-shot inference": ("chest_xray_zero_shot", "inference"),
}
INTRODUCTION = """# Config keys

Set a key with `--key value`, or in an overlay. A list is `"['a','b']"` or `a,b`; a truth value is `true` or `false`;
`null` means the default. `fundus_dr_classification` has the chest classifier's keys, with `modality` set to `fundus`.
`scripts/write_reference.py` writes this page from the code.
"""


def settings_class(bundle: str, config: str) -> type[Settings]:
    kind = locate(json.loads(config_path(bundle, config).read_text())["settings"]["kind"]["_target_"])
    assert isinstance(kind, type) and issubclass(kind, Settings)
    return kind


def row(key: str, field: FieldInfo) -> str:
    default = "required" if field.is_required() and key != "bundle_root" else ""  # the workflow supplies that one
    if not (field.is_required() or field.default_factory or field.default is None):
        default = f"`{json.dumps(field.default, default=str)}`"
    meaning = " ".join((field.description or "").split())
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if any(f"`{choice}`" not in meaning for choice in choices):
        meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    return f"| `{key}` | {default} | {meaning} |"


def page() -> str:
    """Each key is described in the first section that has it with that meaning, and named in later ones."""
    lines, first_seen = [INTRODUCTION], dict[str, str]()
    for title, (bundle, config) in SECTIONS.items():
        kind, new, earlier = settings_class(bundle, config), [], defaultdict(list)
        keys = [key for base in reversed(kind.__mro__) for key in inspect.get_annotations(base)]
        for key in dict.fromkeys(key for key in keys if key in kind.model_fields):
            text = row(key, kind.model_fields[key])
            if first_seen.setdefault(text, title) == title:
                new.append(text)
            else:
                earlier[first_seen[text]].append(f"`{key}`")
        lines += [f"## {title}\n", f"`{bundle}/configs/{config}.json`\n"]
        if new:
            lines.append("\n".join(["| key | default | meaning |", "|---|---|---|", *new, ""]))
        lines += [f"As in {section.lower()}: {', '.join(names)}.\n" for section, names in earlier.items()]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
