"""Paired trials: an edit and the incumbent meet the same past rivals on the same draws."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from simledger import Record, Stream, portable
from simledger.scenarios.skills.events import Pair, SkillEdit
from simledger.scenarios.skills.players import Move, Player, Table
from simledger.scenarios.skills.state import Libraries, Library


class Trial(NamedTuple):
    snapshot: int
    seed: int
    episodes: list[tuple[list[float], float]]  # every seat's type, and the market's luck

    def __str__(self) -> str:
        return f"snapshot {self.snapshot}, seed {self.seed}"


class Score(NamedTuple):
    payoff: float
    calls: set[int]


async def evaluate(
    table: Table, agent: str, edits: Sequence[Record[SkillEdit]]
) -> list[list[Record[Pair]]]:
    """Each edit's pairs. All the edits meet one set of trials."""
    trials = _draw_trials(table, f"trials/{agent}")
    controls = trials if table.settings.paired else _draw_trials(table, f"controls/{agent}")
    edited = [table.player(agent, Library(edit.data.skills, edit.seq)) for edit in edits]
    baseline, *scores = await table.run.gather(
        _score(table, table.player(agent), controls),
        *(_score(table, player, trials) for player in edited),
    )

    def log(edit: Record[SkillEdit], n: int, score: Score) -> Record[Pair]:
        trial, control = trials[n], controls[n]
        pair = Pair(
            *(edit.data.edit, score.payoff, baseline[n].payoff, str(trial), str(control)),
            *(edit.data.generation, trial.snapshot, trial.seed, control.snapshot, control.seed),
        )
        return table.run.emit(pair, actor=agent, causes=[edit, *score.calls, *baseline[n].calls])

    return [
        [log(edit, n, score) for n, score in enumerate(each)]
        for edit, each in zip(edits, scores, strict=True)
    ]


def _draw_trials(table: Table, stream_name: str) -> list[Trial]:
    settings, stream = table.settings, table.run.random(stream_name)
    snapshots = range(len(table.run.view(Libraries).archive))[-settings.window :]
    trials = []
    for _ in range(settings.pairs):
        snapshot, seed = stream.choice(snapshots), stream.getrandbits(31)
        draws = Stream(seed)
        episodes = [
            ([table.draw_type(draws) for _ in range(settings.agents)], draws.random())
            for _ in range(settings.pair_episodes)
        ]
        trials.append(Trial(snapshot, seed, episodes))
    return trials


async def _score(table: Table, focal: Player, trials: Sequence[Trial]) -> list[Score]:
    archive, seat = table.run.view(Libraries).archive, table.agents.index(focal.agent)
    seatings = {
        snapshot: [
            focal if agent == focal.agent else Player.of(agent, library)
            for agent, library in archive[snapshot].items()
        ]
        for snapshot in sorted({trial.snapshot for trial in trials})
    }
    needed: defaultdict[Player, set[float]] = defaultdict(set)
    for trial in trials:
        by_seat = zip(*(types for types, _ in trial.episodes), strict=True)
        for player, types in zip(seatings[trial.snapshot], by_seat, strict=True):
            needed[player].update(types)
    answers = await table.run.gather(*(table.moves(*need) for need in needed.items()))
    moves_of = dict(zip(needed, answers, strict=True))

    def play(trial: Trial) -> Score:
        policies = [moves_of[player] for player in seatings[trial.snapshot]]
        payoffs, calls = [], set[int]()
        for types, luck in trial.episodes:
            moves: list[Move] = list(map(dict.__getitem__, policies, types))
            actions, _, seqs = zip(*moves, strict=True)
            payoffs.append(table.market.payoff(seat, types[seat], actions, luck))
            calls.update(seqs)
        return Score(portable.mean(payoffs), calls)

    return [play(trial) for trial in trials]
