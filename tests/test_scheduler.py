"""One order of events, whatever the latency."""

import asyncio
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from hashlib import sha256
from pathlib import Path

import pytest
import raw_logs
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

import simledger
from simledger import Event, Projection, UnusableReply, Wealth, on, scenario


class Noted(Event, tag="thing.noted"):
    what: str


class Number(BaseModel):
    amount: int


def slow_bidder(request):
    time.sleep(random.uniform(0, 0.01))
    return f'{{"amount": {request["seed"] % 100}}}'


def test_the_auction_is_the_same_at_any_concurrency_hash_seed_and_folder(serve, auction_file):
    server, logs = serve(slow_bidder), set()
    for concurrency, hash_seed in (1, "1"), (16, "2"):
        folder = Path(f"folder {hash_seed}")
        folder.mkdir()
        shutil.copy(auction_file, folder)
        command = f"run auction.py --model m --base-url {server.url} --concurrency {concurrency}"
        subprocess.run(
            [sys.executable, "-m", "simledger", *command.split(), "--name", hash_seed],
            cwd=folder,
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            check=True,
        )
        logs.add((folder / "runs" / hash_seed / "events.jsonl").read_bytes())
    assert len(logs) == 1
    assert len(server.requests) == 60


trees = st.recursive(st.integers(0, 2), lambda inner: st.lists(inner, max_size=4), max_leaves=12)


@given(trees)
def test_branches_that_share_a_wallet_make_one_log(serve, tree):
    @scenario
    async def spending(run):
        run.transfer("bank", "wallet", 150)
        seen = []

        async def branch(node):
            if isinstance(node, list):
                return await run.gather(*map(branch, node))
            for _ in range(node):
                reply = await run.chat(f"So far: {seen}", schema=Number)
                seen.append(reply.value.amount)
                if run.view(Wealth)["wallet"] >= reply.value.amount:
                    run.transfer("wallet", "shop", reply.value.amount, causes=[reply])
            return node

        return {"tree": await branch(tree), "left": run.view(Wealth)["wallet"]}

    server = serve(slow_bidder)
    options = {"model": "m", "base_url": server.url, "embedder": "lexical"}
    one, many = (simledger.record(spending, concurrency=n, **options) for n in (1, 16))
    assert one.head == many.head
    assert one.results["tree"] == tree
    assert one.results["left"] >= 0
    simledger.replay(many, spending)


def test_calls_overlap_up_to_the_concurrency_and_no_further(serve):
    together, flying, peak = threading.Barrier(4, timeout=30), set(), []

    def answer(request):
        flying.add(request["seed"])
        peak.append(len(flying))
        together.wait()
        flying.remove(request["seed"])
        return "ok"

    @scenario
    async def wide(run):
        await run.gather(*(run.chat("hello") for _ in range(12)))

    simledger.record(wide, model="m", base_url=serve(answer).url, concurrency=4)
    assert max(peak) == 4


def test_replies_are_handed_over_in_the_order_of_asking():
    @scenario(rules=lambda request: request.prompt)
    async def nested(run):
        heard = []

        async def ask(*prompts):
            for prompt in prompts:
                heard.append((await run.chat(prompt)).text)

        await run.gather(ask("a1", "a2"), run.gather(ask("b1", "b2"), ask("c1")), ask("d1"))
        return heard

    assert simledger.record(nested).results == {"result": ["a1", "b1", "c1", "d1", "a2", "b2"]}


def test_siblings_finish_and_the_lowest_error_is_raised():
    @scenario(rules=lambda request: "ok")
    async def failing(run):
        async def branch(calls, error):
            for _ in range(calls):
                await run.chat("hello")
            run.emit(Noted(f"done {calls}"))
            if error:
                raise error

        await run.gather(
            branch(2, KeyError("first")), branch(1, ValueError("second")), branch(3, None)
        )

    with pytest.raises(
        simledger.ScenarioFailed, match=r"test_scheduler.py, line \d+. KeyError.*\n.*fork"
    ):
        simledger.record(failing, name="a")
    run = simledger.load("a")
    assert [note.data.what for note in run.events(Noted)] == ["done 1", "done 2", "done 3"]
    assert (run[-1].type, run[-1].data) == ("run.failed", {"error": "KeyError"})
    assert simledger.replay(run, failing).status == "failed"


