"""The same checks against a mock of the chat API of each provider that is known by name."""

import pytest
from providers.programs import Number, adding, asking, calls_in, elsewhere  # noqa: F401
from providers.services import SERVICES, DeepSeek, Groq, Mistral

import simledger
from simledger.engine.providers import PROVIDERS

ADDRESSES = {name: provider.url for name, provider in PROVIDERS.items()}
FAILURES = [(kind, prompt) for kind in SERVICES for prompt in kind.failures]
each_service = pytest.mark.parametrize("kind", SERVICES)


@pytest.fixture
def start(serve, monkeypatch):
    """Puts a mock at its provider's address. Every provider's key is in the environment."""
    for kind in SERVICES:
        if kind.variable:
            monkeypatch.setenv(kind.variable, kind().key)

    def start(kind):
        server, provider = serve(kind()), PROVIDERS[kind.name]
        monkeypatch.setitem(PROVIDERS, kind.name, provider._replace(url=server.url, api="chat"))
        return server, f"{kind.name}:{kind.model}"

    return start


def test_each_provider_has_its_documented_address():
    assert {kind.name: kind.address for kind in SERVICES} == ADDRESSES


@each_service
def test_the_whole_reply_is_kept_and_priced_and_only_its_own_key_is_sent(start, kind):
    @simledger.scenario
    async def thinking(run):
        reply = await run.chat("Add 2 and 3.", temperature=0, max_completion_tokens=500)
        return [reply.value, reply.reasoning, reply.reasoning_tokens, reply.served_model]

    server, model = start(kind)
    run = simledger.record(thinking, model=model)
    whole = ["5", kind.reasoning, kind.reasoning_tokens, f"{kind.model}-0613"]
    assert run.results["result"] == whole
    assert server.answer.caps_obeyed == [500]
    usd = kind.rates and (1000 * kind.rates[0] + 100 * kind.rates[1]) / 1e6
    [row] = run.sql("SELECT reasoning, reasoning_tokens, served_model, output_tokens FROM calls")
    assert (list(row.values()), run.cost) == ([*whole[1:], 100], pytest.approx(usd))
    seen = str(server.seen_headers)
    assert [other for other in SERVICES if other().key in seen] == [kind] * bool(kind.variable)


@each_service
def test_a_schema_is_met_at_the_first_attempt(start, kind):
    run = simledger.record(asking("Add.", schema=Number, attempts=1), model=start(kind)[1])
    assert run.results["result"] == [{"amount": 5}]


@each_service
def test_a_tool_loop_reaches_its_second_turn_and_a_budget_changes_no_byte(start, kind):
    _, model = start(kind)
    free = simledger.record(adding(), model=model)
    assert free.results["result"] == "It is 5."
    limited = simledger.record(adding(), model=model, budget=100, prices={model: (1, 1)})
    assert limited.head == free.head
    simledger.replay(free, adding())


@pytest.mark.parametrize("second", [Mistral, Groq])
def test_one_provider_can_finish_the_tool_loop_of_another(start, second):
    models = {"default": start(DeepSeek)[1], "second": start(second)[1]}
    assert simledger.record(adding("second"), model=models).results["result"] == "It is 5."


@each_service
def test_a_wrong_model_or_key_stops_the_run_and_says_which(start, kind, monkeypatch):
    _, model = start(kind)
    with pytest.raises(simledger.Stopped, match="'x' was not found"):
        simledger.record(asking("Add."), model=f"{kind.name}:x")
    if kind.variable:
        monkeypatch.setenv(kind.variable, "wrong-0123456789")
        with pytest.raises(simledger.Stopped, match=f"(?s)key was refused.*{kind.variable}"):
            simledger.record(asking("Add."), model=model)
        monkeypatch.delenv(kind.variable)
        with pytest.raises(simledger.BadInput, match=f"{kind.variable} is not set"):
            simledger.record(asking("Add."), model=model)


@pytest.mark.parametrize(("kind", "prompt"), FAILURES)
def test_each_failure_is_an_outcome_a_retry_or_a_stop(start, kind, prompt):
    (server, model), expected = start(kind), kind.failures[prompt][1]
    program, options = asking(prompt, attempts=2), {"model": model, "retries": 2, "name": "a"}
    if expected not in ("stop", "retry"):
        assert simledger.record(program, **options).results["result"] == [expected]
        assert len(server.answer.caps_obeyed) == (1 if expected == "rejected" else 2)
        return
    with pytest.raises(simledger.Stopped):
        simledger.record(program, **options)
    assert len(server.answer.caps_obeyed) == (1 if expected == "stop" else 3)
    assert not calls_in(simledger.load("a"))
    server.answer.failures = {}
    assert simledger.resume("a").head == simledger.record(program, model=model).head
