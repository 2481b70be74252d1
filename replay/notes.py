"""`run.json`: what differs between equal runs, and so stays beside the log.

A stranger may have written it. It is compared with what the user gives, and never obeyed.
"""

from contextlib import suppress
from pathlib import Path

import msgspec

from simledger.engine.execute import Job
from simledger.engine.journal import write_whole
from simledger.engine.models.roster import Roster
from simledger.replay.fingerprints import fingerprint

NOTES = "run.json"
SCENARIO = "(scenario)"


class Source(msgspec.Struct, frozen=True):
    """The file that defined a scenario, relative to the folder that the run started in."""

    path: str
    sha256: str


class Notes(msgspec.Struct, frozen=True):
    created: str = ""
    python: str = ""
    source: Source | None = None
    code: dict[str, str] = {}  # fingerprints of the scenario, and of each role's function
    endpoint: str | None = None
    max_calls: int | None = None
    budget: float | None = None
    prices: dict[str, tuple[float, float]] = {}

    @classmethod
    def read(cls, folder: Path) -> "Notes | None":
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode((folder / NOTES).read_bytes(), type=cls)
        return None

    def write(self, folder: Path) -> None:
        write_whole(folder / NOTES, [msgspec.json.format(msgspec.json.encode(self)), b"\n"])


def code_of(job: Job, roster: Roster) -> dict[str, str]:
    functions = {SCENARIO: job.function, **roster.functions}
    return {name: fingerprint(function) for name, function in functions.items()}
