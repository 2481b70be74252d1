import json
from pathlib import Path

import pytest

import simledger


@pytest.fixture(scope="session")
def full_run(tmp_path_factory):
    return simledger.record("latent", seed=1, store=tmp_path_factory.mktemp("latent"))


@pytest.fixture
def steer():
    """Record a run whose controller takes `ways` in turn. None stands for an unusable reply.

    An adviser named in `advice` proposes that direction. The others propose "up".
    """

    def record(rows, ways, *, advice=None, followed="nobody", embedder=few_letters, **config):
        def model(request):
            if request.schema is None:
                return f"The {request.role} thinks: {request.prompt[-200:]}"
            if request.role != "controller":
                way = (advice or {}).get(request.role, "up")
                return json.dumps({"direction": way, "argument": f"{request.role} says so"})
            step = int(request.prompt.partition(", step ")[2].partition(".")[0])
            return json.dumps({"direction": ways[step - 1], "followed": followed, "reason": "why"})

        Path("map.txt").write_text("\n".join(rows.split()))
        config = {"map": "map.txt", "map_view": "text", "episodes": 1, "steps": len(ways)} | config
        return simledger.record("latent", config=config, model=model, embedder=embedder)

    return record


def few_letters(text):
    return [text.count(letter) + 0.5 for letter in "aeht0123"]
