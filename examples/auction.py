from pydantic import BaseModel

from simledger import Event, Run, scenario


class Config(BaseModel):
    rounds: int = 10


class Offer(BaseModel):
    amount: int


class OfferMade(Event, tag="offer.made"):
    amount: int


@scenario(rules=lambda request: '{"amount": 5}')  # what answers when no model is named
async def auction(run: Run, config: Config) -> None:
    async def offer(name: str):
        prompt = f"The lot is worth {run.random(name).randint(1, 100)} to you. Bid."
        reply = await run.chat(prompt, actor=name, schema=Offer)
        return run.emit(OfferMade(reply.value.amount), actor=name, causes=[reply])

    for _ in range(config.rounds):
        offers = await run.gather(*(offer(name) for name in ("ada", "bo", "cy")))
        best = max(offers, key=lambda made: made.data.amount)
        run.transfer(best.actor, "house", best.data.amount, causes=offers)
