"""`why` on a message, a guess or an outcome: the round, and what each side knew in it."""

from collections.abc import Iterator, Sequence
from typing import Any

from simledger import Explanation, LlmCalled, Record, Recording, Section
from simledger.scenarios.signalling.events import (
    RECEIVER,
    SENDER,
    GuessMade,
    MemoryChanged,
    MessageSent,
    RoundDrawn,
    RoundPlayed,
)
from simledger.scenarios.signalling.invariants import faults_of

Move = Record[MessageSent] | Record[GuessMade]


def explain_round(run: Recording, record: Record[Any]) -> Explanation:
    played = next(run.events(RoundPlayed, start=record.seq), None)
    if played is None:
        return Explanation(record.seq, f"The log ends before round {record.data.round} does.")
    [drawn], outcome = run.causes(played, RoundDrawn), played.data
    moves: list[Move] = [*run.causes(played, MessageSent), *run.causes(played, GuessMade)]
    calls = [call for each in (*moves, played) for call in run.causes(each, LlmCalled)]
    given = {
        SENDER: f"the target, {outcome.target}, among {_listed(drawn.data.sender_sees)}",
        RECEIVER: f"the message {outcome.message} and {_listed(drawn.data.receiver_sees)}",
    }
    rationales = {move.actor: move.data.rationale for move in moves}
    sections: list[Section] = []
    for call in calls:
        agent = str(call.actor)
        sections += _knowledge(run, call, given[agent], outcome)
        if agent in rationales:
            caveat = "This is its own account, which no agent reads and the log cannot confirm."
            sections.append(Section(f"What the {agent} said", caveat, rationales[agent]))
        else:
            problem = f"Its last reply was {call.data.outcome}."
            sections.append(Section(f"What the {agent} said", problem, call.data.text))
    return Explanation(record.seq, _verdict(outcome), sections, list(faults_of(run, played)))


def _verdict(outcome: RoundPlayed) -> str:
    if outcome.invalid:
        return f"Round {outcome.round} was a miss: the {outcome.invalid} gave no usable reply."
    return (
        f"Round {outcome.round} was a {'success' if outcome.success else 'miss'}: the sender sent "
        f"{outcome.message} for {outcome.target}, and the receiver picked {outcome.guess}."
    )


def _knowledge(
    run: Recording, call: Record[LlmCalled], given: str, outcome: RoundPlayed
) -> Iterator[Section]:
    window = run.causes(call, RoundPlayed)
    rows = [
        {
            "seq": past.seq,
            "round": past.data.round,
            "message": past.data.message,
            "target": past.data.target,
            "success": past.data.success,
        }
        for past in window
        if past.data.target == outcome.target
        or (outcome.message and past.data.message == outcome.message)
    ]
    yield Section(
        f"What the {call.actor} knew",
        f"It was shown {given}. Past rounds in its window: {len(window)}, of which {len(rows)} "
        "had this round's message or target.",
        rows=rows,
        seqs=[call.seq],
    )
    entries = [
        {
            "seq": each.seq,
            "owner": each.data.owner,
            "entry": each.data.entry,
            "text": each.data.text,
        }
        for each in run.causes(call, MemoryChanged)
    ]
    if entries:
        yield Section(f"What the {call.actor} read in memory", rows=entries)


def _listed(candidates: Sequence[str]) -> str:
    return f"the candidates {', '.join(candidates)}"
