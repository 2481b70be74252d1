"""`Run`: everything that a scenario can do."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

import msgspec

from simledger.engine.calls import Calls, Effect
from simledger.engine.global_random import Streams, derive_seed
from simledger.engine.prompts import Prompt
from simledger.engine.random import Stream
from simledger.engine.replies import Chat, Embedding, Reply, Result
from simledger.engine.scheduler import Scheduler
from simledger.engine.views import Views
from simledger.events.core import RunStarted
from simledger.events.encoding import clean_text, plain
from simledger.events.event import Causes, Event, Record
from simledger.events.shared import DecisionMade, MoneyTransferred, payment
from simledger.events.writer import LogWriter
from simledger.projections.projection import Projection

if TYPE_CHECKING:
    from pydantic import BaseModel

T = TypeVar("T")
E = TypeVar("E", bound=Event)
P = TypeVar("P", bound=Projection)
Schema = TypeVar("Schema", bound="BaseModel")


class Verdict(msgspec.Struct, Generic[T], frozen=True):
    """The decision to obey. It is true or false as its `value` is."""

    seq: int
    value: T
    overridden: bool

    def __bool__(self) -> bool:
        return bool(self.value)


class Run:
    def __init__(
        self,
        started: RunStarted,
        writer: LogWriter,
        scheduler: Scheduler,
        calls: Calls,
        views: Views,
        global_streams: Streams,
    ) -> None:
        self.seed = started.seed
        self._flips = started.flips
        self._writer = writer
        self._scheduler = scheduler
        self._calls = calls
        self._views = views
        self._stream_seed = started.seed
        self._streams: dict[str, Stream] = {}
        for seq, seed in started.reseeds:
            writer.after(seq, partial(self._reseed, seed, global_streams))

    def _reseed(self, seed: int, global_streams: Streams) -> None:
        """In place, since the scenario may hold its streams."""
        self._stream_seed = seed
        for name, stream in self._streams.items():
            stream.seed(derive_seed(seed, name))
        global_streams.restart(seed)

    def emit(self, event: E, *, actor: str | None = None, causes: Causes = ()) -> Record[E]:
        """Log an event. `causes` lists every event that led to it."""
        return self._writer.emit(event, _name(actor), self._writer.seqs_of(causes))

    def view(self, projection: type[P]) -> P:
        """The live state of a projection. Read it; only events may change it."""
        return self._views.get(projection)

    def random(self, name: str) -> Stream:
        """A stream that continues from call to call, and derives from the seed and `name`."""
        if name not in self._streams:
            self._streams[name] = Stream(derive_seed(self._stream_seed, name))
        return self._streams[name]

    async def gather(self, *branches: Awaitable[T]) -> list[T]:
        """Run branches side by side. If some raise, all finish and the first error is raised."""
        return await self._scheduler.gather(*branches)

    def transfer(
        self, payer: str | None, payee: str, amount: int, *, reason: str = "", causes: Causes = ()
    ) -> Record[MoneyTransferred]:
        """Move whole units of money. Overdrafts, zero and paying oneself are allowed."""
        return self.emit(payment(payer, payee, amount, reason), actor=payer, causes=causes)

    def decide(
        self,
        kind: str,
        subject: str,
        verdict: T,
        *,
        otherwise: T | None = None,
        actor: str | None = None,
        causes: Causes = (),
    ) -> Verdict[T]:
        """Log a decision that a fork may reverse, and return the one to obey.

        Reversed, True and False swap. Any other verdict becomes `otherwise`.
        """
        computed = plain(verdict)
        reverse: Any = (not computed) if isinstance(computed, bool) else otherwise
        self._writer.declare(DecisionMade)  # first, so that the next seq is the decision's own
        overridden = self._writer.length in self._flips
        decision = DecisionMade(kind, subject, computed, reverse, overridden)
        seq = self.emit(decision, actor=actor, causes=causes).seq
        return Verdict(seq, reverse if overridden else verdict, overridden)

    @overload
    async def chat(
        self, prompt: Prompt, *, parse: Callable[[Any], T], **options: Any
    ) -> Reply[T]: ...
    @overload
    async def chat(
        self, prompt: Prompt, *, schema: type[Schema], **options: Any
    ) -> Reply[Schema]: ...
    @overload
    async def chat(self, prompt: Prompt, **options: Any) -> Reply[str]: ...
    async def chat(
        self,
        prompt: Prompt,
        *,
        actor: str | None = None,
        role: str = "default",
        schema: "type[BaseModel] | None" = None,
        parse: Callable[[Any], Any] | None = None,
        causes: Causes = (),
        attempts: int = 3,
        partial: bool = False,
        share: bool = False,
        **params: Any,
    ) -> Reply[Any]:
        """Ask the model of `role`. `params`, such as `temperature`, go to the model as they are.

        `schema` and then `parse` make the reply's `value`; `parse` raises ValueError to refuse one.
        An unusable reply is asked again, up to `attempts` in all, and then `UnusableReply` is
        raised. `partial` accepts a reply that was cut short. With `share`, equal requests get one
        reply, which suits greedy calls.
        """
        chat = Chat(prompt, role, schema, parse, params, attempts, partial, share)
        return await self._calls.chat(chat, _name(actor), self._writer.seqs_of(causes))

    async def embed(self, text: str, *, actor: str | None = None, causes: Causes = ()) -> Embedding:
        """The vector of a text. Each text is embedded and logged once a run."""
        return await self._calls.embed(clean_text(text), _name(actor), self._writer.seqs_of(causes))

    @overload
    async def effect(
        self, function: Callable[..., Awaitable[T]], *arguments: Any, **options: Any
    ) -> Result[T]: ...
    @overload
    async def effect(
        self, function: Callable[..., T], *arguments: Any, **options: Any
    ) -> Result[T]: ...
    async def effect(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        actor: str | None = None,
        causes: Causes = (),
        share: bool = False,
        rerun: bool | None = None,
        version: int | str | None = None,
    ) -> Result[Any]:
        """Call a tool or a slow evaluator and log its result, so that a replay need not call it.

        It runs on another thread, and may be async. Arguments and result must fit JSON; the result
        comes back as the function's return annotation says. If it raises, so does `EffectFailed`.

        `rerun=True` is for a function with state, or whose code may change: a resume or a fork runs
        it again. `rerun=False` is for a clock or anything paid: they keep its result for as long as
        its name, arguments and `version` are the same. With neither, they ask which is meant.
        """
        if not isinstance(rerun, bool | None) or not isinstance(version, int | str | None):
            raise TypeError("`rerun` takes True or False, and `version` a number or a string.")
        effect = Effect(function, arguments, share, rerun, version)
        return await self._calls.effect(effect, _name(actor), self._writer.seqs_of(causes))


def _name(actor: str | None) -> str | None:
    if actor is None or (type(actor) is str and actor.isascii()):
        return actor
    if not isinstance(actor, str):
        raise TypeError(f"`actor` takes a name as a string, not {actor!r}.")
    return str(plain(actor))
