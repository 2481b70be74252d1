"""Who took part in a run, and what each one saw. Any actor or account counts."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from simledger.events.core import LlmCalled
from simledger.events.encoding import text_of
from simledger.events.event import Record
from simledger.events.shared import AgentBorn, DecisionMade, MoneyTransferred
from simledger.projections.lineage import Life, Lineage
from simledger.replay.recording import Recording
from simledger.reporting.values import image_in, shown

_SENTENCE = re.compile(r"[^\n.!?]*(?:[.!?]+(?!\s|$)[^\n.!?]*)*[.!?]*\s*")


@dataclass
class Agent:
    """`calls`, `payments` and `decisions` hold seqs."""

    events: int = 0
    balance: int = 0
    calls: "array[int]" = field(default_factory=lambda: array("q"))
    payments: "array[int]" = field(default_factory=lambda: array("q"))
    decisions: list[int] = field(default_factory=list)
    life: Life | None = None
    children: list[str] = field(default_factory=list)


class Agents(dict[str, Agent]):
    """By name, in order of first appearance."""

    def __init__(self, run: Recording) -> None:
        found = defaultdict[str, Agent](Agent)
        for record in run.read(range(len(run)), msgspec.Raw):
            if record.actor:
                found[record.actor].events += 1
                if record.type == LlmCalled.tag:
                    found[record.actor].calls.append(record.seq)
        for paid in run.events(MoneyTransferred):
            found[paid.data.payer].balance -= paid.data.amount
            found[paid.data.payee].balance += paid.data.amount
            for account in {paid.data.payer, paid.data.payee}:
                found[account].payments.append(paid.seq)
        for name, life in run.view(Lineage).lives.items():
            found[name].life = life
            if life.parent:
                found[life.parent].children.append(name)
        for made in run.events(DecisionMade):
            for name in found.keys() & {made.data.subject, made.actor}:
                found[name].decisions.append(made.seq)
        for birth in run.events(AgentBorn):
            own = found[birth.data.agent].decisions
            own[:] = sorted({*own, *(made.seq for made in run.causes(birth, DecisionMade))})
        super().__init__(found)

    def named(self, text: str) -> str | None:
        """The name as the log spells it. Letter case matters only if two names differ by it."""
        alike = [name for name in self if name.casefold() == text.casefold()]
        return text if text in self else alike[0] if len(alike) == 1 else None


@dataclass(frozen=True)
class TranscriptMessage:
    """`parts` is its text in order, each with whether the agent's previous call lacked it."""

    sent: dict[str, Any]
    parts: list[tuple[str, bool]]

    @property
    def is_new(self) -> bool:
        return not self.parts or any(is_new for _, is_new in self.parts)


def transcript(
    run: Recording, calls: Sequence[int], start: int, stop: int
) -> Iterator[tuple[Record[LlmCalled], list[TranscriptMessage]]]:
    """The calls from place `start` up to `stop`, each compared with the call before it."""
    seen = Counter[str]()
    for place, call in enumerate(run.read(calls[max(start - 1, 0) : stop], LlmCalled)):
        sent = run.conversation(call.seq)
        texts = [_sentences(_words_of(message)) for message in sent]
        if place or not start:
            yield (
                call,
                [TranscriptMessage(m, _marked(t, seen)) for m, t in zip(sent, texts, strict=True)],
            )
        texts.append(_sentences(call.data.text))
        seen = Counter(sentence.strip() for text in texts for sentence in text)


def _words_of(message: dict[str, Any]) -> str:
    """Less the images that the page shows as pictures."""
    if isinstance(parts := message.get("content"), list):
        return text_of({"content": [part for part in parts if not image_in(part)]})
    return text_of(message)


def _sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE.findall(shown(text)) if sentence]


def _marked(sentences: list[str], seen: Counter[str]) -> list[tuple[str, bool]]:
    """Counts, so that the third "I cooperate." is new when the last prompt had two."""
    parts = []
    for sentence in sentences:
        seen[sentence.strip()] -= 1
        parts.append((sentence, seen[sentence.strip()] < 0))
    return parts
