"""Finding a log's decisions, and checking each gate against the evidence that it cites."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from simledger.engine.gates import Candidate, Gate
from simledger.engine.replies import Embedding
from simledger.events.core import TextEmbedded
from simledger.events.errors import BadInput
from simledger.events.event import Record
from simledger.events.log import Log
from simledger.events.shared import (
    AdviceAdopted,
    AgentBorn,
    DecisionMade,
    EditAdopted,
    EditProposed,
    GateDecided,
    PairEvaluated,
)


@dataclass
class Hearing:
    """One sitting of a gate. Decisions and adoptions are keyed by the seq of their working."""

    workings: list[Record[GateDecided]] = field(default_factory=list)
    decisions: dict[int, Record[DecisionMade]] = field(default_factory=dict)
    adoptions: dict[int, Record[EditAdopted]] = field(default_factory=dict)
    overruled: list[Record[EditAdopted]] = field(default_factory=list)  # with no verdict behind

    def seqs_of(self, working: Record[GateDecided]) -> list[int]:
        """One edit's events: its working, proposal, pairs, decision and adoption."""
        later = (self.decisions.get(working.seq), self.adoptions.get(working.seq))
        earlier = (working.data.proposal, *working.data.pairs)
        return [working.seq, *earlier, *(record.seq for record in later if record)]

    @property
    def is_complete(self) -> bool:
        carried_out = (seq in self.adoptions for seq, d in self.decisions.items() if d.data.verdict)
        return len(self.decisions) == len(self.workings) and all(carried_out)


def hearings(log: Log) -> list[Hearing]:
    """Every gate's sitting, but for one that a stopped run had not finished logging."""
    found: list[Hearing] = []
    latest: dict[str, tuple[Hearing, int]] = {}  # by edit: where it was last weighed
    records: Iterator[Record[Any]] = log.events(
        GateDecided, DecisionMade, EditAdopted, EditProposed
    )
    for record in records if log.seqs(GateDecided.tag) else ():
        data = record.data
        if isinstance(data, GateDecided):
            if not found or found[-1].decisions or found[-1].workings[0].causes != record.causes:
                found.append(Hearing())
            found[-1].workings.append(record)
            latest[data.edit] = (found[-1], record.seq)
        elif isinstance(data, EditProposed):
            latest.pop(data.edit, None)
        elif isinstance(data, DecisionMade) and data.subject in latest:
            hearing, working = latest[data.subject]
            if working in record.causes:
                hearing.decisions.setdefault(working, record)
        elif isinstance(data, EditAdopted) and data.edit in latest:
            hearing, working = latest[data.edit]
            if (decision := hearing.decisions.get(working)) and decision.seq in record.causes:
                hearing.adoptions[working] = record
            else:
                hearing.overruled.append(record)
    return found[:-1] if found and not log.ending and not found[-1].is_complete else found


Heard = tuple[Hearing, Record[GateDecided]]

# A report asks about every edit, and a log's events do not change once it is read.
_heard_in = WeakKeyDictionary[Log, dict[int, Heard]]()


def hearing_of(log: Log, seq: int) -> Heard | None:
    """The first hearing that the event at `seq` belongs to, with the working of its edit."""
    if log not in _heard_in:
        heard: dict[int, Heard] = {}
        for hearing in hearings(log):
            for working in hearing.workings:
                for own in hearing.seqs_of(working):
                    heard.setdefault(own, (hearing, working))
        _heard_in[log] = heard
    return _heard_in[log].get(seq)


