"""The errors that are the user's to fix, and how the command line shows them."""

import difflib
import sys
from collections.abc import Iterable
from types import TracebackType


class InputError(ValueError):
    """A problem with the user's settings, files or machine. The message names the cause and the remedy."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, with a leading space; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def input_error_behind(error: BaseException | None) -> InputError | None:
    """The `InputError` that caused `error`. MONAI wraps whatever a bundle component raises."""
    while error is not None and not isinstance(error, InputError):
        error = error.__cause__
    return error


def show_input_errors_plainly() -> None:
    """If an `InputError` ends the process, print its message in place of a traceback."""
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _show


def _show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if cause := input_error_behind(error):
        print(f"error: {cause}", file=sys.stderr)
        return
    sys.__excepthook__(kind, error, trace)
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, ModuleNotFoundError) and error.name:  # or MONAI's own last line would hide it
        print(f"error: This needs the module {error.name}, which is not installed.", file=sys.stderr)
