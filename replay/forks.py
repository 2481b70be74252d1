"""A fork runs again from the start with one thing changed, and pays only for new requests."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import msgspec

from simledger.engine import settings
from simledger.engine.access import Access
from simledger.engine.execute import Job, execute
from simledger.engine.journal import Entry, Journal
from simledger.engine.models.endpoint import Endpoint
from simledger.engine.models.roster import DEFAULT_ROLE, Embedder, Model, Roster, is_served, name_of
from simledger.engine.program import Program
from simledger.engine.tape import Mismatch, Tape
from simledger.events.core import ANSWER_TYPES, Answer, EffectRan, InputRead, LlmCalled, Origin
from simledger.events.encoding import clean_text
from simledger.events.errors import BadInput
from simledger.replay.decisions import decision_behind
from simledger.replay.differences import describe
from simledger.replay.notes import Notes, Source
from simledger.replay.recording import Recording
from simledger.replay.start import endpoint_for, start
from simledger.replay.store import Store

OVERRIDE = "override"  # the model that a reply given by hand is logged under


@dataclass(frozen=True)
class Changes:
    """Every seq here is the parent's."""

    config: Mapping[str, Any] = field(default_factory=dict)
    models: Mapping[str, Model] = field(default_factory=dict)
    embedder: Embedder | None = None
    at: int | None = None
    reply: tuple[int, str] | None = None
    flip: int | None = None
    switch_endpoint: bool = False


