"""Which of a parent's answers a fork may take as its own."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from functools import cached_property

from simledger.engine.journal import Entry, Journal
from simledger.engine.models.roster import DEFAULT_ROLE, EMBEDDER, is_served
from simledger.events.core import ANSWER_TYPES, Answer, EffectRan, LlmCalled, RunStarted
from simledger.replay.recording import Recording

OVERRIDE = "override"  # the model that a reply given by hand is logged under


@dataclass(frozen=True)
class Inheritance:
    parent: Recording
    started: RunStarted  # the fork's
    shared_until: int  # up to this seq, the fork's history is the parent's
    asked_after: int  # a changed model answers whatever the parent logged after this seq
    renewed: Set[str]  # the roles whose model is another one under the same name
    has_moved: bool  # to another server, which may hold other weights under the same names
    has_same_code: bool
    reply: tuple[int, str] | None

    def entries(self) -> Iterator[Entry]:
        if self.parent.folder:  # what a stopped run paid for and had yet to log
            for entry in Journal(self.parent.folder).entries():
                if entry.type and self._is_reusable(len(self.parent), entry.answer()):
                    yield Entry.holding(entry.answer(), "inherited")
        for record in self.parent.events(*ANSWER_TYPES):
            answer = record.data
            if self.reply and record.seq == self.reply[0]:
                answer = LlmCalled(answer.request, answer.sample, OVERRIDE, self.reply[1], "ok")
            if self._is_reusable(record.seq, answer):
                yield Entry.holding(answer, "inherited")

    def is_asked_anew(self, seq: int, answer: Answer) -> bool:
        if seq <= self.asked_after or isinstance(answer, EffectRan):
            return False
        return self._has_new_model(answer.role if isinstance(answer, LlmCalled) else EMBEDDER)

    def _has_new_model(self, role: str) -> bool:
        old, new = _models_of(self.parent.started), _models_of(self.started)
        serving = role if role in new else DEFAULT_ROLE
        if new[serving] != old.get(role, old[DEFAULT_ROLE]):
            return True
        return serving in self.renewed or (self.has_moved and is_served(new[serving]))

    def _is_reusable(self, seq: int, answer: Answer) -> bool:
        if seq <= self.shared_until:
            return True
        if not isinstance(answer, EffectRan):
            return not self.is_asked_anew(seq, answer)
        if answer.error is not None or not self.has_same_code:
            return False
        # A closure or a method can hold state that its arguments do not show.
        return answer.function.isidentifier() or self._changes_nothing

    @cached_property
    def _changes_nothing(self) -> bool:
        return (
            self.shared_until == 0
            and self.started.config == self.parent.started.config
            and not any(map(self._has_new_model, _models_of(self.started)))
        )


def _models_of(started: RunStarted) -> Mapping[str, str]:
    return {**started.models, EMBEDDER: started.embedder}
