"""What each command does, as a function. All of them block, and work inside Jupyter."""

import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import msgspec

from simledger.definition import Scenario
from simledger.engine.embedders import LEXICAL
from simledger.engine.gateway import Router, check_shared_options
from simledger.engine.models import (
    MAX_CONCURRENCY,
    Embedder,
    GivenModel,
    Models,
    by_role,
    models_in,
)
from simledger.engine.options import Options
from simledger.engine.requests import EMBEDDER
from simledger.events import errors
from simledger.events.core import PROGRAM, Order
from simledger.events.encoding import plain
from simledger.events.errors import BadInput, Diverged, option, unknown
from simledger.programs.command import Command
from simledger.programs.program import Program, comparing_outputs, models_for
from simledger.projections.rows import Rows
from simledger.registry import (
    PACKED,
    Runnable,
    ScenarioName,
    available_scenario,
    find,
    own_projections,
    projections_of,
    scenario_of,
    with_projections,
)
from simledger.replay import labels, runner
from simledger.replay.checks import Verification, verify_run
from simledger.replay.comparison import Comparison, WhatIf, check_same_answers, compare
from simledger.replay.decisions import decision_behind, reversal_of
from simledger.replay.explanation import Explanation, Section
from simledger.replay.folders import Metadata
from simledger.replay.forks import Changes, Fork, ForkEstimate
from simledger.replay.pack import STUDY_SUFFIX, SUFFIX, write_pack
from simledger.replay.planning import job_of, new_job
from simledger.replay.recording import Recording
from simledger.replay.store import RunName, Store, StorePath, check_output, is_name
from simledger.replay.why import explain, seq_of
from simledger.sources import refuse_while_loading
from simledger.studies import Study, open_run_or_study
from simledger.studies.estimating import estimate_plan
from simledger.studies.measures import Measures
from simledger.studies.packing import write_study_pack
from simledger.studies.sweeping import run_plan
from simledger.studies.what_ifs import Effects, plan_what_if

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
    found = find(scenario)
    router = Router.of(by_role(model), embedder, Options(**options))
    return _start(found, dict(config or {}), seed, order, router, Store(store), name)


def _start(
    code: Runnable,
    config: dict[str, Any],
    seed: int,
    order: Order,
    router: Router,
    runs: Store,
    name: str | None,
) -> Recording:
    name = runs.free_name(code.name) if name is None else name
    runs.check_free(name)
    job = new_job(code, [config], seed, order, router)
    check_shared_options([router], router.options)
    ended = runner.record(runs, name, job, router, Metadata(source=code.source))
    return with_projections(ended, code)


def exec_(
    command: Sequence[str],
    *,
    seed: int | None = None,
    model: Models | None = None,
    output: Sequence[FilePath] | FilePath = (),
    store: StorePath = None,
    name: str | None = None,
    **options: Any,
) -> Recording:
    """Record a program, unchanged. `output` names files that it writes, for a replay to compare.

    With no `seed`, one is drawn, so that two runs do not share their ids and shuffles.
    """
    program = Program(command=Command.of(command, output))
    stem = next((Path(part).stem for part in program.command.arguments[1:] if "." in part), "")
    options.setdefault("concurrency", MAX_CONCURRENCY)  # the program sets its own pace
    refuse_while_loading()
    given, runs = Options(**options), Store(store)
    router = Router.of(models_for(by_role(model), given), LEXICAL, given)
    name = name or runs.free_name(stem if is_name(stem) else PROGRAM)
    seed = secrets.randbelow(2**31) if seed is None else seed
    return _start(program, {}, seed, "arrival", router, runs, name)


def resume(
    run: RunName,
    *,
    command: Sequence[str] | None = None,
    output: Sequence[FilePath] | FilePath = (),
    scenario: ScenarioName | None = None,
    model: Models | None = None,
    embedder: Embedder | None = None,
    store: StorePath = None,
    **options: Any,
) -> Recording:
    """Continue a stopped run. Give again only a model that is a function or has its own URL."""
    refuse_while_loading()
    stopped = Store(store).open(run)
    found = _code_of(stopped, scenario, command, output, options)
    models = _by_role(model, embedder)
    ended = runner.resume(stopped, partial(job_of, found), found.source, models, Options(**options))
    return with_projections(ended, found)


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
    command: Sequence[str] | None = None,
    output: Sequence[FilePath] | FilePath = (),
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
    found = _code_of(parent, scenario, command, output, options)
    changes = Changes(config or {}, _by_role(model, embedder), at, reply, flip, order)
    planned = Fork(parent, found.source, changes, Options(**options))
    if dry_run:
        return planned.estimate(planned.job(found))
    return with_projections(planned.start(runs, name, planned.job(found)), found)