def audit(log: Log, hearing: Hearing) -> Iterator[str]:
    """Weigh the cited evidence again, and say where the log disagrees with the outcome."""
    first = hearing.workings[0]
    candidates = [_candidate(log, working.data) for working in hearing.workings]
    if {each.proposal.seq for each in candidates} != {
        p.seq for p in log.causes(first, EditProposed)
    }:
        yield f"event {first.seq}: the gate cites other proposals than those that it weighed"
    for adoption in hearing.overruled:
        yield f"event {adoption.seq}: {adoption.data.edit} is adopted on no verdict of its gate"
    try:
        gate = Gate(first.data.rule, first.data.margin, first.data.alpha, first.data.novelty_weight)
        reworked = gate.weigh(candidates)
    except ValueError as error:
        yield f"event {first.seq}: {error}"
        return
    for working, again in zip(hearing.workings, reworked, strict=True):
        for name, value in msgspec.structs.asdict(again).items():
            if value != (logged := getattr(working.data, name)):
                yield f"event {working.seq}: {name} is logged as {logged}, but comes to {value}"
        if not set(again.pairs) <= set(working.causes):
            yield f"event {working.seq}: the gate used pairs that it does not cite"
        yield from _audit_verdict(hearing, working.seq, again)


def decision_behind(log: Log, seq: int) -> Record[DecisionMade]:
    """The decision at `seq`, or the one that the event there led to or followed from."""
    event = log[seq]
    if event.type == DecisionMade.tag:
        return log.get(event.seq, DecisionMade)
    if (found := hearing_of(log, seq)) and (decision := found[0].decisions.get(found[1].seq)):
        return decision
    if cited := log.causes(event, DecisionMade):
        return cited[-1]
    raise BadInput(
        f"Event {seq} ({event.type}) is no decision and follows from none, so it cannot be "
        "reversed. The `decision_made` view lists those that can."
    )


def adoptions(log: Log) -> list[Record[DecisionMade]]:
    """The decisions behind each adopted edit, birth or piece of advice, that can be reversed."""
    records: Iterator[Record[Any]] = log.events(EditAdopted, AgentBorn, AdviceAdopted)
    cited = (log.causes(record, DecisionMade)[-1:] for record in records)
    found = {each.seq: each for some in cited for each in some}.values()
    return [each for each in found if each.data.otherwise not in (None, each.data.computed)]


def reversal_of(log: Log, seq: int, reply: str | None = None, *, is_done: bool = False) -> str:
    """Completes "What if ...". With `is_done`, `log` is the fork in which it was reversed."""
    if reply is not None:
        whose = f"{actor}'s" if (actor := log[seq].actor) else "the"
        return f"{whose} reply at event {seq} had been {reply[:200]!r}."
    made = log.get(seq, DecisionMade).data
    other = made.computed if made.overridden else made.otherwise
    instead, was = (made.verdict, other) if is_done else (other, made.verdict)
    what = f"the {made.kind} of {made.subject} (event {seq})"
    if isinstance(instead, bool):
        return f"{what} had {'' if instead else 'not '}gone ahead."
    return f"{what} had been {instead}, not {was}."


def _audit_verdict(hearing: Hearing, seq: int, working: GateDecided) -> Iterator[str]:
    decision, adoption = hearing.decisions.get(seq), hearing.adoptions.get(seq)
    if decision is None:
        yield f"event {seq}: no decision follows the gate's working"
        return
    gave_way = any(other.seq < decision.seq for other in hearing.adoptions.values())
    wins = working.rank == 1 and not gave_way
    if (decision.data.computed, decision.data.otherwise) != (wins, not wins):
        yield f"event {decision.seq}: {working.edit} should {'' if wins else 'not '}have won"
    if bool(decision.data.verdict) != (adoption is not None and adoption.data.edit == working.edit):
        yield f"event {decision.seq}: the adoption of {working.edit} does not follow the verdict"


def _candidate(log: Log, working: GateDecided) -> Candidate:
    def embedding(seq: int) -> Embedding:
        return Embedding(seq, log.get(seq, TextEmbedded).data.vector)

    return Candidate(
        log.get(working.proposal, EditProposed),
        [log.get(seq, PairEvaluated) for seq in working.pairs],
        None if working.embedding is None else embedding(working.embedding),
        [embedding(seq) for seq in working.others],
    )
