import json
import subprocess
import sys

import pytest

import simledger
from simledger import Response, Run, scenario
from simledger.tasks import RESTATE, Task, choose_scorer, equivalence, read_tasks, score

GSM_18, GSM_3, GSM_5 = (f"Some working.\n#### {n}" for n in (18, 3, 5))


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
            return again or request.messages[1]["content"]
        return replies[int(request.prompt)]

    run = simledger.record(quiz, model=model)
    first = list(scores)
    simledger.replay(run, scenario=quiz)
    assert scores == first
    return scores


def task_for(reference, scorer="auto", prompt="Q?"):
    return choose_scorer(Task("t", prompt, reference), scorer)


def check(cases, scorer="auto"):
    scores = scores_of([task_for(case[0], scorer) for case in cases], [case[1] for case in cases])
    pairs = zip(cases, scores, strict=True)
    assert [(*case, got.note) for case, got in pairs if got.value != case[2]] == []


def check_final(value, pairs, scorer="auto"):
    check([(reference, f"Final answer: {given}", value) for reference, given in pairs], scorer)


def test_the_answer_is_found_wherever_a_model_marks_it():
    check(
        [
            ("Paris", "I think so.\n**Final answer:** paris.", 1),
            ("1,200", "The answer is $1200.", 1),
            ("73", "2*234 = 468. Final Answer: **73**", 1),
            ("468", "2*234 = 468. Final Answer: **73**", 0),
            ("C", "Answer: Answer: C", 1),
            ("(B)", "(A) is too small. So the answer is (B).", 1),
            ("B", "Final answer: B\nA: too small", 1),
            ("B", "The answer is B.\nA: too small", 1),
            ("42", "**Final Answer:**\nThe total is:\n**42**", 1),
            ("42", "Final answer:\n```text\n42\n```", 1),
            ("42", "It comes to 42 in all.", 1),
            ("42", "6 * 7 = 42", 1),
            ("5", "\\boxed{5}\nSo the answer is correct.", 1),
            ("3", "", 0),
        ]
    )


def test_a_choice_is_read_by_its_letter():
    right = ("(B)", "B)", "B. Paris", r"\(B\)", "$B$", "**B**", "b", "Option B", "(B) a cat", "[B]")
    check_final(1, [(reference, given) for reference in ("B", "(B)") for given in right])
    check_final(0, [("B", each) for each in ("C", "B or C", "(B) or (C)", "B, C", "not B", "Bob")])
    check_final(0, [("A", "A cat"), ("x", "x - 1"), ("x", "x (y + 1)")])


def test_a_choice_is_read_by_its_text_too():
    row = {"question": "Prime?", "choices": ["4", "7", "9"], "answer": "B"}
    replies = ["7", "Final answer: B. 7", "Final answer: 9", "Final answer: B. 9"]
    scores = scores_of(read_tasks(json.dumps(row)) * 4, replies)
    assert [each.value for each in scores] == [1, 1, 0, 0]