class Fork:
    def __init__(
        self,
        parent: Recording,
        program: Program,
        source: Source | None,
        changes: Changes,
        access: Access,
    ) -> None:
        self._parent, self._source, self._changes = parent, source, changes
        noted = parent.notes or Notes()
        self._access = access = replace(access, prices={**noted.prices, **access.prices})
        program.check_roles(changes.models)
        self._endpoint = partial(
            endpoint_for, parent, access, changes.switch_endpoint or access.base_url is not None
        )
        models = {**parent.started.models, **changes.models}
        embedder = changes.embedder or parent.started.embedder
        self._roster = Roster(models, embedder, program.rules, access, self._endpoint)
        self._flip = None if changes.flip is None else self._reversible(changes.flip)
        self._override = changes.reply[0] if changes.reply else self._flip
        self._same_code = _is_same_code(parent, program, source)
        self._job = self._plan(program)
        self._check()

    def record(self, store: Store, name: str) -> Recording:
        notes = Notes(source=self._source, endpoint=self._address())
        return start(store, name, self._job, self._roster, self._access, notes, self._inherited())

    def _plan(self, program: Program) -> Job:
        before, changes = self._parent.started, self._changes
        kept = {k: v for k, v in before.config.items() if k in program.config_type.model_fields}
        files: Sequence[InputRead] = self._parent.opening[1]
        config, files = settings.settle(program.config_type, changes.config, kept, files)
        changed = {name: value for name, value in config.items() if value != kept.get(name)}
        reply = changes.reply and (changes.reply[0], clean_text(changes.reply[1]))
        # An ancestor's reversal still holds, unless it lies in the history that this fork remakes.
        own = [seq for seq in (changes.at, self._override) if seq is not None]
        flips = {seq for seq in before.flips if seq <= max(own, default=seq)}
        started = msgspec.structs.replace(
            before,
            config=config,
            models=self._roster.names,
            embedder=self._roster.embedder_name,
            parent=Origin(self._parent.head, changed, changes.at, reply, self._flip),
            flips=tuple(sorted(flips ^ ({self._flip} if self._flip is not None else set()))),
        )
        self._same_settings = not changed
        return program.job(started, files)

    def _reversible(self, seq: int) -> int:
        decision = decision_behind(self._parent, seq)
        if decision.data.otherwise in (None, decision.data.computed):
            raise BadInput(f"The decision at event {decision.seq} had no alternative to take.")
        return decision.seq

    def _check(self) -> None:
        parent, changes = self._parent, self._changes
        if changes.reply and changes.flip is not None:
            raise BadInput("Give --reply or --flip, not both: the runs part at the first of them.")
        if changes.reply and parent[changes.reply[0]].type != LlmCalled.tag:
            raise BadInput(
                f"Event {changes.reply[0]} is a {parent[changes.reply[0]].type}, not a reply. "
                "The `calls` view lists the replies."
            )
        if changes.at is not None and not (
            changes.models or changes.embedder or self._access.base_url
        ):
            raise BadInput("--at says where a new model takes over. Name one with --model.")
        fixed = [seq for seq in (changes.at, self._override) if seq is not None]
        if fixed and not 0 <= min(fixed) <= max(fixed) < len(parent):
            raise BadInput(f"{parent.name} has events 0 to {len(parent) - 1}. Give one of those.")
        self._shared_until = max((*fixed, *self._job.started.flips), default=0)
        if self._shared_until:
            self._check_shared_history()

    def _check_shared_history(self) -> None:
        """Rehearse with no model, so that a refusal costs nothing and leaves nothing."""
        parent, last = self._parent, self._shared_until
        parting = None
        try:
            execute(replace(self._job, started=parent.started), Tape(parent.path, last + 1))
        except Mismatch as mismatch:
            parting = mismatch.recorded and describe(mismatch)
        for record in parent.events(*ANSWER_TYPES, at=last - 1):
            if not parting and self._is_asked_anew(record.seq, record.data):
                parting = f"at event {record.seq}, where the new model would answer."
        if parting:
            raise BadInput(
                f"The fork cannot act on event {last} of {parent.name}, as the runs part before "
                f"it, {parting}\nMake one change in each fork, or choose an earlier event."
            )

    def _inherited(self) -> Iterator[Entry]:
        parent, reply = self._parent, self._changes.reply
        answers = ((record.seq, record.data) for record in parent.events(*ANSWER_TYPES))
        if parent.folder:  # what a stopped run paid for and had yet to log
            for entry in Journal(parent.folder).entries():
                if entry.type and self._is_reusable(len(parent), entry.answer()):
                    yield Entry.holding(entry.answer(), "inherited")
        for seq, answer in answers:
            if reply and seq == reply[0]:
                text = clean_text(reply[1])
                answer = LlmCalled(answer.request, answer.sample, OVERRIDE, text, "ok")
            elif not self._is_reusable(seq, answer):
                continue
            yield Entry.holding(answer, "inherited")

    def _is_reusable(self, seq: int, answer: Answer) -> bool:
        if seq <= self._shared_until:
            return True
        if not isinstance(answer, EffectRan):
            return not self._is_asked_anew(seq, answer)
        # A closure or a method can hold state that its arguments do not show.
        changes = self._changes
        is_changed = changes.models or changes.embedder or self._moved or self._shared_until
        is_same = answer.function.isidentifier() or (self._same_settings and not is_changed)
        return answer.error is None and self._same_code and is_same

    def _is_asked_anew(self, seq: int, answer: Answer) -> bool:
        changes, before = self._changes, self._parent.started
        if seq <= (changes.at or 0) or isinstance(answer, EffectRan):
            return False
        if isinstance(answer, LlmCalled):
            role = answer.role if answer.role in self._roster.names else DEFAULT_ROLE
            old = before.models.get(answer.role, before.models[DEFAULT_ROLE])
            new, is_named = self._roster.names[role], role in changes.models
        else:
            old, new = before.embedder, name_of(changes.embedder or before.embedder)
            is_named = changes.embedder is not None
        return (
            new != old or (is_named and changes.at is not None) or (is_served(new) and self._moved)
        )

    @cached_property
    def _moved(self) -> bool:
        """Whether another server is named, which may hold other weights under the same name."""
        noted = self._parent.notes and self._parent.notes.endpoint
        if self._access.base_url is None or self._changes.switch_endpoint:
            return False
        return self._address() != noted if noted else self._changes.at is not None

    def _address(self) -> str | None:
        if not self._roster.served:
            return None
        if self._access.base_url or self._changes.switch_endpoint or not self._parent.uses_a_server:
            return Endpoint.of(self._access).address
        return self._parent.notes.endpoint if self._parent.notes else None


def _is_same_code(parent: Recording, program: Program, source: Source | None) -> bool:
    """False also when it cannot be known, as in a notebook."""
    noted = parent.notes and parent.notes.source
    if source or noted:
        return bool(source and noted and source.sha256 == noted.sha256)
    return program.version == parent.started.version and program.function.__module__ != "__main__"
