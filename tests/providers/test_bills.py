"""A cost is all that the provider bills, budgets learn from bills, and totals are explained."""

import json
import threading
from pathlib import Path

import pytest
from fake_server import DROP, Response, completion
from programs.sending import COMMAND, record_requests
from providers.programs import asking, elsewhere, numbered  # noqa: F401
from providers.services import invalid
from providers.wires import MessagesWire, ResponsesWire, Said

import simledger
from simledger import Model, OverBudget

PRICES = {"m": (100, 2000)}  # with the fake server's usage, a call costs 3 cents


def response_with(usage, *items):
    whole = ResponsesWire(None).whole(Said("Yes."), "m")
    return Response(whole | {"usage": usage, "output": [*items, *whole["output"]]})


def cost_of(serve, name, reply, api, **model):
    provider = "anthropic" if api == "messages" else "openai"
    url = serve(lambda request: reply).url
    model = Model(name, provider=provider, base_url=url, api=api, **model)
    return simledger.record(asking("Hi."), model=model).cost


STEP = {"input_tokens": 100_000, "output_tokens": 2000}
HOUR = {
    "cache_creation_input_tokens": 10_000,
    "cache_creation": {"ephemeral_1h_input_tokens": 10_000},
}


@pytest.mark.parametrize(
    ("name", "usage", "more_usd"),
    [
        # Opus 5 costs $5 and $25 for a million tokens, twice that when fast, and $10 to cache for
        # an hour. A search costs a cent. Haiku 4.5 costs $1 and $5.
        ("claude-opus-5", {"server_tool_use": {"web_search_requests": 7}}, 0.07),
        ("claude-opus-5", {"speed": "fast"}, 0.0075),
        ("claude-opus-5", HOUR, 0.1),
        (
            "claude-opus-5",
            {"iterations": [STEP | {"type": "compaction"}, {"type": "message"}]},
            0.55,
        ),
        (
            "claude-opus-5",
            {"iterations": [STEP | {"type": "advisor_message", "model": "claude-haiku-4-5"}]},
            0.11,
        ),
        ("claude-opus-5", {"iterations": [STEP | {"type": "advisor_message", "model": "x"}]}, None),
        ("claude-opus-4-6", {"speed": "fast"}, None),  # the table has no such rate for it
    ],
)
def test_anthropics_whole_bill_is_counted(serve, name, usage, more_usd):
    whole = MessagesWire(None).whole(Said("Yes."), name)
    whole["usage"] = {"input_tokens": 1000, "output_tokens": 100} | usage
    expected = more_usd and pytest.approx(0.0075 + more_usd)
    assert cost_of(serve, name, Response(whole), "messages") == expected


def test_openais_tools_are_counted_even_with_the_users_own_price(serve):
    usage, search = {"input_tokens": 1000, "output_tokens": 100}, {"type": "web_search_call"}
    actions = (search | {"action": {"type": kind}} for kind in ("search", "open_page", "search"))
    reply = response_with(usage, *actions, {"type": "file_search_call"})
    assert cost_of(serve, "gpt-6-luna", reply, "responses") == pytest.approx(0.00015 + 0.0225)
    assert cost_of(serve, "gpt-6-luna", reply, "responses", price=(1, 1)) == pytest.approx(0.0236)
    drawing = response_with(usage, {"type": "image_generation_call"})
    assert cost_of(serve, "gpt-6-luna", drawing, "responses") is None


@pytest.mark.parametrize(("budget", "calls"), [(0.05, 1), (0.9, 4)])
def test_the_history_behind_a_stored_response_counts_against_the_budget(serve, budget, calls):
    server = serve(lambda request: response_with({"input_tokens": 100_000, "output_tokens": 0}))
    body = {"input": "Go on.", "max_output_tokens": 16}
    chain = [body, *[body | {"previous_response_id": "the last"}] * 9]
    options = {"name": "a", "budget": budget, "prices": {"small": (2, 2)}}
    with pytest.raises(OverBudget):
        record_requests([("responses", each) for each in chain], server, **options)
    with pytest.raises(OverBudget):
        simledger.resume("a", command=COMMAND, base_url=server.url)
    assert calls - 1 <= len(server.requests) <= calls


