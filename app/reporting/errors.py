"""A scenario's figures, projections and explanations are a user's code, and may raise anything."""

from collections.abc import Iterator
from contextlib import contextmanager

from simledger.events.errors import SimledgerError


class CodeFailed(SimledgerError):
    """One part of a page cannot be made. The rest of it still can."""


def in_words(error: Exception) -> str:
    cause = str(error).partition("\n    at ")[0][:500].rstrip(".")  # less Vega's own stack
    return f"{type(error).__name__}: {cause}."


@contextmanager
def user_code(what: str) -> Iterator[None]:
    """Turn any error of the user's code into `CodeFailed`, naming `what` raised it."""
    try:
        yield
    except (SimledgerError, OSError):
        raise
    except Exception as error:
        raise CodeFailed(f"{what} raised an error. {in_words(error)}") from error
