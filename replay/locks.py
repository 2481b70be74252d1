"""The lock that lets one process at a time write a run or sweep a study."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from simledger.events.errors import BadInput

LOCK = "lock"
_TIMEOUT_S = 0.5  # a reader takes the lock for a moment, to see whether the run is live


@contextmanager
def holding(folder: Path, doing: str, timeout_s: float = _TIMEOUT_S) -> Iterator[None]:
    """`doing` completes "Another process is ..."."""
    from filelock import FileLock, Timeout

    try:
        lock = FileLock(folder / LOCK).acquire(timeout=timeout_s)
    except Timeout:
        raise BadInput(f"Another process is {doing}. Wait, or stop it.") from None
    with lock:
        yield


def is_held(folder: Path) -> bool:
    if not (folder / LOCK).exists():
        return False
    try:
        with holding(folder, "there", timeout_s=0):
            return False
    except BadInput:
        return True
    except OSError:  # a read-only store
        return False
