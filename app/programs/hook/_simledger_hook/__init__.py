"""The hook inside a recorded program. It needs only the standard library of Python 3.8.

Start at `start.py`.
"""

from __future__ import annotations

from contextvars import ContextVar

actor: ContextVar[str | None] = ContextVar("actor", default=None)  # set by `simledger.actor`
