"""The parts of `why` that follow words: what a call quotes, and whom an agent heard and reached."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from msgspec import Raw

from simledger.events.core import LlmCalled
from simledger.projections.flows import Flow, Flows
from simledger.replay.differences import shortened
from simledger.replay.explanation import Explanation, Section
from simledger.replay.recording import Recording
from simledger.replay.why import summary_of

_MAX_ROWS, _MAX_TEXT_LENGTH = 50, 120


def quotes_of(flows: Flows, call: int) -> list[Section]:
    rows = [
        {"seq": flow.source, "actor": flow.source_actor, "text": _line(flow.text)}
        | ({"fits equally": list(flow.candidates)} if flow.candidates else {})
        for flow in flows
        if flow.target == call and flow.text is not None
    ]
    text = "The earlier replies and tool results that its prompt holds."
    return [_section("Quotes", text, rows)] if rows else []


def explain_actor(run: Recording, flows: Flows, actor: str) -> Explanation | None:
    """None if no event is that actor's."""
    own = [e for e in run.read(range(len(run)), Raw) if flows.actors.get(e.seq, e.actor) == actor]
    own = [event for event in own if event.seq in flows.texts or event.actor == actor]
    if not own:
        return None
    counts, links = Counter(event.type for event in own), list[Flow]()
    for flow in flows:
        if (flow.source_actor == actor) != (flow.target_actor == actor):
            links.append(flow)
    heard = _by_partner((f.source_actor, f) for f in links if f.target_actor == actor)
    reached = _by_partner((f.target_actor, f) for f in links if f.source_actor == actor)
    latest = [
        {"seq": event.seq, "type": event.type, "data": summary_of(event)}
        for event in run.read(each.seq for each in own[-_MAX_ROWS:])
    ]
    sections = [
        _section("Heard from", "Whose words or results its prompts quote or follow from.", heard),
        _section("Reached", "Whose prompts quote or follow from its own.", reached),
        Section(
            "Events",
            f"The last {len(latest)} of {len(own):,}." * (len(own) > _MAX_ROWS),
            rows=latest,
        ),
    ]
    calls = counts[LlmCalled.tag]
    verdict = (
        f"{actor} made {calls:,} call{'s' * (calls != 1)}. "
        f"Its first event is {own[0].seq}, and its last is {own[-1].seq}."
    )
    return Explanation(own[0].seq, verdict, [each for each in sections if each.rows])


def _by_partner(links: Iterable[tuple[str | None, Flow]]) -> list[dict[str, Any]]:
    """Each partner's first flow, and how many calls the flows reached."""
    firsts, targets = dict[str | None, Flow](), dict[str | None, set[int]]()
    for partner, flow in links:
        firsts.setdefault(partner, flow)
        targets.setdefault(partner, set()).add(flow.target)
    return [
        {"actor": partner, "calls": len(targets[partner]), "first seq": flow.source}
        | {"shown at seq": flow.target, "text": _line(flow.text)}
        for partner, flow in firsts.items()
    ]


def _section(title: str, text: str, rows: list[dict[str, Any]]) -> Section:
    more = f" The first {_MAX_ROWS} of {len(rows):,}: `flows` has them all."
    return Section(title, text + more * (len(rows) > _MAX_ROWS), rows=rows[:_MAX_ROWS])


def _line(text: str | None) -> str | None:
    return text and shortened(" ".join(text[:1000].split()), _MAX_TEXT_LENGTH)
