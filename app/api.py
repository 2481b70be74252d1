"""What each command does, as a function. All of them block, and work inside Jupyter."""

import os
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import msgspec

from simledger.definition import Scenario
from simledger.engine.access import Access, AccessOptions
from simledger.engine.models.endpoint import Endpoint
from simledger.engine.models.roster import Embedder, Models, by_role
from simledger.events.encoding import plain
from simledger.events.errors import BadInput, unknown
from simledger.registry import ScenarioName, find, projections_of, scenario_at_hand, scenario_of
from simledger.replay import forks, start
from simledger.replay.checks import Verification, verify_run
from simledger.replay.comparison import Comparison, WhatIf, compare
from simledger.replay.decisions import decision_behind
from simledger.replay.explanation import Explanation, Section
from simledger.replay.notes import Notes
from simledger.replay.pack import SUFFIX, write_pack
from simledger.replay.recording import Recording
from simledger.replay.rerun import rerun
from simledger.replay.store import RunName, Store, StorePath, check_output
from simledger.replay.why import explain, seq_of
from simledger.sources import refuse_while_loading

if TYPE_CHECKING:
    from pydantic import BaseModel

    from simledger.projections.database import Database

FilePath = str | os.PathLike[str]


def record(
    scenario: ScenarioName,
    *,
    config: "Mapping[str, Any] | BaseModel | None" = None,
    seed: int = 0,
    model: Models | None = None,
    embedder: Embedder | None = None,
    store: StorePath = None,
    name: str | None = None,
    **options: Unpack[AccessOptions],
) -> Recording:
    """Run a scenario into a new log. `model` is a name, a function, or a dict of them by role."""
    refuse_while_loading()
    found, runs, access = find(scenario), Store(store), Access(**options)
    name = runs.free_name(found.name) if name is None else name
    runs.check_free(name)
    job, roster = start.plan(found, dict(config or {}), seed, by_role(model), embedder, access)
    address = None
    if roster.served:
        roster.server()  # a missing key or price shows now, before anything is written
        address = Endpoint.of(access).address
    elif access.base_url:
        raise BadInput("A base URL is given, but no model to ask there. Name one with --model.")
    notes = Notes(source=found.source, endpoint=address)
    return _with_projections(start.start(runs, name, job, roster, access, notes), found)


def resume(
    run: RunName,
    *,
    scenario: ScenarioName | None = None,
    model: Models | None = None,
    embedder: Embedder | None = None,
    switch_endpoint: bool = False,
    store: StorePath = None,
    **options: Unpack[AccessOptions],
) -> Recording:
    """Continue a stopped run. Only a model that is a function needs to be given again."""
    refuse_while_loading()
    stopped = load(run, store=store)
    found, access = scenario_of(stopped, scenario), Access(**options)
    models = by_role(model)
    ended = start.resume(stopped, found, found.source, models, embedder, access, switch_endpoint)
    return _with_projections(ended, found)


def fork(
    run: RunName,
    *,
    name: str | None = None,
    config: Mapping[str, Any] | None = None,
    scenario: ScenarioName | None = None,
    model: Models | None = None,
    embedder: Embedder | None = None,
    at: int | None = None,
    reply: tuple[int, str] | None = None,
    flip: int | None = None,
    switch_endpoint: bool = False,
    store: StorePath = None,
    **options: Unpack[AccessOptions],
) -> Recording:
    """Run again with a change, reusing the parent's reply to every identical request."""
    refuse_while_loading()
    parent, runs = load(run, store=store), _store_beside(run, store)
    name = runs.free_name(f"{parent.name}-fork") if name is None else name
    runs.check_free(name)
    found = scenario_of(parent, scenario)
    changes = forks.Changes(
        config or {}, by_role(model), embedder, at, reply, flip, switch_endpoint
    )
    ended = forks.fork(parent, found, found.source, changes, Access(**options), runs, name)
    return _with_projections(ended, found)


def load(run: RunName, *, store: StorePath = None) -> Recording:
    """Open a name in the store, or the path of a run's folder, a log or a pack."""
    opened = Store(store).open(run)
    len(opened)  # checks the chain
    return opened if opened is run else _with_projections(opened, None)


def replay(
    run: RunName,
    scenario: ScenarioName | None = None,
    *,
    store: StorePath = None,
    out: FilePath | None = None,
) -> Recording:
    """Run the code again with no model. Raises `Diverged` unless every byte is the same."""
    recorded = Store(store).open(run)
    if out is not None:
        len(recorded)  # a damaged log must leave no file
        check_output(Path(out), recorded, replaces=(".jsonl",))
    found = scenario_of(recorded, scenario)
    rerun(recorded, found, None if out is None else Path(out))
    return _with_projections(recorded, found)


