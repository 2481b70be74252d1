"""Paired trials: an edit and the incumbent meet the same past rivals on the same draws."""

from collections.abc import Sequence

from simledger import Record
from simledger.scenarios.skills.environment import Environment, Score, Trial
from simledger.scenarios.skills.events import Pair, SkillEdit
from simledger.scenarios.skills.state import Libraries, Library


async def evaluate(
    environment: Environment, agent: str, edits: Sequence[Record[SkillEdit]]
) -> list[list[Record[Pair]]]:
    """Each edit's pairs. All the edits meet one set of trials."""
    trials = controls = _draw_trials(environment, f"trials/{agent}")
    if not environment.settings.paired:
        controls = _draw_trials(environment, f"controls/{agent}")
    edited = [environment.strategy(agent, Library(edit.data.skills, edit.seq)) for edit in edits]
    baseline, *scores = await environment.run.gather(
        environment.score(environment.strategy(agent), controls),
        *(environment.score(strategy, trials) for strategy in edited),
    )

    def log(edit: Record[SkillEdit], n: int, score: Score) -> Record[Pair]:
        trial, control = trials[n], controls[n]
        pair = Pair(
            *(edit.data.edit, score.payoff, baseline[n].payoff, str(trial), str(control)),
            *(edit.data.generation, trial.snapshot, trial.seed, control.snapshot, control.seed),
        )
        causes = [edit.seq, *score.causes, *baseline[n].causes]
        return environment.run.emit(pair, actor=agent, causes=causes)

    return [
        [log(edit, n, score) for n, score in enumerate(each)]
        for edit, each in zip(edits, scores, strict=True)
    ]


def _draw_trials(environment: Environment, stream_name: str) -> list[Trial]:
    stream, archive = environment.run.random(stream_name), environment.run.view(Libraries).archive
    snapshots = range(len(archive))[-environment.settings.window :]
    return [
        Trial(stream.choice(snapshots), stream.getrandbits(31)) for _ in range(environment.pairs)
    ]
