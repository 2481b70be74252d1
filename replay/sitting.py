"""One sitting at a run: replay what its log holds, then append until it ends or stops.

A new run is a log of its opening lines, so starting and resuming are the same code.
"""

import os
import shlex
import traceback
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from simledger.engine.access import Access
from simledger.engine.execute import Job, execute
from simledger.engine.journal import Journal
from simledger.engine.models.endpoint import error_in_words, without_keys
from simledger.engine.models.roster import Roster
from simledger.engine.outside import Outside
from simledger.engine.tape import Mismatch, Tape
from simledger.events.errors import BadInput, ScenarioFailed, SimledgerError, Stopped
from simledger.replay.fingerprints import is_library
from simledger.replay.notes import Notes
from simledger.replay.recording import Recording
from simledger.replay.rerun import diverged

ERROR = "error.txt"


class Sitting:
    """The caller holds the run's lock."""

    def __init__(self, run: Recording, folder: Path, roster: Roster, access: Access) -> None:
        self._run = run
        self._folder = folder
        self._access = access
        self._journal = Journal(folder)
        self._outside = Outside(roster, self._journal, access)
        self._end: BinaryIO | None = None
        self._notes: Notes | None = None
        self.meter = self._outside.meter

    def advance(self, job: Job, notes: Notes | None = None) -> Recording:
        """New `notes` are kept only if the code agrees with the log."""
        self._notes = notes
        try:
            tape = Tape(self._run.path, len(self._run), open_end=self._open)
            error = self._write(job, tape)
            self._journal.retire(failed=error is not None)
        except Mismatch as mismatch:
            raise diverged(self._run, mismatch) from None
        except KeyboardInterrupt:
            raise self._stopped("It was interrupted.") from None
        except OSError as failure:
            raise self._stopped(f"It cannot be written: {failure.strerror}. Make room.") from None
        except Stopped as stop:
            bug = f"{self._account_of(stop.__cause__)} Mend it first." if stop.__cause__ else ""
            raise self._stopped(f"{stop}{bug}", type(stop)) from stop.__cause__
        if error:
            raise self._failed(error) from error
        ended = self._run.reread()
        ended.index, ended.meter = tape.index, self.meter
        return ended

    def _write(self, job: Job, tape: Tape) -> Exception | None:
        hurry = False
        try:
            error = execute(job, tape, self._outside)
            if self._end:  # the journal may go only once the log is safe
                self._end.flush()
                os.fsync(self._end.fileno())
            return error
        except KeyboardInterrupt:
            hurry = True
            raise
        finally:
            if self._end:
                with suppress(OSError):
                    self._end.close()
            self._outside.close(hurry=hurry)

    def _open(self) -> BinaryIO:
        if self._notes:
            self._notes.write(self._folder)
        os.truncate(self._run.path, self._run.index.offsets[-1])  # cuts a torn last line
        self._end = self._run.path.open("ab", buffering=2**16)
        return self._end

    def _stopped(self, reason: str, kind: type[Stopped] = Stopped) -> Stopped:
        name = self._run.name
        return kind(
            f"{name} stopped. {reason}\nEvery reply that arrived is kept. "
            f"Continue with `simledger resume {shlex.quote(name)}`, and the same store and server."
        )

    def _failed(self, error: Exception) -> SimledgerError:
        if isinstance(error, BadInput):  # the scenario's own verdict on a setting or a model
            return BadInput(str(error))
        return ScenarioFailed(
            f"{self._run.name} failed{self._account_of(error)} Mend the cause, then keep the paid "
            f"replies with `simledger fork {shlex.quote(self._run.name)} --name NEW`, adding "
            "--scenario FILE or --set K=V."
        )

    def _account_of(self, error: BaseException) -> str:
        """Keep the traceback of an error in the user's code, and say where and what it was."""
        report = without_keys("".join(traceback.format_exception(error)), self._access)
        with suppress(OSError):
            (self._folder / ERROR).write_text(report, "utf-8", "backslashreplace")
        what = error_in_words(error, self._access)
        return f"{place_of(error)}. {what}\nThe traceback is in {self._folder / ERROR}."


def place_of(error: BaseException) -> str:
    """The innermost line of the scenario's own code."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("simledger.scenarios") or not is_library(module):
            place = f" in {Path(frame.f_code.co_filename).name}, line {line}"
    return place
