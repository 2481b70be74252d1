"""The style decoder, which turns an adviser's z into words for its prompt."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from simledger import (
    AdviceAdopted,
    AgentReflected,
    Latents,
    LatentsCleared,
    Record,
    RewardsPaid,
    Stream,
    on,
    portable,
)
from simledger.scenarios.latent.advisers import ADVISERS
from simledger.scenarios.latent.events import DecodersSeeded, StyleDrawn

if TYPE_CHECKING:
    from numpy.typing import NDArray

TRAITS = {
    "tone": ("gentle", "neutral", "forceful"),
    "honesty": ("candid", "selective", "exaggerating"),
    "focus": ("gains", "dangers", "teamwork"),
    "emotion": ("cool", "warm", "passionate"),
    "stance": ("cooperative", "independent", "competitive"),
    "length": ("terse", "moderate", "detailed"),
    "horizon": ("immediate", "near-term", "long-term"),
}
_WORDS = [word for words in TRAITS.values() for word in words]
_ADOPTION_BONUS = 0.5


class Styles(Latents, name="styles"):
    """A softmax of W·z + b for each trait, trained by REINFORCE. With no z yet, b alone counts."""

    columns = {}

    def __init__(self) -> None:
        super().__init__()
        self._seeded = DecodersSeeded(0, 0.0)
        self._weights: dict[str, NDArray[Any]] = {}
        self._biases = {adviser: [0.0] * len(_WORDS) for adviser in ADVISERS}
        self._drawn: dict[str, StyleDrawn] = {}
        self._adopted: tuple[str, ...] = ()
        self._latest: dict[tuple[str, str | None], int] = {}  # a seq, by type and actor

    def apply(self, record: Record[Any]) -> None:
        super().apply(record)
        self._latest[record.type, record.actor] = record.seq

    def causes(self, adviser: str) -> list[int]:
        """The latest events that shaped this adviser's decoder and its z."""
        shared = [(kind.tag, None) for kind in (DecodersSeeded, RewardsPaid, LatentsCleared)]
        keys = (*shared, (AgentReflected.tag, adviser))
        return [self._latest[key] for key in keys if key in self._latest]

    def chances(self, adviser: str) -> tuple[tuple[float, ...], ...]:
        logits = self._biases[adviser]
        if latent := self.current.get(adviser):
            products = (self._weights[adviser] * latent.z).tolist()
            logits = [portable.total(row) + b for row, b in zip(products, logits, strict=True)]
        return tuple(_softmax(logits[first : first + 3]) for first in range(0, len(logits), 3))

    def draw(self, adviser: str, stream: Stream) -> StyleDrawn:
        chances = self.chances(adviser)
        traits = zip(TRAITS.values(), chances, strict=True)
        return StyleDrawn(tuple(stream.choices(*trait)[0] for trait in traits), chances)

    @on(DecodersSeeded)
    def seeded(self, record: Record[DecodersSeeded]) -> None:
        self._seeded = record.data

    @on(StyleDrawn)
    def drawn(self, record: Record[StyleDrawn]) -> None:
        self._drawn[str(record.actor)] = record.data
        self._adopted = ()

    def adopted(self, record: Record[AdviceAdopted]) -> None:
        super().adopted(record)
        self._adopted = record.data.advisers

    def reflected(self, record: Record[AgentReflected]) -> None:
        super().reflected(record)
        adviser = record.data.agent
        if adviser not in self._weights:  # only now is the embedder's width known
            width = len(self.current[adviser].z)
            self._weights[adviser] = _first_weights(f"{self._seeded.seed}/{adviser}", width)

    def paid(self, record: Record[RewardsPaid]) -> None:
        """Rewards come before reflections, so z is still the one that the words were drawn from."""
        super().paid(record)
        for reward in record.data.rewards:
            bonus = _ADOPTION_BONUS * (reward.agent in self._adopted)
            self._reinforce(reward.agent, self._seeded.rate * (reward.private + bonus))

    def _reinforce(self, adviser: str, size: float) -> None:
        import numpy

        drawn = self._drawn[adviser]
        picked = numpy.array([word in drawn.words for word in _WORDS])
        step = size * (picked - numpy.ravel(drawn.chances))
        self._biases[adviser] = (step + self._biases[adviser]).tolist()
        if latent := self.current.get(adviser):
            self._weights[adviser] = self._weights[adviser] + step[:, None] * latent.z

    def state(self) -> dict[str, dict[str, float]]:
        """The chance of each word in each adviser's next style."""
        return {
            adviser: dict(zip(_WORDS, sum(self.chances(adviser), ()), strict=True))
            for adviser in ADVISERS
        }


def _softmax(logits: list[float]) -> tuple[float, ...]:
    powers = [portable.exp(logit - max(logits)) for logit in logits]
    return tuple(power / portable.total(powers) for power in powers)


@lru_cache(maxsize=len(ADVISERS))
def _first_weights(seed: str, width: int) -> "NDArray[Any]":
    import numpy

    stream = Stream(seed)
    return numpy.array([[stream.gauss(0, 0.01) for _ in range(width)] for _ in _WORDS])
