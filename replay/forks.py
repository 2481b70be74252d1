"""A fork runs again from the start with one thing changed, and pays only for new requests."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from dataclasses import replace as replace_fields
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
from msgspec.structs import replace

from simledger.engine import config
from simledger.engine.execute import Job, ScenarioCode
from simledger.engine.gateway import apis
from simledger.engine.gateway.journal import Entry, Journal
from simledger.engine.gateway.models import AS_ASKED, RULES, Embedder, GivenModel, models_in
from simledger.engine.gateway.options import Meter, Options
from simledger.engine.gateway.requests import (
    DEFAULT_ROLE,
    EMBEDDER,
    RESPONSE_TYPES,
    AnyResponse,
    EffectResponse,
    RequestId,
    Response,
)
from simledger.engine.gateway.routing import Router
from simledger.events.core import (
    ANSWER_TYPES,
    FORMAT,
    Exchange,
    LlmCalled,
    Order,
    Origin,
    RunStarted,
    TextEmbedded,
)
from simledger.events.encoding import clean_text
from simledger.events.errors import BadInput
from simledger.events.writer import LogWriter, Mismatch
from simledger.replay import runner
from simledger.replay.decisions import decision_behind
from simledger.replay.differences import describe
from simledger.replay.metadata import Metadata, Source
from simledger.replay.planning import check_version, checked_order
from simledger.replay.recording import Recording
from simledger.replay.store import Store

OVERRIDE = "override"  # the model that a reply given by hand is logged under


@dataclass(frozen=True)
class Changes:
    """Every seq here is the parent's. `models` is by role, and may include the embedder."""

    config: Mapping[str, Any] = field(default_factory=dict)
    models: Mapping[str, GivenModel | Embedder] = field(default_factory=dict)
    at: int | None = None
    reply: tuple[int, str] | None = None
    flip: int | None = None
    order: Order | None = None
    reseed: tuple[int, int] | None = None  # after this event, draw from this seed and reuse nothing

    @property
    def seqs(self) -> list[int]:
        pairs = (pair[0] for pair in (self.reply, self.reseed) if pair)
        return [seq for seq in (self.at, self.flip, *pairs) if seq is not None]


class ForkEstimate(msgspec.Struct, frozen=True):
    """Counts of replies, embeddings and effects' results. It bought nothing to find them.

    The rule-based players stood in for new replies. If there are none, `is_complete` is False and
    the counts end at the first new request.
    """

    kept: int
    ran_again: int
    bought: int
    is_complete: bool