@pytest.mark.parametrize("seconds", [0, 0.01])
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_foreign_await_points_to_effect(seconds, in_a_loop):
    @scenario
    async def sleepy(run):
        await asyncio.sleep(seconds)

    async def notebook():
        simledger.record(sleepy)

    with pytest.raises(simledger.ScenarioFailed, match=r"run\.effect"):
        asyncio.run(notebook()) if in_a_loop else simledger.record(sleepy)


def test_equal_prompts_are_two_samples_unless_shared():
    @scenario(
        rules=lambda request: "junk" if request.sample == 0 else f'{{"amount": {request.sample}}}'
    )
    async def twice(run):
        shared = await run.gather(*(run.chat("x", schema=Number, share=True) for _ in range(3)))
        later = await run.chat("x", schema=Number, share=True)
        fresh = await run.chat("x", schema=Number)
        return [reply.value.amount for reply in (*shared, later, fresh)]

    run = simledger.record(twice)
    assert run.results["result"] == [1, 1, 1, 1, 2]
    assert [row["outcome"] for row in run.sql("FROM calls ORDER BY seq")] == ["invalid", "ok", "ok"]


def test_nothing_invents_a_decision():
    @scenario(rules=lambda request: "I would rather not say.")
    async def stubborn(run):
        try:
            await run.chat("Bid.", schema=Number, attempts=2)
        except UnusableReply as unusable:
            return {"causes": run.emit(Noted("abstained"), causes=[unusable]).causes}

    run = simledger.record(stubborn)
    first, second = raw_logs.of_type(run.path, "llm.called")
    assert first["seq"] in second["causes"]
    assert run.results == {"causes": [second["seq"]]}


def test_a_call_has_its_own_seed_and_a_stream_continues():
    @scenario(rules=lambda request: str(request.seed))
    async def drawing(run):
        seeds = [(await run.chat(prompt)).text for prompt in "aab"]
        return {"seeds": seeds, "draws": [run.random(name).random() for name in "xyx"]}

    first, again, other = (simledger.record(drawing, seed=seed).results for seed in (1, 1, 2))
    assert first == again
    assert len({*first["seeds"], *other["seeds"]}) == 6
    x = random.Random(int.from_bytes(sha256(b"1/x").digest()[:16]))
    assert first["draws"][::2] == [x.random(), x.random()]


payments = st.lists(
    st.tuples(st.sampled_from("abc"), st.sampled_from("abc"), st.integers(0, 10**20)), max_size=12
)


@given(payments, st.integers(0, 12))
def test_money_is_conserved_live_and_rebuilt(payments, first_look):
    @scenario
    async def paying(run):
        looks = {}
        for n, payment in enumerate(payments):
            seq = run.transfer(*payment).seq
            if n >= first_look:
                looks[seq] = dict(run.view(Wealth).balances)
        return looks

    run = simledger.record(paying)
    expected = {name: 0 for payment in payments for name in payment[:2]}
    for payer, payee, amount in payments:
        expected[payer] -= amount
        expected[payee] += amount
    assert simledger.state(run, "wealth") == expected
    for seq, live in run.results.items():
        assert simledger.state(run, "wealth", at=int(seq)) == live
    simledger.replay(run, paying)


@pytest.mark.parametrize("payment", [("a", "b", -1), ("a", "b", 1.5), (None, "b", 1), ("a", "", 1)])
def test_a_malformed_payment_is_refused(payment):
    @scenario
    async def paying(run):
        run.transfer(*payment)

    with pytest.raises(simledger.ScenarioFailed, match="ValueError"):
        simledger.record(paying, name="a")
    assert simledger.state("a", "wealth") == {}


def test_a_caller_cannot_change_what_a_projection_saw():
    class Listed(Event, tag="thing.listed"):
        items: list[int]

    class Lists(Projection):
        @on(Listed)
        def listed(self, record):
            self.items = record.data.items

    @scenario(projections=[Lists])
    async def meddling(run):
        lists = run.view(Lists)
        run.emit(Listed([1])).data.items.append(2)
        return lists.state()

    run = simledger.record(meddling)
    assert run.results == simledger.state(run, "lists") == {"items": [1]}


