"""What a resume, a fork or a sweep keeps. Each gives a fresh run's results, or refuses."""

import sys
import time
from functools import partial
from itertools import count, repeat
from pathlib import Path
from tempfile import mkdtemp
from zlib import crc32

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

import simledger
from simledger import BadInput, Diverged, Model, Stopped, scenario

WALK = """
from pydantic import BaseModel
from simledger import scenario

class Config(BaseModel):
    steps: int = 10

class World:
    position = 0
    def step(self, by):
        self.position += by
        return self.position

@scenario(rules=lambda request: "on")
async def walk(run, config: Config):
    world = World()
    for _ in range(config.steps):
        await run.chat("Which way?")
        position = (await run.effect(world.step, 1)).value
    return {"position": position}
"""


def test_an_effect_with_state_is_asked_about_and_then_comes_out_right(cli):
    Path("walk.py").write_text(WALK)
    cli("run walk.py --name a --max-calls 6", expect=3)
    before = Path("runs/a/events.jsonl").read_bytes()
    for command in ("resume a --max-calls 99", "fork a --name b", "fork a --dry-run"):
        question = cli(command, expect=2).err
        assert all(words in question for words in ("World.step", "rerun=True", "--effects keep"))
    assert (Path("runs/a/events.jsonl").read_bytes(), Path("runs/b").exists()) == (before, False)
    resumed = cli("resume a --max-calls 99 --effects rerun --format json").json
    forked = cli("fork a --set steps=12 --effects rerun --format json").json
    assert (resumed["results"], forked["results"]) == ({"position": 10}, {"position": 12})


def test_declaring_the_effect_lets_the_stopped_run_resume(cli):
    Path("walk.py").write_text(WALK)
    cli("run walk.py --name a --max-calls 6", expect=3)
    Path("walk.py").write_text(WALK.replace("step, 1", "step, 1, rerun=True"))
    resumed = cli("resume a --max-calls 99 --scenario walk.py --format json").json
    assert resumed["results"] == {"position": 10}
    assert resumed["head"] == simledger.record("walk.py").head


SCORED = """
import simledger, marking

@simledger.scenario(rules=lambda request: "fine")
async def scored(run):
    await run.chat(marking.PROMPTS["ask"])
    return {"score": (await run.effect(marking.score, rerun=True)).value * marking.Scale.factor}
"""
MARKING = """
PROMPTS = {"ask": "How are you?"}
class Scale:
    factor = 1
def score():
    return 1.0
"""


@pytest.mark.parametrize(
    ("old", "new", "score"), [("1.0", "0.0", 0), ("How", "Who", 1), ("= 1", "= 3", 3)]
)
def test_a_sweep_never_mixes_cells_of_two_versions(monkeypatch, old, new, score):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(Path.cwd())

    def sweep(marking, seeds, **options):
        Path("marking.py").write_text(marking)
        namespace = {"__name__": "scored"}
        exec(SCORED, namespace)
        del sys.modules["marking"]
        return simledger.sweep({"scenario": namespace["scored"], "seeds": seeds}, **options)

    sweep(MARKING, [1, 2], name="s")
    with pytest.raises(BadInput, match="reuse="):
        sweep(MARKING.replace(old, new), [1, 2, 3, 4], name="s")
    assert len(list(Path("runs").glob("s,*"))) == 2
    study = sweep(MARKING.replace(old, new), [1, 2, 3, 4], name="t", reuse="s")
    assert [cell.measures["score"] for cell in study.cells] == [score] * 4


