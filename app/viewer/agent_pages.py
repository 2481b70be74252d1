"""The pages that lead into a run: its agents and its decisions."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import NonNegativeInt

from simledger.events.errors import unknown
from simledger.events.event import Record
from simledger.events.shared import (
    AdviceAdopted,
    AgentBorn,
    DecisionMade,
    EditAdopted,
    EditProposed,
    MoneyTransferred,
)
from simledger.replay.recording import Recording
from simledger.viewer.agents import transcript
from simledger.viewer.pages import TheCache, run_page

PAGE_ROWS, PAGE_CALLS = 200, 20

Start = Annotated[NonNegativeInt, Query(alias="from")]

router = APIRouter(prefix="/runs/{name}")


@router.get("/agents")
def agents(name: str, cache: TheCache, start: Start = 0) -> Response:
    snapshot = cache.open(name)
    everyone = list(snapshot.agents.future.result().items())
    everyone.sort(key=lambda each: not (each[1].calls or each[1].life))  # mere accounts go last
    return run_page(
        "agents.html",
        cache,
        snapshot,
        agents=everyone[start : start + PAGE_ROWS],
        paging=(start, PAGE_ROWS, len(everyone)),
    )


@router.get("/agent")
def agent(name: str, id: str, cache: TheCache, start: Start = 0) -> Response:
    snapshot = cache.open(name)
    run, everyone = snapshot.run, snapshot.agents.future.result()
    if id not in everyone:
        raise unknown("agent", id, everyone)
    found = everyone[id]
    return run_page(
        "agent.html",
        cache,
        snapshot,
        id=id,
        agent=found,
        calls=list(transcript(run, found.calls, start, start + PAGE_CALLS)),
        paging=(start, PAGE_CALLS, len(found.calls)),
        payments=list(run.read(found.payments[-PAGE_ROWS:], MoneyTransferred)),
        decisions=list(_rows(run, found.decisions[-PAGE_ROWS:])),
        measured=cache.effects_in(run),
    )


@router.get("/decisions")
def decisions(name: str, cache: TheCache, start: Start = 0, of: str = "") -> Response:
    snapshot = cache.open(name)
    rows = list(_rows(snapshot.run, _decision_seqs(snapshot.run)))
    chosen = [row for row in rows if of in ("", row["kind"], row["verdict"])]
    verdicts = ("adopted", "rejected")
    return run_page(
        "decisions.html",
        cache,
        snapshot,
        decisions=chosen[start : start + PAGE_ROWS],
        paging=(start, PAGE_ROWS, len(chosen)),
        choices=sorted({row["kind"] for row in rows})
        + [word for word in verdicts if any(row["verdict"] == word for row in rows)],
        of=of,
        measured=cache.effects_in(snapshot.run),
    )


def _decision_seqs(run: Recording) -> list[int]:
    """Each decision, and each edit, birth or adoption that has none."""
    made = list(run.events(DecisionMade))
    settled = {each.data.subject for each in made}
    settled |= {each.data.edit for each in run.events(EditAdopted)}
    outcomes: Iterator[Record[Any]] = run.events(EditAdopted, AgentBorn, AdviceAdopted)
    direct = [each.seq for each in outcomes if not run.causes(each, DecisionMade)]
    waiting = [each.seq for each in run.events(EditProposed) if each.data.edit not in settled]
    return sorted([*(each.seq for each in made), *direct, *waiting])


def _rows(run: Recording, seqs: Sequence[int]) -> Iterator[dict[str, Any]]:
    for event in run.read(seqs):
        data = event.data
        match event.type:
            case DecisionMade.tag:
                kind, subject = data["kind"], data["subject"]
                verdict = data["otherwise" if data["overridden"] else "computed"]
            case AgentBorn.tag:
                kind, subject, verdict = "birth", data["agent"], "born"
            case AdviceAdopted.tag:
                kind, subject, verdict = "advice", data["advice"], True
            case _:
                kind, subject = "adoption", data["edit"]
                verdict = event.type == EditAdopted.tag or "undecided"
        if isinstance(verdict, bool):
            verdict = "adopted" if verdict else "rejected"
        yield {
            "seq": event.seq,
            "kind": kind,
            "subject": subject,
            "actor": event.actor,
            "verdict": verdict,
            "is_reversed": data.get("overridden", False),
        }