def test_an_effect_runs_once_and_replays_from_the_log():
    ran = []

    def measure(size: int) -> tuple[int, bytes]:
        ran.append(size)
        return 10 // size, b"\xff"

    async def wait_a_little():
        await asyncio.sleep(0)
        return {1: "one"}

    @scenario
    async def using_tools(run):
        assert (await run.effect(measure, 5)).value == (2, b"\xff")
        assert (await run.effect(wait_a_little)).value == {"1": "one"}
        with pytest.raises(simledger.EffectFailed, match="ZeroDivisionError"):
            await run.effect(measure, 0)

    simledger.replay(simledger.record(using_tools), using_tools)
    assert ran == [5, 0]


def test_every_blocking_call_works_inside_an_event_loop(serve, auction_file):
    options = {"model": "m", "base_url": serve(slow_bidder).url}

    async def notebook():
        with pytest.raises(simledger.Stopped):
            simledger.record("auction.py", name="a", max_calls=4, **options)
        run = simledger.resume("a", max_calls=100, **options)
        assert simledger.replay(run).head == run.head
        assert simledger.verify(run)
        assert simledger.diff(run, simledger.fork(run)).parted_at is None
        assert simledger.sql("SELECT count(*) AS n FROM calls") == [{"n": 60}]

    asyncio.run(notebook())


def test_an_effect_gets_its_arguments_as_they_were_when_it_was_called():
    @scenario
    async def pooling(run):
        pot = []

        async def add(amount):
            pot.append(amount)
            return (await run.effect(sum, pot)).value

        totals = await run.gather(add(1), add(10), add(100))
        await run.effect(list.pop, pot)
        return {"totals": totals, "pot": pot}

    assert simledger.record(pooling).results == {"totals": [1, 11, 111], "pot": [1, 10, 100]}


def test_sharers_have_one_reply_but_never_each_others_values():
    @scenario(rules=lambda request: "7")
    async def sharing(run):
        parsers = [lambda text, k=k: k * int(text) for k in (1, 10)]
        replies = await run.gather(*(run.chat("q", parse=parse, share=True) for parse in parsers))
        results = [await run.effect(parse, "2", share=True) for parse in parsers]
        return [each.value for each in (*replies, *results)]

    run = simledger.record(sharing)
    assert (run.results["result"], run.summary()["calls"]) == ([7, 70, 2, 20], 1)


def test_one_method_can_fold_several_types_and_keys_can_be_tuples():
    class Tally(Projection):
        def __init__(self):
            self.counts = {}

        @on(Noted)
        @on(simledger.MoneyTransferred)
        def count(self, record):
            self.counts[record.type, record.actor] = 1

    @scenario(projections=[Tally])
    async def busy(run):
        run.emit(Noted("hello"), actor="ada")
        run.transfer("bo", "ada", 1)

    counts = {'["thing.noted","ada"]': 1, '["money.transferred","bo"]': 1}
    assert simledger.state(simledger.record(busy), "tally") == {"counts": counts}
    with pytest.raises(TypeError, match="two methods"):
        type("Twice", (Projection,), {"a": Tally.count, "b": Tally.count})


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda run: sys.exit(), "cannot exit"),
        (lambda run: run.gather([run.seed]), r"\*branches"),
        (lambda run: run.chat("x", causes=run.emit(Noted("x"))), "takes a list"),
        (lambda run: run.chat("x", causes=[99]), "of this run"),
        (lambda run: run.chat("x", max_tokens=-1), "whole number from 1"),
        (lambda run: run.chat("x", extra_body={"n": 50}), "takes no n="),
        (lambda run: run.chat("x", parse=float), "invalid"),
    ],
)
def test_a_mistake_in_a_scenario_names_its_fix(mistake, words):
    @scenario(rules=lambda request: "nan")
    async def mistaken(run):
        await mistake(run)

    with pytest.raises(simledger.ScenarioFailed, match=words):
        simledger.record(mistaken)


def test_a_model_function_cannot_change_the_logged_request():
    @scenario(rules=lambda request: str(request.params.pop("temperature")))
    async def asking(run):
        await run.chat("Hello.", temperature=0.5)

    run = simledger.replay(simledger.record(asking))
    assert run.sql("SELECT params FROM calls") == [{"params": {"temperature": 0.5}}]