@pytest.mark.parametrize(
    "bank",
    [
        "class Bank:\n @staticmethod\n def get(): return RATE\n def pay(s, x): return x * s.get()",
        "class Bank:\n @property\n def rate(s): return RATE\n def pay(s, x): return x * s.rate",
        "class Base:\n def pay(s, x): return x * RATE\nclass Bank(Base): pass",
        "class Bank:\n def pay(s, x, *, rate=RATE): return x * rate",
        "class Bank:\n rate = RATE\n def pay(s, x): return x * s.rate",
        "rate = RATE\nclass Bank:\n def pay(s, x): return x * rate",
    ],
)
def test_a_fork_sees_a_new_rate_wherever_it_is(bank):
    source = (
        f"import simledger\n{bank}\n@simledger.scenario\nasync def interest(run):\n"
        " return (await run.effect(Bank().pay, 100)).value"
    )
    Path("bank.py").write_text(source.replace("RATE", "0.1"))
    run = simledger.record("bank.py")
    Path("bank.py").write_text(source.replace("RATE", "0.5"))
    with pytest.raises(BadInput, match="effects="):
        simledger.fork(run, scenario="bank.py")
    results = [
        simledger.fork(run, scenario="bank.py", effects=effects).results["result"]
        for effects in ("rerun", "keep")
    ]
    assert results == [50, 10]


def test_a_functions_replies_are_reused_only_under_its_name():
    class Bot:
        def __init__(self, word):
            self.word = word

        def __call__(self, request):
            return self.word

    @scenario
    async def asking(run):
        return (await run.chat("Well?")).text

    def forked(parent, child):
        return simledger.fork(simledger.record(asking, model=parent), model=child).results["result"]

    assert forked(Bot("a"), Bot("b")) == "b"
    assert forked(Model(Bot("a"), name="one"), Model(Bot("b"), name="two")) == "b"
    assert forked(Model(Bot("a"), name="one"), Model(Bot("b"), name="one")) == "a"
    simledger.sweep({"scenario": asking, "seeds": [1]}, name="s", model=Bot("a"))
    with pytest.raises(BadInput, match="name="):
        simledger.sweep({"scenario": asking, "seeds": [1, 2]}, name="s", model=Bot("b"))


def test_a_fork_of_a_failed_run_keeps_its_clock_and_so_its_replies():
    asked, has_typo = [], True
    model = Model(lambda request: asked.append(request) or "Yes.", name="m")

    @scenario
    async def timely(run):
        for _ in range(200):
            now = await run.effect(time.time_ns, rerun=False)
            await run.chat(f"It is {now.value}.")
        return run.sede if has_typo else run.seed

    with pytest.raises(simledger.ScenarioFailed, match=r"simledger\.fork"):
        simledger.record(timely, model=model, name="a")
    has_typo = False
    meter = simledger.fork("a", model=model).meter
    assert (meter.reused, meter.kept, meter.bought, len(asked)) == (200, 400, 0, 200)


def test_a_fork_counts_what_it_kept_ran_again_and_bought(cli, serve):
    server = serve(lambda request: "on")
    Path("walk.py").write_text(WALK.replace("step, 1", "step, 1, rerun=True"))
    cli(f"run walk.py --name a --model m --base-url {server.url}")
    fork = f"fork a --set steps=12 --base-url {server.url}"
    assert "keep 10, run 12 again and buy 2" in cli(f"{fork} --dry-run").out
    assert (len(server.requests), len(list(Path("runs").iterdir()))) == (10, 1)
    assert "kept 10, ran 12 again and bought 2" in cli(fork).out
    assert len(server.requests) == 12


def test_a_paid_effect_runs_again_only_for_a_new_version():
    searches, version = count(1), 1

    def search(words):
        return next(searches)

    @scenario
    async def searching(run):
        return (await run.effect(search, "fish", rerun=False, version=version)).value

    run = simledger.record(searching)
    assert simledger.fork(run, effects="rerun").results == {"result": 1}
    version = 2
    assert simledger.fork(run).results == {"result": 2}


def test_partials_are_told_apart_by_what_they_bind():
    word = "fish"

    @scenario
    async def shouting(run):
        return (await run.effect(partial(str.upper, word), rerun=False)).value

    run = simledger.record(shouting)
    assert simledger.fork(run).meter.kept == 1
    word = "fowl"
    assert simledger.fork(run).results == {"result": "FOWL"}


class Rounds(BaseModel):
    rounds: int = 1


def answer_to(prompt):
    return crc32(prompt.encode()) % 97


