"""The method. A generation is: play, remember, propose, evaluate, gate and commit."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from simledger import Candidate, Gate, Record, Reply, Run, UnusableReply
from simledger.scenarios.skills import measures, prompts
from simledger.scenarios.skills.config import Settings
from simledger.scenarios.skills.editing import BrokenEdit, applied, proposal_schema, spelt_out
from simledger.scenarios.skills.evaluation import evaluate
from simledger.scenarios.skills.events import (
    MILLIONTHS,
    Bid,
    EpisodePlayed,
    Founded,
    NoteWritten,
    PopulationArchived,
    Skill,
    SkillEdit,
    StepSkipped,
)
from simledger.scenarios.skills.markets import Market
from simledger.scenarios.skills.players import Table
from simledger.scenarios.skills.state import Libraries

NAMES = "ada bo cy di ed flo gus hal ivy jo kit lu max ned oz pat quin ray sam tia"
MAX_NOTE_LENGTH = 300


class Note(BaseModel):
    note: str = Field(json_schema_extra={"maxLength": MAX_NOTE_LENGTH})


class Episode(NamedTuple):
    bids: list[Record[Bid]]
    played: Record[EpisodePlayed]


async def evolve(run: Run, settings: Settings, market: Market) -> dict[str, Any]:
    table, gate = Table(run, settings, market), _gate(settings, market)
    legal = Skill("always", f"Keep your {market.action_name} within the limits of the rules.")
    for agent in NAMES.split()[: settings.agents]:
        run.emit(
            Founded(agent, skills=(legal, Skill("always", market.first_strategy))), actor=agent
        )
    await _archive(table, 0)
    for number in range(1, settings.generations + 1):
        generation = Generation(table, number)
        episodes = await run.gather(*(generation.play() for _ in range(settings.episodes)))
        rivals = await run.gather(*(generation.improve(agent, episodes) for agent in table.agents))
        for agent, candidates in zip(table.agents, rivals, strict=True):  # only now: all at once
            gate.decide(run, candidates, actor=agent)
        await _archive(table, number)
    return measures.results(table)


def _gate(settings: Settings, market: Market) -> Gate:
    if settings.method == "reflexion":
        return Gate("none")
    margin = market.margin if settings.margin is None else settings.margin
    return Gate(settings.gate, margin, settings.alpha, settings.novelty_weight)


async def _archive(table: Table, generation: int) -> None:
    libraries = table.run.view(Libraries).incumbents.values()
    table.run.emit(PopulationArchived(generation), causes=libraries)
    await table.run.gather(*(measures.measure(table, agent, generation) for agent in table.agents))


class Generation:
    def __init__(self, table: Table, number: int) -> None:
        self.table, self.number = table, number
        self.run, self.settings, self.market = table.run, table.settings, table.market

    async def play(self) -> Episode:
        stream, agents = self.run.random("play"), self.table.agents
        types, luck = [self.table.draw_type(stream) for _ in agents], stream.random()
        bids = await self.run.gather(*map(self._bid, agents, types))
        actions = [bid.data.action for bid in bids]
        for payer, payee, amount in self.market.payments(agents, types, actions, luck):
            self.run.transfer(payer, payee, round(amount * MILLIONTHS), reason="price", causes=bids)
        payoffs = (self.market.payoff(n, private, actions, luck) for n, private in enumerate(types))
        return Episode(bids, self.run.emit(EpisodePlayed(self.number, tuple(payoffs)), causes=bids))

    async def improve(self, agent: str, episodes: Sequence[Episode]) -> list[Candidate]:
        if self.settings.notes:
            await self._remember(agent, episodes)
        edits = await self._propose(agent)
        sound = [edit for edit in edits if edit.data.problem is None]
        if self.settings.method == "reflexion" or not sound:
            return [Candidate(edit) for edit in edits]
        others = [self.table.player(other) for other in self.table.agents if other != agent]
        pairs = await evaluate(self.table, agent, sound)
        own = await self.run.gather(
            *(self.run.embed(edit.data.after, actor=agent, causes=[edit]) for edit in sound)
        )
        theirs = await self.run.gather(
            *(
                self.run.embed(other.library, actor=other.agent, causes=other.causes[:1])
                for other in others
            )
        )
        tried = {
            e.seq: Candidate(e, p, v, theirs) for e, p, v in zip(sound, pairs, own, strict=True)
        }
        return [tried.get(edit.seq, Candidate(edit)) for edit in edits]

    async def _bid(self, agent: str, private: float) -> Record[Bid]:
        player = self.table.player(agent)
        action, asked, call = (await self.table.moves(player, [private]))[private]
        bid = Bid(round(action * MILLIONTHS), self.number, private, asked, action, asked is None)
        return self.run.emit(bid, actor=agent, causes=[call, *player.causes])

    async def _remember(self, agent: str, episodes: Sequence[Episode]) -> None:
        seat, market, lines = self.table.agents.index(agent), self.market, []
        for bids, played in episodes:
            own, news = bids[seat].data, market.announcement([bid.data.action for bid in bids])
            lines.append(
                f"{market.type_name} {own.private:.3f}, {market.action_name} {own.action:.3f}, "
                f"payoff {played.data.payoffs[seat]:.3f}" + (f"; {news}" if news else "")
            )
        causes = [episode.played.seq for episode in episodes]
        if reply := await self._ask(
            agent, "memory", prompts.to_remember(market, lines), Note, causes
        ):
            note = " ".join(reply.value.note.split())[:MAX_NOTE_LENGTH]
            self.run.emit(NoteWritten(self.number, note), actor=agent, causes=[reply])

    async def _propose(self, agent: str) -> list[Record[SkillEdit]]:
        settings, (_, library, memory, causes) = self.settings, self.table.player(agent)
        count, reflection = settings.candidates, None
        if settings.method == "reflexion":
            count, prompt = 1, prompts.to_reflect(self.market, library, memory)
            if thought := await self._ask(agent, "editor", prompt, Note, causes):
                reflection, causes = thought.value.note, (*causes, thought.seq)
        prompt = prompts.to_edit(self.market, settings, library, memory, count, reflection)
        bounds = (settings.max_operations, settings.max_skills, settings.max_length)
        reply = await self._ask(agent, "editor", prompt, proposal_schema(count, *bounds), causes)
        if reply is None:
            return []
        incumbent, edits = self.run.view(Libraries).incumbents[agent], []
        for n, edit in enumerate(reply.value.candidates, 1):
            try:
                if n > count:
                    raise BrokenEdit(f"only {count} edits were asked for")
                skills, problem = applied(edit, incumbent.skills, settings), None
            except BrokenEdit as broken:
                skills, problem = incumbent.skills, str(broken)
            name, after = f"{agent}-{self.number}-{n}", spelt_out(skills)
            proposed = SkillEdit(name, library, after, problem, self.number, skills)
            edits.append(self.run.emit(proposed, actor=agent, causes=[reply, incumbent]))
        return edits

    async def _ask(
        self, agent: str, role: str, prompt: prompts.Messages, schema: Any, causes: Sequence[int]
    ) -> Reply[Any] | None:
        try:
            return await self.run.chat(
                prompt,
                schema=schema,
                actor=agent,
                role=role,
                causes=causes,
                max_tokens=self.settings.max_tokens,
            )
        except UnusableReply as unusable:
            self.run.emit(StepSkipped(self.number, role), actor=agent, causes=[unusable])
            return None
