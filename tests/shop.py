"""A scenario with planted effects, and a server's answers to it, for the questions after a run."""

import random
import shutil
from pathlib import Path

from pydantic import BaseModel

import simledger
from simledger import AdviceAdopted, Event, Run, scenario

PRICING = Path(__file__).parents[1] / "examples/pricing.py"


class Config(BaseModel):
    gains: list[float] = [1, 0, -5]
    is_fragile: bool = False


class AlarmRaised(Event, tag="alarm.raised"):
    level: int


@scenario(rules=lambda request: str(request.random().randint(0, 999)))
async def shop(run: Run, config: Config):
    """Adopts each piece of advice and earns its gain. Only its last prompt depends on that."""
    opening = await run.chat("Open the shop.", actor="ada", parse=int)
    taken = []
    for number, gain in enumerate(config.gains):
        if verdict := run.decide("adoption", f"advice {number}", True):
            run.emit(AdviceAdopted(f"advice {number}", ()), causes=[verdict])
            taken.append(gain)
    if len(taken) == len(config.gains):
        run.emit(AlarmRaised(1))
    weather = await run.chat("How is the weather?", actor="bo", parse=int)
    sales = await run.chat(f"You took {len(taken)}. What did you sell?", actor="ada", parse=int)
    if config.is_fragile and len(taken) < len(config.gains) and weather.value % 2:
        raise ValueError("the shop closed")
    luck = run.random("luck").randint(0, 999)
    return {"profit": sum(taken) + opening.value + weather.value + luck, "sales": sales.value}


def by_seed(request):
    return str(random.Random(f"{request['seed']} {request['messages']}").randint(0, 999))


def prompts_of(requests):
    return [request["messages"][-1]["content"] for request in requests]


def first(run, kind):
    return run.seqs(kind.tag)[0]


def pricing():
    """The example, as an object from a copy in the current folder."""
    from simledger.registry import find

    return find(shutil.copy(PRICING, "pricing.py"))


def priced(server, name="m"):
    """Each of the fake server's replies then costs $0.0002."""
    return simledger.Model(name, base_url=server.url, price=(1, 10))
