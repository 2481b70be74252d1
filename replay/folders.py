"""What a run's folder holds besides its log and its bills: `run.json`, and the writer's lock.

`run.json` has the facts that differ between equal runs. It may come from someone else, so no
endpoint or path in it is used unless the user's own arguments or files agree with it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from simledger.engine.options import SavedOptions
from simledger.events.errors import BadInput, Message, Part
from simledger.events.files import write_atomically

METADATA = "run.json"
LOCK = "lock"
_LOCK_TIMEOUT_S = 0.5  # a reader takes the lock for a moment, to see whether the run is live


class Source(msgspec.Struct, frozen=True):
    """The file that defined a scenario, relative to the folder that the run started in."""

    path: str
    sha256: str
    is_script: bool | None = None  # it ran as `__main__`. Not noted for format 1.
    projections: tuple[str, ...] | None = None  # the names of its own


class Metadata(SavedOptions, frozen=True):
    created: str = ""
    python: str = ""
    source: Source | None = None
    stopped: str | tuple[Part, ...] | None = None  # why, while the run can resume
    events: int | None = None  # once it has ended, so that a log that was cut later shows

    @property
    def why_stopped(self) -> str | None:
        return Message(*self.stopped) if isinstance(self.stopped, tuple) else self.stopped

    @classmethod
    def read(cls, folder: Path) -> "Metadata | None":
        with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.decode((folder / METADATA).read_bytes(), type=cls)
        return None

    def write(self, folder: Path) -> None:
        write_atomically(folder / METADATA, [msgspec.json.format(msgspec.json.encode(self)), b"\n"])


@contextmanager
def holding_lock(folder: Path, doing: str, timeout_s: float = _LOCK_TIMEOUT_S) -> Iterator[None]:
    """`doing` completes "Another process is ..."."""
    from filelock import FileLock, Timeout

    try:
        lock = FileLock(folder / LOCK).acquire(timeout=timeout_s)
    except Timeout:
        raise BadInput(f"Another process is {doing}. Wait, or stop it.") from None
    with lock:
        yield


def is_locked(folder: Path) -> bool:
    if not (folder / LOCK).exists():
        return False
    try:
        with holding_lock(folder, "there", timeout_s=0):
            return False
    except BadInput:
        return True
    except OSError:  # a read-only store
        return False
