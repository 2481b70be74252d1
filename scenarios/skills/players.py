"""Asking the actor model what a library does, once for each library, memory and type."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from simledger import Record, Run, Stream, UnusableReply
from simledger.scenarios.skills import prompts
from simledger.scenarios.skills.config import Settings
from simledger.scenarios.skills.editing import spelt_out
from simledger.scenarios.skills.events import NoteWritten
from simledger.scenarios.skills.markets import Market
from simledger.scenarios.skills.state import Libraries, Library


class Choice(BaseModel):
    amount: float


class Move(NamedTuple):
    action: float
    asked: float | None  # None if the agent abstained
    seq: int


class Player(NamedTuple):
    """All that the actor model is told about an agent, and the events that it comes from."""

    agent: str
    library: str
    memory: str
    causes: tuple[int, ...]

    @classmethod
    def of(
        cls, agent: str, library: Library, notes: Sequence[Record[NoteWritten]] = ()
    ) -> "Player":
        memory = prompts.memory_of([note.data.note for note in notes])
        causes = (library.seq, *(note.seq for note in notes))
        return cls(agent, spelt_out(library.skills), memory, causes)


class Table:
    """The market, and the moves that players make in it."""

    def __init__(self, run: Run, settings: Settings, market: Market) -> None:
        self.run, self.settings, self.market = run, settings, market
        self._types = market.midpoints(settings.type_bins)
        # `share=True` already asks once. This spares a million look-ups the building of a prompt.
        self._moves: dict[tuple[str, str], dict[float, Move]] = {}

    @property
    def agents(self) -> list[str]:
        return list(self.run.view(Libraries).incumbents)

    def player(self, agent: str, library: Library | None = None) -> Player:
        """An agent with its present memory, and its incumbent library unless given another."""
        state = self.run.view(Libraries)
        notes = state.notes[agent][-self.settings.notes :] if self.settings.notes else []
        return Player.of(agent, library or state.incumbents[agent], notes)

    def draw_type(self, stream: Stream) -> float:
        if self._types:
            return self._types[int(stream.random() * len(self._types))]
        return float(f"{stream.uniform(*self.market.type_range):.6g}")  # as the prompt shows it

    async def moves(self, player: Player, types: Iterable[float]) -> dict[float, Move]:
        """The player's moves by type, which cover at least `types`."""
        known = self._moves.setdefault((player.library, player.memory), {})
        missing = sorted(set(types) - known.keys())
        moves = await self.run.gather(*(self._ask(player, private) for private in missing))
        known.update(zip(missing, moves, strict=True))
        return known

    async def _ask(self, player: Player, private: float) -> Move:
        low, high = self.market.feasible(private)
        try:
            reply = await self.run.chat(
                prompts.to_act(self.market, player.library, player.memory, private),
                schema=Choice,
                actor=player.agent,
                role="actor",
                causes=player.causes,
                share=True,
                temperature=0,
                max_tokens=self.settings.max_tokens,
            )
        except UnusableReply as unusable:
            return Move(min(max(0.0, low), high), None, unusable.seq)  # the action nearest to none
        return Move(min(max(reply.value.amount, low), high), reply.value.amount, reply.seq)