def load(run: RunName, *, store: StorePath = None) -> Recording:
    """Open a name in the store, or the path of a run's folder, a log or a pack."""
    opened = Store(store).open(run)
    len(opened)  # checks the chain
    return opened if opened is run else with_projections(opened, None)


def replay(
    run: RunName,
    scenario: ScenarioName | None = None,
    *,
    store: StorePath = None,
    out: FilePath | None = None,
    command: Sequence[str] | None = None,
    output: Sequence[FilePath] | FilePath = (),
) -> Recording:
    """Run the code again with no model. Raises `Diverged` unless every byte is the same."""
    recorded = Store(store).open(run)
    if out is not None:
        len(recorded)  # a damaged log must leave no file
        check_output(Path(out), recorded, replaces=(".jsonl",))
    found = _code_of(recorded, scenario, command, output, {})
    with comparing_outputs(recorded, found):
        runner.replay(recorded, job_of(found, recorded), None if out is None else Path(out))
    return with_projections(recorded, found)


def verify(
    run: RunName,
    *,
    head: str | None = None,
    scenario: ScenarioName | None = None,
    store: StorePath = None,
) -> Verification:
    """Check the chain, the ending and the invariants. A broken chain raises `DamagedLog`."""
    recorded = Store(store).open(run).reread(cached=False, may_be_cut=True)
    found, why_not = available_scenario(recorded, scenario)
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
        raise BadInput(
            str(unknown("projection", projection, known)) + (" " + why_not if why_not else "")
        )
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
    found, why_not = available_scenario(recorded, scenario)
    explanation = explain(recorded, seq_of(recorded, subject), found.explanations if found else {})
    if why_not is None:
        return explanation
    skipped = Section("Skipped", "The scenario's own explanations were not used. " + why_not)
    return msgspec.structs.replace(explanation, sections=[*explanation.sections, skipped])


def diff(
    a: RunName, b: RunName, *, scenario: ScenarioName | None = None, store: StorePath = None
) -> Comparison:
    """How two runs differ in their settings, events, results and projections."""
    runs = load(a, store=store), load(b, store=store)
    first, second = (projections_of(available_scenario(run, scenario)[0]) for run in runs)
    return compare(*runs, (kind for name, kind in first.items() if name in second))


def what_if(
    run: RunName,
    subject: int | str | None = None,
    *,
    samples: int | None = None,
    reply: str | None = None,
    measure: Measures | None = None,
    name: str | None = None,
    scenario: ScenarioName | None = None,
    model: Models | None = None,
    embedder: Embedder | None = None,
    command: Sequence[str] | None = None,
    workers: int | None = None,
    cluster: Any = None,
    dry_run: bool = False,
    store: StorePath = None,
    **options: Any,
) -> Any:
    """Reverse the decision behind `subject`, or give that call another `reply`.

    Alone, it forks once and gives a `WhatIf`. With `samples`, it continues the run that often in
    both ways, and gives `Effects`; with no subject, those of every adoption on one `measure`.
    `dry_run` gives the estimate of a fork or a study instead.
    """
    refuse_while_loading()
    parent, runs = load(run, store=store), _store_beside(run, store)
    if parent.ending != "finished":
        raise BadInput(f"{parent.name} has not finished, so it has no results to compare with.")
    if samples is not None:
        if parent.started.is_program:
            raise BadInput(
                f"{parent.name} is a recorded program, whose random draws cannot be seeded anew "
                "from one event on. Leave out "
                + option("samples")
                + ", for one alternative history."
            )
        found, progress = scenario_of(parent, scenario), options.pop("progress", None)
        given, parent = Options(**options), with_projections(parent, found)
        chosen = (subject, reply, samples, measure, _by_role(model, embedder), name)
        given = replace(given, prices={**(parent.metadata or Metadata()).prices, **given.prices})
        plan = plan_what_if(parent, found, *chosen, given, is_dry_run=dry_run)
        if dry_run:
            return estimate_plan(plan, runs, given, workers, False)
        return Effects.of(run_plan(plan, runs, given, workers, cluster, False, progress))
    if subject is None or measure is not None:
        raise BadInput(
            "One fork cannot rank or measure. Give a subject alone, or add "
            + option("samples", blank="N")
            + "."
        )
    seq = seq_of(parent, subject)
    seq = seq if reply is not None else decision_behind(parent, seq).seq
    code = _code_of(parent, scenario, command, (), options)
    if not dry_run:
        _check_unchanged(parent, code, None)
    other = fork(
        parent,
        name=name or runs.free_name(f"{parent.name}-what-if"),
        scenario=code if isinstance(code, Scenario) else None,
        command=command,
        model=model,
        embedder=embedder,
        store=runs.path,
        dry_run=dry_run,
        **({"flip": seq} if reply is None else {"reply": (seq, reply)}),
        **options,
    )
    if dry_run:
        return other
    check_same_answers(parent, other)
    # After the fork, which must find any state that the effects keep just as the parent did.
    if not parent.started.is_program:
        given = replace(Options(**options), max_calls=None, budget=None)
        _check_unchanged(parent, code, Router(models_in(parent.started), given))
    return WhatIf.of(reversal_of(parent, seq, reply), other, diff(parent, other, scenario=scenario))