def verify(
    run: RunName,
    *,
    head: str | None = None,
    scenario: ScenarioName | None = None,
    store: StorePath = None,
) -> Verification:
    """Check the chain, the ending and the invariants. A broken chain raises `DamagedLog`."""
    recorded = Store(store).open(run).reread(cached=False)
    found, why_not = scenario_at_hand(recorded, scenario)
    return verify_run(recorded, found.invariants if found else (), why_not, head)


def state(
    run: RunName,
    projection: str,
    *,
    at: int | None = None,
    scenario: ScenarioName | None = None,
    store: StorePath = None,
) -> Any:
    """A projection by its name, in JSON's types, just after event `at` or at the end."""
    recorded = load(run, store=store)
    found, why_not = scenario_at_hand(recorded, scenario)
    known = projections_of(found)
    if projection not in known:
        raise BadInput(f"{unknown('projection', projection, known)} {why_not or ''}".strip())
    return plain(recorded.view(known[projection], at).state())


def why(
    run: RunName,
    subject: int | str,
    *,
    scenario: ScenarioName | None = None,
    store: StorePath = None,
) -> Explanation:
    """Explain an event, by its seq or by the id of an edit or an agent."""
    recorded = load(run, store=store)
    found, why_not = scenario_at_hand(recorded, scenario)
    explanation = explain(recorded, seq_of(recorded, subject), found.explanations if found else {})
    if why_not is None:
        return explanation
    skipped = Section("Skipped", f"The scenario's own explanations were not used. {why_not}")
    return msgspec.structs.replace(explanation, sections=[*explanation.sections, skipped])


def diff(
    a: RunName, b: RunName, *, scenario: ScenarioName | None = None, store: StorePath = None
) -> Comparison:
    """How two runs differ in their settings, events, results and projections."""
    runs = load(a, store=store), load(b, store=store)
    first, second = (projections_of(scenario_at_hand(run, scenario)[0]) for run in runs)
    return compare(*runs, (kind for name, kind in first.items() if name in second))


def what_if(
    run: RunName,
    subject: int | str,
    *,
    name: str | None = None,
    scenario: ScenarioName | None = None,
    model: Models | None = None,
    switch_endpoint: bool = False,
    store: StorePath = None,
    **options: Unpack[AccessOptions],
) -> WhatIf:
    """Fork with the decision behind `subject` reversed, and compare the two runs."""
    parent, runs = load(run, store=store), _store_beside(run, store)
    if parent.ending != "finished":
        raise BadInput(f"{parent.name} has not finished, so it has no results to compare with.")
    decision = decision_behind(parent, seq_of(parent, subject))
    other = fork(
        parent,
        name=name or runs.free_name(f"{parent.name}-what-if"),
        scenario=scenario,
        model=model,
        flip=decision.seq,
        switch_endpoint=switch_endpoint,
        store=runs.path,
        **options,
    )
    return WhatIf.of(decision, other, diff(parent, other, scenario=scenario))


def pack(run: RunName, out: FilePath | None = None, *, store: StorePath = None) -> Path:
    """Write a run as one zstd file, which every function that reads a run accepts."""
    recorded = load(run, store=store)
    path = Path(out or recorded.name + SUFFIX)
    if path.exists():
        raise BadInput(f"{path} exists, and may be another run. Choose another file with --out.")
    check_output(path)
    write_pack(recorded, path)
    return path


def sql(
    query: str,
    *parameters: Any,
    store: StorePath = None,
    runs: Iterable[RunName] | None = None,
    scenario: ScenarioName | None = None,
) -> list[dict[str, Any]]:
    """Query the whole store, or only `runs`. Use `?` for each parameter."""
    with database(store, runs, scenario) as opened:
        return list(opened.query(query, parameters))


def database(
    store: StorePath, runs: Iterable[RunName] | None, scenario: ScenarioName | None
) -> "Database":
    from simledger.replay.tables import database_of
    from simledger.studies.tables import study_tables

    opened = Store(store)
    chosen: Sequence[Recording] = list(opened if runs is None else map(opened.open, runs))
    chosen = list({run.path: run for run in chosen}.values())
    if len({run.name for run in chosen}) < len(chosen):
        raise BadInput("Two of those runs have one name, so their rows would mix. Rename one.")
    given = None if scenario is None else find(scenario)

    def projections(run: Recording) -> Any:
        own = given if given and given.name == run.started.scenario else None
        return projections_of(scenario_at_hand(run, own)[0]).values()

    return database_of(chosen, projections, study_tables(opened, chosen))


def _with_projections(run: Recording, scenario: Scenario | None) -> Recording:
    bare = copy(run)  # so that `run` does not refer to itself, and a pack's scratch goes with it
    run.projections = lambda: projections_of(scenario_at_hand(bare, scenario)[0]).values()
    return run


def _store_beside(run: RunName, store: StorePath) -> Store:
    """A fork of a `Recording` goes where its parent is, unless a store is named."""
    if store is None and isinstance(run, Recording) and run.folder:
        return Store(run.folder.parent)
    return Store(store)
