"""Rule-based stand-ins for the model. They read only their prompts, and know no references."""

import json
import re

from simledger import Request
from simledger.scenarios.economy.players import accelerator, cloudcast, finance, maths, research
from simledger.scenarios.economy.players.parsing import Scene, scene_of, words_in
from simledger.tasks import RESTATE

# The first that knows the scene plays.
_PLAYERS = (cloudcast, accelerator, finance, research, maths)
_OVERLAP = 0.6


def rules(request: Request) -> str:
    if request.role == "judge":
        return json.dumps({"met": _overlaps(request.prompt)})
    if request.prompt.endswith(RESTATE):
        return str(request.messages[1]["content"])  # it has no plainer way to say it
    scene = scene_of(request)
    if request.role == "editor":
        return json.dumps({"strategy": _rewrite(scene), "wake_up": scene.wake_up})
    player = next(each for each in _PLAYERS if each.plays(scene))
    if request.role == "waker":
        return "yes" if player.wakes(scene) else "no"
    text: str = player.act(scene)
    return text


def _rewrite(scene: Scene) -> str:
    """Change the operations that a strategy names, or else move its first number by one."""
    if maths.known(scene.strategy):
        return maths.rewrite(scene)
    step = scene.stream.choice((-1, 1))
    return re.sub(r"\d+", lambda n: str(max(1, int(n[0]) + step)), scene.strategy, count=1)


def _overlaps(prompt: str) -> bool:
    """A proxy for a judge: the answer has the item's numbers and most of its words."""
    rest, _, item = prompt.rpartition("\n\nItem:\n")
    if item.startswith("The answer contradicts"):
        return False
    wanted = words_in(item.removeprefix("The answer agrees with this:"))
    missing = wanted - words_in(rest.rpartition("\n\nAnswer:\n")[2])
    has_numbers = not any(word[0].isdigit() for word in missing)
    return has_numbers and len(missing) <= (1 - _OVERLAP) * len(wanted)
