"""Which earlier call each call continues, and so who speaks in a program that names no one."""

import re
from collections import defaultdict
from typing import Any

from simledger.events.core import LlmCalled, MessageAdded
from simledger.events.encoding import text_of
from simledger.events.event import Record
from simledger.events.log import Log

_RESPONSE_ID = re.compile(r'"id":\s*"(resp_[^"]+)"')


class Conversations:
    """A call continues another if its prompt is that call's prompt, then its reply, then more."""

    def __init__(self, log: Log) -> None:
        self.messages: dict[int, Record[MessageAdded]] = {}
        self.replies: dict[int, list[int]] = {}  # by message: the calls whose reply it is
        self.continued: dict[int, list[int]] = {}  # by call; several if they said the same
        self.on_the_server: dict[int, int] = {}  # by call: the one that it names by id
        self.declared: dict[int, str | None] = {}
        self._is_program = log.started.is_program
        answered = defaultdict[tuple[int | None, str], list[int]](list)
        latest: dict[int | None, list[int]] = {}  # by message: the last reply up to it
        thinking: dict[int | None, int | None] = {}  # the Responses API puts it before the reply
        ids: dict[str, int] = {}
        records: Any = log.events(MessageAdded, LlmCalled)
        for record in records:
            seq, data = record.seq, record.data
            if isinstance(data, MessageAdded):
                self.messages[seq], previous = record, next(iter(record.causes), None)
                prompt = thinking.get(previous, previous)
                if data.role == "reasoning":
                    thinking[seq] = prompt
                elif data.role in ("assistant", "function_call"):
                    is_text = data.role == "assistant"
                    text = text_of(log.message(record, self.messages)) if is_text else ""
                    if calls := answered.get((prompt, _spoken(text))):
                        self.replies[seq] = calls[:]
                if calls := self.replies.get(seq) or latest.get(previous):
                    latest[seq] = calls
                continue
            self.declared[seq] = record.actor
            if named := ids.get(str(data.params.get("previous_response_id"))):
                self.continued[seq], self.on_the_server[seq] = [named], named
            elif data.prompt in latest:
                self.continued[seq] = latest[data.prompt]
            if data.text or data.tool_calls:
                answered[data.prompt, _spoken(data.text)].append(seq)
            if data.http and (found := _RESPONSE_ID.search(data.http.body)):
                ids[found[1]] = seq

    def speakers(self) -> dict[int, str]:
        """By call, for those of a program that have no actor in the log.

        A conversation has the actor of its earlier calls, or else is named after its first call.
        Where it splits and several branches go on, each of those is a conversation of its own.
        """
        if not self._is_program:
            return {}
        parents = {seq: calls[0] for seq, calls in self.continued.items() if len(calls) == 1}
        going_on, branches = set(parents.values()), defaultdict[int, int](int)
        for seq in going_on & parents.keys():
            branches[parents[seq]] += 1
        names = dict(self.declared)
        for seq, declared in self.declared.items():
            earlier = {names[each] for each in self.continued.get(seq, ())}
            is_split = seq in going_on and branches[parents.get(seq, -1)] > 1
            if declared is None and len(earlier) == 1 and not is_split:
                names[seq] = earlier.pop()
            if names[seq] is None and seq in going_on:
                names[seq] = f"conversation-{seq}"
        return {s: name for s, name in names.items() if name and self.declared[s] is None}


def _spoken(text: str) -> str:
    """Without the marks that stand for tool calls, thinking and other parts that are no text."""
    return re.sub(r"^\[\w+\]$", "", text, flags=re.MULTILINE).strip()
