"""A repeated game: the prisoner's dilemma with noise, for two players or more."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from simledger import Stream, portable
from simledger.scenarios.skills.game import Game, Player

ROUNDS = 10
FLIP_CHANCE = 0.05
POINTS = {("C", "C"): 3, ("C", "D"): 0, ("D", "C"): 5, ("D", "D"): 1}  # by (own, other's)


class Move(BaseModel):
    move: Literal["C", "D"]


class Dilemma(Game):
    rules = (
        f"You play {ROUNDS} rounds of the prisoner's dilemma. In each, all players at once "
        "cooperate (C) or defect (D). Against each other player you get 3 points if both "
        "cooperate, 1 if both defect, 5 if only you defect, and 0 if only you cooperate. Each move "
        f"is flipped by mistake with a chance of {FLIP_CHANCE:.0%}. Your payoff is your mean "
        'points. Answer C or D, as JSON: {"move": MOVE}'
    )
    first_strategy = "Always cooperate."
    margin = 0.05
    turns = ROUNDS

    async def play(self, players: Sequence[Player], random: Stream) -> list[float]:
        points: list[list[int]] = [[] for _ in players]
        for number in range(1, ROUNDS + 1):
            moves = []
            for player in players:
                # An unusable reply counts as C. As D, it would reward an edit that breaks replies.
                chosen = await player.act(
                    f"Round {number}. Your move?", schema=Move, default=Move(move="C")
                )
                is_flipped = random.random() < FLIP_CHANCE
                moves.append({"C": "D", "D": "C"}[chosen.move] if is_flipped else chosen.move)
            for seat, (player, own) in enumerate(zip(players, moves, strict=True)):
                others = moves[:seat] + moves[seat + 1 :]
                points[seat] += (POINTS[own, other] for other in others)
                player.tell(f"You played {own}. They played {', '.join(others)}.")
        return [portable.mean(each) for each in points]
