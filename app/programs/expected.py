"""The calls and events that a log expects of a program, and how to describe a difference."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

import msgspec

from simledger.engine.gateway.requests import RESPONSE_TYPES
from simledger.events.core import CORE_TYPES, Exchange, LlmCalled, TextEmbedded
from simledger.events.encoding import encode
from simledger.events.event import Event, Record
from simledger.events.log import Log
from simledger.replay.differences import line_diff

_CAUSES = {
    "a clock": r"\d{1,2}:\d\d(:\d\d(\.\d+)?)?|\d{4}-\d\d-\d\d|\b1\d{9}(\d{3}){0,3}(\.\d+)?\b",
    "a memory address": r"\b0x[0-9a-f]{8,}",
    "a measured or random number": r"\d\.\d{6,}",
    "a random id": r"\b[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b|[0-9a-f]{12,}",
}
_MAX_COMPARED = 20


class KeysNamed(Event, tag="keys.named"):
    """The variables, other than the SDKs' own, in which the program found the run's token.

    A replay is told of no keys, and must put its token in the same places.
    """

    variables: tuple[str, ...]


RESERVED_TAGS = {*CORE_TYPES, KeysNamed.tag}


@dataclass(eq=False)
class Step:
    """A call or an event of the program's, at its place in the log."""

    seq: int
    key: str
    sample: int = 0
    task: str = ""
    seen: int = 0  # the requests that had come in when it was answered
    abandoned: bool = False


def key_of_event(tag: str, actor: str | None, data: bytes) -> str:
    return f"{tag} {actor} {data.decode()}"


class ExpectedSteps:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.steps = deque(_steps_in(log))
        self.unclaimed: defaultdict[str, list[Step]] = defaultdict(list)
        for step in self.steps:
            self.unclaimed[step.key].append(step)

    def response(self, step: Step) -> Any:
        tag = LlmCalled.tag if self.log.is_a(step.seq, LlmCalled) else TextEmbedded.tag
        return next(self.log.read([step.seq], RESPONSE_TYPES[tag])).data

    def request(self, step: Step) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """A call's messages and parameters, as they were logged."""
        if self.log.is_a(step.seq, LlmCalled):
            call = self.log.get(step.seq, LlmCalled).data
            return self.log.conversation(step.seq), call.params
        batch = self.log.events(TextEmbedded, start=step.seq)
        texts = [next(batch).data.text]
        for record in batch:
            if not record.data.request.startswith(f"{step.key}/"):
                break
            texts.append(record.data.text)
        return [{"role": "user", "content": text} for text in texts], {}

    def difference(self, task: str, messages: list[Any], params: dict[str, Any]) -> tuple[int, str]:
        """The logged call that is most like an unexpected request, and how the two differ."""
        waiting = (
            step for steps in self.unclaimed.values() for step in steps if " " not in step.key
        )
        calls = sorted(waiting, key=lambda step: (step.task != task, step.seq))[:_MAX_COMPARED]
        made = _as_line(messages, params)
        if not calls:
            return len(self.log) - 1, f"The log has no more calls. It asks:\n{made.decode()[:600]}"
        if not task or calls[0].task != task:
            calls.sort(key=lambda step: -_likeness(_as_line(*self.request(step)), made))
        diff = line_diff(_as_line(*self.request(calls[0])), made)
        return calls[0].seq, f"The log has -, and it now asks +:\n{diff}{likely_cause(diff)}"


def likely_cause(diff: str) -> str:
    removed, added = ("\n".join(re.findall(rf"^\{sign}.*", diff, re.MULTILINE)) for sign in "-+")
    for cause, pattern in _CAUSES.items():
        before, after = ([m[0] for m in re.finditer(pattern, side)] for side in (removed, added))
        if before and after and before != after:
            return (
                f"\nThe likely cause is {cause} in it. Take that out, or derive it from the seed."
            )
    return ""


def _steps_in(log: Log) -> Iterator[Step]:
    class Placed(msgspec.Struct):
        request: str
        sample: int
        http: Exchange | None = None

    own = [tag for tag in log.index.seqs_by_type if tag not in RESERVED_TAGS]
    calls: Iterable[Record[Placed]] = log.read(
        [*log.seqs(LlmCalled.tag), *log.seqs(TextEmbedded.tag)], Placed
    )
    steps = [
        Step(each.seq, each.data.request, each.data.sample, http.task, http.seen, http.abandoned)
        for each in calls
        if (http := each.data.http)
    ]
    events = log.read((seq for tag in own for seq in log.seqs(tag)), msgspec.Raw)
    steps += [Step(e.seq, key_of_event(e.type, e.actor, bytes(e.data))) for e in events]
    return iter(sorted(steps, key=lambda step: step.seq))


def _as_line(messages: list[Any], params: dict[str, Any]) -> bytes:
    whole = [{"content": None, **message} for message in messages]
    return encode(
        {"hash": "", "params": params, "messages": [dict(sorted(m.items())) for m in whole]}
    )


def _likeness(a: bytes, b: bytes) -> float:
    return SequenceMatcher(None, a.split()[-500:], b.split()[-500:], autojunk=False).ratio()