def scenario_of(branches, code):
    """Each branch chats, moves a world that all share, and looks things up at a price."""

    @scenario(name="drawn")
    async def drawn(run, config: Rounds):
        world = {"position": 0}

        def move(by):
            world["position"] += by * code["rate"]
            return world["position"]

        def own_world():
            position = [0]

            def step(by):
                position[0] += by * code["rate"]
                return position[0]

            return step

        def look_up(number):
            return number * 3 + code["edition"]

        async def branch(steps):
            value, step = run.seed, own_world()
            for kind in steps:
                if kind == "chat":
                    value = int((await run.chat(f"{code['word']} {value}")).text)
                elif kind == "move":
                    value = (await run.effect(move, value % 3, rerun=True)).value
                elif kind == "undeclared":
                    value = (await run.effect(step, 1)).value
                else:
                    paid = run.effect(look_up, value, rerun=False, version=code["edition"])
                    value = (await paid).value
            return value

        values = []
        for _ in range(config.rounds):
            values += await run.gather(*map(branch, branches))
        return {"values": values}

    return drawn


def worked_out(branches, code, rounds, seed):
    """The same results with no engine. Replies go by request, so branches take turns."""
    position, results = 0, []
    for _ in range(rounds):
        values, own = [seed] * len(branches), [0] * len(branches)
        for turn in range(max(map(len, branches))):
            for n, steps in enumerate(branches):
                match steps[turn : turn + 1]:
                    case ["chat"]:
                        values[n] = answer_to(f"{code['word']} {values[n]}")
                    case ["move"]:
                        values[n] = position = position + values[n] % 3 * code["rate"]
                    case ["undeclared"]:
                        values[n] = own[n] = own[n] + code["rate"]
                    case ["paid"]:
                        values[n] = values[n] * 3 + code["edition"]
        results += values
    return {"values": results}


STEPS = st.lists(st.sampled_from(["chat", "chat", "move", "undeclared", "paid"]), max_size=3)
ACTIONS = st.tuples(
    st.sampled_from([None, None, "rate", "word", "edition"]),
    st.sampled_from(["resume", "fork", "sweep"]),
    st.sampled_from([None, "rerun"]),
    st.sampled_from([99, 99, 1, 3]),
    st.integers(1, 2),
)


@settings(max_examples=25, phases=[Phase.generate])  # shrinking would take minutes
@given(st.lists(STEPS, min_size=1, max_size=3), st.integers(0, 4), st.lists(ACTIONS, max_size=5))
def test_any_stops_edits_and_reuse_give_a_fresh_runs_results_or_a_refusal(branches, limit, actions):
    branches = [["chat", *branches[0]], *branches[1:]]
    code = {"rate": 1, "word": 1, "edition": 1}
    drawn = scenario_of(branches, code)
    model = Model(lambda request: str(answer_to(request.messages[0]["content"])), name="m")
    store = Path(mkdtemp(dir="."))
    common = {"model": model, "store": store}
    name, seeds, is_edited = "run-0", [], False
    first = (None, "record", None, limit, 2)
    last = (None, "fork", "rerun", 99, 2)
    for number, (edit, action, effects, max_calls, rounds) in enumerate([first, *actions, last]):
        if edit:
            code[edit] += 1
            is_edited = True
        options = common | {"effects": effects, "max_calls": max_calls, "buy_again": True}
        config, new_name = {"rounds": rounds}, f"run-{number}"
        try:
            if action == "record":
                runs = [simledger.record(drawn, name=name, config=config, **options)]
            elif action == "fork":
                runs = [simledger.fork(name, name=new_name, config=config, **options)]
            elif action == "sweep":
                seeds.append(number)
                study = simledger.sweep({"scenario": drawn, "seeds": seeds}, name="s", **options)
                runs = [study.run(cell.run) for cell in study.cells]
            else:
                has_ended = simledger.load(name, store=store).ending
                runs = [] if has_ended else [simledger.resume(name, **options)]
        except (BadInput, Diverged, Stopped) as refusal:
            is_question = effects is None and "rerun=True" in str(refusal)
            is_limit = isinstance(refusal, Stopped) and max_calls < 99
            assert is_question or is_limit or (is_edited and action != "fork"), refusal
            runs = []
        name = new_name if (store / new_name).exists() else name
        for run in runs:
            started = run.started
            assert run.results == worked_out(branches, code, started.config["rounds"], started.seed)
            simledger.replay(run)


