"""Expected failures. Each names its cause and the next step, and has the command's exit code."""

from collections.abc import Iterable
from difflib import get_close_matches


class SimledgerError(Exception):
    """A failure that is no bug in simledger, and so needs no traceback."""

    exit_code = 1
    reason = ""  # the cause without the advice, for a caller that gives its own


class DamagedLog(SimledgerError):
    """A log is not what was written."""


class Diverged(SimledgerError):
    """The scenario's code no longer makes the recorded log."""


class ScenarioFailed(SimledgerError):
    """The scenario raised an error, and its log ends with `run.failed`."""


class ProgramFailed(ScenarioFailed):
    """A recorded program exited with a status other than 0, which is passed on."""

    def __init__(self, status: int, message: str = "") -> None:
        super().__init__(message or f"The program exited with status {status}.")
        self.exit_code = status


class BadInput(SimledgerError):
    """A name, setting or file cannot be used. Nothing was changed."""

    exit_code = 2


class Stopped(SimledgerError):
    """A budget, a provider, the disk or Ctrl-C stopped the run. It can resume."""

    exit_code = 3


class OverBudget(Stopped):
    """One more call could pass the run's limit on calls or dollars."""


class UndeclaredEffect(BadInput):
    """Only the user can say whether an effect may be kept or must run again."""


def unknown(kind: str, name: str, known: Iterable[str]) -> BadInput:
    """The error for a name that does not exist, with the nearest one that does."""
    names = sorted(known)
    if near := get_close_matches(name.lower(), names, n=1):
        hint = f"Did you mean {near[0]!r}?"
    elif names:
        hint = f"Choose from: {', '.join(names[:30])}{', …' if len(names) > 30 else ''}."
    else:
        hint = "There are none."
    return BadInput(f"There is no {kind} {name!r}. {hint}")
