"""One pass of a program over a log: what comes in from it, what is logged, and what goes out to it.

The engine's queue decides whose turn it is. A reply is logged and then delivered, once the program
has finished with the last one.
"""

import math
import os
import re
import signal
import threading
import time
from collections import defaultdict, deque
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from msgspec.structs import replace

from simledger.engine.calls import Prompts, UnusableMonitor, call_event
from simledger.engine.diagnostics import Diagnostics
from simledger.engine.execute import halting, write_opening
from simledger.engine.gateway import EMBEDDINGS, Gateway
from simledger.engine.ordering import Matcher, ResponseQueue, Turn
from simledger.engine.requests import (
    DEFAULT_ROLE,
    Call,
    EmbeddingResponse,
    ProgramEmbedding,
    ProgramRequest,
    RequestId,
    Response,
)
from simledger.events.core import (
    PROGRAM_EMBEDDER,
    OutputWritten,
    RunFailed,
    RunFinished,
    RunStarted,
    TextEmbedded,
)
from simledger.events.encoding import encode, parsed
from simledger.events.errors import BadInput, Diverged, ProgramFailed, Stopped, command, option
from simledger.events.shapes import shape_of
from simledger.events.writer import LogWriter, Mismatch
from simledger.programs.child import Child, environment_for
from simledger.programs.command import Command, digest_of_file, written_at
from simledger.programs.endpoint import Asleep, Emitted, Incoming, Loopback, Notice, Reported
from simledger.programs.expected import Expected, KeysNamed

MAX_HOLD_S = 30.0  # with the program idle, before a replay gives up on the request that is due
_BLOCKED_S = 1.0  # with the program idle and none of it asleep, before it counts as blocked
_MAX_REPORTING_S = 2.0  # for which the events that follow one reply may hold up the next
_SDK_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
_KEY_NAME = re.compile(r"\w*(KEY|TOKEN|SECRET)\w*", re.IGNORECASE)
_NO_CALL = (
    "The program made no call through simledger. If it sets its own base URL or key, have it read "
    "OPENAI_BASE_URL and OPENAI_API_KEY (or ANTHROPIC_BASE_URL and ANTHROPIC_API_KEY), and give "
    "the real ones to simledger with " + option("base_url") + " and " + option("api_key_env") + "."
)
_ADVICE = (
    "Either the program has changed, or it depends on something that no call orders. Restore it, "
    "or keep the change and the paid replies with " + command("fork") + "."
)


