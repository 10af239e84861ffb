"""The choices that turn a label table into targets and splits."""

from typing import Literal

from pydantic import Field

from ..core.settings import Settings


class TablePolicy(Settings):
    uncertain: Literal["ones", "zeros", "ignore"] = "ones"
    """What an uncertain label (−1) counts as. Ignored labels are left out of losses and metrics."""
    blank: Literal["zeros", "ignore"] = "zeros"
    """What an empty label cell counts as. An empty grade is always ignored."""
    frontal_only: bool = False
    """Leave out the images that the table calls lateral."""
    grade_threshold: int = Field(2, ge=1, le=4)
    """The lowest retinopathy grade that counts as `referable`."""
    split_seed: int = Field(0, ge=0)
    """Decides the test patients of a data set that names none. Keep it the same for pretraining and evaluation."""
    skip_unreadable: bool = False
    """Leave out missing and unreadable images, and record them, instead of stopping."""
