import json

import pytest

import simledger
from simledger.scenarios.signalling.rules import rules


@pytest.fixture
def play():
    """Record a short game. `change(request, reply)` gives fields that replace the rules' own."""

    def record(change=None, seed=0, **config):
        def model(request):
            reply = json.loads(rules(request))
            return json.dumps(reply | (change(request, reply) or {}))

        config = {"rounds": 30, "permutations": 0} | config
        return simledger.record("signalling", config=config, seed=seed, model=change and model)

    return record


@pytest.fixture
def prompts_of():
    """The text of each prompt that an agent was sent, from the log."""

    def read(run, agent):
        calls = (call for call in run.events(simledger.LlmCalled) if call.actor == agent)
        return ["\n".join(m["content"] for m in run.conversation(call.seq)) for call in calls]

    return read
