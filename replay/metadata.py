"""`run.json`: what differs between equal runs, and so stays beside the log.

A stranger may have written it. It is compared with what the user gives, and never obeyed.
"""

from contextlib import suppress
from pathlib import Path

import msgspec

from simledger.engine.gateway.journal import write_whole
from simledger.engine.gateway.options import Remembered

METADATA = "run.json"


class Source(msgspec.Struct, frozen=True):
    """The file that defined a scenario, relative to the folder that the run started in."""

    path: str
    sha256: str
    is_script: bool | None = None  # it ran as `__main__`. Not noted for format 1.
    projections: tuple[str, ...] | None = None  # the names of its own


class Metadata(Remembered, frozen=True):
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
        write_whole(folder / METADATA, [msgspec.json.format(msgspec.json.encode(self)), b"\n"])
