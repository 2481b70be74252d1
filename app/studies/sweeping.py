"""`sweep`: check a study, run the cells that it still lacks, and open it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from simledger.engine.access import Access
from simledger.engine.models.endpoint import Endpoint
from simledger.engine.models.roster import Embedder, Models
from simledger.events.errors import BadInput, Stopped
from simledger.replay.store import Store, StorePath
from simledger.sources import refuse_while_loading
from simledger.studies import history
from simledger.studies.allowances import Purse
from simledger.studies.coordinator import Coordinator, Progress
from simledger.studies.design import StudySource
from simledger.studies.manifest import Account, Cell, StudyFolder
from simledger.studies.planning import Changes, Plan, plan_study
from simledger.studies.pools import MAX_WORKERS, Pool, Processes
from simledger.studies.study import Study


class StudyStopped(Stopped):
    """Some cells can still be finished. `study` has the others."""

    def __init__(self, study: Study, reason: str | None) -> None:
        problems = (cell.problem for cell in study.cells if cell.status != "failed")
        super().__init__(
            f"{study.name} stopped with {study.progress.get('finished', 0):,} of "
            f"{len(study.cells):,} cells finished. {reason or next(filter(None, problems), '')}\n"
            "Sweep it again to go on from there."
        )
        self.study = study


def sweep(
    study: StudySource,
    *,
    name: str | None = None,
    config: Mapping[str, Any] | None = None,
    seeds: Sequence[int] | str | None = None,
    model: Models | None = None,
    embedder: Embedder | None = None,
    workers: int | None = None,
    cluster: Any = None,
    retry_failed: bool = False,
    switch_endpoint: bool = False,
    store: StorePath = None,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Study:
    """Run a study: a TOML file, a shipped study's name, or a dict with a file's keys.

    `options` are those of `record`, such as `base_url` and `budget`, and hold for the whole study.
    Raises `Stopped` if cells are left that can resume. Cells that failed show in the result.
    """
    refuse_while_loading()
    changes = Changes(name=name, config=config, seeds=seeds, model=model, embedder=embedder)
    access = Access(**options)
    plan = plan_study(study, changes, access)
    folder = StudyFolder(Store(store), plan.name)
    _account_for(plan, folder, access, switch_endpoint, needs_key=cluster is None)
    with pool_for(plan, folder, workers, cluster) as pool, folder.writing():
        account = _account_for(plan, folder, access, switch_endpoint, needs_key=False)
        plan, purse = history.fitted(plan, folder), Purse(account)
        cells, tally = _take_stock(plan, folder, purse, retry_failed)
        folder.write(account)
        access = replace(access, prices=account.prices)
        coordinator = Coordinator(plan, folder, account, purse, pool, access, switch_endpoint)
        reason = coordinator.run(cells, tally, progress or (lambda _: None))
    swept = Study(folder)
    if swept.status not in ("finished", "failed"):
        raise StudyStopped(swept, reason)
    return swept


def pool_for(plan: Plan, folder: StudyFolder, workers: int | None, cluster: Any = None) -> Pool:
    if workers is not None and not 1 <= workers <= MAX_WORKERS:
        raise BadInput(f"workers is {workers}. Give 1 to {MAX_WORKERS}.")
    can_travel = all(setup.can_travel for setup in plan.setups.values())
    if cluster is None:
        return (Processes if can_travel else Pool)(workers or _cores())
    if not can_travel:
        raise BadInput(
            "A Python object cannot be sent to a cluster. Give the scenario as a name or as the "
            "path of its file, and the models as names."
        )
    from simledger.studies.cluster import Cluster

    return Cluster(cluster, workers, plan.scenario, folder)


def _account_for(
    plan: Plan, folder: StudyFolder, access: Access, switch_endpoint: bool, *, needs_key: bool
) -> Account:
    """Limits hold from one sweep to the next unless new ones are given. Nothing is written."""
    account = folder.account()
    account.max_calls = account.max_calls if access.max_calls is None else access.max_calls
    account.budget = account.budget if access.budget is None else access.budget
    account.prices |= access.prices
    served = sorted({model for setup in plan.setups.values() for model in setup.served})
    if not served and access.base_url:
        raise BadInput("A base URL is given, but no model to ask there. Name one with --model.")
    if not served:
        return account
    endpoint = Endpoint.of(access)
    if account.endpoint not in (None, endpoint.address) and not switch_endpoint:
        raise BadInput(
            f"{plan.name} used {account.endpoint}, and this would ask {endpoint.address}. "
            f"Pass --base-url {account.endpoint}, or --switch-endpoint if you mean to change."
        )
    account.endpoint = endpoint.address
    if needs_key:
        endpoint.key()
    if account.budget is not None:
        from simledger.engine.models.prices import Prices

        Prices(endpoint.address, account.prices).require(served)
    return account


def _take_stock(
    plan: Plan, folder: StudyFolder, purse: Purse, retry_failed: bool
) -> tuple[list[Cell], Progress]:
    """Check the stored runs and write the manifest. Gives the cells to run, seed by seed."""
    store, manifest = folder.store, plan.manifest
    todo, failed, finished = list[Cell](), list[Cell](), 0
    for cell, run in history.stored_runs(plan, store):
        if run is None or run.ending is None:
            todo.append(cell)
        elif run.ending == "failed":
            failed.append(cell)
        else:
            history.check_code(plan, cell, run)
            finished += 1
        if run is not None:
            purse.charge(cell.run, run.charged)
    retried = {cell: store.free_name(f"{cell.run},failed") for cell in failed if retry_failed}
    manifest.retired.extend(retried.values())
    folder.write(manifest)
    for cell, name in retried.items():
        history.set_aside(store.open(cell.run), store, name)
        purse.charge(cell.run, (0, 0.0))
    for name in manifest.retired:
        purse.charge(name, store.open(name).charged)
    # A study that stops early then has every condition under its first seeds, ready to pair.
    turn = {seed: n for n, seed in enumerate(dict.fromkeys(cell.seed for cell in manifest.cells))}
    troubled = folder.account().problems  # these go last, or they could hold up the rest for ever
    cells = sorted([*todo, *retried], key=lambda cell: (cell.run in troubled, turn[cell.seed]))
    return cells, Progress(len(manifest.cells), finished, len(failed) - len(retried))


def _cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, MAX_WORKERS)