class Fork:
    """A planned fork: its models, its first event, and what it takes from its parent."""

    def __init__(
        self, parent: Recording, source: Source | None, changes: Changes, options: Options
    ) -> None:
        before = parent.metadata or Metadata()
        options = replace_fields(
            options,
            prices={**before.prices, **options.prices},
            allow_unusable=before.allow_unusable or options.allow_unusable,
        )
        self.parent, self.changes = parent, _checked(parent, changes, options)
        self.router = Router.continuing(parent.started, before, changes.models, options)
        self._parent_models = models_in(parent.started)
        self._moved: set[str] = set()  # roles now at another server, which may hold other weights
        self.metadata = self._pin(Metadata(source=source), before)
        self.router.check_prices()
        self.started = self._first_event()
        reseeded = (seq for seq, _ in self.started.reseeds)
        self.branch_point = max((*self.changes.seqs, *self.started.flips, *reseeded), default=0)
        if parent.started.format == 1:
            self.started = replace(self.started, format_1_until=self.branch_point)
        elif until := min(parent.started.format_1_until, self.branch_point):
            self.started = replace(self.started, format_1_until=until)

    def job(self, code: ScenarioCode) -> Job:
        before, files_before = self.parent.opening
        kept = {k: v for k, v in before.config.items() if k in code.config_type.model_fields}
        settings, files = config.settle(code.config_type, [self.changes.config], kept, files_before)
        code.check_roles(self.changes.models, settings)
        changed = {name: value for name, value in settings.items() if value != kept.get(name)}
        assert self.started.parent
        origin = replace(self.started.parent, settings=changed)
        job = code.job(replace(self.started, config=settings, parent=origin), files)
        self._check_shared_history(job)
        return job

    def start(self, store: Store, name: str, work: runner.Work) -> Recording:
        return runner.start(store, name, work, self.router, self.metadata, self.entries())

    def estimate(self, work: runner.Work) -> ForkEstimate:
        with TemporaryDirectory(prefix="simledger-") as scratch:
            run = runner.dry_run(Store(scratch), work, self.router, self.metadata, self.entries())
            meter, is_complete = run.meter or Meter(), run.ending is not None
        return ForkEstimate(meter.kept, meter.ran_again, meter.bought, is_complete)

    def entries(self) -> Iterator[Entry]:
        """The fork's first journal, in the order in which the parent got its responses."""
        is_reusable = is_reusable_in(self.started)

        def may_reuse(response: AnyResponse) -> bool:
            role = getattr(response, "role", EMBEDDER)
            is_effect = isinstance(response, EffectResponse)
            is_same = is_effect or not self._has_new_model(role)
            return is_same and is_reusable(response)

        entries = inherited_from(self.parent, may_reuse, self.branch_point, self.changes.reply)
        return (entry for entry in entries if entry.step == "history" or not self.changes.reseed)

    def _has_new_model(self, role: str) -> bool:
        before = self._parent_models.get(role) or self._parent_models[DEFAULT_ROLE]
        serving = self.router.role_serving(role)
        takes_over = self.changes.at is not None and serving in self.changes.models
        is_same = self.router.model(role).identity == before.identity
        return takes_over or not is_same or serving in self._moved

    def _pin(self, metadata: Metadata, before: Metadata) -> Metadata:
        """Note each model's address: the one that the user gave, or else the parent's."""
        options, parent = self.router.options, self.parent
        shared, own = before.endpoint, dict(before.endpoints)
        for role, model in self.router.served.items():
            serving = role if role in self._parent_models else DEFAULT_ROLE
            was = before.endpoints.get(serving, before.endpoint)
            is_given, address = role in self.changes.models, self.router.address(role)
            if model.base_url or (model.provider and is_given):
                own[role] = address
            elif role in own and (not is_given or model.name == parent.started.models.get(role)):
                continue  # it needs its models file, as --base-url is for the others
            elif not model.provider:
                own.pop(role, None)
                if options.base_url or not (shared or parent.uses_the_shared_endpoint):
                    shared = address
                elif not options.switch_endpoint:
                    continue
            has_moved = address != was if was else self.changes.at is not None
            if has_moved and not options.switch_endpoint:
                self._moved.add(role)
        own = {role: address for role, address in own.items() if role in self.router.served}
        return self.router.pin(replace(metadata, endpoint=shared, endpoints=own), parent.name)

    def _first_event(self) -> RunStarted:
        before, changes = self.parent.started, self.changes
        # An ancestor's reversal still holds, unless it lies in the history that this fork remakes.
        flips = {seq for seq in before.flips if seq <= max(changes.seqs, default=seq)}
        if changes.flip is not None:
            flips ^= {changes.flip}
        reseeds = {at: seed for at, seed in before.reseeds if at <= max(changes.seqs, default=at)}
        reseeds |= dict([changes.reseed] if changes.reseed else ())
        origin = Origin(self.parent.head, {}, changes.at, changes.reply, changes.flip)
        started = replace(
            before, format=FORMAT, parent=origin, flips=tuple(sorted(flips)), format_1_until=0
        )
        started = replace(started, reseeds=tuple(sorted(reseeds.items())))
        return self.router.logged_in(started, checked_order(changes.order or before.order))

    def _check_shared_history(self, job: Job) -> None:
        """Refuse a fork that differs from its parent before the event that it changes.

        The check replays the parent's log, so it asks no model and leaves no run behind.
        """
        parent, last, parting = self.parent, self.branch_point, None
        if last == 0:
            return
        try:
            if job.can_check_fork:
                job.as_recorded(parent.started).execute(LogWriter(parent.path, last + 1))
        except Mismatch as mismatch:
            parting = describe(mismatch) if mismatch.recorded else None
        if job.started.order != parent.started.order:
            parting = parting or "in the order of its replies."
        for record in parent.events(
            LlmCalled, TextEmbedded, start=self.changes.at or 0, at=last - 1
        ):
            is_after = record.seq > (self.changes.at or 0)
            if (
                is_after
                and not parting
                and self._has_new_model(getattr(record.data, "role", EMBEDDER))
            ):
                parting = f"at event {record.seq}, where the new model would answer."
        if parting:
            check_version(job.code, parent)
            raise BadInput(
                f"The fork cannot act on event {last} of {parent.name}, as the runs part before "
                f"it, {self.router.secrets().redact_message(parting)}\n"
                "Make one change in each fork, or choose an earlier event."
            )