def test_an_async_effect_may_record_a_run_of_its_own():
    @simledger.scenario
    async def inner(run):
        return {"n": (await run.effect(abs, -3, rerun=False)).value}

    async def nested() -> int:
        return simledger.record(inner, store="inner").results["n"]

    @simledger.scenario
    async def outer(run):
        return {"n": (await run.effect(nested, rerun=False)).value}

    assert simledger.record(outer).results == {"n": 3}


class Shop:
    def __init__(self, cost):
        self.cost, self.asked = cost, 0

    def price(self):
        self.asked += 1
        return self.cost


def priced_at(cost):
    def price():
        return cost

    return price


class Opaque:
    """Two of these look alike from outside."""

    def __init__(self, cost):
        self.costs = repeat(cost)

    def price(self):
        return next(self.costs)


class Regions(BaseModel):
    regions: list[str] = ["us", "eu"]


@pytest.mark.parametrize(
    "make",
    [
        lambda cost: Shop(cost).price,
        priced_at,
        lambda cost: (lambda: 10) if cost == 10 else (lambda: 99),
        lambda cost: partial(Shop.price, Shop(cost)),
        lambda cost: Opaque(cost).price,
    ],
)
@pytest.mark.parametrize("effects", [None, "keep"])
def test_a_fork_never_takes_the_result_of_another_object(make, effects):
    is_named = False

    @scenario
    async def shopping(run, config: Regions):
        prices = {"us": make(10), "eu": make(99)}
        asking = (
            run.effect(prices[r], rerun=False, version=r if is_named else None)
            for r in config.regions
        )
        return [result.value for result in await run.gather(*asking)]

    change = {"config": {"regions": ["eu"]}, "effects": effects}
    with pytest.raises(BadInput, match="name each one"):
        simledger.fork(simledger.record(shopping), **change)
    is_named = True
    fork = simledger.fork(simledger.record(shopping), **change)
    assert (fork.results["result"], fork.meter.kept) == ([99], 1)


def test_an_objects_results_are_kept_while_it_begins_as_it_did():
    cost = 10

    @scenario
    async def shopping(run):
        shop = Shop(cost)
        return [(await run.effect(shop.price, rerun=False)).value for _ in range(3)]

    run = simledger.record(shopping)
    assert simledger.fork(simledger.fork(run)).meter.kept == 3
    cost = 99
    with pytest.raises(BadInput, match="may not be the one"):
        simledger.fork(run)
    assert simledger.fork(run, effects="keep").results["result"] == [10] * 3


def test_a_fork_with_no_change_that_can_reuse_nothing_asks_before_it_pays(serve):
    names = ["ada", "bo"]  # as a set gives them, in an order that another process may not share

    @scenario
    async def greeting(run):
        await run.gather(run.chat(f"Greet {names}."), run.chat(f"Thank {names}."))

    options = {"base_url": (server := serve(lambda request: "Hello.")).url}
    run = simledger.record(greeting, model="m", **options)
    simledger.sweep({"scenario": greeting, "seeds": [1]}, name="old", model="m", **options)
    names.reverse()
    with pytest.raises(BadInput, match=r"parent's 2 replies.*PYTHONHASHSEED.*buy_again=True"):
        simledger.fork(run, name="b", **options)
    with pytest.raises(Stopped, match="buy_again=True"):
        simledger.sweep(
            {"scenario": greeting, "seeds": [1]}, name="new", reuse="old", model="m", **options
        )
    assert len(server.requests) == 4
    assert simledger.fork(run, name="b", buy_again=True, **options).meter.bought == 2
    assert simledger.fork(run, model="other", **options).meter.bought == 2
