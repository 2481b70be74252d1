"""A run's folder in transit. It enters the store only once it has been verified here."""

import shutil
from pathlib import Path

from simledger.definition import Scenario
from simledger.engine.gateway.journal import JOURNAL, write_atomically
from simledger.events.errors import DamagedLog
from simledger.replay.checks import verify_run
from simledger.replay.locks import LOCK
from simledger.replay.recording import EVENTS, Recording
from simledger.replay.store import is_name
from simledger.studies.cell_task import CellTask
from simledger.studies.manifest import StudyFolder, digest_of

Files = dict[str, bytes]

_LOCAL = {LOCK, "cache"}


def files_in(folder: Path) -> Files:
    paths = folder.iterdir() if folder.is_dir() else ()
    plain = (path for path in paths if path.is_file() and not path.is_symlink())
    return {path.name: path.read_bytes() for path in plain if _is_sent(path.name)}


def unpack(files: Files, folder: Path) -> None:
    folder.mkdir(parents=True)
    for name in filter(_is_sent, files):
        write_atomically(folder / name, [files[name]])


def receive(files: Files, task: CellTask, scenario: Scenario, study: StudyFolder) -> None:
    """Move a run into the store. If it fails a check it is set aside, as it was paid for."""
    arrived, home = study.path / "arrived" / task.run, task.store / task.run
    shutil.rmtree(arrived, ignore_errors=True)
    unpack(files, arrived)
    run = Recording(arrived / EVENTS, task.run, None)
    try:
        _verify(run, task, scenario)
    except DamagedLog as error:
        raise DamagedLog(f"{error} It is kept in {arrived}.") from None
    if task.run not in study.store:
        arrived.rename(home)
        return
    before = study.store.open(task.run)
    with before.writing():
        if len(run) < len(before) or run[len(before) - 1].hash != before.head:
            raise DamagedLog(f"It does not continue the log in the store. It is kept in {arrived}.")
        # The log goes last and the old journal after it, so that a crash here loses no reply.
        for path in sorted(arrived.iterdir(), key=lambda path: path.name == EVENTS):
            path.replace(home / path.name)
        if JOURNAL not in files:
            (home / JOURNAL).unlink(missing_ok=True)
    arrived.rmdir()


def _verify(run: Recording, task: CellTask, scenario: Scenario) -> None:
    if digest_of(run.started) != digest_of(task.setup.started):
        raise DamagedLog("It is another run than the one that was asked for.")
    checks = verify_run(run, scenario.invariants, None, None).checks if run.ending else ()
    for check in checks:
        if check.status == "failed":
            raise DamagedLog(f"It fails the check {check.name!r}: {check.detail}.")


def _is_sent(name: str) -> bool:
    return is_name(name) and name not in _LOCAL
