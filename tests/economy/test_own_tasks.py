"""The economy on a user's file. Reading and scoring themselves are tested in tests/tasks."""

import json
from pathlib import Path

import pytest

import simledger
from simledger import Response
from simledger.scenarios.economy.config import Config
from simledger.scenarios.economy.events import TaskScored
from simledger.tasks import RESTATE


def alone(model, answer="5"):
    Path("tasks.csv").write_text(f"question,answer,split\nHow many?,{answer},test\n")
    config = {"tasks": "tasks.csv", "single_agent": True}
    run = simledger.record("economy", config=config, model=model)
    [scored] = run.events(TaskScored)
    return run, scored


def test_a_user_s_tasks_get_a_general_team():
    Path("quiz.csv").write_text("question,answer\nCapital of Peru?,Lima\nOf Chad?,N'Djamena\n")
    told_of_sums = "SELECT 1 FROM agent_born WHERE strategy LIKE '%add or subtract%'"
    run = simledger.record("economy", config={"tasks": "quiz.csv"})
    assert simledger.state(run, "team")["domain"] == "general"
    assert not run.sql(told_of_sums)
    run = simledger.record("economy", config={"tasks": "quiz.csv", "domain": "maths"})
    assert run.sql(told_of_sums)


def test_a_forced_scorer_holds_for_the_built_in_tasks_too():
    config = {"domain": "finance", "scorer": "judge", "episodes": 0, "test_size": 1}
    run = simledger.record("economy", config=config)
    assert [each.data.scorer for each in run.events(TaskScored)] == ["judge"]
    with pytest.raises(ValueError, match="is not a number"):
        Config(domain="research", scorer="numeric")


def test_a_row_s_own_meta_does_not_steer_its_scorer():
    row = {"question": "2 + 2?", "answer": 5, "meta": {"tolerance": "low", "items": None}}
    Path("tasks").write_text(json.dumps(row))
    for scorer in ("auto", "judge"):
        run = simledger.record("economy", config={"tasks": "tasks", "scorer": scorer})
        assert run.results["train_score"] == 0


@pytest.mark.parametrize(
    ("text", "more", "words"),
    [
        ("question,answer\nA?,1\n\nB?, \n", "", "tasks: row 4: the answer is empty"),
        ("question,answer,split\nA?,1,train\n a? ,1,test\n", "", "repeats the training task"),
        ("question,answer\nA?,1\n", "--set single_agent=true", "no task is held out"),
        ("question,x,y,answer\nA?,1,2,3\n", "--set ignore_columns=x", "--set ignore_columns=y"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(cli, text, more, words):
    Path("tasks.csv").write_text(text)
    said = cli(f"run economy --set tasks=tasks.csv {more}", expect=2).err
    assert words in " ".join(said.split())
    assert not Path("runs").exists()


def test_a_second_file_can_hold_the_tests():
    Path("a.csv").write_text("question,answer\n1 + 1?,2\n")
    Path("b.csv").write_text("question,answer\n2 + 2?,4\n3 + 3?,7\n")
    run = simledger.record("economy", config={"tasks": "a.csv", "test_tasks": "b.csv"})
    assert (run.results["train_score"], run.results["test_score"]) == (1, 0.5)


def test_agents_never_see_the_reference_even_when_asked_again():
    run, _ = alone(lambda request: "Final answer: 6 or 7", answer="4321")
    assert len(run.sql("FROM calls")) == 2
    assert not run.sql("SELECT 1 FROM calls WHERE prompt LIKE '%4321%'")


def test_the_agent_that_hedged_restates_in_a_recorded_call():
    run, scored = alone(lambda request: "5" if RESTATE in request.prompt else "5 or 6")
    assert (scored.data.score, scored.data.note) == (1, "restated")
    assert run[scored.causes[-1]].actor == "generalist-1"
    assert simledger.verify(simledger.replay(run))


def test_a_cut_answer_is_counted_apart_and_why_says_so(cli):
    run, scored = alone(lambda request: Response("The answer is 5", finish_reason="length"))
    assert (run.results["test_score"], run.results["unscored"]) == (None, 1)
    assert "cut off" in cli(f"why {run.name} {scored.seq}").out
