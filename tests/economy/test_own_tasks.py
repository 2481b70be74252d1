import json
from pathlib import Path

import pytest

import simledger
from simledger.scenarios.economy import equivalence
from simledger.scenarios.economy.config import Config
from simledger.scenarios.economy.events import EpisodeStarted, TaskScored


def read(text, **settings):
    Path("tasks").write_bytes(text.encode())
    config = Config(tasks="tasks", **settings)
    return [(task.prompt, task.reference) for task in config.make_domain().read(config.tasks.text)]


def scores_of(pairs, judge=None, **settings):
    """The score of each (reference, reply), from a run in which one agent gives that reply."""
    rows = [
        {"id": n, "question": f"Q{n}?", "answer": reference, "split": "test"}
        for n, (reference, _) in enumerate(pairs)
    ]
    Path("tasks").write_text("\n".join(map(json.dumps, rows)))

    def reply(request):
        if request.role == "judge":
            return judge
        return pairs[int(request.prompt.partition("Task:\nQ")[2].partition("?")[0])][1]

    config = {"tasks": "tasks", "single_agent": True, "test_size": len(pairs), **settings}
    run = simledger.record("economy", config=config, model=reply)
    scores = {int(each.data.task): each.data.score for each in run.events(TaskScored)}
    return [scores[n] for n in range(len(pairs))], run


@pytest.mark.parametrize(
    "text",
    [
        'question,answer\n"Bond, agent?",007\nHalf?,1/2\n',
        '\ufeffQuestion,Answer\r\n"Bond, agent?",007\r\n\r\nHalf?,1/2\r\n,\r\n',
        "sep=;\nPROMPT;Expected answer;\nBond, agent?;007;\nHalf?;1/2;\n",
        "My quiz\t\n\t\n answer \tproblem\n007\tBond, agent?\n1/2\tHalf?",
        'question, answer\r"Bond, agent?", 007\rHalf?, 1/2\r',
        '{"input": "Bond, agent?", "target": "007"}\n\n{"input": "Half?", "target": "1/2"}',
        '[\n {"Q": "Bond, agent?", "A": "007"},\n {"question": "Half?", "answer": "1/2"}]',
    ],
)
def test_files_as_people_save_them_read_alike(text):
    assert read(text) == [("Bond, agent?", "007"), ("Half?", "1/2")]


def test_json_numbers_stay_as_typed():
    assert read('{"question": "Price?", "answer": 1.50}') == [("Price?", "1.50")]


def test_a_worked_solution_s_reference_is_its_box():
    row = {"problem": "Half?", "solution": r"Take 1 of 2 parts: $\boxed{\frac{1}{2}}$."}
    assert read(json.dumps(row)) == [("Half?", r"\frac{1}{2}")]
    assert read(json.dumps(row), scorer="judge") == [("Half?", row["solution"])]


def test_a_forced_scorer_holds_for_the_built_in_tasks_too():
    config = {"domain": "finance", "scorer": "judge", "episodes": 0, "test_size": 1}
    run = simledger.record("economy", config=config)
    assert [each.data.scorer for each in run.events(TaskScored)] == ["judge"]
    with pytest.raises(ValueError, match="is not a number"):
        Config(domain="research", scorer="numeric")


def test_other_columns_can_be_named():
    text = "Frage,answer,Lösung\nWer?,no,ich\n"
    assert read(text, question_column="frage", answer_column="Lösung") == [("Wer?", "ich")]


def test_one_column_is_never_both_question_and_answer():
    assert read("target,output\nchat,cat\n", question_column="Target") == [("chat", "cat")]
    with pytest.raises(ValueError, match="are one column"):
        read("x,y\n1,2\n", question_column="x", answer_column="X")


