"""A budget changes no result and is never passed, and a call costs what its provider bills."""

import threading

import pytest
from fake_server import Response, completion, error
from providers.programs import TOOLS, asking, elsewhere, number_in, numbered  # noqa: F401
from providers.services import groq_failed, invalid

import simledger

USD_A_TOKEN = 1e-5
PRICES = {"m": (10, 10)}


class Thinker:
    """Needs 3,000 to 9,000 tokens for each reply, and keeps its own bill."""

    def __init__(self, whole=None, cut=None):
        self.whole = whole or (lambda usage: completion("yes", usage=usage))
        self.cut = cut or (lambda usage: completion("", "length", usage))
        self.bills, self.cuts = [], 0

    def __call__(self, request):
        needed = 3000 + number_in(request) * 1500 % 7500
        used = min(needed, request.get("max_tokens", needed))
        self.bills.append((10 + used) * USD_A_TOKEN)
        self.cuts += used < needed
        usage = {"prompt_tokens": 10, "completion_tokens": used}
        return (self.cut if used < needed else self.whole)(usage)


def record(server, program, **options):
    options = {"model": "m", "base_url": server.url, "prices": PRICES} | options
    return simledger.record(program, **options)


def calling(arguments):
    call = {"id": "x", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return lambda usage: completion(None, "tool_calls", usage, tool_calls=[call])


@pytest.mark.parametrize(("budget", "is_cut"), [(50, False), (1.3, True)])
def test_long_thoughts_are_the_same_under_a_budget(serve, budget, is_cut):
    program, server = asking(*numbered(10)), serve(Thinker())
    run = record(server, program, budget=budget, concurrency=100)  # a small share for each
    assert run.head == record(serve(Thinker()), program).head
    assert run.cost == pytest.approx(sum(server.answer.bills))
    assert (run.cost <= budget, server.answer.cuts > 0) == (True, is_cut)


@pytest.mark.parametrize(
    "cut",
    [
        calling('{"terms": [2,'),  # vLLM says tool_calls even when the cap cut one
        lambda usage: completion("Half a", None, usage),
        lambda usage: groq_failed("tool_use_failed", "word " * usage["completion_tokens"]),
        lambda usage: groq_failed("json_validate_failed", "max completion tokens reached"),
    ],
)
def test_a_reply_that_our_cap_cut_is_not_logged_whatever_the_server_calls_it(serve, cut):
    program, server = asking(*numbered(5), tools=TOOLS), serve(Thinker(calling("{}"), cut))
    free = record(server, program)
    assert record(server, program, budget=0.7).head == free.head
    assert server.answer.cuts


@pytest.mark.parametrize("concurrency", [1, 8])
def test_a_budget_raised_step_by_step_is_never_passed(serve, concurrency):
    program, server = asking(*numbered(10)), serve(Thinker())
    with pytest.raises(simledger.OverBudget):
        record(server, program, name="a", budget=0.02, concurrency=concurrency)
    assert 0 < sum(server.answer.bills) <= 0.02
    for budget in (0.02, 0.1, 0.25, 0.5):
        with pytest.raises(simledger.OverBudget):
            simledger.resume("a", base_url=server.url, budget=budget, concurrency=concurrency)
        assert sum(server.answer.bills) <= budget
    run = simledger.resume("a", base_url=server.url, budget=5)
    assert run.cost == pytest.approx(sum(server.answer.bills))
    assert run.head == record(server, program).head


def test_a_small_context_gives_the_same_log_under_a_budget(serve):
    def vllm(request):
        prompt, cap = 5000 if number_in(request) == 2 else 10, request.get("max_tokens", 0)
        if prompt + cap > 4096:
            words = f"maximum context length is 4096 tokens. However, you requested {prompt + cap}"
            return Response({"object": "error", "message": words, "code": 400}, 400)
        return completion("Half a", "length") if number_in(request) == 3 else "yes"

    program, server = asking(*numbered(5)), serve(vllm)
    run = record(server, program, budget=1)
    assert run.results["result"] == ["yes", "yes", "rejected", "truncated", "yes"]
    assert run.head == record(server, program).head


def test_a_reply_that_the_servers_default_cap_cuts_is_cut_under_a_budget_too(serve):
    thinker = Thinker()
    server = serve(lambda request: thinker({"max_tokens": 4096} | request))
    program = asking("Question 4.", attempts=1)
    assert record(server, program, budget=50).results == record(server, program).results


@pytest.mark.parametrize("status", [429, 402])
def test_a_rate_limit_that_mentions_the_cap_does_not_lift_it(serve, status):
    thinker, busy = Thinker(), error(status, "Lower max_tokens, or wait.", {"Retry-After": "0"})
    server = serve(lambda request: busy if len(server.requests) == 1 else thinker(request))
    with pytest.raises(simledger.OverBudget):
        record(server, asking("Question 4."), budget=0.05)
    assert sum(thinker.bills) <= 0.05


def test_a_cap_of_the_scenarios_own_that_is_too_large_is_not_lifted(serve):
    server = serve(lambda request: invalid("max_tokens is too large: 9000."))
    with pytest.raises(simledger.Stopped, match="too large"):
        record(server, asking("Hello.", max_tokens=9000), budget=50)
    assert len(server.requests) == 1


def test_a_server_that_refuses_our_cap_without_saying_why_is_asked_without_it(serve):
    refusal = error(400, "Invalid request")
    server = serve(lambda request: refusal if request.get("max_tokens", 0) > 8192 else "yes")
    run = record(server, asking("Hello."), budget=1, concurrency=1)
    assert run.sql("SELECT reply, adaptations FROM calls") == [{"reply": "yes", "adaptations": []}]
    assert ["max_tokens" in request for request in server.requests] == [True, False]
    server.answer = lambda request: refusal
    with pytest.raises(simledger.Stopped, match="Invalid request"):
        record(server, asking("Hello."), budget=1, concurrency=1)


def billing(usage, **fields):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100} | usage
    return lambda request: Response(completion("yes", usage=usage).body | fields)


