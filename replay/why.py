"""`why`: from a seq or an id to its explanation."""

from collections.abc import Mapping
from typing import Any

from simledger.events.core import LlmCalled
from simledger.events.encoding import encode, text_of
from simledger.events.errors import BadInput, unknown
from simledger.events.event import Event, Record
from simledger.events.shared import (
    AgentBorn,
    AgentDied,
    DecisionMade,
    EditAdopted,
    EditProposed,
    GateDecided,
    MoneyTransferred,
)
from simledger.replay.decisions import gate_round_of
from simledger.replay.differences import shortened
from simledger.replay.explanation import Explainer, Explanation, Section
from simledger.replay.recording import Recording
from simledger.replay.why_edit import explain_edit, proposal_section

_OF_A_GATE = (EditProposed.tag, GateDecided.tag, DecisionMade.tag, EditAdopted.tag)
_MAX_CAUSES = 200
_MAX_SUMMARY_LENGTH = 120


def seq_of(run: Recording, subject: int | str, *, is_name: bool = False) -> int:
    """A number is a seq. Anything else names an edit, an agent's birth or a decision."""
    if isinstance(subject, int) or (subject.removeprefix("-").isdecimal() and not is_name):
        return next(run.read([int(subject)])).seq
    ids = [(record.data.edit, record.seq) for record in run.events(EditProposed)]
    ids += [(record.data.agent, record.seq) for record in run.events(AgentBorn)]
    if all(name != subject for name, _ in ids):
        ids += [(record.data.subject, record.seq) for record in run.events(DecisionMade)]
    seqs = [seq for name, seq in ids if name == subject]
    if not seqs:
        missing = unknown("edit, birth or decision of", subject, {name for name, _ in ids})
        raise BadInput(f"{missing} For any other event, give its seq from the `events` view.")
    if len(seqs) > 1:
        raise BadInput(
            f"Events {', '.join(map(str, seqs[:20]))} are all {subject!r}. Give one seq."
        )
    return seqs[0]


def explain(
    run: Recording,
    seq: int,
    explainers: Mapping[type[Event], Explainer],
    speaker: str | None = None,
) -> Explanation:
    """`speaker` is who made the call at `seq`, where the log itself does not say."""
    event = run[seq]
    for kind, explainer in explainers.items():
        if kind.tag == event.type:
            return explainer(run, run.get(seq, kind))
    if event.type in _OF_A_GATE and (found := gate_round_of(run, seq)):
        return explain_edit(run, *found)
    if event.type == EditProposed.tag:
        proposal = run.get(seq, EditProposed)
        verdict = f"Edit {proposal.data.edit} was proposed, and no gate has decided on it."
        return Explanation(seq, verdict, [proposal_section(run, proposal)])
    if event.type == LlmCalled.tag:
        return _explain_call(run, run.get(seq, LlmCalled), event.actor or speaker)
    fields = [{"field": name, "value": value} for name, value in event.data.items()]
    return Explanation(
        seq, _in_words(run, event), [Section("Event", rows=fields), *causes_of(run, event)]
    )


def summary_of(event: Record[dict[str, Any]]) -> str:
    """An event's data in one short line."""
    data = event.data
    text = data["text"] if event.type == LlmCalled.tag else data.get("content")
    line = " ".join((text if isinstance(text, str) else encode(data).decode())[:1000].split())
    return shortened(line, _MAX_SUMMARY_LENGTH)


def causes_of(run: Recording, event: Record[Any]) -> list[Section]:
    rows = [
        {"seq": cause.seq, "type": cause.type, "actor": cause.actor, "data": summary_of(cause)}
        for cause in run.read(event.causes[:_MAX_CAUSES])
    ]
    more = (
        f"The first {_MAX_CAUSES} of {len(event.causes)}."
        if len(event.causes) > _MAX_CAUSES
        else ""
    )
    return [Section("Causes", more, rows=rows)] if rows else []


def _in_words(run: Recording, event: Record[dict[str, Any]]) -> str:
    match event.type:
        case MoneyTransferred.tag:
            paid = run.get(event.seq, MoneyTransferred).data
            return f"{paid.payer} paid {paid.payee} {paid.amount}{_because(paid.reason)}."
        case AgentBorn.tag:
            birth = run.get(event.seq, AgentBorn).data
            death = next((d for d in run.events(AgentDied) if d.data.agent == birth.agent), None)
            end = f"died at event {death.seq}{_because(death.data.reason)}" if death else "lives"
            parent = f" to {birth.parent}" if birth.parent else ""
            return f"{birth.agent} was born{parent}{_because(birth.reason)}, and {end}."
        case AgentDied.tag:
            died = run.get(event.seq, AgentDied).data
            return f"{died.agent} died{_because(died.reason)}."
        case DecisionMade.tag:
            made = run.get(event.seq, DecisionMade).data
            how = f", as a fork overrode {made.computed}" if made.overridden else ""
            return f"The verdict on the {made.kind} of {made.subject} was {made.verdict}{how}."
    return f"Event {event.seq} is a {event.type}{f' by {event.actor}' if event.actor else ''}."


def _because(reason: str) -> str:
    return f" ({reason})" if reason else ""


def _explain_call(run: Recording, record: Record[LlmCalled], speaker: str | None) -> Explanation:
    call = record.data
    turns = [Section(str(m["role"]), quote=text_of(m)) for m in run.conversation(record.seq)]
    tools = [dict(tool.get("function", tool)) for tool in call.tool_calls]
    reply = Section("Reply", quote=call.text, rows=tools, seqs=[record.seq])
    asker = speaker or ("The program" if run.started.is_program else "The scenario")
    verdict = f"{asker} asked {call.model}, and the reply was {call.outcome}."
    return Explanation(record.seq, verdict, [*turns, reply, *causes_of(run, record)])
