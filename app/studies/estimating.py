"""The dry run: each condition is rehearsed once with the rule-based players, and priced."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from shutil import rmtree
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Unpack

import msgspec

from simledger.engine.access import Access
from simledger.engine.models.embedders import LEXICAL
from simledger.engine.models.endpoint import Endpoint
from simledger.engine.models.roster import DEFAULT_ROLE, RULES, is_served
from simledger.engine.questions import OUTPUT_CAPS
from simledger.events.core import LlmCalled, TextEmbedded
from simledger.events.encoding import encode
from simledger.events.log import text_of
from simledger.replay.recording import Recording
from simledger.replay.store import Store, StorePath
from simledger.sources import refuse_while_loading
from simledger.studies import history
from simledger.studies.design import StudySource
from simledger.studies.manifest import Cell, StudyFolder
from simledger.studies.orders import Order, Setup
from simledger.studies.planning import Changes, Plan, plan_study
from simledger.studies.sweeping import pool_for

if TYPE_CHECKING:
    from simledger.engine.models.prices import Prices

BYTES_PER_TOKEN = 4
_MESSAGE_TOKENS = 4
# What OpenAI bills for an image of up to 512 pixels a side.
_IMAGE_TOKENS, _IMAGE_TOKENS_OF = 255, {"gpt-4o-mini": 8500}

Usage = dict[str, Counter[str]]  # by model


class Cost(msgspec.Struct, kw_only=True):
    """Of the cells still to run. None stands for a number that is not known."""

    to_run: int = 0
    calls: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    usd: float | None = None
    usd_at_caps: float | None = None  # if every reply were as long as it may be


class ConditionEstimate(Cost):
    condition: str
    model: str
    seeds: list[int]
    runs: list[str]
    problem: str | None = None  # why it could not be rehearsed


class Estimate(Cost):
    study: str
    cells: int
    conditions: list[ConditionEstimate]


def estimate(
    study: StudySource,
    *,
    workers: int | None = None,
    retry_failed: bool = False,
    store: StorePath = None,
    base_url: str | None = None,
    prices: Mapping[str, tuple[float, float]] | None = None,
    **changes: Unpack[Changes],
) -> Estimate:
    """What `sweep` would run and cost. It needs no key, asks no server and writes no run."""
    from simledger.engine.models.prices import Prices

    refuse_while_loading()
    plan = plan_study(study, changes, Access())
    folder = StudyFolder(Store(store), plan.name)
    plan = history.fitted(plan, folder)
    access = Access(base_url, prices={**folder.account().prices, **(prices or {})})
    tariff = Prices(Endpoint.of(access).address, access.prices)
    rows = {c.name: ConditionEstimate(c.name, c.model, [], []) for c in plan.manifest.conditions}
    firsts: dict[str, Cell] = {}
    for cell, run in history.stored_runs(plan, folder.store):
        rows[cell.condition].seeds.append(cell.seed)
        rows[cell.condition].runs.append(cell.run)
        if run is None or run.ending is None or (retry_failed and run.ending == "failed"):
            rows[cell.condition].to_run += 1
            firsts.setdefault(cell.condition, cell)
    rehearsed = _rehearse(plan, folder, list(firsts.values()), workers)
    for row in rows.values():
        usage = rehearsed.get(row.condition, {})
        if isinstance(usage, str):
            row.problem = usage
        else:
            _fill(row, usage, tariff)

    def total(field: str) -> Any:
        values = [getattr(row, field) for row in rows.values()]
        return None if None in values else sum(values)

    totals = {field: total(field) for field in Cost.__struct_fields__}
    return Estimate(plan.name, len(plan.manifest.cells), list(rows.values()), **totals)


def _rehearse(
    plan: Plan, folder: StudyFolder, cells: list[Cell], workers: int | None
) -> dict[str, Usage | str]:
    """Each condition's usage in one cell, or why it is not known."""
    found: dict[str, Usage | str] = {}
    with (
        TemporaryDirectory(prefix="simledger-") as scratch,
        pool_for(plan, folder, workers) as pool,
    ):
        store = Store(scratch)
        orders = (Order(_free(plan.setup_of(c)), Path(scratch), c.run, Access()) for c in cells)
        for cell, future in zip(cells, list(map(pool.submit, orders)), strict=True):
            if (outcome := future.result()).kind != "finished":
                found[cell.condition] = (outcome.problem or "").partition(" See error.txt")[0]
                continue
            found[cell.condition] = _usage_of(store.open(cell.run), plan.setup_of(cell))
            rmtree(store.path / cell.run)
    return found


def _free(setup: Setup) -> Setup:
    """The settings stay those of the real model, though the scenario may have others for rules."""
    models = {DEFAULT_ROLE: RULES}
    started = msgspec.structs.replace(setup.started, models=models, embedder=LEXICAL)
    return replace(setup, started=started, models=models, embedder=LEXICAL)


def _usage_of(run: Recording, setup: Setup) -> Usage:
    from simledger.engine.models.server import BUDGET_OUTPUT_CAP

    models, usage = setup.started.models, defaultdict[str, Counter[str]](Counter)
    for record in run.events(LlmCalled):
        call = record.data
        model = models.get(call.role, models[DEFAULT_ROLE])
        schema = "" if call.schema is None else encode(run[call.schema].data["schema"]).decode()
        prompt = sum(_tokens_in(message, model) for message in run.conversation(record.seq))
        cap = max(call.params.get(name) or 0 for name in OUTPUT_CAPS) or BUDGET_OUTPUT_CAP
        tokens = {"in": prompt + _tokens(schema), "out": min(_tokens(call.text), cap), "cap": cap}
        usage[model].update(calls=1, **tokens)
    if is_served(setup.started.embedder):
        for embedded in run.events(TextEmbedded):
            usage[setup.started.embedder].update({"calls": 1, "in": _tokens(embedded.data.text)})
    return usage


def _fill(row: ConditionEstimate, usage: Usage, tariff: "Prices") -> None:
    def usd(output: str) -> float | None:
        total = 0.0
        for model in sorted(usage.keys() - {RULES}):
            counts = usage[model]
            prompt = math.ceil(counts["in"] / counts["calls"])  # rates can rise with its length
            silent, one_token = tariff.usd(model, prompt, 0), tariff.usd(model, prompt, 1)
            if silent is None or one_token is None:
                return None
            total += counts["in"] * silent / prompt + counts[output] * (one_token - silent)
        return row.to_run * total

    row.calls, row.input_tokens, row.output_tokens = (
        row.to_run * sum(counts[name] for counts in usage.values())
        for name in ("calls", "in", "out")
    )
    row.usd, row.usd_at_caps = usd("out"), usd("cap")


def _tokens_in(message: dict[str, Any], model: str) -> int:
    parts = message["content"] if isinstance(message["content"], list) else ()
    images = sum(isinstance(part, dict) and "image_url" in part for part in parts)
    each = next((n for name, n in _IMAGE_TOKENS_OF.items() if name in model), _IMAGE_TOKENS)
    return _MESSAGE_TOKENS + _tokens(text_of(message)) + images * each


def _tokens(text: str) -> int:
    return math.ceil(len(text.encode()) / BYTES_PER_TOKEN)
