"""A fork runs again from the start with one thing changed, and pays only for new requests."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import msgspec

from simledger.engine import settings
from simledger.engine.access import Access
from simledger.engine.execute import Job, execute
from simledger.engine.models.endpoint import Endpoint
from simledger.engine.models.roster import EMBEDDER, Embedder, Model, Roster
from simledger.engine.program import Program
from simledger.engine.tape import Mismatch, Tape
from simledger.events.core import ANSWER_TYPES, LlmCalled, Origin, TextEmbedded
from simledger.events.encoding import clean_text
from simledger.events.errors import BadInput
from simledger.replay.decisions import decision_behind
from simledger.replay.differences import describe
from simledger.replay.fingerprints import differ, is_library
from simledger.replay.inheritance import Inheritance
from simledger.replay.notes import SCENARIO, Notes, Source, code_of
from simledger.replay.recording import Recording
from simledger.replay.start import endpoint_for, start
from simledger.replay.store import Store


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

    @property
    def seqs(self) -> list[int]:
        named = (self.at, self.reply[0] if self.reply else None, self.flip)
        return [seq for seq in named if seq is not None]


def fork(
    parent: Recording,
    program: Program,
    source: Source | None,
    changes: Changes,
    access: Access,
    store: Store,
    name: str,
) -> Recording:
    program.check_roles(changes.models)
    changes, noted = _checked(parent, changes, access), parent.notes or Notes()
    access = replace(access, prices={**noted.prices, **access.prices})
    names_a_server = changes.switch_endpoint or access.base_url is not None
    roster = Roster(
        {**parent.started.models, **changes.models},
        changes.embedder or parent.started.embedder,
        program.rules,
        access,
        partial(endpoint_for, parent, access, names_a_server),
    )
    address = noted.endpoint
    if roster.served and (names_a_server or not parent.uses_a_server):
        address = Endpoint.of(access).address
    job = _job(parent, program, changes, roster)
    inheritance = _inheritance(parent, job, roster, changes, address if access.base_url else None)
    _check_shared_history(job, inheritance)
    notes = Notes(source=source, endpoint=address, code=noted.code)
    return start(store, name, job, roster, access, notes, inheritance.entries())


def _checked(parent: Recording, changes: Changes, access: Access) -> Changes:
    """The changes, with `flip` moved to the decision that it stands for."""
    if changes.reply and changes.flip is not None:
        raise BadInput("Give --reply or --flip, not both: the runs part at the first of them.")
    if not all(0 <= seq < len(parent) for seq in changes.seqs):
        raise BadInput(f"{parent.name} has events 0 to {len(parent) - 1}. Give one of those.")
    if changes.at is not None and not (changes.models or changes.embedder or access.base_url):
        raise BadInput("--at says where a new model takes over. Name one with --model.")
    if changes.embedder and any(parent.events(TextEmbedded, at=changes.at or 0)):
        raise BadInput("Two embedders' vectors cannot be compared. Leave out --at or --embedder.")
    if changes.reply:
        seq, text = changes.reply
        if not parent.is_a(seq, LlmCalled):
            raise BadInput(f"Event {seq} is not a reply. The `calls` view lists the replies.")
        return replace(changes, reply=(seq, clean_text(text)))
    if changes.flip is None:
        return changes
    decision = decision_behind(parent, changes.flip)
    if decision.data.otherwise in (None, decision.data.computed):
        raise BadInput(f"The decision at event {decision.seq} had no alternative to take.")
    return replace(changes, flip=decision.seq)


def _job(parent: Recording, program: Program, changes: Changes, roster: Roster) -> Job:
    before, files_before = parent.opening
    kept = {k: v for k, v in before.config.items() if k in program.config_type.model_fields}
    config, files = settings.settle(program.config_type, changes.config, kept, files_before)
    changed = {name: value for name, value in config.items() if value != kept.get(name)}
    # An ancestor's reversal still holds, unless it lies in the history that this fork remakes.
    flips = {seq for seq in before.flips if seq <= max(changes.seqs, default=seq)}
    if changes.flip is not None:
        flips ^= {changes.flip}
    started = msgspec.structs.replace(
        before,
        config=config,
        models=roster.names,
        embedder=roster.embedder_name,
        parent=Origin(parent.head, changed, changes.at, changes.reply, changes.flip),
        flips=tuple(sorted(flips)),
    )
    return program.job(started, files)


def _inheritance(
    parent: Recording, job: Job, roster: Roster, changes: Changes, named_address: str | None
) -> Inheritance:
    noted, code = parent.notes or Notes(), code_of(job, roster)
    renewed = {role for role in code if differ(noted.code.get(role), code[role])}
    same_version = job.started.version == parent.started.version
    if not same_version:
        renewed |= roster.rule_based
    if changes.at is not None:
        renewed |= {*changes.models, *([EMBEDDER] if changes.embedder else [])}
    has_moved = False
    if named_address and not changes.switch_endpoint:
        has_moved = named_address != noted.endpoint if noted.endpoint else changes.at is not None
    is_known = code[SCENARIO] == noted.code.get(SCENARIO) or is_library(job.function.__module__)
    return Inheritance(
        parent,
        job.started,
        shared_until=max((*changes.seqs, *job.started.flips), default=0),
        asked_after=changes.at or 0,
        renewed=renewed,
        has_moved=has_moved,
        has_same_code=same_version and is_known,
        reply=changes.reply,
    )


def _check_shared_history(job: Job, inheritance: Inheritance) -> None:
    """Rehearse with no model, so that a refusal costs nothing and leaves nothing."""
    parent, last, parting = inheritance.parent, inheritance.shared_until, None
    if last == 0:
        return
    try:
        execute(replace(job, started=parent.started), Tape(parent.path, last + 1))
    except Mismatch as mismatch:
        parting = describe(mismatch) if mismatch.recorded else None
    for record in parent.events(*ANSWER_TYPES, at=last - 1):
        if not parting and inheritance.is_asked_anew(record.seq, record.data):
            parting = f"at event {record.seq}, where the new model would answer."
    if parting:
        raise BadInput(
            f"The fork cannot act on event {last} of {parent.name}, as the runs part before "
            f"it, {parting}\nMake one change in each fork, or choose an earlier event."
        )
