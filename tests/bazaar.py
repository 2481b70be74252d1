"""A scenario whose every prompt depends on the order in which replies reached it."""

import random
import time

from pydantic import BaseModel

from simledger import scenario


class Config(BaseModel):
    traders: int = 5
    turns: int = 4


@scenario
async def bazaar(run, config: Config):
    board, wallet, clock = [], {"coins": 10 * config.turns}, iter(range(10**6))

    def tick():
        return next(clock)

    async def trade(name):
        for turn in range(config.turns):
            prompt = f"{name}, turn {turn}. Coins: {wallet['coins']}. Board: {board}"
            price = (await run.chat(prompt, actor=name, parse=int)).value
            if run.decide("purchase", f"{name}-{turn}", price <= wallet["coins"]):
                wallet["coins"] -= price
                run.transfer("wallet", name, price)
            board.append((name, price))
            if price % 2:
                board.append((await run.effect(tick, rerun=True)).value)

    await run.gather(*(trade(f"trader-{n}") for n in range(config.traders)))
    return {"coins": wallet["coins"], "board": board}


def slow_price(request):
    """Neither the delay nor the price can be foreseen."""
    time.sleep(random.uniform(0, 0.01))
    return str(random.randint(1, 9))


def worked_out(events, turns):
    """The bazaar's results from the replies in a log, with no engine."""
    coins, board, ticks = 10 * turns, [], 0
    for event in events:
        if event["type"] == "llm.called":
            price = int(event["data"]["text"])
            board.append([event["actor"], price])
        elif event["type"] == "decision.made":
            coins -= price * ((price <= coins) != event["data"]["overridden"])
        elif event["type"] == "effect.ran":
            board.append(ticks)
            ticks += 1
    return {"coins": coins, "board": board}
