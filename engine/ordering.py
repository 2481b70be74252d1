"""The one place that decides which response a scenario gets next.

By default it is that of the oldest request, so latency cannot change a log. In arrival order it is
the first to come. While recorded lines remain, it is whichever the log has next.
"""

import time
from collections import OrderedDict, deque
from typing import Any

import msgspec

from simledger.engine.gateway.gateway import Gateway
from simledger.engine.gateway.requests import RESPONSE_TYPES, AnyRequest, Call, RequestId
from simledger.engine.scheduler import Promise
from simledger.events.core import Answer, RunStarted
from simledger.events.log import decoder_of
from simledger.events.writer import Halted, LogWriter, Mismatch


class ResponseQueue:
    def __init__(self, writer: LogWriter, gateway: Gateway | None, started: RunStarted) -> None:
        """With no gateway, as in a replay, every response must be in the log."""
        self.blocked_s = 0.0  # spent waiting for calls
        self.latency_s = 0.0  # of all those calls together
        self._writer, self._gateway = writer, gateway
        self._by_arrival = started.order == "arrival"
        self._history_until = started.reseeds[-1][0] if started.reseeds else 0
        self._pending: OrderedDict[RequestId, tuple[Call, Promise[Any]]] = OrderedDict()
        self._unsent: dict[RequestId, Call] = {}
        self._ready: deque[Call] = deque()
        self._parent_order = deque(gateway.parent_order if gateway and self._by_arrival else ())
        self._follows_parent = bool(self._parent_order)

    def add(self, request: AnyRequest, promise: Promise[Any]) -> None:
        call, id = Call(request), request.id
        self._pending[id], self._unsent[id] = (call, promise), call

    def next(self) -> Promise[Any] | None:
        if self._writer.halted_by:
            raise Halted
        if not self._pending:
            return None
        if self._writer.upcoming is not None or self._gateway is None:
            return self._recorded(self._writer.upcoming)
        gateway = self._gateway
        if self._unsent:
            self._send(gateway)
        began = time.monotonic()
        if self._by_arrival:
            call, promise = self._pending.pop(self._next_arrival(gateway))
        else:
            call, promise = self._pending.popitem(last=False)[1]
        promise.value = gateway.finish(call)
        if call.latency_s:
            promise.earliest_s += call.latency_s
            self.latency_s += call.latency_s
            self.blocked_s += time.monotonic() - began
        return promise

    def _send(self, gateway: Gateway) -> None:
        if self._by_arrival:  # or a resume could take another order, and pay for other requests
            self._writer.flush()
        for call in self._unsent.values():
            gateway.start(call)
            if self._by_arrival and not call.is_dispatched:
                self._ready.append(call)
        self._unsent.clear()

    def _next_arrival(self, gateway: Gateway) -> RequestId:
        if self._follows_parent:  # until the parent's next request is one that was not made
            if self._parent_order and (id := self._parent_order.popleft()) in self._pending:
                return id
            self._leave_parent_order()
        while True:
            while gateway.has_arrivals() or not self._ready:
                self._ready.append(gateway.next_arrival())
            if (id := self._ready.popleft().request.id) in self._pending:
                return id

    def _leave_parent_order(self) -> None:
        """Queue the calls that arrived while the fork waited for those of its parent."""
        self._follows_parent = False
        self._parent_order.clear()
        calls = (call for call, _ in self._pending.values())
        self._ready.extend(call for call in calls if call.response or call.error)

    def _recorded(self, line: bytes | None) -> Promise[Any]:
        """A response is logged as soon as it is handed over, so it can only be the next line."""
        id = next(iter(self._pending))
        if self._by_arrival and (named := _decoded(line, Answer)):
            logged = (named.data.request, named.data.sample)
            id = logged if logged in self._pending else id
            if self._parent_order and self._parent_order.popleft() != id:
                self._parent_order.clear()
        call, promise = self._pending.pop(id)
        del self._unsent[id]
        tag = call.request.logged_as
        record = _decoded(line, RESPONSE_TYPES[tag])
        if record is None or record.type != tag:
            raise Mismatch(line, f"waits for a {tag}")
        # If it answers another request, the event that is logged next will show the difference.
        if self._gateway and b'"request":"%b"' % id[0].encode() in (line or b""):
            is_history = record.seq <= self._history_until
            self._gateway.check(call.request, record.data, record.seq, is_history=is_history)
        promise.value = record.data
        return promise


def _decoded(line: bytes | None, kind: type) -> Any:
    try:
        return decoder_of(kind).decode(line or b"")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