@pytest.mark.parametrize("scorer", ["auto", "maths"])
def test_a_number_is_read_however_it_is_written(scorer):
    with_units = ("18 in total", "18 a day", "€18", "18 km/h", "18!", "18km", "18 m^2", "`18`")
    right = [
        *((reference, each) for reference in ("18", GSM_18) for each in with_units),
        *(("-5", each) for each in (r"-\$5", "$-5", "–5", "- 5", "negative 5", "minus 5")),
        *(("1.5", each) for each in ("1 1/2", "1½", r"1\frac{1}{2}", "3/2")),
        *(("1200", each) for each in (r"$\boxed{1,\!200}$", "1\u202f200", "1.2 thousand")),
        ("2500000", "2.5 million"),
        ("2.5 million", "2,500,000"),
        ("0.333333333333333", "1/3"),
        ("0.30000000000000004", "0.3"),
        ("1/3", "0.3333333"),
        ("-0.5", r"\frac{-1}{2}"),
        ("12.50 €", "12.5"),
        ("42", "**42**, as shown!"),
        ("18", "18 (9 eggs at 2 each)"),
        ("12", "x = 12 (with y = 3)"),
    ]
    check_final(1, right, scorer)
    wrong = [
        *(("5", each) for each in (r"-\$5", "–5", "negative 5", "not 5", "5 1/2", "5 million")),
        *(("5", each) for each in (r"\sqrt{5}", "sqrt(5)", "5**2", "more than 5", "5 and a half")),
        *(("5", each) for each in ("5 or maybe 6", "5% or 6%", "5 (or 6)", "5 or more")),
        *(("5", each) for each in ("5 apples or 6 apples", "5; 6; 7", "x = 6 or x = 5")),
        (GSM_3, "3 million"),
        (GSM_3, "She has 12 apples after 3 days."),
        ("23", "2**3"),
        ("2", "2^10"),
        ("51/2", r"5\frac{1}{2}"),
        ("0.33", "1/3"),
        ("10000001", "10000002"),
    ]
    check_final(0, wrong, scorer)


def test_what_only_looks_like_the_number_is_wrong():
    check_final(0, [("5", each) for each in ("x <= 5", "5²", "5:30", "5x", "5k", "5 + x")])


def test_a_scale_that_the_question_asks_for_is_a_unit():
    task = task_for("2.5", prompt="What is the change? Give the number in millions.")
    scores = scores_of([task] * 2, ["Final answer: $2.5 million", "Final answer: 2.5 billion"])
    assert [each.value for each in scores] == [1, 0]


def test_text_is_compared_without_its_typography():
    right = [("5 km", "5km"), ("it's", "it’s"), ("007", "007"), ("true", "Yes."), ("No", "no!")]  # noqa: RUF001
    check_final(1, [*right, ("Paris", r"\boxed{\text{Paris}}"), ("café", "cafe\u0301")])
    wrong = [("007", "7"), ("Paris", "pairs"), ("Paris", "not Paris"), ("*", "."), ("true", "no")]
    check_final(0, [*wrong, ("5 km", "5 m")])


def test_any_accepted_answer_is_right():
    [task] = read_tasks('{"question": "Q?", "answers": ["New York", "NYC", 212]}')
    scores = scores_of([task] * 4, ["NYC", "new york", "Final answer: 212.0", "Boston"])
    assert [each.value for each in scores] == [1, 1, 1, 0]
    check_final(1, [("-2,1", "-2, 1"), ("-2,1", "1, -2"), ("3,5", "3.5"), ("12,50 €", "12.5")])
    check_final(0, [("-2,1", "-2"), ("-2,1", "2, 1"), ("3,5", "35")])


@pytest.mark.parametrize("scorer", ["auto", "maths"])
@pytest.mark.parametrize(
    "reply",
    [
        "Final answer: 5 apples or 6 apples",
        "Final answer: She has 12 apples after 5 days.",
        r"First \boxed{5}. Correction: \boxed{7",
        r"It is \boxed{6} or \boxed{5}.",
        "Final answer:\n- 5\n- 6",
        "First 2, and 3 more make 5.",
        "Final answer: five",
    ],
)
def test_an_agent_that_gives_no_single_answer_is_asked_for_one(reply, scorer):
    task = task_for(GSM_5, scorer)
    outcomes = [scores_of([task], [reply], again)[0] for again in ("Final answer: 5", "6", None)]
    assert [(each.value, each.note, len(each.causes)) for each in outcomes] == [
        (1, "restated", 1),
        (0, "restated", 1),
        (0, "unclear", 1),
    ]


def test_a_plain_wrong_answer_gets_no_second_try():
    cases = [("5", "6"), ("5", "unknown"), ("B", "C"), ("B", "I do not know"), ("Paris", "Rome")]
    for reference, given in cases:
        [result] = scores_of([task_for(reference)], [f"Final answer: {given}"], again=reference)
        assert (result.value, list(result.causes)) == (0, []), given


