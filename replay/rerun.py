"""Replay: run the scenario's code again on the recorded answers, and compare every byte."""

from contextlib import ExitStack
from pathlib import Path

from simledger.engine.execute import Job, execute
from simledger.engine.program import Program
from simledger.engine.tape import Mismatch, Tape
from simledger.events.errors import Diverged
from simledger.replay.differences import describe
from simledger.replay.recording import Recording


def job_of(run: Recording, program: Program) -> Job:
    started = run.started
    if program.name == started.scenario and program.version != started.version:
        raise Diverged(
            f"{run.name} was recorded with version {started.version} of {started.scenario}, and "
            f"this is version {program.version}, which logs other events. Use that version to "
            "replay or resume it. verify, sql, state, why and fork work as it is."
        )
    return program.job(*run.opening)


def rerun(run: Recording, program: Program, out: Path | None = None) -> None:
    """Lines that are made again byte for byte are chained, so only a failure checks the chain."""
    job = job_of(run, program)
    with ExitStack() as stack:
        echo = stack.enter_context(out.open("wb")).write if out else None
        tape = Tape(run.path, echo=echo)
        try:
            execute(job, tape)
        except Mismatch as mismatch:
            last = len(run.reread()) - 1
            if mismatch.recorded is None:
                raise Diverged(
                    f"{run.name} replays up to event {last}, but its log has no ending: "
                    "it was cut, or the run is still going or waits for `simledger resume`."
                ) from None
            raise diverged(run, mismatch) from None
    if tape.index.offsets[-1] != run.path.stat().st_size:
        len(run.reread())  # names what follows the ending
    run.index = tape.index


def diverged(run: Recording, mismatch: Mismatch) -> Diverged:
    cause = (
        f"\nThe code raised {type(mismatch.error).__name__}: {mismatch.error}"
        if mismatch.error
        else ""
    )
    return Diverged(
        f"{run.name} diverges {describe(mismatch)}{cause}\n"
        "No model was called. Either the scenario has changed, or it uses something that the log "
        "does not hold (a clock, `random`, the order of a set). Restore the code, or keep the "
        "change and the paid replies with `simledger fork`."
    )
