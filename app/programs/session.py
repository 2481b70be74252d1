"""One pass of a program over a log.

Its requests go to the gateway as they come. Replies are logged and delivered one at a time, each
once the program has finished with the last. While recorded lines remain, the log gives the order.
"""

import os
import re
import signal
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from msgspec.structs import replace

from simledger.engine import global_random
from simledger.engine.calls import UnusableMonitor, call_event
from simledger.engine.execute import halting, write_opening
from simledger.engine.gateway import apis
from simledger.engine.gateway.failures import warn
from simledger.engine.gateway.gateway import TICK_S, Gateway
from simledger.engine.gateway.keys import is_placeholder
from simledger.engine.gateway.requests import (
    DEFAULT_ROLE,
    Call,
    EmbeddingResponse,
    RelayedEmbedding,
    RelayedRequest,
    Response,
)
from simledger.engine.gateway.transport import parsed
from simledger.engine.prompts import Prompts, digest_of
from simledger.events.core import (
    Exchange,
    OutputWritten,
    RunFailed,
    RunFinished,
    RunStarted,
    TextEmbedded,
)
from simledger.events.encoding import encode, encode_sorted
from simledger.events.errors import BadInput, Diverged, ProgramFailed, Stopped
from simledger.events.shapes import shape_of
from simledger.events.writer import LogWriter, Mismatch
from simledger.programs.child import TOKEN_VARIABLE, Child
from simledger.programs.command import Command, digest_of_file, written_at
from simledger.programs.endpoint import Emitted, Endpoint, Incoming, Results
from simledger.programs.expected import ExpectedSteps, KeysNamed, Step, key_of_event, likely_cause
from simledger.replay.differences import line_diff

MAX_HOLD_S = 30.0  # with the program idle, before a replay gives up on the request that is due
IDLE_TIMEOUT_S = 1.0  # with the program idle, before it relaxes the order of replies
_IDLE_CPU_SHARE = 0.02
_MAX_REPORTING_S = 2.0  # for which the events that follow one reply may hold up the next
_SDK_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
_KEY_NAME = re.compile(r"\w*(KEY|TOKEN|SECRET)\w*", re.IGNORECASE)
_NO_CALL = (
    "The program made no call through simledger. If it sets its own base URL or key, have it read "
    "OPENAI_BASE_URL and OPENAI_API_KEY (or ANTHROPIC_BASE_URL and ANTHROPIC_API_KEY), and give "
    "the real ones to simledger with --base-url and --api-key-env."
)
_ADVICE = (
    "Either the program has changed, or it depends on something that no call orders. Restore it, "
    "or keep the change and the paid replies with `simledger fork`."
)


@dataclass(eq=False)
class Pending:
    """A request of the program's, from its arrival until its reply is logged."""

    incoming: Incoming
    key: str
    step: Step | None = None  # the logged call that it is
    call: Call | None = None  # once it has gone to the gateway


