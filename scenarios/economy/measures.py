"""A run's results. A mean leaves out unscored tasks, which are counted apart."""

from collections.abc import Sequence
from typing import Any

from simledger import Lineage, Record, Run, portable
from simledger.scenarios.economy.events import MILLIONTHS, TaskScored
from simledger.scenarios.economy.state import Episodes, Team, TeamFile
from simledger.tasks import Task, fingerprint

_OF_TRAINING = (
    *("untrained_score", "gain", "train_score"),
    *("agents", "births", "deaths", "generations", "top_bid"),
)


def of_training(run: Run) -> dict[str, Any]:
    episodes, lives = run.view(Episodes), run.view(Lineage).lives.values()
    living, tests = run.view(Team).living.values(), episodes.evaluations
    before, after = (tests[0].score, tests[-1].score) if tests else (None, None)
    return {
        "test_score": after,
        "untrained_score": before,
        "gain": None if before is None or after is None else after - before,
        "train_score": portable.mean_or_none(episodes.training_scores.values()),
        "unscored": _unscored(episodes),
        "agents": len(living),
        "births": sum(life.parent is not None for life in lives),
        "deaths": sum(life.died is not None for life in lives),
        "generations": max((life.generation for life in lives), default=0),
        "top_bid": max((agent.bid or 0 for agent in living), default=0) / MILLIONTHS,
        "curve": [{"after": test.after, "score": test.score} for test in tests],
    }


def of_single_agent(run: Run) -> dict[str, Any]:
    episodes = run.view(Episodes)
    score = episodes.evaluations[-1].score if episodes.evaluations else None
    return {"test_score": score, "unscored": _unscored(episodes)} | dict.fromkeys(_OF_TRAINING)


def of_frozen(
    scored: Sequence[Record[TaskScored]], tasks: Sequence[Task], team: TeamFile
) -> dict[str, Any]:
    """`score` covers every task, and `test_score` only those that the team was not trained on."""
    results, seen = [record.data for record in scored], set(team.trained_on.split())
    new = [
        result
        for result, task in zip(results, tasks, strict=True)
        if fingerprint(task.prompt) not in seen
    ]
    return {
        "score": portable.mean_or_none(result.score for result in results),
        "test_score": portable.mean_or_none(result.score for result in new),
        "seen_in_training": len(results) - len(new),
        "unscored": sum(result.score is None for result in results),
        "answers": [
            {"task": result.task, "answer": result.answer, "score": result.score}
            for result in results
        ],
    }


def _unscored(episodes: Episodes) -> int:
    ended = (transcript.scored for transcript in episodes.transcripts.values())
    return sum(scored.data.score is None for scored in ended if scored)
