"""Random local search: it moves and splits the loops of the best mapping so far."""

import json
import re
from typing import Any

from simledger import Stream
from simledger.scenarios.economy.players.parsing import Scene

_MAPPINGS_A_TURN = 5


def plays(scene: Scene) -> bool:
    return "mappings" in scene.role_prompt


def wakes(scene: Scene) -> bool:
    return True


def act(scene: Scene) -> str:
    if scene.role in ("historian", "planner"):
        return "Keep searching near the best mapping."
    best = re.findall(r"^Best so far: (\{.*\})", scene.transcript, re.MULTILINE)[-1]
    mappings = [json.loads(best) for _ in range(_MAPPINGS_A_TURN)]
    for mapping in mappings:
        for _ in range(scene.stream.randint(1, scene.number) if mapping["loops"] else 0):
            _change(mapping["loops"], scene.stream)
    return "\n".join(map(json.dumps, mappings))


def _change(loops: list[list[Any]], stream: Stream) -> None:
    """Move a loop, or a factor of it, to another depth."""
    loop = stream.choice(loops)
    part = stream.choice([n for n in range(2, loop[1] + 1) if loop[1] % n == 0] or [1])
    loop[1] //= part
    loops.insert(stream.randint(0, len(loops)), [loop[0], part])
    loops[:] = [each for each in loops if each[1] > 1] or loops[:1]
