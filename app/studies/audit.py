"""`replay` and `verify` of a whole study. One bad cell does not hide the others."""

from collections.abc import Callable, Iterator, Sequence

import msgspec

from simledger.definition import Scenario
from simledger.events.errors import DamagedLog, Diverged, message_of
from simledger.programs.command import Command
from simledger.programs.program import Program, ProgramJob
from simledger.registry import ScenarioName, available_scenario, find_beside, scenario_of
from simledger.replay import runner
from simledger.replay.checks import Check, head_check, verify_run
from simledger.replay.labels import labellings_of
from simledger.replay.planning import job_of
from simledger.replay.recording import Recording
from simledger.studies.cells import CellResult
from simledger.studies.study import Study


class CellAudit(msgspec.Struct, frozen=True):
    run: str
    head: str | None
    checks: list[Check]


class StudyAudit(msgspec.Struct, frozen=True):
    """True when no check failed, of the study itself or of any cell."""

    study: str
    head: str
    ok: bool
    checks: list[Check]
    cells: list[CellAudit]

    def __bool__(self) -> bool:
        return self.ok

    def all_checks(self) -> list[tuple[str, Check]]:
        """Each with the name of the study or the run that it is about."""
        own = [(self.study, check) for check in self.checks]
        return own + [(cell.run, check) for cell in self.cells for check in cell.checks]


def replay_study(
    study: Study,
    scenario: ScenarioName | None = None,
    *,
    command: Sequence[str] | None = None,
    ignore: Sequence[str] | str = (),
) -> StudyAudit:
    """Run each cell's code again with no model, and compare every byte."""
    given = _given(study, scenario)
    program = Program(command=Command.of(command, ignore=ignore)) if command else None

    def replay(run: Recording) -> list[Check]:
        runner.replay(run, job := job_of(program or scenario_of(run, given), run))
        if not isinstance(job, ProgramJob):
            return [Check("replay", "ok", "it makes the same bytes")]
        unchecked = {"connections": job.report.unseen, "differences": job.report.notes}
        unchecked["ignored"] = [f"It {job.report.verdict}."] * bool(job.report.ignored)
        skipped = (Check(name, "skipped", " ".join(why)) for name, why in unchecked.items() if why)
        return [Check("replay", "ok", f"it {job.report.verdict}"), *skipped]

    return _audit(study, "replay", replay, [])


def verify_study(
    study: Study, *, head: str | None = None, scenario: ScenarioName | None = None
) -> StudyAudit:
    """Check each cell's chain, ending and invariants, and that it is the run that was planned."""
    given = _given(study, scenario)

    def verify(run: Recording) -> list[Check]:
        found, why_not = available_scenario(run, given)
        invariants = found.invariants if found else ()
        return verify_run(
            run.reread(cached=False, may_be_cut=True), invariants, why_not, None
        ).checks

    own = [] if head is None else [head_check(study.head, head)]
    return _audit(study, "chain", verify, [*own, *_label_checks(study)])


def _label_checks(study: Study) -> Iterator[Check]:
    """Measures may count labels, so the logs that hold them are checked too."""
    store, heads = study.folder.store, {cell.head for cell in study.stored_cells}
    sound = [cell.run for cell in study.stored_cells if cell.head]
    try:
        for labelling in labellings_of(store.open(sound[0])) if sound else ():
            if heads.intersection(labelling.settings.get("heads", ())):
                len(store.open(labelling.log.name).reread(cached=False))  # checks the chain
                yield Check("labels", "ok", f"the events of {labelling.log.name} are chained")
    except DamagedLog as error:
        yield Check("labels", "failed", message_of(error))


def _given(study: Study, scenario: ScenarioName | None) -> Scenario | None:
    return (
        None if scenario is None else find_beside(scenario, study.scenario, study.folder.store.path)
    )


def _audit(
    study: Study, name: str, check: Callable[[Recording], list[Check]], own: list[Check]
) -> StudyAudit:
    def checks_of(cell: CellResult) -> list[Check]:
        if (run := study.run(cell.run)) is None:
            return [Check("cell", "failed", "It has no run. Sweep the study again.")]
        if cell.status in ("changed", "damaged"):
            return [Check("cell", "failed", cell.problem or cell.status)]
        try:
            return check(run)
        except (DamagedLog, Diverged) as error:
            return [Check(name, "failed", message_of(error))]

    cells = [CellAudit(cell.run, cell.head, checks_of(cell)) for cell in study.stored_cells]
    every = (*own, *(each for cell in cells for each in cell.checks))
    return StudyAudit(study.name, study.head, all(c.status != "failed" for c in every), own, cells)