def test_a_row_s_own_meta_does_not_steer_its_scorer():
    row = {"question": "2 + 2?", "answer": 5, "meta": {"tolerance": "low", "items": None}}
    Path("tasks").write_text(json.dumps(row))
    for scorer in ("auto", "judge"):
        run = simledger.record("economy", config={"tasks": "tasks", "scorer": scorer})
        assert run.results["train_score"] == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("question,result\nA?,1\n", "row 1: there is no answer column among 'question', 'result'"),
        ("x,y\nA?,1\n", "--set question_column=NAME"),
        ("question,answer\nA?,1\n\nB?, \n", "row 4: the answer is empty"),
        ("id,question,answer\n7,A?,1\n7,B?,2\n", "row 3: the id '7' is also in row 2"),
        ("question,answer\nA, or B?,1\n", "row 2 has 3 cells"),
        ('question,answer\n"A?,1\nB?,2\n', "row 2 cannot be read"),
        ("question,answer,Answer\nA?,1,2\n", "two columns are headed"),
        ("question;answer\nA?;3,5\n", "row 2: the answer '3,5' may have a decimal comma"),
        ("question,answer,split\nA?,1,train\n a? ,1,test\n", "'row 3' repeats the training task"),
        ("question;answer\nA?;0,125\n", "row 2: the answer '0,125' may have a decimal comma"),
        ("question;answer\nA?;12,50 €\n", "may have a decimal comma"),
        ("question;answer\nA?;1.200\n", "row 2: the answer '1.200' can be read in two ways"),
        ("question;answer\nA?;1,200\n", "row 2: the answer '1,200' can be read in two ways"),
        ("question,answer\nWhy?," + "it is so " * 6, "--set scorer=judge"),
        ("question,answer\nA?,#DIV/0!\n", "row 2: the answer is the error #DIV/0!"),
        ("question,A,B,C,correct\nWhich?,x,y,z,B\n", "look like choices"),
        ("question,answer,split\nA?,1,later\n", "Write train or test"),
        ('{"question": "A?", "answer": 1}\n{"question": "B?"}', "line 2: there is no answer"),
        ('{"question": "A?", "answer": 1}\n{"question": ', "line 2 is not JSON"),
        ('{"question": "A?", "answer": [1]}', "line 1: the answer is a JSON list"),
        ("question,answer\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_a_bad_file_is_named_by_row_before_anything_is_written(cli, text, words):
    Path("tasks.csv").write_text(text)
    assert words in " ".join(cli("run economy --set tasks=tasks.csv", expect=2).err.split())
    assert not Path("runs").exists()


@pytest.mark.parametrize("seed", range(3))
def test_a_repeated_question_is_never_on_both_sides(seed):
    rows = [f"{ask} is {n} + 1?,{n + 1}" for n in range(6) for ask in ("What", "WHAT")]
    Path("tasks.csv").write_text("\n".join(["question,answer", *rows]))
    run = simledger.record("economy", config={"tasks": "tasks.csv", "episodes": 8}, seed=seed)
    asked = {"train": set(), "test": set()}
    for started in run.events(EpisodeStarted):
        asked[started.data.phase].add(started.data.question.lower())
    assert asked["test"] and asked["train"] and not asked["test"] & asked["train"]


def test_a_second_file_can_hold_the_tests():
    Path("a.csv").write_text("question,answer\n1 + 1?,2\n")
    Path("b.csv").write_text("question,answer\n2 + 2?,4\n3 + 3?,7\n")
    run = simledger.record("economy", config={"tasks": "a.csv", "test_tasks": "b.csv"})
    assert (run.results["train_score"], run.results["test_score"]) == (1, 0.5)


def test_agents_never_see_the_reference():
    _, run = scores_of([("zebra", "Final answer: horse")])
    assert not run.sql("SELECT 1 FROM calls WHERE prompt LIKE '%zebra%'")


def check(cases, **settings):
    scores, run = scores_of([case[:2] for case in cases], **settings)
    assert [(*case[:2], score) for case, score in zip(cases, scores, strict=True)] == cases
    return run


def test_text_and_numbers_are_scored_by_what_the_reference_is():
    check(
        [
            ("007", "Final answer: 007", 1),
            ("007", "Final answer: 7", 0),
            ("Paris", "I think so.\n**Final answer:** paris.", 1),
            ("Paris", "Final answer: pairs", 0),
            ("Paris", "Final answer: not Paris", 0),
            ("1/2", "Final answer: 0.5", 1),
            ("1/3", "Final answer: 0.3333333", 1),
            ("1,200", "The answer is $1200.", 1),
            ("-5", "Final answer: 5", 0),
            ("73", "2*234 = 468. Final Answer: **73**", 1),
            ("468", "2*234 = 468. Final Answer: **73**", 0),
            ("12", "First 5, and 7 more make 12.", 1),
            ("2", "Final answer: 2 or 3", 0),
            ("2", "Final answer: 2^10", 0),
            ("12", "Final answer: x = 12 (with y = 3)", 1),
            ("10000001", "Final answer: 10000002", 0),
            ("3", "", 0),
        ]
    )


def test_an_answer_is_read_however_a_model_writes_it():
    right = [
        ("-5", r"-\$5"),
        ("-5", "–5"),
        ("-5", "- 5"),
        ("-0.5", r"\frac{-1}{2}"),
        ("1200", r"$\boxed{1,\!200}$"),
        ("1200", "1\u202f200"),
        ("12.50 €", "12.5"),
        ("42", "\n```text\n42\n```"),
        ("42", "**42**, as shown!"),
        ("Paris", r"\boxed{\text{Paris}}"),
        ("B", "$B$"),
    ]
    wrong = [
        *(("5", each) for each in (r"-\$5", "–5", r"\sqrt{5}", "sqrt(5)", "not 5", "x <= 5")),
        *(("5", each) for each in ("5 or maybe 6", "5% or 6%", "5²", "5:30", "5 1/2", "5**2")),
        ("23", "2**3"),
        ("51/2", r"5\frac{1}{2}"),
        ("*", "."),
    ]
    cases = [(*pair, 1) for pair in right] + [(*pair, 0) for pair in wrong]
    check([(reference, f"Final answer: {given}", score) for reference, given, score in cases])


def test_the_maths_scorer():
    check(
        [
            ("73", "2*234 = 468. Final Answer: **73**", 1),
            (r"\frac{1}{2^{99}}", r"So $\boxed{\frac{1}{2^{98}}}$.", 0),
            (r"\frac{1}{2^{99}}", "Final answer: 2^{-99}", 1),
            (r"2\sqrt{2}", r"Final answer: \sqrt{8} units", 1),
            ("2", r"Final answer: 2\sqrt{2} units", 0),
            ("(x+1)^2", "Final answer: $x^2 + 2x + 1$", 1),
            ("5", "\\boxed{5}\nSo the answer is correct.", 1),
            ("5", "Final answer: unknown", 0),
            (r"\text{Evelyn}", "Final answer: Evelyn", 1),
            (r"\text{east}", "Final answer: west", 0),
            ("2", "Final answer: 2 sqrt(5)", 0),
            (r"2\sqrt{5}", "Final answer: 2 sqrt(5)", 1),
            (r"\sqrt{5}", "Final answer: √5", 1),
            ("8", "Final answer: 2**3", 1),
            ("-5", "Final answer: –5", 1),
            ("18", "Final answer: `18`", 1),
            ("18", "Final answer: 18 (9 eggs at 2 each)", 1),
        ],
        scorer="maths",
    )


def test_a_check_that_times_out_is_unscored_and_replays(monkeypatch):
    monkeypatch.setattr(equivalence, "TIMEOUT_S", 1)
    cases = [("2", "Final answer: 9^{9^{9^9}}", None), ("2", "Final answer: 4/2", 1)]
    run = check(cases, scorer="maths")
    assert (run.results["test_score"], run.results["unscored"]) == (1, 1)
    simledger.replay(run)


@pytest.mark.parametrize(("verdict", "score"), [('{"met": true}', 1), ("Looks fine!", None)])
def test_a_judge_scores_and_an_unreadable_one_does_not(verdict, score):
    assert scores_of([("a cat", "a feline")], verdict, scorer="judge")[0] == [score]


def published(path):
    """Each row, with the reference that the maths domain reads from it."""
    tasks = Config().make_domain().read(path.read_text())
    assert {task.scorer for task in tasks} == {"maths"}
    rows = map(json.loads, path.read_text().splitlines())
    return [(task.reference, row) for task, row in zip(tasks, rows, strict=True)]


def test_every_published_math_solution_is_accepted(public_data):
    rows = published(public_data / "math500/test.jsonl")
    assert len(rows) == 500
    check([(reference, row["solution"], 1) for reference, row in rows], scorer="maths")


def test_the_scorer_agrees_with_every_published_gsm8k_label(public_data):
    references = [reference for reference, _ in published(public_data / "gsm8k/test.jsonl")]
    solved = published(public_data / "gsm8k/example_model_solutions.jsonl")
    assert [reference for reference, _ in solved] == references
    labelled = [
        (reference, each["solution"], int(each["is_correct"]))
        for reference, row in solved
        for each in row.values()
        if isinstance(each, dict)
    ]
    assert len(labelled) == 5276
    check(labelled, scorer="maths")