class Session:
    def __init__(
        self, started: RunStarted, command: Command, writer: LogWriter, gateway: Gateway | None
    ) -> None:
        self._started, self._command = started, command
        self._writer, self._gateway = writer, gateway
        self._expected = Expected(writer.recorded())
        self._queue = ResponseQueue(writer, gateway, started)
        self._matcher = Matcher[Incoming](self._queue, is_whole=self._expected.is_whole)
        self._prompts = Prompts(writer, with_deltas=True)
        self._monitor = UnusableMonitor.of(gateway.router, writer) if gateway else None
        self._diagnostics = gateway.diagnostics if gateway else Diagnostics()
        self._inbox: SimpleQueue[Notice | int] = SimpleQueue()
        self._unanswered: list[Incoming] = []  # those that the program gave up on when recorded
        self._events: dict[int, Emitted] = {}  # by the id of each, in the order of arrival
        self._events_by_key: defaultdict[str, deque[int]] = defaultdict(deque)
        self._results: dict[str, Any] = {}
        self._seen = 0
        self._status: int | None = None
        self._last: tuple[Incoming, float] | None = None  # the latest reply, and when it went
        if gateway:
            gateway.on_tick = writer.flush

    def run(self) -> Exception | None:
        before = {path: written_at(path) for path in self._command.outputs}
        with halting(self._writer):
            write_opening(self._writer, self._started, ())
            key_variables = self._log_key_variables()
            self._endpoint = Loopback(self._deliver, self._diagnostics, self._started.format)
            try:
                self._child = self._launch(key_variables)
                try:
                    self._serve()
                except BaseException:
                    if isinstance(self._writer.halted_by, KeyboardInterrupt):
                        self._child.interrupt()
                    raise
                finally:
                    self._child.end()  # before the endpoint, or it would meet errors to swallow
            finally:
                self._endpoint.close()
            return self._finish(before)

    def _log_key_variables(self) -> set[str]:
        """Gives the variables that are to hold the run's token in place of a key."""
        log, given = self._expected.log, set[str]()
        if self._gateway:
            given = self._gateway.router.key_variables() & os.environ.keys() - set(_SDK_KEYS)
        named = next((record.data for record in log.events(KeysNamed)), None)
        if given and not named and self._writer.upcoming is None:
            named = KeysNamed(tuple(sorted(given)))
        if named:
            self._writer.declare_shape(named.tag, shape_of(KeysNamed))
            self._writer.write(named)
            # A stranger may have written the log, so it cannot name a variable such as PATH.
            given |= set(filter(_KEY_NAME.fullmatch, named.variables))
        return {*given, *_SDK_KEYS, *({"ANTHROPIC_AUTH_TOKEN"} & os.environ.keys())}

    def _launch(self, key_variables: set[str]) -> Child:
        arguments, seed = self._command.arguments, self._started.seed
        environment = environment_for(
            self._endpoint.port, self._endpoint.token, seed, key_variables
        )
        if self._queue.due or self._expected.events:
            environment["SIMLEDGER_REPORTS_SLEEP"] = "1"
        try:
            child = Child(arguments, self._command.folder, environment)
        except OSError as error:
            raise BadInput(f"{arguments[0]} cannot be run: {error.strerror}. Check it.") from None
        threading.Thread(target=lambda: self._deliver(child.wait()), daemon=True).start()
        return child

    def _deliver(self, notice: Notice | int) -> None:
        self._inbox.put(notice)
        self._queue.wake()

    def _serve(self) -> None:
        queue, expected = self._queue, self._expected
        while True:
            while not self._inbox.empty():
                self._accept(self._inbox.get())
            due = queue.due
            logged = due.seq if due else 0
            if expected.events and expected.events[0][0] < (logged or math.inf):
                self._log_expected_event(*expected.events[0])
                continue
            if not logged and self._gateway and not expected.is_whole:
                self._log_waiting_events()
                self._stop_if_killed(self._status)
            if call := self._next_call(due):
                self._answer(call, logged)
            elif due and due.is_fixed:
                self._wait_for(logged)
            elif self._status is None or queue.pending or not self._inbox.empty():
                self._wait()
            else:
                return

    def _accept(self, notice: Notice | int) -> None:
        if isinstance(notice, Asleep):
            self._child.note_sleep(notice.seconds, unless_idle_s=MAX_HOLD_S)
            return
        self._child.note_activity()
        if isinstance(notice, Incoming):
            self._seen += 1
            if turn := self._matcher.add(notice):
                self._enqueue(notice, turn)
            elif self._expected.is_whole and self._is_spare(notice.key):
                self._refuse_request(notice)
        elif isinstance(notice, Emitted):
            self._events[id(notice)] = notice
            (waiting := self._events_by_key[notice.key]).append(id(notice))
            if self._expected.is_whole and len(waiting) > self._expected.events_left[notice.key]:
                self._diverge(
                    *self._expected.event_difference(notice.tag, notice.actor, notice.data)
                )
        elif isinstance(notice, Reported):
            self._results |= notice.values
        else:
            self._endpoint.drain()
            self._status = notice

    def _enqueue(self, incoming: Incoming, turn: Turn) -> None:
        if not turn.response:
            if self._gateway is None:
                self._writer.halt(Mismatch(None, "asks for more than an unfinished log has"))
            self._gateway.secrets.note(incoming.credentials)
            self._writer.refuse_secrets(incoming.identity, "A request of the program")
        elif incoming.params.get("stream"):
            incoming.begin(turn.response().http)  # it may act on the first events before its turn
        if turn.seq and turn.abandoned:
            self._unanswered.append(incoming)
            if not ((due := self._queue.due) and 0 < due.seq <= turn.seq):  # its turn has passed
                return
        request = self._request(turn.id, incoming.api, incoming.messages, incoming.params)
        sent = {"content": incoming.content, "headers": incoming.headers, "stream": incoming}
        self._queue.add(Call(replace(request, task=incoming.task, **sent), waiter=incoming))

    def _request(self, id: RequestId, api: str, messages: Any, params: Any) -> ProgramRequest:
        kind = ProgramEmbedding if api == EMBEDDINGS.path else ProgramRequest
        asked, models = params.get("model"), self._started.models
        named = (role for role, name in models.items() if asked in (role, name))
        usual = PROGRAM_EMBEDDER if kind is ProgramEmbedding else DEFAULT_ROLE
        role = asked if asked in models else next(named, usual)
        return kind(*id, messages, role, None, params, self._started.seed, api=api)

    def _next_call(self, due: Turn | None) -> Call | None:
        has_ended = self._status is not None
        idle_s = math.inf if has_ended else self._child.idle_s() if due else 0.0
        is_blocked, is_overdue = idle_s > _BLOCKED_S, idle_s > MAX_HOLD_S / 2
        for incoming, turn in self._matcher.match(is_blocked=is_blocked, is_overdue=is_overdue):
            self._enqueue(incoming, turn)
        if due and due.abandoned and due.response and due.id not in self._queue.pending:
            # The program never waited for it, and may not even send it this time.
            request = self._request(due.id, due.response().http.api, *self._expected.request(due))
            self._queue.add(Call(request))
        may_ask = bool(due and due.is_fixed) or not (is_blocked or self._matcher.has_new_requests)
        return self._queue.next(math.inf if has_ended else self._seen, may_ask=may_ask)

    def _answer(self, call: Call, seq: int) -> None:
        """`seq` is the call's place if it is in the log already, and else 0."""
        incoming, request, response = call.waiter, call.request, call.response
        assert isinstance(request, ProgramRequest)
        assert isinstance(response, Response | EmbeddingResponse) and response.http
        http = response.http
        self._settle()
        if not seq:
            is_abandoned = self._status is not None or incoming.is_abandoned
            if is_abandoned:  # a killed program has not given up, and a resume must get this reply
                self._stop_if_killed(self._child.status_once_settled())
            http = replace(http, task=incoming.task, seen=self._seen, abandoned=is_abandoned)
        actor = incoming.actor if incoming else self._expected.log[seq].actor
        self._log_call(request, replace(response, http=http), actor)
        self._writer.flush()  # or a resume could take another order, and pay for other requests
        if not http.abandoned:
            incoming.finish(http)
            self._child.note_activity()
            self._last = incoming, time.monotonic()

    def _settle(self) -> None:
        """Wait until the program has done all that it can with its last reply."""
        if self._last and self._status is None:
            incoming, since = self._last
            incoming.is_written.wait(_BLOCKED_S)
            self._child.settle(since)
            deadline = time.monotonic() + _MAX_REPORTING_S
            while self._endpoint.has_woken_the_program() and time.monotonic() < deadline:
                self._child.settle(time.monotonic())
            self._last = None

    def _wait(self) -> None:
        self._unanswered = [each for each in self._unanswered if not each.is_abandoned]
        if self._unanswered and self._child.idle_s() > MAX_HOLD_S / 2:
            message = "Hanging up on a call that the program gave up on when it was recorded."
            self._diagnostics.warn("hang-up", message)
            self._unanswered.pop(0).hang_up()
            self._child.note_activity()
        if self._inbox.empty():
            self._queue.wait()

    def _wait_for(self, seq: int) -> None:
        """Wait for what must come next: the event at `seq`, or with 0 a call of a fork's parent."""
        has_ended = self._status is not None and self._inbox.empty()
        is_waiting = self._queue.pending or self._matcher.unmatched
        if not has_ended and not (is_waiting and self._child.idle_s() > MAX_HOLD_S):
            self._wait()
        elif not seq:
            raise Diverged(
                "The program no longer makes its parent's requests before the branch point."
            )
        elif has_ended:
            self._diverge(f"ends with status {self._status} before that", seq)
        else:
            for key in filter(self._is_spare, self._matcher.unmatched):
                self._refuse_request(self._matcher.unmatched[key][0])
            waits = f"waits {MAX_HOLD_S:.0f} s for other replies"
            self._diverge(f"does not make that request, and {waits}", seq)

    def _is_spare(self, key: str) -> bool:
        return len(self._matcher.unmatched[key]) > len(self._matcher.unclaimed[key])

    def _log_call(self, request: ProgramRequest, response: Any, actor: str | None) -> None:
        if isinstance(response, EmbeddingResponse):
            self._log_embeddings(request, response, actor)
            return
        if self._monitor:  # a program may want a cut reply, so only refusals count
            is_fault = response.outcome in ("refused", "rejected")
            self._monitor.note(request.role, response.outcome if is_fault else None, response.text)
        prompt = self._prompts.add(request.messages, actor)[1] if request.messages else None
        event = call_event(request, request.params, response, response.outcome, prompt, None)
        self._writer.write(event, actor, (prompt,) if prompt else ())

    def _log_embeddings(
        self, request: ProgramRequest, response: EmbeddingResponse, actor: str | None
    ) -> None:
        """One event for each text. The first holds the whole reply."""
        assert response.http
        vectors = EMBEDDINGS.vectors_in(parsed(response.http.body)) if response.packed else []
        for place, message in enumerate(request.messages or [{"content": ""}]):
            text = message["content"]
            text = text if isinstance(text, str) else encode(text).decode()
            packed = EmbeddingResponse.of("", vectors[place] if place < len(vectors) else []).packed
            event = TextEmbedded(
                f"{request.key}/{place}", request.sample, response.model, text, packed
            )
            if place == 0:
                event = replace(event, request=request.key, input_tokens=response.input_tokens)
            self._writer.write(replace(event, http=None if place else response.http), actor)

    def _log_expected_event(self, seq: int, key: str) -> None:
        if waiting := self._events_by_key.get(key):
            self._expected.take_event()
            self._log_event(self._events.pop(waiting.popleft()))
        else:
            self._wait_for(seq)

    def _log_waiting_events(self) -> None:
        for event in self._events.values():
            self._log_event(event)
        self._events.clear()
        self._events_by_key.clear()

    def _log_event(self, event: Emitted) -> None:
        try:
            self._writer.declare_shape(event.tag, event.shape)
        except TypeError as error:
            raise BadInput(str(error)) from None
        self._writer.append(event.tag, event.data, event.actor, ())

    def _stop_if_killed(self, status: int | None) -> None:
        if status and status < 0:
            name = next((each.name for each in signal.Signals if each == -status), "a signal")
            stop = Stopped(f"The program was ended by {name}.")
            stop.exit_code = 128 - status
            raise stop

    def _finish(self, before: dict[str, int | None]) -> Exception | None:
        status = self._status or 0
        self._stop_if_killed(status)
        self._log_waiting_events()
        if self._gateway and not self._seen:
            if not status:
                raise BadInput("Nothing was recorded. " + _NO_CALL)
            self._diagnostics.warn("no call", _NO_CALL)
        if status:
            self._writer.write(RunFailed(f"exit status {status}"))
            return ProgramFailed(status)
        self._log_outputs(before)
        self._writer.write(RunFinished(dict(sorted(self._results.items()))))
        return None

    def _log_outputs(self, before: dict[str, int | None]) -> None:
        """A log never names a file to read, so only the outputs that the user names are read."""
        logged = [record.data for record in self._expected.log.events(OutputWritten)]
        written: dict[str, OutputWritten] = {}
        for path, time_before in before.items():
            if written_at(path) in (None, time_before):
                failure = Diverged if self._expected.is_whole else Stopped
                raise failure(f"The program did not write {path}. Check " + option("output") + ".")
            written[Path(path).name] = OutputWritten(Path(path).name, digest_of_file(path))
        for output in logged if self._expected.is_whole else written.values():
            if output.name not in written:
                advice = "Add " + option("output", output.name) + ", with its folder."
                self._diagnostics.warn("output", "An output is not compared. " + advice)
            self._writer.write(written.get(output.name, output))

    def _refuse_request(self, incoming: Incoming) -> None:
        turns = (turn for each in self._matcher.unclaimed.values() for turn in each if turn.seq)
        asked = incoming.task, incoming.messages, incoming.params
        self._diverge(*self._expected.request_difference(turns, *asked))

    def _diverge(self, does: str, seq: int) -> None:
        line = next(self._expected.log.lines([seq]))
        self._writer.halt(Mismatch(line, does.removesuffix("."), advice=_ADVICE))
