"""The errors that are the user's to fix, and how the command line shows them."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from types import TracebackType


class InputError(ValueError):
    """A problem with the user's settings, files or machine. The message names the cause and the remedy."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, with a leading space; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def input_error_behind(error: BaseException | None) -> InputError | None:
    """The `InputError` that caused `error`. MONAI wraps whatever a bundle component raises."""
    for cause in _causes(error):
        if isinstance(cause, InputError):
            return cause
        if type(cause).__name__ == InputError.__name__:  # from a packed bundle's copy of this module
            return InputError(*cause.args)
    return None


def first_cause(error: BaseException) -> BaseException:
    return list(_causes(error))[-1]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def show_input_errors_plainly() -> None:
    """If an `InputError` ends the process, print its message in place of a traceback."""
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _show


def _show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if cause := input_error_behind(error):
        print(f"error: {cause}", file=sys.stderr)
        return
    sys.__excepthook__(kind, error, trace)
    if isinstance(first := first_cause(error), ModuleNotFoundError) and first.name:  # MONAI's last line hides it
        print(f"error: This needs the module {first.name}, which is not installed.", file=sys.stderr)
