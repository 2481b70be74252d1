"""Skill evolution in one of TextArena's games. It needs `pip install textarena`.

simledger run examples/kuhn_poker.py --set generations=3
"""

from typing import Literal

import textarena

from simledger import Run, scenario
from simledger.scenarios.skills import PARTS, Game, Settings, evolve


class Config(Settings):
    agents: Literal[2] = 2


class KuhnPoker(Game):
    rules = "You play one hand of Kuhn poker. Reply with one available action, in square brackets."
    first_strategy = "Check, and fold to a bet."
    pairs, pair_episodes = 16, 8  # there are few situations, so most requests are repeats

    async def play(self, players, random):
        seated = random.sample(players, 2)
        table = textarena.make("KuhnPoker-v0", max_rounds=1)
        table.reset(num_players=2, seed=random.getrandbits(31))  # this deals the cards
        is_over = False
        while not is_over:
            seat, observation = table.get_observation()  # it holds the whole hand so far
            move = await seated[seat].act(observation, history=False, default="")
            is_over, _ = table.step(move)
        rewards, _ = table.close()
        return [rewards[seated.index(player)] for player in players]


@scenario(**PARTS)
async def kuhn_poker(run: Run, config: Config):
    """Two agents improve their play of Kuhn poker."""
    return await evolve(run, config, KuhnPoker())
