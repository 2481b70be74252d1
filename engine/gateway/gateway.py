"""Finds the response to each request: in the journal, in this process, or by really asking."""

import time
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from simledger.engine.gateway import functions
from simledger.engine.gateway.embedders import LEXICAL, LOCAL_EMBEDDERS
from simledger.engine.gateway.failures import TransientFailure, UnknownFailure
from simledger.engine.gateway.journal import Entry, Journal, Spent
from simledger.engine.gateway.models import RULES, Model, ModelFunction
from simledger.engine.gateway.options import Meter
from simledger.engine.gateway.requests import (
    AnyRequest,
    AnyResponse,
    Call,
    EffectRequest,
    EmbeddingRequest,
    ModelRequest,
    Request,
    RequestId,
    Response,
)
from simledger.engine.gateway.routing import Router
from simledger.engine.global_random import Streams
from simledger.events.core import LlmCalled
from simledger.events.encoding import encode
from simledger.events.errors import (
    BadInput,
    Diverged,
    OverBudget,
    SimledgerError,
    Stopped,
    UndeclaredEffect,
)

if TYPE_CHECKING:
    from simledger.engine.gateway.dispatcher import Dispatcher
    from simledger.engine.gateway.limiter import Limits

TICK_S = 0.1


class Gateway:
    """`start` a request, and later `finish` it. Both are called on one thread."""

    def __init__(
        self,
        router: Router,
        rules: ModelFunction | None,
        journal: Journal,
        limits: "Limits | Spent",
    ) -> None:
        """`limits` is a study's limiter, or for a lone run what it has spent so far."""
        self.meter = Meter()
        self.secrets = router.secrets()
        self.on_tick: Callable[[], None] = lambda: None  # called ten times a second
        self.parent_order: list[RequestId] = []  # in which a fork's parent got its responses
        self.router = router
        self._options, self._rules = router.options, rules
        self._journal, self._limits = journal, limits
        self._is_inline = {role: model.is_inline for role, model in router.models.items()}
        self._kept: dict[RequestId, Entry] = {}
        self._cut: set[RequestId] = set()
        self._done: SimpleQueue[Call] = SimpleQueue()
        self.on_done: Callable[[Call], None] = self._done.put  # called on another thread
        self._dispatcher: Dispatcher | None = None
        self._next_tick = 0.0
        self._read_journal()

    def start(self, call: Call) -> None:
        """Send the call, unless the journal has its response or `finish` will run it in process."""
        request = call.request
        if self._kept and (entry := self._take_kept(request)):
            call.response = entry.response()
        elif not self._runs_at_its_turn(request):
            self._count_asked(request)
            self._dispatch(call)

    def finish(self, call: Call) -> AnyResponse:
        """Wait for a started call's response."""
        self.tick()
        if call.response is None and not call.is_dispatched:
            self.meter.ran_again += 1
            call.response = self._run_here(call.request, is_counted=True)
        while call.response is None:
            if call.error:
                raise call.error
            self._wait()
        self._count(call.response)
        return call.response

    def next_arrival(self) -> Call:
        """Wait for any call that was sent out."""
        while (call := self._wait()) is None:
            pass
        return call

    def has_arrivals(self) -> bool:
        return not self._done.empty()

    def check(
        self, request: AnyRequest, logged: AnyResponse, seq: int, *, is_history: bool = False
    ) -> None:
        """A resume has found this response in the log. What can be run again must still give it.

        A what-if's history was played with another seed, so the rules are not asked about it.
        """
        self.tick()
        self._count(logged)
        entry = self._take_kept(request)
        is_effect = isinstance(request, EffectRequest)
        if is_effect and self._reruns(request, is_recorded=True):
            self.meter.ran_again += 1
            _compare(request, logged, self._run_here(request, is_counted=False), f" at event {seq}")
        elif entry is None and not is_effect and self._runs_at_its_turn(request):
            self.meter.ran_again += 1
            if isinstance(logged, Response) and logged.model == RULES and not is_history:
                again = self._run_here(request, is_counted=False)
                _compare(request, logged, again, f" at event {seq}")

    def unlogged(self) -> Iterable[Entry]:
        """The latest entry of each request that the journal has a response or a place for."""
        entries = {entry.id: entry for entry in self._journal.entries()}.values()
        return (e for e in entries if e.id in self._kept or e.step == "inherited")

    def tick(self) -> None:
        if (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + TICK_S
            self.on_tick()
            if self._options.progress:
                self._options.progress(self.meter)

    def close(self, *, hurry: bool) -> None:
        try:
            if self._dispatcher:
                self._dispatcher.close(hurry=hurry)
        finally:
            self._journal.close()

    def _wait(self) -> Call | None:
        self.tick()
        try:
            return self._done.get(timeout=TICK_S)
        except Empty:
            return None

    def _dispatch(self, call: Call) -> None:
        call.is_dispatched, call.on_done = True, self.on_done
        self._started_dispatcher().submit(call)

    def _started_dispatcher(self) -> "Dispatcher":
        if self._dispatcher is None:
            from simledger.engine.gateway.dispatcher import Dispatcher
            from simledger.engine.gateway.limiter import Limiter

            limits, options = self._limits, self._options
            if isinstance(limits, Spent):
                limits = Limiter(options.max_calls, options.budget, limits)
            self._dispatcher = Dispatcher(
                self.router, self._journal, limits, self.secrets, self.meter, self._cut
            )
        return self._dispatcher

    def _runs_at_its_turn(self, request: AnyRequest) -> bool:
        if isinstance(request, EffectRequest):
            return self._reruns(request, is_recorded=False)
        assert isinstance(request, ModelRequest)
        return self._is_inline[self.router.role_serving(request.role)]

    def _reruns(self, effect: Any, *, is_recorded: bool) -> bool:
        if effect.rerun is not None:
            return bool(effect.rerun)
        if is_recorded and self._options.effects is None:
            raise UndeclaredEffect(
                f"May the recorded result of the effect {effect.name} be kept? Give its "
                "run.effect call rerun=True if it has state or its code may change (a simulator, "
                "a scorer), or rerun=False if it must not run twice (a clock, a search, anything "
                "paid). Or answer for all such effects with --effects rerun or --effects keep."
            )
        return self._options.effects == "rerun"

    def _take_kept(self, request: AnyRequest) -> Entry | None:
        """The journal's response, if it may be used."""
        if (entry := self._kept.get(request.id)) is None:
            return None
        if isinstance(request, EffectRequest) and self._reruns(request, is_recorded=True):
            return None
        del self._kept[request.id]
        if entry.step == "arrived":
            self._count_asked(request)
        else:
            self.meter.kept += 1
            self.meter.reused += request.logged_as == LlmCalled.tag
        return entry

    def _run_here(self, request: AnyRequest, *, is_counted: bool) -> AnyResponse:
        if isinstance(request, EffectRequest):
            return self._run_effect(request)
        assert isinstance(request, ModelRequest)
        model = self.router.model(request.role)
        if is_counted and self._options.max_calls is not None and isinstance(request, Request):
            self._started_dispatcher().count_inline(request, self.tick)
        return self._run_model(request, model)

    def _run_model(self, request: ModelRequest, model: Model) -> AnyResponse:
        try:
            returned = self._call_function(request, model)
            return functions.response_from(returned, request, model, self.secrets)
        except SimledgerError:
            raise
        except (TransientFailure, UnknownFailure) as failure:
            raise Stopped(failure.message) from None
        except (Exception, SystemExit) as error:
            raise Stopped(f"The model {model.name} raised an error") from error

    def _call_function(self, request: ModelRequest, model: Model) -> Any:
        if not isinstance(request, Request):
            if embed := model.function or LOCAL_EMBEDDERS.get(model.name):
                return embed(request.text)
            raise BadInput(f"The embedder is {model.name}. Pass it as embedder=, from Python.")
        request = functions.with_params(request, model)
        if model.function:
            return model.function(request)
        if model.name != RULES:
            raise BadInput(f"The model is {model.name}. Pass it as model=, from Python.")
        if self._rules is None:
            raise BadInput(
                "This scenario has no rule-based players. Name a model with --model, "
                "or give it some with @scenario(rules=...)."
            )
        with Streams(lambda: request.seed):  # so that the rules give the same reply again
            return self._rules(request)

    def _run_effect(self, effect: EffectRequest) -> AnyResponse:
        """Nothing else of the scenario runs meanwhile, so it may share state with the effect."""
        finished: SimpleQueue[Call] = SimpleQueue()
        call = Call(replace(effect, rerun=True), on_done=finished.put)
        self._started_dispatcher().submit(call)
        while call.response is None:
            if call.error:
                raise call.error
            self.tick()
            try:
                finished.get(timeout=TICK_S)
            except Empty:
                continue
        if (entry := self._kept.pop(effect.id, None)) and entry.step == "history":
            _compare(effect, entry.response(), call.response, " before the branch point")
        return call.response

    def _count_asked(self, request: AnyRequest) -> None:
        role = getattr(request, "role", None)
        if role is not None and self.router.model(role).is_plain_function:
            self.meter.ran_again += 1
        else:
            self.meter.bought += 1

    def _count(self, response: AnyResponse) -> None:
        if type(response) is Response:
            self.meter.calls += 1
            self.meter.tokens += (response.input_tokens or 0) + (response.output_tokens or 0)

    def _read_journal(self) -> None:
        latest: dict[RequestId, Entry] = {}
        for entry in self._journal.entries():
            latest[entry.id] = entry
            if entry.step in ("history", "inherited"):
                self.parent_order.append(entry.id)
            elif entry.step == "cut":
                self._cut.add(entry.id)
            if entry.receipt:
                self.meter.add_cost(entry.receipt.usd)
        for entry in latest.values():
            self.meter.lost += entry.step == "sent"
            # A rejection that is not in the log is asked again, as the server may be fixed.
            if entry.type and (entry.step == "history" or not entry.is_rejection):
                self._kept[entry.id] = entry


class DryGateway(Gateway):
    """Buys nothing. The rule-based players answer, or if they cannot it raises `OverBudget`."""

    def _dispatch(self, call: Call) -> None:
        call.is_dispatched = True
        call.error = OverBudget("Nothing can stand in for this request.")
        request = call.request
        if isinstance(request, Request) and self._rules:
            call.response = super()._run_model(request, Model(RULES))
        elif isinstance(request, EmbeddingRequest):
            call.response = super()._run_model(request, Model(LEXICAL))
        self.on_done(call)

    def _runs_at_its_turn(self, request: AnyRequest) -> bool:
        role = getattr(request, "role", None)
        may_cost = role is not None and self.router.model(role).is_plain_function
        return not may_cost and super()._runs_at_its_turn(request)


def _compare(request: AnyRequest, logged: AnyResponse, again: AnyResponse, where: str) -> None:
    def content(response: Any) -> bytes:
        if isinstance(response, Response):
            return encode([call.get("function") for call in response.tool_calls] or response.text)
        return encode(response.value if response.error is None else f"raised {response.error}")

    if content(logged) != content(again):
        source = f"The effect {request.name}" if isinstance(request, EffectRequest) else "`rules`"
        before, now = (content(each).decode()[:300] for each in (logged, again))
        raise Diverged(f"{source} gave {before}{where}, and now gives {now}.")
