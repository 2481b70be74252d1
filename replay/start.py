"""Starting a run, and resuming one."""

import os
import platform
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from simledger.engine import settings
from simledger.engine.access import Access
from simledger.engine.execute import Job
from simledger.engine.journal import Entry, Journal, read_receipts
from simledger.engine.ledger import Ledger, Sealed
from simledger.engine.models.embedders import LEXICAL, MINILM, check_minilm
from simledger.engine.models.endpoint import Endpoint
from simledger.engine.models.roster import (
    DEFAULT_ROLE,
    RULES,
    Embedder,
    Model,
    Roster,
    is_served,
    name_of,
)
from simledger.engine.program import Program
from simledger.engine.tape import Tape
from simledger.events.core import FORMAT, RunStarted
from simledger.events.errors import BadInput, Stopped
from simledger.replay.notes import Notes, Source, code_of
from simledger.replay.recording import EVENTS, Recording
from simledger.replay.rerun import job_of
from simledger.replay.sitting import Sitting
from simledger.replay.store import Store


def plan(
    program: Program,
    config: Mapping[str, Any],
    seed: int,
    models: Mapping[str, Model],
    embedder: Embedder | None,
    access: Access,
) -> tuple[Job, Roster]:
    """Check all that a user gave and fill in the defaults. It touches no store and no server."""
    if type(seed) is not int or not -(2**63) <= seed < 2**63:
        raise BadInput(f"The seed is {seed!r}. Give a whole number that fits in 64 bits.")
    program.check_roles(models)
    models = {DEFAULT_ROLE: RULES, **models}
    names = [name_of(model) for model in models.values()]
    embedder = embedder or (MINILM if any(map(is_served, names)) else LEXICAL)
    if embedder == MINILM:
        check_minilm()
    roster = Roster(models, embedder, program.rules, access, partial(Endpoint.of, access))
    defaults = program.rules_defaults if set(names) == {RULES} else {}
    logged, files = settings.settle(program.config_type, {**defaults, **config})
    started = RunStarted(
        FORMAT, program.name, program.version, seed, logged, roster.names, roster.embedder_name
    )
    return program.job(started, files), roster


def start(
    store: Store,
    name: str,
    job: Job,
    roster: Roster,
    access: Access,
    notes: Notes,
    inherited: Iterable[Entry] = (),
) -> Recording:
    def fill(folder: Path) -> None:
        created = datetime.now(UTC).isoformat(timespec="seconds")
        stamped = msgspec.structs.replace(
            notes,
            created=created,
            python=platform.python_version(),
            code=notes.code | code_of(job, roster),
        )
        _with_limits(stamped, access).write(folder)
        if job.started.parent:
            Journal(folder).begin(inherited)
        with (folder / EVENTS).open("wb") as file:
            opening = Ledger(Tape(folder / EVENTS, 0, open_end=lambda: file))
            try:
                job.open(opening)
            except Sealed as sealed:
                raise (opening.seal or sealed) from None
            file.flush()
            os.fsync(file.fileno())

    store_is_new = not store.path.exists()
    run = store.create(name, fill)
    with run.writing() as folder:
        sitting = Sitting(run, folder, roster, access)
        try:
            return sitting.advance(job)
        except BadInput:  # found only at the first call, such as a model that is missing
            if sitting.meter.calls > sitting.meter.reused or read_receipts(folder):
                raise
            shutil.rmtree(folder, ignore_errors=True)
            if store_is_new:
                with suppress(OSError):
                    store.path.rmdir()
            raise


def resume(
    run: Recording,
    program: Program,
    source: Source | None,
    models: Mapping[str, Model],
    embedder: Embedder | None,
    access: Access,
    switch_endpoint: bool,
) -> Recording:
    with run.writing() as folder:
        run = run.reread()
        if run.ending:
            return _already_ended(run, folder)
        started, noted = run.started, run.notes or Notes()
        access = _within_limits(access, noted)
        endpoint = partial(endpoint_for, run, access, switch_endpoint)
        chosen = {**started.models, **models}
        roster = Roster(chosen, embedder or started.embedder, program.rules, access, endpoint)
        if (roster.names, roster.embedder_name) != (started.models, started.embedder):
            raise BadInput(
                f"{run.name} uses {run.models}, with the embedder {started.embedder}, and a "
                "resumed run keeps them. To change one, use `simledger fork --at SEQ --model NAME`."
            )
        notes = _with_limits(noted, access)
        if roster.served:
            roster.server()
            notes = msgspec.structs.replace(notes, endpoint=endpoint().address)
        notes = msgspec.structs.replace(notes, source=source or noted.source)
        sitting = Sitting(run, folder, roster, access)
        return sitting.advance(job_of(run, program), notes if notes != noted else None)


def endpoint_for(run: Recording, access: Access, switch: bool) -> Endpoint:
    """The endpoint that the user gave, if it is the run's own. Notes never choose one."""
    endpoint, noted = Endpoint.of(access), run.notes and run.notes.endpoint
    is_stated = noted is None and (access.base_url or not run.uses_a_server)
    if switch or is_stated or endpoint.address == noted:
        return endpoint
    raise BadInput(
        f"{run.name} used {noted or 'a server that is not noted beside its log'}, and this would "
        f"ask {endpoint.address}. Pass --base-url {noted or 'URL'}, or --switch-endpoint if you "
        "mean to change."
    )


def _already_ended(run: Recording, folder: Path) -> Recording:
    try:
        Journal(folder).retire(
            failed=run.ending == "failed"
        )  # in case the last sitting died just before it
    except OSError as error:
        raise Stopped(f"{run.name} cannot be written: {error.strerror}. Make room.") from None
    if run.ending == "failed":
        raise BadInput(
            f"{run.name} ended in an error of its scenario, which would come again. "
            "Mend it, and use `simledger fork` to keep the paid replies."
        )
    return run


def _with_limits(notes: Notes, access: Access) -> Notes:
    limits = {"max_calls": access.max_calls, "budget": access.budget, "prices": dict(access.prices)}
    return msgspec.structs.replace(notes, **limits)


def _within_limits(access: Access, notes: Notes) -> Access:
    """Limits hold from one sitting to the next unless new ones are given."""
    return replace(
        access,
        max_calls=notes.max_calls if access.max_calls is None else access.max_calls,
        budget=notes.budget if access.budget is None else access.budget,
        prices={**notes.prices, **access.prices},
    )