@pytest.mark.parametrize(
    ("model", "answer", "usd"),
    [
        ("gpt-5", billing({}, service_tier="priority"), 0.0045),  # $2.50 and $20
        ("gpt-6-luna", billing({"prompt_tokens_details": {"cache_write_tokens": 800}}), 0.00017),
        ("m", billing({"cost": 0.5}), 0.5),
        ("gpt-oss-120b", billing({}), None),
    ],
)
def test_a_call_costs_what_is_billed(serve, model, answer, usd):
    run = record(serve(answer), asking("Hello."), model=model, prices={})
    assert run.cost == pytest.approx(usd)


def test_an_open_model_at_an_unknown_host_needs_a_price(serve):
    with pytest.raises(simledger.BadInput, match="no known price"):
        record(serve(billing({})), asking("Hello."), model="openai/gpt-oss-120b", budget=1)


@pytest.mark.parametrize(
    ("params", "fields", "usage", "usd"),
    [
        ({"service_tier": "priority"}, {"service_tier": "priority"}, {}, 0.020025),
        ({}, {"service_tier": "priority"}, {}, 0.020025),  # the project's default tier
        ({}, {}, {"cost": 0.03}, 0.03),  # a dearer host than the listed one
    ],
)
def test_a_budget_holds_at_a_dearer_rate_than_the_listed_one(serve, params, fields, usage, usd):
    usage = {"prompt_tokens": 10, "completion_tokens": 1000} | usage
    server = serve(billing(usage, **fields))
    program = asking(*numbered(20), max_tokens=1000, **params)
    with pytest.raises(simledger.OverBudget):
        record(server, program, model="gpt-5", budget=0.115, concurrency=2, name="a")
    with pytest.raises(simledger.OverBudget):
        simledger.resume("a", base_url=server.url)
    assert 0.115 - 2 * usd < len(server.requests) * usd <= 0.115


def test_a_budget_holds_while_a_call_reserved_at_the_listed_rate_is_in_flight(serve):
    bill = billing({"prompt_tokens": 10, "completion_tokens": 1000}, service_tier="priority")
    too_many = threading.Event()

    def answer(request):
        if len(server.requests) == 6:
            too_many.set()
        if number_in(request) == 1:
            too_many.wait(1)
        return bill(request)

    server, program = serve(answer), asking(*numbered(20), max_tokens=1000)
    with pytest.raises(simledger.OverBudget):
        record(server, program, model="gpt-5", budget=0.115, concurrency=2)
    assert len(server.requests) == 5  # at $0.020025 each