def inherited_from(
    parent: Recording,
    may_reuse: Callable[[AnyResponse], bool],
    branch_point: int = 0,
    override: tuple[int, str] | None = None,
) -> Iterator[Entry]:
    """A journal with a run's responses. One that may not be reused keeps only its place."""
    logged: set[RequestId] = set()
    for record in parent.events(*ANSWER_TYPES):
        answer, is_history = record.data, record.seq <= branch_point
        fields = msgspec.structs.asdict(answer)
        response = msgspec.convert(fields, RESPONSE_TYPES[record.type], builtin_types=(bytes,))
        if override and record.seq == override[0]:
            http = fields["http"] and _by_hand(fields["http"], fields["params"], override[1])
            response = Response(override[1], model=OVERRIDE, role=fields["role"], http=http)
        entry = Entry(answer.request, answer.sample, "history" if is_history else "inherited")
        logged.add(entry.id)
        yield entry.holding(record.type, response) if is_history or may_reuse(response) else entry
    for held in Journal(parent.folder).entries() if parent.folder else ():
        if held.type and held.id not in logged and may_reuse(held.response()):  # paid, not logged
            logged.add(held.id)
            yield Entry(*held.id, "inherited", type=held.type, data=held.data)


def _by_hand(http: Exchange, params: dict[str, Any], text: str) -> Exchange:
    """A reply for a recorded program, in the form that it asked for."""
    is_streamed = bool(params.get("stream"))
    body = apis.reply_by_hand(http.api, text, is_streamed=is_streamed)
    kind = apis.EVENT_STREAM if is_streamed else "application/json"
    return replace(http, status=200, content_type=kind, body=body, hides_usage=False)


def is_reusable_in(started: RunStarted) -> Callable[[AnyResponse], bool]:
    """Tells whether a response may be reused in a run with these same models."""
    models = models_in(started)

    def is_reusable(response: AnyResponse) -> bool:
        if isinstance(response, EffectResponse):  # its `rerun=` is known only once it is called
            return response.error is None
        model = models.get(getattr(response, "role", EMBEDDER)) or models[DEFAULT_ROLE]
        # A reply from another model was inherited or typed by the user, so it is kept.
        if model.name not in (response.model, AS_ASKED):
            return True
        is_rejection = getattr(response, "outcome", None) == "rejected"
        return not (is_rejection or model.is_plain_function or model.name == RULES)

    return is_reusable


def _checked(parent: Recording, changes: Changes, options: Options) -> Changes:
    """The changes, with `flip` moved to the decision that it stands for."""
    if changes.reply and changes.flip is not None:
        raise BadInput("Give --reply or --flip, not both: the runs part at the first of them.")
    if not all(0 <= seq < len(parent) for seq in changes.seqs):
        raise BadInput(f"{parent.name} has events 0 to {len(parent) - 1}. Give one of those.")
    if changes.at is not None and not (changes.models or options.base_url or options.models):
        raise BadInput("--at says where a new model takes over. Name one with --model.")
    if EMBEDDER in changes.models and any(parent.events(TextEmbedded, at=changes.at or 0)):
        raise BadInput("Two embedders' vectors cannot be compared. Leave out --at or --embedder.")
    if changes.reply:
        seq, text = changes.reply
        if not parent.is_a(seq, LlmCalled):
            raise BadInput(f"Event {seq} is not a reply. The `calls` view lists the replies.")
        return replace_fields(changes, reply=(seq, clean_text(text)))
    if changes.flip is None:
        return changes
    decision = decision_behind(parent, changes.flip)
    if decision.data.otherwise in (None, decision.data.computed):
        raise BadInput(f"The decision at event {decision.seq} had no alternative to take.")
    return replace_fields(changes, flip=decision.seq)
