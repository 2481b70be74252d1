"""What each command does, as a function. All of them block, and work inside Jupyter."""

import os
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import msgspec

from simledger.definition import Scenario
from simledger.engine.gateway.models import Embedder, GivenModel, Models, by_role
from simledger.engine.gateway.options import Options
from simledger.engine.gateway.requests import EMBEDDER
from simledger.engine.gateway.routing import Router, check_shared_options
from simledger.events.core import Order
from simledger.events.encoding import plain
from simledger.events.errors import BadInput, unknown
from simledger.projections.projection import Projection
from simledger.registry import (
    ScenarioName,
    find,
    own_projections,
    projections_of,
    scenario_at_hand,
    scenario_of,
)
from simledger.replay import runner
from simledger.replay.checks import Verification, verify_run
from simledger.replay.comparison import Comparison, WhatIf, compare
from simledger.replay.decisions import decision_behind
from simledger.replay.explanation import Explanation, Section
from simledger.replay.forks import Changes, Fork, ForkEstimate
from simledger.replay.metadata import Metadata
from simledger.replay.pack import SUFFIX, write_pack
from simledger.replay.planning import job_of, new_job
from simledger.replay.recording import Recording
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
    order: Order = "request",
    store: StorePath = None,
    name: str | None = None,
    **options: Any,
) -> Recording:
    """Run a scenario into a new log. `options` are the fields of `Options`.

    `model` is a name, a `Model`, a function, or a dict of those by role.
    """
    refuse_while_loading()
    found, runs = find(scenario), Store(store)
    name = runs.free_name(found.name) if name is None else name
    runs.check_free(name)
    router = Router.of(by_role(model), embedder, Options(**options))
    job = new_job(found, [dict(config or {})], seed, order, router)
    check_shared_options([router], router.options)
    ended = runner.record(runs, name, job, router, Metadata(source=found.source))
    return _with_projections(ended, found)


def resume(
    run: RunName,
    *,
    scenario: ScenarioName | None = None,
    model: Models | None = None,
    embedder: Embedder | None = None,
    store: StorePath = None,
    **options: Any,
) -> Recording:
    """Continue a stopped run. Give again only a model that is a function or has its own URL."""
    refuse_while_loading()
    stopped = Store(store).open(run)
    found, models = scenario_of(stopped, scenario), _by_role(model, embedder)
    ended = runner.resume(stopped, partial(job_of, found), found.source, models, Options(**options))
    return _with_projections(ended, found)


@overload
def fork(run: RunName, *, dry_run: Literal[True], **keywords: Any) -> ForkEstimate: ...
@overload
def fork(run: RunName, **keywords: Any) -> Recording: ...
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
    order: Order | None = None,
    dry_run: bool = False,
    store: StorePath = None,
    **options: Any,
) -> Recording | ForkEstimate:
    """Run again with a change, reusing the parent's reply to every identical request.

    With `dry_run`, only count what it would keep, run again and buy.
    """
    refuse_while_loading()
    parent, runs = Store(store).open(run).reread(may_be_cut=True), _store_beside(run, store)
    name = runs.free_name(f"{parent.name}-fork") if name is None else name
    runs.check_free(name)
    found = scenario_of(parent, scenario)
    changes = Changes(config or {}, _by_role(model, embedder), at, reply, flip, order)
    planned = Fork(parent, found.source, changes, Options(**options))
    if dry_run:
        return planned.estimate(planned.job(found))
    return _with_projections(planned.start(runs, name, planned.job(found)), found)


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
    runner.replay(recorded, job_of(found, recorded), None if out is None else Path(out))
    return _with_projections(recorded, found)


def verify(
    run: RunName,
    *,
    head: str | None = None,
    scenario: ScenarioName | None = None,
    store: StorePath = None,
) -> Verification:
    """Check the chain, the ending and the invariants. A broken chain raises `DamagedLog`."""
    recorded = Store(store).open(run).reread(cached=False, may_be_cut=True)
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
    found, why_not = own_projections(recorded, scenario, projection)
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
    store: StorePath = None,
    **options: Any,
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
    for run in chosen:
        if given and given.name == run.started.scenario:
            _with_projections(run, given)
        elif run.projections is None:
            _with_projections(run, None)
    return database_of([run.for_sql() for run in chosen], study_tables(opened, chosen))


def _by_role(model: Models | None, embedder: Embedder | None) -> dict[str, GivenModel | Embedder]:
    return {**by_role(model), **({EMBEDDER: embedder} if embedder else {})}


def _with_projections(run: Recording, scenario: Scenario | None) -> Recording:
    bare = copy(run)  # so that `run` does not refer to itself, and a pack's scratch goes with it

    def projections(name: str | None) -> tuple[Iterable[type[Projection]], str | None]:
        found, why_not = own_projections(bare, scenario, name)
        return projections_of(found).values(), why_not

    run.projections = projections
    return run


def _store_beside(run: RunName, store: StorePath) -> Store:
    """A fork of a `Recording` goes where its parent is, unless a store is named."""
    if store is None and isinstance(run, Recording) and run.folder:
        return Store(run.folder.parent)
    return Store(store)
