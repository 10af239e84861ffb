"""The choices that turn a label table into targets and splits."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ..core.settings import Settings

_EXAMPLE = """'{"image": "Scan", "patient": "MRN", "labels": ["Edema", "Mass"]}'"""


def _as_titles(value: Any) -> dict[str, list[str]]:
    """The command line gives a title such as 2024 as a number, and may leave the JSON unparsed."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = json.loads(value)
    if not isinstance(value, Mapping):
        raise ValueError(f"it must give each role's title, as in {_EXAMPLE}")
    lists = {str(role): titles if isinstance(titles, list | tuple) else [titles] for role, titles in value.items()}
    return {
        role: [str(title).replace("::", "#") for title in titles if title not in (None, "")]  # MONAI swaps the two
        for role, titles in lists.items()
    }


Columns = Annotated[dict[str, list[str]], BeforeValidator(_as_titles)]


class TablePolicy(Settings):
    needs_patients: ClassVar[bool] = True
    """Whether a table that names patients must name every row's, as a split by patient requires."""

    columns: Columns | None = None
    """Roles for the titles that are not understood, as in `{"image": "Scan", "labels": ["Edema"]}`."""
    uncertain: Literal["ones", "zeros", "ignore"] | None = None
    """What an uncertain label (−1) counts as: by default `ones` in CheXpert-style tables, and elsewhere `ignore`, which
    leaves it out of losses and metrics."""
    blank: Literal["zeros", "ignore"] | None = None
    """What an empty label cell counts as: by default `zeros` in CheXpert-style tables and in a column that marks only
    positives, and elsewhere `ignore`. An empty grade is always ignored."""
    frontal_only: bool = False
    """Leave out the images that the table, the DICOM header or the file name calls lateral."""
    grade_threshold: int | None = Field(None, ge=1, le=4)
    """The lowest retinopathy grade that counts as `referable`; by default 2."""
    healthy_grade: Literal[0, 1] | None = None
    """For a table that has no grade 0: the grade that means no retinopathy. With 1, its grades are lowered by one."""
    split_seed: int = Field(0, ge=0)
    """Decides the test patients of a data set that names none. Keep it the same for pretraining and evaluation."""
    skip_unreadable: bool = False
    """Leave out missing and unreadable images, and record them, instead of stopping."""

    @property
    def referable_from(self) -> int:
        return self.grade_threshold or 2