class Session:
    def __init__(
        self, started: RunStarted, command: Command, writer: LogWriter, gateway: Gateway | None
    ) -> None:
        self._started, self._command = started, command
        self._writer, self._gateway = writer, gateway
        self._expected = ExpectedSteps(writer.recorded())
        self._prompts = Prompts(writer, with_deltas=True)
        self._monitor = UnusableMonitor.of(gateway.router, writer) if gateway else None
        self._inbox: SimpleQueue[Incoming | Emitted | Results | Call | int] = SimpleQueue()
        self._pending: dict[int, Pending] = {}  # by the id of each, in the order of arrival
        self._by_step: dict[Step, Pending] = {}
        self._by_call: dict[tuple[str, int], Pending] = {}
        self._unsent: deque[Pending] = deque()
        self._ready: deque[Pending] = deque()
        self._unanswered: list[Incoming] = []  # those that the program gave up on when recorded
        self._events: dict[int, Emitted] = {}  # by the id of each, in the order of arrival
        self._events_by_key: defaultdict[str, deque[int]] = defaultdict(deque)
        self._results: dict[str, Any] = {}
        self._seen = 0
        self._tasks_differ = False  # a task has made another's request, as a queue's workers do
        self._status: int | None = None
        self._last: tuple[Incoming, float] | None = None  # the latest reply, and when it went
        self._active_at, self._cpu = time.monotonic(), (0.0, 0.0)
        # What the journal holds: the replies of a fork's parent, and those that a stop left there.
        self._kept: defaultdict[str, list[Step]] = defaultdict(list)
        self._parent_order: deque[Step] = deque()
        self._next_sample: dict[str, int] = {}
        self._history: set[Step] = set()
        if gateway:
            gateway.on_done, gateway.on_tick = self._inbox.put, writer.flush
            self._read_journal(gateway)

    def run(self) -> Exception | None:
        before = {path: written_at(path) for path in self._command.outputs}
        with halting(self._writer):
            write_opening(self._writer, self._started, ())
            key_variables = self._log_key_variables()
            self._endpoint = Endpoint(self._inbox.put)
            try:
                self._child = self._launch(key_variables)
                try:
                    self._follow_the_log()
                    if self._gateway and self._writer.upcoming is None:
                        self._record_the_rest(self._gateway)
                    self._wait_for_the_end()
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
        if given and not (named or self._expected.steps or self._is_whole):
            named = KeysNamed(tuple(sorted(given)))
        if named:
            self._writer.declare_shape(named.tag, shape_of(KeysNamed))
            self._writer.write(named)
            # A stranger may have written the log, so it cannot name a variable such as PATH.
            given |= set(filter(_KEY_NAME.fullmatch, named.variables))
        return {*given, *_SDK_KEYS, *({"ANTHROPIC_AUTH_TOKEN"} & os.environ.keys())}

    def _launch(self, key_variables: set[str]) -> Child:
        arguments, environment = self._command.arguments, self._environment(key_variables)
        try:
            child = Child(arguments, self._command.folder, environment)
        except OSError as error:
            raise BadInput(f"{arguments[0]} cannot be run: {error.strerror}. Check it.") from None
        threading.Thread(target=lambda: self._inbox.put(child.wait()), daemon=True).start()
        return child

    def _environment(self, key_variables: set[str]) -> dict[str, str]:
        token, seed = self._endpoint.token, self._started.seed
        url = f"http://127.0.0.1:{self._endpoint.port}"
        environment = dict(os.environ)
        for key in (os.environ.get(name, "").strip() for name in key_variables):
            if not is_placeholder(key):  # another variable may hold a copy
                environment = {name: v.replace(key, token) for name, v in environment.items()}
        python_path = [str(Path(__file__).with_name("hook")), environment.get("PYTHONPATH")]
        for name in ("NO_PROXY", "no_proxy"):
            given = environment.get(name) or environment.get(name.swapcase())
            environment[name] = ",".join(filter(None, [given, "127.0.0.1"]))
        return environment | {
            **dict.fromkeys((*key_variables, TOKEN_VARIABLE), token),
            **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/v1"),
            **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL"), url),
            "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
            "PYTHONHASHSEED": str(global_random.derive_seed(seed, "(hash)") % 2**32),
            "SIMLEDGER_PORT": str(self._endpoint.port),
            "SIMLEDGER_SEED": str(seed),
            "SIMLEDGER_TASK": "main",
            "SIMLEDGER_RANDOM_FILE": global_random.__file__,
        }

    def _read_journal(self, gateway: Gateway) -> None:
        logged = {(step.key, step.sample) for step in self._expected.steps}
        for key, sample in logged:
            self._next_sample[key] = max(self._next_sample.get(key, 0), sample + 1)
        for entry in gateway.unlogged():
            if entry.id in logged or "/" in entry.request:  # the rest of a batch of embeddings
                continue
            http = getattr(entry.response(), "http", None) if entry.type else None
            step = Step(0, *entry.id, http.task if http else "", http.seen if http else 0)
            self._kept[step.key].append(step)
            self._next_sample[step.key] = max(self._next_sample.get(step.key, 0), step.sample + 1)
            if entry.step in ("history", "inherited") and not (http and http.abandoned):
                self._parent_order.append(step)
            if entry.step == "history" and not (http and http.abandoned):
                self._history.add(step)

    # While recorded lines remain

    def _follow_the_log(self) -> None:
        steps = self._expected.steps
        while steps:
            step = steps[0]
            if self._events_by_key.get(step.key):
                self._expected.unclaimed[step.key].remove(step)
                self._log_event(self._events.pop(self._events_by_key[step.key].popleft()))
            elif step.abandoned:  # the program never waited for it, and may not even send it
                self._log_recorded(step, self._by_step.get(step))
            elif (pending := self._request_for(step)) and (
                self._seen >= step.seen or self._is_stuck()
            ):
                self._log_recorded(step, pending)
            else:
                self._wait_for(step)
                continue
            steps.popleft()

    def _request_for(self, step: Step) -> Pending | None:
        """The waiting request for a logged call: the same task's, or failing that any equal one."""
        if step in self._by_step:
            return self._by_step[step]
        tasks = {other.task for other in self._expected.unclaimed[step.key]}
        # In an unfinished log, a task with no logged call may just not have had its reply yet.
        has_stand_ins = self._is_whole or self._tasks_differ
        is_overdue = self._is_overdue(step)
        for pending in self._pending.values():
            is_free = pending.key == step.key and pending.step is None
            if is_free and (is_overdue or (has_stand_ins and pending.incoming.task not in tasks)):
                return self._claim(pending, step)
        for later, pending in self._by_step.items() if is_overdue else ():
            if pending.key == step.key and not pending.incoming.has_begun:
                self._expected.unclaimed[step.key].append(later)
                del self._by_step[later]
                return self._claim(pending, step)
        return None

    def _claim(self, pending: Pending, step: Step) -> Pending:
        self._expected.unclaimed[step.key].remove(step)
        pending.step, self._by_step[step] = step, pending
        self._tasks_differ |= pending.incoming.task != step.task
        if pending.incoming.params.get("stream"):
            self._begin_stream(pending, self._expected.response(step).http)
        return pending

    def _begin_stream(self, pending: Pending, http: Exchange) -> None:
        """The program may act on a stream's first chunks before its turn comes."""
        if http.content_type == apis.EVENT_STREAM and not pending.incoming.has_begun:
            pending.incoming.send(apis.split_stream(http.api, http.body)[0])

    def _wait_for(self, step: Step) -> None:
        if self._status is not None and self._inbox.empty():
            self._diverge(f"ends with status {self._status} before that", step.seq)
        if self._pending and self._idle_s() > MAX_HOLD_S:
            waits = f"does not make that request, and waits {MAX_HOLD_S:.0f} s for other replies"
            for pending in self._unsent:
                if pending.step is None and not self._expected.unclaimed.get(pending.key):
                    self._refuse_request(pending.incoming)
            self._diverge(waits, step.seq)
        self._take()

    def _log_recorded(self, step: Step, pending: Pending | None) -> None:
        response = self._expected.response(step)
        if pending:
            parts = pending.incoming.messages, pending.incoming.params, pending.incoming.actor
        else:
            parts = *self._expected.request(step), self._expected.log[step.seq].actor
        request = self._request(step.key, step.sample, response.http.api, parts[0], parts[1])
        if self._gateway:
            self._gateway.check(request, response, step.seq)
        self._log_call(request, response, parts[2])
        if pending:
            del self._by_step[step]
            self._release(pending, response.http)

    # Past the last recorded line

    def _record_the_rest(self, gateway: Gateway) -> None:
        while self._status is None or self._pending or not self._inbox.empty():
            self._log_waiting_events()
            self._stop_if_killed(self._status)
            self._send(gateway)
            if (pending := self._next_ready()) is None:
                self._take()
                continue
            assert pending.call and isinstance(pending.call.request, RelayedRequest)
            response: Any = gateway.finish(pending.call)
            self._settle()
            is_abandoned = self._status is not None or pending.incoming.is_abandoned
            if is_abandoned:  # a killed program has not given up, and a resume must get this reply
                self._stop_if_killed(self._child.status_once_settled())
            http = replace(response.http, task=pending.incoming.task, seen=self._seen)
            response = replace(response, http=replace(http, abandoned=is_abandoned))
            self._log_call(pending.call.request, response, pending.incoming.actor)
            self._writer.flush()  # or a resume could take another order, and pay for other requests
            del self._by_call[pending.call.request.id]
            self._release(pending, response.http)

    def _send(self, gateway: Gateway) -> None:
        for _ in range(len(self._unsent)):
            pending = self._unsent.popleft()
            if pending.step:
                continue
            incoming, step = pending.incoming, self._take_kept(pending)
            if not step and self._history:  # nothing new is bought before the branch point
                self._unsent.append(pending)
                continue
            if step:
                sample = step.sample
            else:
                self._parent_order.clear()  # the fork has left its parent's path
                sample = self._next_sample.get(pending.key, 0)
                self._next_sample[pending.key] = sample + 1
            self._writer.refuse_secrets(incoming.content, "A request of the program")
            request = self._request(
                pending.key, sample, incoming.api, incoming.messages, incoming.params
            )
            sent = {"content": incoming.content, "headers": incoming.headers, "stream": incoming}
            pending.call = Call(replace(request, task=incoming.task, **sent))
            self._by_call[request.id] = pending
            gateway.start(pending.call)
            if not pending.call.is_dispatched:
                response: Any = pending.call.response
                self._begin_stream(pending, response.http)
                self._ready.append(pending)

    def _take_kept(self, pending: Pending) -> Step | None:
        """The journal's call for a request: the same task's, or failing that any equal one."""
        if not (kept := self._kept.get(pending.key)):
            return None
        step = next((each for each in kept if each.task == pending.incoming.task), kept[0])
        if step in self._history and step.task != pending.incoming.task:
            if not (self._tasks_differ or self._is_overdue(step)):
                return None
            self._tasks_differ = True
        kept.remove(step)
        return step

    def _next_ready(self) -> Pending | None:
        """A fork keeps to its parent's order for as long as the program allows it."""
        if not self._parent_order or any(p.call and p.call.error for p in self._ready):
            return self._ready.popleft() if self._ready else None
        step = self._parent_order[0]
        pending = self._by_call.get((step.key, step.sample))
        if pending and pending in self._ready and (self._seen >= step.seen or self._is_stuck()):
            self._ready.remove(pending)
            self._history.discard(self._parent_order.popleft())
            return pending
        if pending is None and (self._status is not None or (self._pending and self._is_stuck())):
            if not self._history:
                self._parent_order.clear()
            elif self._status is not None or self._idle_s() > (
                IDLE_TIMEOUT_S * 3 if self._has_new_requests() else MAX_HOLD_S
            ):
                raise Diverged(
                    "The program no longer makes its parent's requests before the branch point."
                )
        return None

    def _has_new_requests(self) -> bool:
        return any(not self._kept.get(pending.key) for pending in self._unsent)

    # In both stages

    def _take(self) -> None:
        """Wait a moment for the next request, event, reply or exit, and take all that have come."""
        if self._gateway:
            self._gateway.tick()
        self._unanswered = [each for each in self._unanswered if not each.is_abandoned]
        if self._unanswered and self._idle_s() > MAX_HOLD_S / 2:
            warn("Hanging up on a call that the program gave up on when it was recorded.")
            self._unanswered.pop(0).hang_up()
            self._active_at = time.monotonic()
        with suppress(Empty):
            self._accept(self._inbox.get(timeout=TICK_S))
            while True:
                self._accept(self._inbox.get_nowait())

    def _accept(self, item: Incoming | Emitted | Results | Call | int) -> None:
        self._active_at = time.monotonic()
        if isinstance(item, Incoming):
            self._arrive(item)
        elif isinstance(item, Call):
            self._ready.append(self._by_call[item.request.id])
        elif isinstance(item, Emitted):
            key = key_of_event(item.tag, item.actor, bytes(item.data))
            self._events[id(item)] = item
            self._events_by_key[key].append(id(item))
            if self._is_whole and len(self._events_by_key[key]) > len(
                self._expected.unclaimed[key]
            ):
                self._refuse_event(item)
        elif isinstance(item, Results):
            self._results |= item.values
        else:
            self._endpoint.drain()
            self._status = item

    @property
    def _is_whole(self) -> bool:
        """Whether the log has every call that the program will make."""
        return self._expected.log.ending is not None

    def _arrive(self, incoming: Incoming) -> None:
        key = digest_of(incoming.api.encode() + encode_sorted(incoming.body)).hex()
        pending, logged = Pending(incoming, key), self._expected.unclaimed.get(key) or []
        self._seen += 1
        self._pending[id(pending)] = pending
        if step := next((step for step in logged if step.task == incoming.task), None):
            self._claim(pending, step)
            if step.abandoned:
                self._unanswered.append(incoming)
            if step.abandoned and (
                not self._expected.steps or step.seq < self._expected.steps[0].seq
            ):
                del self._pending[id(pending)], self._by_step[step]  # it is in the log already
        elif not self._is_whole:
            self._unsent.append(pending)
        elif len(logged) < sum(p.key == key and p.step is None for p in self._pending.values()):
            self._refuse_request(incoming)

    def _request(
        self, key: str, sample: int, api: str, messages: Any, params: Any
    ) -> RelayedRequest:
        kind = RelayedEmbedding if api == apis.EMBEDDINGS else RelayedRequest
        asked, models = params.get("model"), self._started.models
        named = (role for role, name in models.items() if asked in (role, name))
        usual = api if api == apis.EMBEDDINGS else DEFAULT_ROLE
        role = asked if asked in models else next(named, usual)
        return kind(key, sample, messages, role, None, params, self._started.seed, api=api)

    def _log_call(self, request: RelayedRequest, response: Any, actor: str | None) -> None:
        if isinstance(response, EmbeddingResponse):
            self._log_embeddings(request, response, actor)
            return
        assert isinstance(response, Response)
        if self._monitor:  # a program may want a cut reply, so only refusals count
            is_fault = response.outcome in ("refused", "rejected")
            self._monitor.note(request.role, response.outcome if is_fault else None, response.text)
        prompt = self._prompts.add(request.messages, actor)[1] if request.messages else None
        event = call_event(request, response, response.outcome, prompt, None)
        self._writer.write(event, actor, (prompt,) if prompt else ())

    def _log_embeddings(
        self, request: RelayedRequest, response: EmbeddingResponse, actor: str | None
    ) -> None:
        """One event for each text. The first holds the whole reply."""
        assert response.http
        vectors = apis.vectors_in(parsed(response.http.body)) if response.packed else []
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

    def _settle(self) -> None:
        if self._last and self._status is None:
            incoming, since = self._last
            incoming.is_written.wait(IDLE_TIMEOUT_S)
            self._child.settle(since)
            deadline = time.monotonic() + _MAX_REPORTING_S
            while self._endpoint.has_woken_the_program() and time.monotonic() < deadline:
                self._child.settle(time.monotonic())
            self._last = None

    def _release(self, pending: Pending, http: Exchange) -> None:
        del self._pending[id(pending)]
        if http.abandoned:
            self._unanswered.append(pending.incoming)
        else:
            self._settle()
            pending.incoming.finish(http)
            self._active_at = time.monotonic()
            self._last = pending.incoming, self._active_at

    def _idle_s(self) -> float:
        """How long the program has neither computed nor sent anything."""
        now, (checked_at, before_s) = time.monotonic(), self._cpu
        if now - max(checked_at, self._active_at) > IDLE_TIMEOUT_S / 4:
            self._cpu = now, (cpu_s := self._child.cpu_s())
            if cpu_s - before_s > _IDLE_CPU_SHARE * (now - checked_at) + 0.01:
                self._active_at = now
        return now - self._active_at

    def _is_stuck(self) -> bool:
        return self._status is not None or self._idle_s() > IDLE_TIMEOUT_S

    def _is_overdue(self, step: Step) -> bool:
        """Whether to stop waiting for a call's own task, and give its reply to an equal request.

        That task may only be asleep, so the wait is long unless it seems to have other work.
        """
        if not self._is_stuck():
            return False
        has_other_work = any(each.incoming.task == step.task for each in self._pending.values())
        is_gone = self._status is not None or self._idle_s() > MAX_HOLD_S / 2
        return self._tasks_differ or has_other_work or is_gone

    def _wait_for_the_end(self) -> None:
        while self._status is None or not self._inbox.empty():
            if self._unsent and not self._gateway and any(p.step is None for p in self._unsent):
                self._writer.halt(Mismatch(None, "asks for more than an unfinished log has"))
            self._take()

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
                raise BadInput(f"Nothing was recorded. {_NO_CALL}")
            warn(_NO_CALL)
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
                failure = Diverged if self._is_whole else Stopped
                raise failure(f"The program did not write {path}. Check --output.")
            written[Path(path).name] = OutputWritten(Path(path).name, digest_of_file(path))
        for output in logged if self._is_whole else written.values():
            if output.name not in written:
                warn(f"An output is not compared. Add --output {output.name}, with its folder.")
            self._writer.write(written.get(output.name, output))

    def _refuse_request(self, incoming: Incoming) -> None:
        seq, difference = self._expected.difference(
            incoming.task, incoming.messages, incoming.params
        )
        self._diverge(f"makes a request that is not in the log. {difference}", seq)

    def _refuse_event(self, event: Emitted) -> None:
        due = (s for s in self._expected.steps if s.key.startswith(f"{event.tag} "))
        step = next(due, None)
        made = encode({"hash": "", "actor": event.actor, "data": event.data})
        difference = ""
        if step:
            logged = self._expected.log[step.seq]
            diff = line_diff(encode({"hash": "", "actor": logged.actor, "data": logged.data}), made)
            difference = f" The log has -, and it now emits +:\n{diff}{likely_cause(diff)}"
        seq = step.seq if step else len(self._expected.log) - 1
        self._diverge(f"emits a {event.tag} that is not in the log.{difference}", seq)

    def _diverge(self, does: str, seq: int) -> None:
        line = next(self._expected.log.lines([seq]))
        self._writer.halt(Mismatch(line, does.removesuffix("."), advice=_ADVICE))
