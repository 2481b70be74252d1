"""Budgets are hard, and hold across resumes."""

import time
from pathlib import Path

import pytest
from fake_server import DROP, completion

import simledger
from simledger import scenario

PRICES = {"m": (1000, 1000)}  # a tenth of a cent for each token


def wide(**params):
    @scenario
    async def crowd(run):
        await run.gather(*(run.chat(f"Hello {n}.", **params) for n in range(40)))

    return crowd


def tokens_in(request):
    return request.get("max_tokens", 5000)  # with no cap, the model ends by itself


def costly(request):
    """Uses all the output that it is allowed."""
    time.sleep(0.005)
    return completion("ok", usage={"prompt_tokens": 20, "completion_tokens": tokens_in(request)})


@pytest.mark.parametrize("limit", [0, 1, 23])
def test_max_calls_is_exact_at_concurrency_16(serve, limit):
    server = serve(costly)
    access = {"base_url": server.url, "concurrency": 16}
    with pytest.raises(simledger.Stopped, match="max_calls="):
        simledger.record(wide(max_tokens=5), name="a", model="m", max_calls=limit, **access)
    with pytest.raises(simledger.Stopped, match="max_calls="):
        simledger.resume("a", **access)
    assert len(server.requests) == limit
    assert simledger.resume("a", max_calls=40, **access).status == "finished"
    assert len(server.requests) == 40


def test_max_calls_counts_rule_based_calls_too(cli, auction_file):
    cli("run auction.py --name a --max-calls 4", expect=3)
    cli("resume a --max-calls 7", expect=3)
    cli("resume a", expect=3)
    assert simledger.load("a").summary()["calls"] == 7
    assert (
        cli("resume a --max-calls 30 --format json").json["head"]
        == simledger.record("auction.py").head
    )


@pytest.mark.parametrize("params", [{"max_tokens": 1000}, {}])
def test_no_dollar_budget_is_passed(serve, params):
    server = serve(costly)
    access = {"base_url": server.url, "concurrency": 16}

    def billed():
        return sum(20 + tokens_in(request) for request in server.requests) / 1000

    with pytest.raises(simledger.Stopped, match="budget="):
        simledger.record(wide(**params), name="a", model="m", prices=PRICES, budget=0, **access)
    assert not server.requests
    for budget in (10, None, 30):
        with pytest.raises(simledger.Stopped, match="budget="):
            simledger.resume("a", budget=budget, **access)
        assert (budget or 10) - 4.5 < billed() <= (budget or 10)
    assert simledger.resume("a", budget=1000, **access).cost == pytest.approx(billed())
    assert len(server.requests) == 40


def test_calls_that_cost_less_than_their_ceiling_make_room(serve):
    options = {"model": "m", "prices": PRICES, "base_url": serve(lambda request: "ok").url}
    run = simledger.record(wide(max_tokens=1000), budget=6, concurrency=16, **options)
    assert run.cost == pytest.approx(40 * 0.11)


@pytest.mark.parametrize("response", [DROP, completion("ok", usage=None)])
def test_a_call_of_unknown_cost_counts_at_its_ceiling(serve, monkeypatch, response):
    monkeypatch.setattr("simledger.engine.gateway.dispatcher.FIRST_BACKOFF_S", 0.001)
    server = serve(lambda request: response)
    with pytest.raises(simledger.Stopped, match="budget="):
        simledger.record(
            wide(max_tokens=1000), model="m", prices=PRICES, budget=5, base_url=server.url
        )
    assert len(server.requests) == 3


def test_a_dollar_budget_on_an_unpriced_model_is_refused(cli, serve, auction_file):
    server = serve(lambda request: '{"amount": 5}')
    command = f"run auction.py --model homemade --base-url {server.url}"
    assert "--price homemade=" in cli(f"{command} --budget 5", expect=2).err
    assert not server.requests
    assert not Path("runs").exists()
    assert "cost unknown" in cli(command).out
    assert "$0.0036" in cli(f"{command} --budget 5 --price homemade=1,2").out


def test_a_model_function_is_unpriced_not_free(auction_file):
    with pytest.raises(simledger.BadInput, match="max_calls"):
        simledger.record("auction.py", model=lambda request: "paid for somewhere", budget=5)
    assert simledger.record("auction.py", model=lambda request: '{"amount": 1}').cost is None


def test_a_call_that_broke_off_counts_as_a_call(serve, monkeypatch):
    monkeypatch.setattr("simledger.engine.gateway.dispatcher.FIRST_BACKOFF_S", 0.001)
    server = serve(lambda request: DROP)
    with pytest.raises(simledger.OverBudget):
        simledger.record(wide(), model="m", max_calls=2, base_url=server.url)
    assert len(server.requests) == 2
