"""The auction in simledger, through its public API at default settings."""

import json
from tempfile import TemporaryDirectory

from pydantic import BaseModel
from workload import BIDDERS, SYSTEM, stub_llm, user_prompt

import simledger
from simledger import BidPlaced, Wealth, scenario

DURABILITY = "each reply written to the journal at once, and synced within 0.1 s"


class Config(BaseModel):
    rounds: int


@scenario
async def auction(run, config: Config):
    async def bid(name, number, price):
        user = {"role": "user", "content": user_prompt(number, name, price)}
        reply = await run.chat([{"role": "system", "content": SYSTEM}, user], actor=name)
        return run.emit(BidPlaced(json.loads(reply.text)["bid"]), actor=name, causes=[reply])

    price, wealth = 0, run.view(Wealth)
    for number in range(config.rounds):
        bids = await run.gather(*(bid(name, number, price) for name in BIDDERS))
        best = max(bids, key=lambda placed: placed.data.amount)
        price = run.transfer(best.actor, "house", best.data.amount, causes=bids).data.amount
    return {name: wealth[name] for name in BIDDERS}


async def stub(request):
    return stub_llm(request.messages[0]["content"], request.messages[1]["content"])


model = simledger.Model(stub, name="stub")  # a named function is journalled, as a server is


def setup(directory):
    with TemporaryDirectory() as scratch:  # makes the imports that simledger puts off
        simledger.record(auction, config={"rounds": 0}, model=model, store=scratch)
    return directory


def record(store, rounds):
    config = {"rounds": rounds}
    return simledger.record(auction, config=config, model=model, store=store, name="run").results


def replay(store, rounds):
    return simledger.replay("run", auction, store=store).results


def count_stored(store):
    run = simledger.load("run", store=store)
    return [len(run.seqs(tag)) for tag in ("llm.called", "bid.placed", "money.transferred")]
