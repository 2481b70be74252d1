"""`run.json`: facts that differ between equal runs, and so are kept out of the log.

The file may come from someone else, so no endpoint or path in it is used unless the user's own
arguments or files agree with it.
"""

from contextlib import suppress
from pathlib import Path

import msgspec

from simledger.engine.gateway.journal import write_atomically
from simledger.engine.gateway.options import SavedOptions

METADATA = "run.json"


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
    stopped: str | None = None  # why, while the run can resume
    events: int | None = None  # once it has ended, so that a log that was cut later shows

    @classmethod
    def read(cls, folder: Path) -> "Metadata | None":
        with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.decode((folder / METADATA).read_bytes(), type=cls)
        return None

    def write(self, folder: Path) -> None:
        write_atomically(folder / METADATA, [msgspec.json.format(msgspec.json.encode(self)), b"\n"])
