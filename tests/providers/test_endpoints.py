"""Several models in one run, each with its own endpoint, key and limits."""

import asyncio
import threading
from pathlib import Path

import pytest
from providers.programs import adding, asking, elsewhere, numbered  # noqa: F401

import simledger
from simledger import Model, Response

KEYS = {"near": "near-key-0123456789", "far": "far-key-9876543210"}
DUEL = """
from simledger import scenario

@scenario(roles=["rival"])
async def duel(run):
    turns = [(f"Move {n}.", role) for n in range(6) for role in ("default", "rival")]
    replies = await run.gather(*(run.chat(prompt, role=role) for prompt, role in turns))
    return {"total": sum(int(reply.value) for reply in replies)}
"""
MODELS = """
[near]
name = "small"
base_url = "{near}"
api_key_env = "NEAR_KEY"
price = [1, 2]
concurrency = 2

[far]
name = "large"
base_url = "{far}"
api_key_env = "FAR_KEY"
price = [10, 20]
params = {{ temperature = 0.7 }}
concurrency = 3
"""
CHOSEN = "--models models.toml --model near --model rival=far"


@pytest.fixture
def pair(serve, monkeypatch):
    servers = {"near": serve(lambda request: "1"), "far": serve(lambda request: "10")}
    for name, key in {**KEYS, "openai_api": "openai-key-0123456789"}.items():
        monkeypatch.setenv(f"{name.upper()}_KEY", key)
    Path("duel.py").write_text(DUEL)
    Path("models.toml").write_text(MODELS.format(**{k: v.url for k, v in servers.items()}))
    yield servers.values()
    for name, server in servers.items():
        assert {seen["authorization"] for seen in server.seen_headers} <= {f"Bearer {KEYS[name]}"}
    stored = b"".join(path.read_bytes() for path in Path("runs").rglob("*") if path.is_file())
    assert not [key for key in KEYS.values() if key.encode() in stored]


def objects(near, far):
    large = {"params": {"temperature": 0.7}, "price": (10, 20)}
    return {
        "default": Model("small", base_url=near.url, api_key_env="NEAR_KEY", price=(1, 2)),
        "rival": Model("large", base_url=far.url, api_key_env="FAR_KEY", **large),
    }


def test_a_file_and_objects_give_one_log_with_both_costs(cli, pair):
    near, far = pair
    cli(f"run duel.py --name a {CHOSEN}")
    run = simledger.load("a")
    assert run.results == {"total": 66}
    costs = run.sql("SELECT model, round(sum(cost), 6) AS usd FROM calls GROUP BY 1 ORDER BY 1")
    assert costs == [{"model": "large", "usd": 0.0072}, {"model": "small", "usd": 0.00072}]
    assert simledger.record("duel.py", model=objects(near, far)).head == run.head
    assert {(each["model"], each.get("temperature")) for each in near.requests} == {("small", None)}
    assert {(each["model"], each["temperature"]) for each in far.requests} == {("large", 0.7)}
    cli("replay a")
    assert len(near.requests) == len(far.requests) == 12


def test_each_endpoint_has_its_own_concurrency(cli, pair):
    """No reply comes until two calls wait at one server and three at the other."""
    full, lock = threading.Event(), threading.Lock()
    waiting, most = {"small": 0, "large": 0}, {"small": 0, "large": 0}

    def answer(request):
        with lock:
            waiting[model := request["model"]] += 1
            most[model] = max(most[model], waiting[model])
            if waiting["small"] >= 2 and waiting["large"] >= 3:
                threading.Timer(0.05, full.set).start()
        full.wait(10)
        with lock:
            waiting[model] -= 1
        return "1"

    for server in pair:
        server.answer = answer
    cli(f"run duel.py {CHOSEN}")
    assert most == {"small": 2, "large": 3}


def test_resume_and_fork_take_the_same_models_and_a_stored_run_chooses_no_endpoint(cli, pair):
    near, far = pair
    cli(f"run duel.py --name a --max-calls 5 {CHOSEN}", expect=3)
    assert "--models" in cli("resume a --max-calls 99", expect=2).err
    cli(f"resume a --max-calls 99 --base-url {near.url} --api-key-env FAR_KEY", expect=2)
    assert len(near.requests) + len(far.requests) == 5
    cli("resume a --max-calls 99 --models models.toml")
    assert (len(near.requests), len(far.requests)) == (6, 6)
    cli("fork a --name same --models models.toml")
    cli("fork a --name alone --models models.toml --model rival=near")
    assert (len(near.requests), len(far.requests)) == (12, 6)
    assert [simledger.load(name).results["total"] for name in ("a", "same", "alone")] == [
        66,
        66,
        12,
    ]
    assert simledger.load("a").head == simledger.record("duel.py", model=objects(near, far)).head


