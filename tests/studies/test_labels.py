"""Labels: what they cost, where they show, and how they agree with the user's own."""

import json
from pathlib import Path

import pytest
from fake_server import completion
from shop import priced

import simledger
from simledger import BadInput, Model, Stopped

ASKED = {"name": "odd", "ask": "Is the number odd?", "choices": "yes,no"}
SHARE = "share=SELECT avg((value = 'yes')::INT) FROM labels WHERE name = 'odd'"


@simledger.scenario(rules=lambda request: request.prompt)
async def counting(run):
    for number in range(run.seed):
        await run.chat(str(number), actor="ada")


def is_odd(request):
    return "Yes." if int(json.loads(request["messages"][-1]["content"])["reply"]) % 2 else "no"


@pytest.fixture
def judge(serve):
    return serve(is_odd)


def seqs(run):
    return list(run.seqs(simledger.LlmCalled.tag))


def test_labels_join_to_calls_and_leave_the_run_as_it_was(judge, cli):
    run = simledger.record(counting, seed=5, name="a")
    before = run.path.read_bytes()
    labels = simledger.label(run, **ASKED, where="reply != '0'", model=priced(judge))
    assert (labels.counts, labels.cost) == ({"yes": 2, "no": 2}, pytest.approx(0.0008))
    query = "SELECT reply, value, labels.model FROM labels JOIN calls USING (run, seq) ORDER BY 1"
    shown = cli("sql --run a --format json", query)
    assert [tuple(row.values()) for row in shown.json] == [
        (reply, value, "m") for reply, value in zip("1234", ["yes", "no"] * 2, strict=True)
    ]
    assert "model-labelled" in shown.err
    assert "model-labelled" in labels._repr_html_()
    assert run.path.read_bytes() == before
    cli("replay a,label=odd")
    cli("verify a,label=odd")
    assert len(judge.requests) == 4


def test_the_model_sees_the_reasoning_and_the_prompt_only_if_asked(serve):
    player = serve(lambda _: completion("fine", reasoning_content="a secret plan"))
    run, judge = simledger.record(counting, seed=1, model=priced(player)), serve(lambda _: "no")
    simledger.label(run, **ASKED, model=priced(judge))
    simledger.label(run, **ASKED | {"name": "b"}, show="prompt", model=priced(judge))
    usual, other = (json.loads(each["messages"][-1]["content"]) for each in judge.requests)
    assert usual == {"reasoning": "a secret plan", "reply": "fine"}
    assert list(other) == ["prompt"]


@pytest.mark.parametrize("limit", [{"max_calls": 3}, {"budget": 0.0012}])
def test_a_labelling_stops_at_its_limit_gives_no_partial_number_and_resumes(judge, limit):
    run = simledger.record(counting, seed=9, name="a")
    model = Model("m", base_url=judge.url, price=(1, 10), params={"max_tokens": 10})
    with pytest.raises(Stopped):
        simledger.label(run, **ASKED, model=model, **limit)
    assert 0 < len(judge.requests) <= (3 if "max_calls" in limit else 6)
    with pytest.raises(BadInput, match="has not finished"):
        run.sql("SELECT count(*) FROM labels")
    labels = simledger.label(run, **ASKED, model=model, **dict.fromkeys(limit, 100))
    assert (labels.counts, len(judge.requests)) == ({"yes": 4, "no": 5}, 9)


def test_labels_feed_a_measure_and_new_cells_must_be_labelled_first(judge, cli):
    design = {"scenario": counting, "seeds": [2, 3], "measures": [SHARE]}
    assert simledger.sweep(design, name="s").rows()[0].mean is None
    simledger.label("s", **ASKED, model=priced(judge))
    assert simledger.load_study("s").rows()[0].mean == pytest.approx((1 / 2 + 1 / 3) / 2)
    grown = simledger.sweep(design, name="s", seeds=[2, 3, 4])
    with pytest.raises(BadInput, match="lacks odd"):
        grown.rows([SHARE])
    assert simledger.label("s", **ASKED, model=priced(judge)).counts == {"yes": 4, "no": 5}
    assert len(judge.requests) == 9
    for form in "text", "json", "markdown", "latex":
        assert "model-labelled" in cli(f"results s --format {form}").out
    assert "model-labelled" in cli("results s --format csv").err
    assert "(model-labelled)" in simledger.save_figures("s")[0].read_text("utf-8")
    assert simledger.sql("SELECT mean, is_model_labelled FROM study_results") == [
        {"mean": pytest.approx(4 / 9), "is_model_labelled": True}
    ]
    with pytest.raises(BadInput, match="od"):
        simledger.load_study("s").rows(["n=SELECT count(*) FROM labels WHERE name = 'od'"])


