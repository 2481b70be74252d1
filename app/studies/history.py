"""Fitting a plan to what the store already holds, so that nothing is paid for or mixed up twice."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from simledger.engine.access import Access
from simledger.engine.journal import Entry, Journal
from simledger.engine.models.roster import RULES, is_served
from simledger.events.core import EffectRan, InputRead, LlmCalled, RunStarted, TextEmbedded
from simledger.events.encoding import plain
from simledger.events.errors import BadInput, DamagedLog, Diverged
from simledger.events.event import Record
from simledger.replay.differences import changed_leaves
from simledger.replay.fingerprints import differ, fingerprint
from simledger.replay.notes import SCENARIO, Notes
from simledger.replay.recording import EVENTS, Recording
from simledger.replay.rerun import rerun
from simledger.replay.store import Store
from simledger.studies.manifest import Cell, StudyFolder, digest_of, text_of
from simledger.studies.orders import Order, perform
from simledger.studies.planning import Plan

_WAY_OUT = "Nothing was run. Undo the change, or start another study with --name."
_SET_ASIDE = re.compile(r",failed-\d+$")


def fitted(plan: Plan, folder: StudyFolder) -> Plan:
    """A cell is known by its first event, so it keeps its run when a condition is renamed."""
    store, cells, earlier = folder.store, plan.manifest.cells, list[str]()
    if folder.exists():
        before = folder.manifest()
        if before.scenario != plan.manifest.scenario:
            raise BadInput(f"{plan.name} is a study of {before.scenario}. {_WAY_OUT}")
        runs = {cell.digest: cell.run for cell in before.cells if cell.run in store}
        earlier = [*before.retired, *runs.values()]
        runs = dict(_digests_of(before.retired, store)) | runs
        cells = [msgspec.structs.replace(c, run=runs.get(c.digest, c.run)) for c in cells]
    elif plan.name in store:
        raise BadInput(f"A run is called {plan.name!r}. Give the study another name with --name.")
    current = {cell.run for cell in cells}
    retired = [run for run in dict.fromkeys(earlier) if run in store and run not in current]
    return replace(
        plan, manifest=msgspec.structs.replace(plan.manifest, cells=cells, retired=retired)
    )


def stored_runs(plan: Plan, store: Store) -> Iterator[tuple[Cell, Recording | None]]:
    """Each cell with its run, if it has one. A run with other settings is refused."""
    for cell in plan.manifest.cells:
        if cell.run not in store:
            store.check_free(cell.run)
            yield cell, None
            continue
        run = store.open(cell.run)
        try:
            is_same = digest_of(run.started) == cell.digest
        except DamagedLog as error:
            raise DamagedLog(f"{error} Or move its folder away, and sweep again.") from None
        if not is_same:
            change = _change(run.started, plan.setup_of(cell).started)
            raise BadInput(f"The cell {cell.run} has changed since it ran: {change}. {_WAY_OUT}")
        yield cell, run


def check_code(plan: Plan, cell: Cell, run: Recording) -> None:
    """If the code may have been edited, a finished cell stands only if it comes out the same."""
    setup, notes = plan.setup_of(cell), run.notes or Notes()
    for role, model in setup.models.items():
        if callable(model) and differ(notes.code.get(role), fingerprint(model)):
            raise BadInput(f"The model function has changed since {cell.run} ran. {_WAY_OUT}")
    is_typed_in = not isinstance(setup.scenario, str) and not setup.source
    is_edited = differ(notes.code.get(SCENARIO), fingerprint(plan.scenario.function))
    if notes.source == setup.source and not is_typed_in and not is_edited:
        return
    is_free = run.models == RULES and not run.uses_a_server and not run.seqs(EffectRan.tag)
    try:
        rerun(run, plan.scenario)
        is_same = not is_free or _head_afresh(plan, cell) == run.head
    except Diverged:
        is_same = False
    if not is_same:
        code = setup.source.path if setup.source else f"The code of {plan.scenario.name}"
        raise BadInput(f"{code} has changed what {cell.run} would log. {_WAY_OUT}")
    with run.writing() as folder:
        msgspec.structs.replace(notes, source=setup.source).write(folder)


def set_aside(run: Recording, store: Store, name: str) -> None:
    """Keep a failed run under another name, and reopen its cell with the paid replies at hand."""
    (store.path / run.name).rename(store.path / name)
    failed = store.open(name)

    def fill(folder: Path) -> None:
        opening = range(1 + len(failed.seqs(InputRead.tag)))
        (folder / EVENTS).write_bytes(b"".join(failed.lines(opening)))
        (failed.notes or Notes()).write(folder)
        logged: Iterator[Record[Any]] = failed.events(LlmCalled, TextEmbedded)
        # A retry that failed sooner than the first try still holds the replies it never reached.
        held = (entry.answer() for entry in Journal(store.path / name).entries() if entry.type)
        answers: Iterator[Any] = chain(held, (record.data for record in logged))
        paid = (
            Entry.holding(answer, "inherited")
            for answer in answers
            if not isinstance(answer, EffectRan) and is_served(answer.model)
        )
        Journal(folder).begin(paid)

    store.create(run.name, fill)


def _digests_of(retired: list[str], store: Store) -> Iterator[tuple[str, str]]:
    """Runs that left the study, and may come back under another name."""
    for name in retired:
        if name in store and not _SET_ASIDE.search(name):
            with suppress(DamagedLog):
                yield digest_of(store.open(name).started), name


def _head_afresh(plan: Plan, cell: Cell) -> str | None:
    """A replay never asks the rule-based players, and they may be what was edited."""
    with TemporaryDirectory(prefix="simledger-") as scratch:
        setup = replace(plan.setup_of(cell), scenario=plan.scenario)
        outcome = perform(Order(setup, Path(scratch), cell.run, Access()))
        return Store(scratch).open(cell.run).head if outcome.kind == "finished" else None


def _change(before: RunStarted, after: RunStarted) -> str:
    changes = [
        f"{name.removeprefix('config.')} was {text_of(old)} and is now {text_of(new)}"
        for name, (old, new) in changed_leaves(plain(before), plain(after)).items()
    ]
    return "; ".join(changes[:5]) or "a number is now of another type"