def test_objects_go_through_resume_and_a_fork_with_other_params_asks_again(pair):
    near, far = pair
    models = objects(near, far)
    with pytest.raises(simledger.OverBudget):
        simledger.record("duel.py", name="a", model=models, max_calls=3)
    assert simledger.resume("a", model=models, max_calls=99).results == {"total": 66}
    models["rival"] = Model("large", base_url=far.url, api_key_env="FAR_KEY")
    simledger.fork("a", model=models)
    assert (len(near.requests), len(far.requests)) == (6, 12)


def test_a_study_takes_the_same_models_and_goes_on_after_a_stop(cli, pair):
    near, far = pair
    Path("s.toml").write_text(
        'scenario = "duel.py"\nseeds = [0, 1]\nmodel = { default = "near", rival = "far" }\n'
    )
    cli("sweep s.toml --models models.toml --workers 2 --max-calls 7", expect=3)
    cli("sweep s.toml --models models.toml --workers 1 --max-calls 99")
    assert (len(near.requests), len(far.requests)) == (12, 12)
    [total] = simledger.sql("SELECT round(sum(cost), 6) AS usd FROM calls")
    assert total == {"usd": 0.01584}
    cell = simledger.load(next(Path("runs").glob("*seed=0")))
    assert cell.head == simledger.record("duel.py", model=objects(near, far)).head


def test_two_base_urls_are_an_error(cli, pair):
    near, far = pair
    flags = f"--base-url {near.url} --base-url {far.url}"
    for command in ("run duel.py --model small", "resume a", "fork a", "sweep s.toml"):
        assert "--models" in cli(f"{command} {flags}", expect=2).err


@pytest.mark.parametrize(
    ("flags", "words"),
    [("", "--model"), ("--model naer", "'near'"), ("--model Near", "'near'")],
)
def test_a_models_file_that_would_go_unused_is_an_error(cli, pair, auction_file, flags, words):
    assert words in cli(f"run auction.py --models models.toml {flags}", expect=2).err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('base_url = ""', "base_url"),
        ('api_key_env = ""', "api_key_env"),
        ('base_ulr = "x"', "base_url"),
        ('api_key = "x"', "api_key_env"),
        ("price = 1", "price"),
        ("price = [1, -1]", "price"),
        ("concurrency = 0", "concurrency"),
        ('params = { model = "x" }', "params"),
        ('provider = "gemini"', "google"),
    ],
)
def test_a_mistake_in_a_models_file_is_named(cli, pair, line, words):
    Path("bad.toml").write_text(f'[near]\nname = "small"\n{line}\n')
    message = cli("run duel.py --models bad.toml --model near", expect=2).err
    assert "bad.toml" in message
    assert words in message


def test_an_empty_models_file_is_an_error(cli, pair):
    Path("models.toml").write_text("")
    assert "has no model" in cli(f"run duel.py {CHOSEN}", expect=2).err


def test_an_async_function_runs_side_by_side_and_is_kept_and_priced_like_a_server():
    asked, together = [], asyncio.Barrier(4)  # tied to one event loop, as an SDK's client is

    async def answer(request):
        asked.append(request.prompt)
        async with asyncio.timeout(10):
            await together.wait()
        return Response("5", reasoning="Hm.", input_tokens=100, output_tokens=10)

    model, program = Model(answer, name="mine", price=(1, 2)), asking(*numbered(8))
    with pytest.raises(simledger.OverBudget):
        simledger.record(program, name="a", model=model, max_calls=4)
    with pytest.raises(simledger.BadInput, match="mine"):
        simledger.resume("a", max_calls=99)
    run = simledger.resume("a", model=model, max_calls=99)
    assert simledger.fork(run, model=model).results == run.results
    assert (sorted(asked), run.cost) == (numbered(8), pytest.approx(8 * 0.00012))
    assert run.sql("SELECT DISTINCT reasoning FROM calls") == [{"reasoning": "Hm."}]


def test_an_unnamed_async_function_makes_tool_calls_and_a_fork_asks_it_again():
    asked = []

    async def answer(request):
        asked.append(request)
        if request.messages[-1]["role"] == "tool":
            return request.messages[-1]["content"]
        return Response(tool_calls=[{"function": {"name": "add", "arguments": {"terms": [2, 3]}}}])

    run = simledger.record(adding(), model=answer)
    assert run.results == simledger.fork(run, model=answer).results == {"result": "5"}
    assert len(asked) == 4


def test_a_study_runs_an_async_function():
    async def answer(request):
        return "2"

    Path("duel.py").write_text(DUEL)
    spec = {"scenario": "duel.py", "seeds": [0, 1]}
    simledger.sweep(spec, name="s", model=Model(answer, name="mine"), workers=1)
    assert [simledger.load(cell).results for cell in Path("runs").glob("s,*")] == [
        {"total": 24}
    ] * 2