def test_a_function_that_counts_labels_needs_them_and_is_model_labelled(judge):
    def odd(run):
        return len(run.sql("FROM labels WHERE value = 'yes'"))

    design = {"scenario": counting, "seeds": [2], "measures": [odd]}
    assert simledger.sweep(design, name="s").rows()[0].mean is None  # not 0
    simledger.sweep(design, name="s", seeds=[2, 4])
    simledger.label("s", **ASKED, model=priced(judge))
    [row] = simledger.load_study("s").rows([odd])
    assert (row.mean, row.is_model_labelled) == (1.5, True)


def test_an_answer_that_is_no_choice_is_null(serve):
    judge = serve(lambda request: "perhaps" if '\\"1\\"' in json.dumps(request) else "no")
    run = simledger.record(counting, seed=3)
    labels = simledger.label(run, **ASKED, model=priced(judge))
    assert (labels.counts, labels.unusable) == ({"yes": 0, "no": 2}, 1)
    assert [row["value"] for row in run.sql("FROM labels ORDER BY seq")] == ["no", None, "no"]


def test_kappa_is_the_textbook_s(serve, cli):
    """Both say yes to 20 and no to 15, and they differ on 5 and 10: (0.7 - 0.5) / (1 - 0.5)."""
    pairs = ["yy"] * 20 + ["yn"] * 5 + ["ny"] * 10 + ["nn"] * 15
    judge = serve(lambda r: pairs[int(json.loads(r["messages"][-1]["content"])["reply"])][1])
    run = simledger.record(counting, seed=50, name="a")
    lines = [f"a,{seq},{pair[0].upper()}" for seq, pair in zip(seqs(run), pairs, strict=True)]
    Path("own.csv").write_text("\n".join(["run,seq,value", *lines]))
    command = f"label a --name x --ask Q --choices y,n --model m --base-url {judge.url}"
    assert "35 of your 50 labels (70%). Cohen's kappa is 0.40" in cli(
        f"{command} --against own.csv"
    ).out.replace("\n", " ")


@pytest.mark.parametrize(
    ("choices", "own"),
    [("1,0", [0, 1, 1]), ("1,0", [0.0, 1.0, 1.0]), ("true,false", [False] + [True] * 2)],
)
def test_the_user_s_zero_or_false_is_a_label(serve, choices, own):
    yes, no = choices.split(",")
    judge = serve(lambda request: no if is_odd(request) == "no" else yes)
    run = simledger.record(counting, seed=3)
    rows = [{"seq": seq, "value": value} for seq, value in zip(seqs(run), own, strict=True)]
    Path("own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    asked = ASKED | {"choices": choices, "against": "own.jsonl"}
    agreement = simledger.label(run, **asked, model=priced(judge)).agreement
    assert (agreement.compared, agreement.agreed) == (3, 2)
    assert agreement.kappa == pytest.approx((2 / 3 - 4 / 9) / (1 - 4 / 9))


def test_a_random_choice_of_calls_is_not_drawn_again(judge):
    run = simledger.record(counting, seed=40, name="a")
    asked = ASKED | {"where": "random() < 0.5", "model": priced(judge)}
    simledger.label(run, **asked)
    rows = run.sql("SELECT run, seq, value FROM labels")
    Path("own.json").write_text(json.dumps(rows))
    assert simledger.label(run, **asked, against="own.json").agreement.agreed == len(rows)


def test_another_model_never_passes_for_the_first(judge):
    run = simledger.record(counting, seed=2)
    Path("m.toml").write_text(
        "".join(f'[{name}]\nname = "{name}"\nbase_url = "{judge.url}"\n' for name in "ab")
    )
    simledger.label(run, **ASKED, model="a", models="m.toml")
    assert simledger.label(run, **ASKED, model="a", models="m.toml").model == "a"
    for other in {"model": "b"}, {"model": "a", "ask": "Is it even?"}:
        with pytest.raises(BadInput, match="another question or model"):
            simledger.label(run, **ASKED | other, models="m.toml")


@pytest.mark.parametrize(
    ("given", "own", "message"),
    [
        ({"where": "false"}, None, "No call meets"),
        ({"where": "nothing = 1"}, None, "nothing"),
        ({"choices": "yes,YES"}, None, "repeated"),
        ({"choices": "yes"}, None, "two or more"),
        ({"show": "replies"}, None, "reply"),
        ({"show": []}, None, "reply"),
        ({"ask": " "}, None, "question"),
        ({"name": "../x"}, None, "name"),
        ({}, "run,seq,value\na,1000,yes", "no chosen call at seq '1000'"),
        ({}, "run,seq,value\na,SEQ,maybe", "'maybe' is not one of"),
        ({}, "run,seq,value\na,SEQ,yes\na,SEQ,no", "another label above"),
        ({}, "run,seq,mine\na,SEQ,yes", "run, seq and value"),
    ],
)
def test_bad_input_is_refused_before_anything_is_paid(judge, given, own, message):
    run = simledger.record(counting, seed=2, name="a")
    Path("own.csv").write_text((own or "").replace("SEQ", str(seqs(run)[0])))
    with pytest.raises(BadInput, match=message):
        simledger.label(run, **ASKED | given, against=own and "own.csv", model=priced(judge))
    assert judge.requests == []
