"""The game's objects, and what the scenario logs besides its calls."""

from itertools import product

from simledger import Event

FEATURES = {"colour": ("red", "blue"), "shape": ("circle", "square"), "size": ("small", "large")}
OBJECTS = tuple(map("_".join, product(*FEATURES.values())))
CANDIDATES = 4

SENDER, RECEIVER = "sender", "receiver"
PUBLIC = "public"  # the owner of memory that both agents read


class RoundDrawn(Event, tag="round.drawn"):
    """Each agent sees the candidates in its own order, so the sender cannot signal a position."""

    round: int
    target: str
    sender_sees: tuple[str, ...]
    receiver_sees: tuple[str, ...]


class MessageSent(Event, tag="message.sent"):
    round: int
    message: str
    rationale: str


class GuessMade(Event, tag="guess.made"):
    round: int
    choice: int  # from 1, in the receiver's order
    guess: str
    rationale: str


class RoundPlayed(Event, tag="round.played"):
    """`invalid` names the agent that gave no usable reply, which makes the round a miss."""

    round: int
    target: str
    message: str | None
    guess: str | None
    success: bool
    invalid: str | None


class MemoryChanged(Event, tag="memory.changed"):
    """One entry got a new text. An empty text removes it, and `cut` says that it was shortened."""

    round: int
    owner: str
    entry: str
    text: str
    cut: bool


class ChangeRefused(Event, tag="change.refused"):
    round: int
    reason: str
