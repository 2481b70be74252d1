"""Scores replies in a recorded run, and checks that a replay gives the same scores."""

import simledger
from simledger import Run, scenario
from simledger.tasks import RESTATE, Task, choose_scorer, score


def scores_of(tasks, replies, again=None, judge=None):
    """Each task's `Score`. Asked to restate, the model says `again`, or else repeats itself."""
    scores = []

    @scenario(roles=("solver", "judge"))
    async def quiz(run: Run):
        scores.clear()
        for n, task in enumerate(tasks):
            reply = await run.chat(str(n), role="solver", partial=True) if replies[n] else None
            scores.append(await score(run, task, reply, role="solver"))

    def model(request):
        if request.role == "judge":
            return judge
        if request.messages[-1]["content"] == RESTATE:
            return again(request) if callable(again) else again or request.messages[1]["content"]
        return replies[int(request.prompt)]

    run = simledger.record(quiz, model=model)
    first = list(scores)
    simledger.replay(run, scenario=quiz)
    assert scores == first
    return scores


def task_for(reference, scorer="auto", prompt="Q?"):
    return choose_scorer(Task("t", prompt, reference), scorer)
