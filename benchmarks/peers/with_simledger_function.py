"""The same auction with a plain function for a model, whose replies need no journal."""

import with_simledger
from with_simledger import count_stored, record, replay, setup
from workload import stub_llm

__all__ = ["DURABILITY", "count_stored", "record", "replay", "setup"]

DURABILITY = "a plain function, so no journal; the log is synced at the end"


def stub(request):
    return stub_llm(request.messages[0]["content"], request.messages[1]["content"])


with_simledger.model = stub