def test_a_growing_history_is_reserved_before_it_is_billed(serve):
    def doubling(request):
        tokens = 1000 * 2 ** len(server.requests)
        bills.append(tokens / 1e6)
        return response_with({"input_tokens": tokens // 2, "output_tokens": tokens // 2})

    bills, server = [], serve(doubling)
    chain = [{"input": "Go."}, *[{"input": "Go.", "previous_response_id": "the last"}] * 9]
    with pytest.raises(OverBudget):
        record_requests(
            [("responses", b) for b in chain], server, budget=0.04, prices={"small": (1, 1)}
        )
    assert sum(bills) <= 0.04


def test_only_the_first_call_can_pass_a_budget_at_a_server_that_bills_more(serve):
    usage = {"prompt_tokens": 100, "completion_tokens": 100, "cost": 0.004}  # 20 times its price
    server = serve(lambda request: completion("yes", usage=usage))
    program = asking(*numbered(90), max_tokens=100)
    options = {"model": "m", "base_url": server.url, "prices": {"m": (1, 1)}, "concurrency": 90}
    with pytest.raises(OverBudget):
        simledger.record(program, budget=0.02, **options)
    assert 0.012 <= len(server.requests) * 0.004 <= 0.02
    server.requests.clear()
    with pytest.raises(simledger.Stopped):
        simledger.sweep({"scenario": program, "seeds": "1-4"}, budget=0.02, workers=4, **options)
    assert len(server.requests) * 0.004 <= 0.02


def test_calls_go_side_by_side_once_the_first_bill_has_come(serve):
    together = threading.Barrier(4)
    server = serve(lambda request: "yes" if len(server.requests) == 1 else str(together.wait(20)))
    options = {"model": "m", "base_url": server.url, "prices": {"m": (1, 1)}, "retries": 0}
    assert simledger.record(asking(*numbered(5)), budget=5, **options).status == "finished"


def test_a_budget_adds_a_cap_only_when_it_must_and_then_shows_it(serve):
    server = serve(lambda request: "word " * min(100, request.get("max_tokens", 16)))
    options = {"model": "m", "base_url": server.url, "prices": {"m": (1, 1)}}
    free, ample, tight = (
        simledger.record(asking("Hi."), budget=budget, **options) for budget in (None, 0.2, 0.1)
    )
    assert ample.head == free.head
    assert [run.receipts()[0].adaptations for run in (ample, tight)] == [(), ("budget cap",)]


@pytest.mark.parametrize("budget", [0.01, 0.03])
def test_a_cap_that_is_too_small_for_the_server_is_never_lifted(serve, budget):
    """The first budget pays for 10 tokens, and the second for 30."""
    refusal = invalid(
        "`max_output_tokens` must be greater than 100.", code="integer_below_min_value"
    )
    server = serve(lambda request: refusal if "max_output_tokens" in request else response_with({}))
    with pytest.raises(OverBudget):
        model = Model("m", base_url=server.url, api="responses", price=(0, 1000))
        simledger.record(asking("Hi."), model=model, budget=budget)
    assert [request["max_output_tokens"] for request in server.requests] == [30] * (budget > 0.01)


@pytest.fixture
def paid(serve):
    server = serve(lambda request: "yes")
    simledger.record(asking(*numbered(3)), name="a", model="m", base_url=server.url, prices=PRICES)
    return server


@pytest.mark.parametrize("file", ["receipts.jsonl", "charged.json"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: text.find("\n") + 1],
        lambda text: text[:-9],
        lambda text: text.replace(",", ";", 1),
        lambda text: text.replace("0.03", "0.01", 1).replace('"]', '0"]'),
    ],
)
def test_damaged_receipts_fail_verify_and_the_cost_is_unknown(cli, paid, file, damage):
    assert "$0.0900" in cli("show a").out
    assert "receipts" in cli("verify a").out
    path = Path("runs/a", file)
    path.write_text(damage(path.read_text()))
    assert "cost is unknown" in " ".join(cli("verify a", expect=1).out.split())
    assert "cost unknown" in cli("show a").out
    assert simledger.sql("SELECT cost FROM runs UNION SELECT cost FROM calls") == [{"cost": None}]
    cli("pack a", expect=1)


def test_a_run_without_its_receipts_is_not_free(paid):
    for name in ("receipts.jsonl", "charged.json"):
        Path("runs/a", name).unlink()
    checks = {check.name: check.status for check in simledger.verify("a").checks}
    assert (simledger.load("a").cost, checks["receipts"]) == (None, "skipped")


def test_a_total_tells_apart_what_was_bought_reused_and_lost(cli, paid):
    paid.answer = lambda request: DROP if len(paid.requests) == 4 else "yes"
    fork = simledger.fork("a", name="b", scenario=asking(*numbered(4)), base_url=paid.url)
    again = simledger.fork(simledger.pack(fork), name="c", scenario=asking(*numbered(4)))
    assert (fork.costs.bought, fork.costs.reused) == pytest.approx((0.03, 0.09))
    assert (fork.costs.lost_calls, again.costs.lost_calls) == (1, 0)
    assert (again.cost, again.costs.reused) == pytest.approx((0, 0.12))
    shown = cli("show b").out
    assert "$0.0300; the reused replies first cost $0.0900, so $0.1200 in all" in shown
    assert "1 more call may have been billed" in shown


def test_a_study_that_reuses_another_says_what_its_data_cost_in_all(cli, serve):
    options = {"model": "m", "base_url": serve(lambda request: "yes").url, "prices": PRICES}
    program = asking(*numbered(2))
    simledger.sweep({"scenario": program, "seeds": [1, 2]}, name="old", **options)
    simledger.sweep({"scenario": program, "seeds": [1, 2, 3]}, name="new", reuse="old", **options)
    for subject in ("new", simledger.pack("new")):
        assert (
            "$0.0600; the reused replies first cost $0.1200, so $0.1800"
            in cli("results", subject).out
        )
    assert json.loads(cli("results new --format json").out)["reused_cost"] == pytest.approx(0.12)


def test_a_what_ifs_samples_count_their_shared_history_once(serve):
    @simledger.scenario
    async def deciding(run):
        await run.chat("Before.")
        verdict = run.decide("go", "it", True)
        await run.chat("After.")
        return {"went": bool(verdict)}

    options = {"base_url": serve(lambda request: "yes").url, "prices": PRICES}
    run = simledger.record(deciding, model="m", **options)
    effects = simledger.what_if(run, run.seqs("decision.made")[0], samples=6, **options)
    costs = simledger.load_study(effects.study).costs
    assert (costs.bought, costs.reused) == pytest.approx((6 * 0.03, 0.03))