def _check_unchanged(parent: Recording, code: Runnable, router: Router | None) -> None:
    """A what-if compares its fork with the parent, so an edit to the code would pass for an effect.

    With a router, the rules and the rerun=True effects are checked too.
    """
    job = job_of(code, parent)
    try:
        runner.replay(parent, job, router=router)
    except Diverged as error:
        difference = error.reason or str(error)
        raise Diverged(
            f"{difference}\nThe code no longer makes {parent.name}, so a what-if could not tell "
            "that change from the one that you ask about. Restore the code, or ask about a new "
            "run made with " + errors.command("fork") + "."
        ) from None


def pack(
    run: RunName | Study,
    out: FilePath | None = None,
    *,
    source: bool | FilePath = False,
    store: StorePath = None,
) -> Path:
    """Write a run or a study as one file, which every function that reads one accepts.

    `source` adds a study's scenario file: True for the one that it ran, or else a path.
    """
    subject = open_run_or_study(run, store)
    path = Path(out or subject.name + (STUDY_SUFFIX if isinstance(subject, Study) else SUFFIX))
    if path.exists():
        raise BadInput(
            f"{path} exists, and may be another run. Choose another file with "
            + option("out")
            + "."
        )
    check_output(path)
    if isinstance(subject, Study):
        write_study_pack(subject, path, source if isinstance(source, bool) else Path(source))
    elif source:
        raise BadInput("A run's pack is its log alone. Send the scenario's file beside it.")
    else:
        write_pack(subject, path)
    return path


def sql(
    query: str,
    *parameters: Any,
    store: StorePath = None,
    runs: Iterable[RunName | Study] | None = None,
    scenario: ScenarioName | None = None,
) -> Rows:
    """Query the whole store, or only `runs`, which may be studies. Use `?` for each parameter."""
    with database(store, runs, scenario) as opened:
        return Rows.of(opened.query(query, parameters))


def runs_in(subjects: Iterable[RunName | Study], store: StorePath) -> list[Recording]:
    """Each run once. A study stands for its cells."""
    found: dict[Path, Recording] = {}
    for subject in [subjects] if isinstance(subjects, str | Study | Recording) else subjects:
        if isinstance(opened := open_run_or_study(subject, store), Study):
            runs = list(filter(None, (opened.run(cell.run) for cell in opened.manifest.cells)))
        else:
            runs = [opened]
        found |= {run.path: run for run in runs}
    return list(found.values())


def database(
    store: StorePath, runs: Iterable[RunName | Study] | None, scenario: ScenarioName | None
) -> "Database":
    from simledger.replay.tables import database_of
    from simledger.studies.tables import study_tables

    chosen = list(Store(store)) if runs is None else runs_in(runs, store)
    if len({run.name for run in chosen}) < len(chosen):
        raise BadInput("Two of those runs have one name, so their rows would mix. Rename one.")
    given = scenario if scenario in (None, PACKED) else find(scenario)
    for run in chosen:
        is_its_own = given == PACKED and run.started.scenario != labels.SCENARIO
        if is_its_own or (isinstance(given, Scenario) and given.name == run.started.scenario):
            with_projections(run, given)
        elif run.projections is None:
            with_projections(run, None)
    return database_of([run.for_sql() for run in chosen], study_tables(chosen))


def _code_of(
    run: Recording,
    scenario: ScenarioName | None,
    command: Any,
    output: Any,
    options: dict[str, Any],
) -> Runnable:
    if not command and output:
        raise BadInput(option("output") + " is for a recorded program. Give its command too.")
    if not command:
        return scenario_of(run, scenario)
    if not run.started.is_program:
        raise BadInput(f"{run.name} is a run of a scenario, so it takes no command.")
    options.setdefault("concurrency", MAX_CONCURRENCY)
    return Program(command=Command.of(command, output), settings=list(run.started.config))


def _by_role(model: Models | None, embedder: Embedder | None) -> dict[str, GivenModel | Embedder]:
    return {**by_role(model), **({EMBEDDER: embedder} if embedder else {})}


def _store_beside(run: RunName, store: StorePath) -> Store:
    """A fork of a `Recording` goes where its parent is, unless a store is named."""
    if store is None and isinstance(run, Recording) and run.folder:
        return Store(run.folder.parent)
    return Store(store)
