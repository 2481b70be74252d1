"""Small scenarios and fixtures that the tests of providers share."""

import json

import pytest
from fake_server import error
from pydantic import BaseModel
from raw_logs import of_type

from simledger import UnusableReply, scenario
from simledger.engine.providers import PROVIDERS

TOOLS = [{"type": "function", "function": {"name": "add"}}]


class Number(BaseModel):
    amount: int


@pytest.fixture(autouse=True)
def elsewhere(serve, monkeypatch):
    """Stands at every provider's address, so that a misdirected call stays on this machine."""
    server = serve(lambda request: error(418, "This call went to the wrong server."))
    for name, provider in PROVIDERS.items():
        monkeypatch.setitem(PROVIDERS, name, provider._replace(url=server.url))
        for variable in provider.key_variables:
            monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("simledger.engine.gateway.dispatcher.FIRST_BACKOFF_S", 0.001)
    yield server
    assert not server.requests


async def value_or_outcome(run, prompt, **options):
    try:
        value = (await run.chat(prompt, **options)).value
    except UnusableReply as unusable:
        return unusable.outcome
    return value.model_dump() if isinstance(value, BaseModel) else value


def asking(*prompts, **options):
    """Asks all the prompts side by side."""

    @scenario
    async def ask(run):
        return await run.gather(*(value_or_outcome(run, prompt, **options) for prompt in prompts))

    return ask


def adding(second_role="default"):
    @scenario
    async def add(run):
        messages = [{"role": "user", "content": "Add 2 and 3."}]
        reply = await run.chat(messages, tools=TOOLS)
        [call] = reply.tool_calls
        total = sum(json.loads(call["function"]["arguments"])["terms"])
        messages += [reply.message, {"role": "tool", "tool_call_id": call["id"]}]
        messages[-1]["content"] = str(total)
        return (await run.chat(messages, tools=TOOLS, role=second_role)).value

    return add


def numbered(count):
    return [f"Question {number}." for number in range(count)]


def number_in(request):
    return int(request["messages"][0]["content"].split()[1].rstrip("."))


def calls_in(run):
    return [event["data"] for event in of_type(run.path, "llm.called")]
