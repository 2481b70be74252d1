"""What a run asks of the outside world.

A question is known by the digest of its whole content (`key`) and by how many equal questions
came before it (`sample`).
"""

from collections.abc import Callable
from typing import Any, ClassVar

import msgspec

from simledger.engine.streams import Stream, derive_seed
from simledger.events.core import Answer, EffectRan, LlmCalled, TextEmbedded
from simledger.events.log import text_of

OUTPUT_CAPS = ("max_completion_tokens", "max_tokens")


class Question(msgspec.Struct, frozen=True):
    answer_type: ClassVar[type[Answer]]
    key: str
    sample: int


class Request(Question, frozen=True):
    """A chat call, as a model function receives it."""

    answer_type = LlmCalled
    messages: list[dict[str, Any]]
    role: str
    schema: dict[str, Any] | None
    params: dict[str, Any]
    run_seed: int

    @property
    def prompt(self) -> str:
        """The text of all the messages, with a blank line between them."""
        return "\n\n".join(map(text_of, self.messages))

    @property
    def seed(self) -> int:
        """Differs by run, request and sample. It fits the 31 bits that every server takes."""
        return derive_seed(self.run_seed, f"{self.key}/{self.sample}") % 2**31

    def random(self) -> Stream:
        """A new stream from this call's seed, for a model function that draws."""
        return Stream(self.seed)


class TextToEmbed(Question, frozen=True):
    answer_type = TextEmbedded
    text: str


class EffectToRun(Question, frozen=True):
    answer_type = EffectRan
    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
