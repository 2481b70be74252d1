from pathlib import Path

import pytest

from simledger.registry import find

TOY = """
import os
from pathlib import Path

from pydantic import BaseModel

from simledger import InputFile, Run, scenario


class Config(BaseModel):
    calls: int = 2
    boost: float = 0.0
    label: str = ""
    text: InputFile | None = None
    fail_at: int = -1
    die_at: int = -1


def not_cursed(run):
    if run.started.config["label"] == "cursed":
        yield "event 0: it is cursed"


@scenario(rules=lambda request: str(request.random().randint(0, 9)), invariants=[not_cursed])
async def toy(run: Run, config: Config):
    print("a scenario may print")
    if run.seed == config.die_at and not Path("reprieve").exists():
        os._exit(7)
    asking = (run.chat("A digit, please.", parse=int, max_tokens=10) for _ in range(config.calls))
    replies = await run.gather(*asking)
    if run.seed == config.fail_at:
        raise ValueError("an unlucky seed")
    return {
        "score": run.seed + config.boost * run.seed * run.seed,
        "digits": sum(reply.value for reply in replies),
        "half": run.seed / 2 if run.seed % 2 == 0 else None,
        "letters": len(config.text.text) if config.text else 0,
        "series": [1, 2],
    }
"""


@pytest.fixture
def toy_file():
    Path("toy.py").write_text(TOY)
    return Path("toy.py")


@pytest.fixture
def toy(toy_file):
    """A study of the scenario as an object, whose cells run on threads and so start at once."""
    found = find(toy_file)
    return lambda **keys: {"scenario": found, "seeds": [1, 2, 3], **keys}


@pytest.fixture
def study_file(toy_file):
    def write(body="", seeds="[1, 2, 3]"):
        Path("s.toml").write_text(f'scenario = "toy.py"\nseeds = {seeds}\n{body}\n')

    return write
