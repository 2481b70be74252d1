"""`why` and `what_if`: what led to an event, and what would have come of another choice."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from simledger.api import code_of, diff, fork, load, models_by_role, store_beside
from simledger.definition import Scenario
from simledger.engine.gateway import Router
from simledger.engine.models import (
    Embedder,
    Models,
    models_in,
)
from simledger.engine.options import Options
from simledger.events import errors
from simledger.events.errors import BadInput, Diverged, option
from simledger.registry import (
    Runnable,
    ScenarioName,
    available_scenario,
    scenario_of,
    with_projections,
)
from simledger.replay import runner
from simledger.replay.comparison import WhatIf, check_same_answers
from simledger.replay.decisions import decision_behind, reversal_of
from simledger.replay.explanation import Explanation, Section
from simledger.replay.folders import Metadata
from simledger.replay.planning import job_of
from simledger.replay.recording import Recording
from simledger.replay.store import RunName, StorePath
from simledger.replay.why import explain, seq_of
from simledger.sources import refuse_while_loading
from simledger.studies.estimating import estimate_plan
from simledger.studies.measures import Measures
from simledger.studies.sweeping import run_plan
from simledger.studies.what_ifs import Effects, plan_what_if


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
    parent, runs = load(run, store=store), store_beside(run, store)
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
        chosen = (subject, reply, samples, measure, models_by_role(model, embedder), name)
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
    code = code_of(parent, scenario, command, (), options)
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