def test_an_answer_that_a_cut_may_have_shortened_is_unscored():
    texts = ["The answer is 1", r"So \boxed{1", "Final answer: 1\nThis is beca", "First take 1"]
    scores = scores_of([task_for("1")] * 4, [Response(t, finish_reason="length") for t in texts])
    assert [each.value for each in scores] == [None, None, 1, 0]
    assert {each.note for each in scores} == {"cut off"}


def test_the_maths_scorer():
    right = [
        (r"\frac{1}{2^{99}}", "2^{-99}"),
        (r"2\sqrt{2}", r"\sqrt{8} units"),
        ("(x+1)^2", "$x^2 + 2x + 1$"),
        (r"\text{Evelyn}", "Evelyn"),
        (r"2\sqrt{5}", "2 sqrt(5)"),
        (r"\sqrt{5}", "√5"),
        ("8", "2**3"),
    ]
    check_final(1, right, "maths")
    wrong = [
        (r"\frac{1}{2^{99}}", r"So $\boxed{\frac{1}{2^{98}}}$."),
        ("2", r"2\sqrt{2} units"),
        ("5", "unknown"),
        (r"\text{east}", "west"),
        ("2", "2 sqrt(5)"),
        (r"\sqrt{5}", r"\sqrt{5} metres or \sqrt{6} metres"),
    ]
    check_final(0, wrong, "maths")


def test_a_check_that_times_out_is_unscored_and_the_next_one_runs(monkeypatch):
    monkeypatch.setattr(equivalence, "TIMEOUT_S", 1.5)
    check([("2", "Final answer: 9^{9^{9^9}}", None), ("4", "Final answer: 2^2", 1)], "maths")


def test_the_maths_check_works_as_on_windows():
    """There math-verify's own time limit starts a process by spawning, and cannot pickle it."""
    program = """
import multiprocessing, runpy, sys, types
import math_verify.utils
multiprocessing.set_start_method("spawn")
math_verify.utils.os = types.SimpleNamespace(name="nt")
runpy.run_path(sys.argv[1], run_name="__main__")
"""
    asked = "".join(
        json.dumps([60, r"\sqrt{8}", each, True]) + "\n" for each in (r"2\sqrt{2}", "3")
    )
    command = [sys.executable, "-c", program, equivalence.__file__]
    assert subprocess.check_output(command, input=asked, text=True).split() == ["true", "false"]


@pytest.mark.parametrize(("verdict", "value"), [('{"met": true}', 1), ("Looks fine!", None)])
def test_a_judge_scores_and_an_unreadable_one_does_not(verdict, value):
    assert scores_of([task_for("a cat", "judge")], ["a feline"], judge=verdict)[0].value == value


def test_every_published_math_solution_is_accepted(public_data):
    text = (public_data / "math500/test.jsonl").read_text()
    solutions = [json.loads(line)["solution"] for line in text.splitlines()]
    scores = scores_of(read_tasks(text), solutions)
    assert [(each.value, each.note) for each in scores] == [(1, "")] * 500


def test_the_scorer_agrees_with_every_published_gsm8k_label(public_data):
    tasks = read_tasks((public_data / "gsm8k/test.jsonl").read_text())
    lines = (public_data / "gsm8k/example_model_solutions.jsonl").read_text().splitlines()
    solved = [
        (task, each)
        for task, line in zip(tasks, lines, strict=True)
        for each in json.loads(line).values()
        if isinstance(each, dict)
    ]
    assert len(solved) == 5276
    for ending in ("", " in total"):
        replies = [each["solution"] + ending for _, each in solved]
        pairs = zip(solved, scores_of([task for task, _ in solved], replies), strict=True)
        assert [each for (_, each), got in pairs if got.value != each["is_correct"]] == []
