"""What a scenario gets back from outside, and how a model's text becomes a value."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from simledger.events.core import LlmCalled, Outcome

if TYPE_CHECKING:
    from pydantic import BaseModel

    from simledger.engine.prompts import Prompt

T = TypeVar("T")

_FENCED = re.compile(r"```(?:[\w-]*\n)?(.*?)```", re.DOTALL)


class Chat(msgspec.Struct, frozen=True):
    """The arguments of `Run.chat`."""

    prompt: "Prompt"
    role: str
    schema: "type[BaseModel] | None"
    parse: Callable[[Any], Any] | None
    params: dict[str, Any]
    attempts: int
    partial: bool
    share: bool


class Result(msgspec.Struct, Generic[T], frozen=True):
    """A recorded value, and the place to cite it from."""

    seq: int
    value: T


class Reply(Result[T], frozen=True):
    """`text` is just as the model sent it. Without a schema, `value` is that less any thinking."""

    text: str
    outcome: Outcome
    tool_calls: tuple[dict[str, Any], ...]

    @property
    def message(self) -> dict[str, Any]:
        """This reply as the assistant's turn of a longer chat."""
        calls = {"tool_calls": list(self.tool_calls)} if self.tool_calls else {}
        return {"role": "assistant", "content": self.text, **calls}


class Embedding(msgspec.Struct, frozen=True):
    seq: int
    vector: tuple[float, ...]


class UnusableReply(Exception):
    """No attempt gave a usable reply. Catch it to let an agent abstain, and cite it as a cause."""

    def __init__(self, reply: Reply[Any], attempts: int) -> None:
        super().__init__(
            f"The model's reply was {reply.outcome} (event {reply.seq}, attempt {attempts}): "
            f"{reply.text[:300]!r}"
        )
        self.seq, self.outcome, self.text = reply.seq, reply.outcome, reply.text


class EffectFailed(Exception):
    """The function given to `run.effect` raised. The log has its error, so a replay fails alike."""

    def __init__(self, message: str, seq: int) -> None:
        super().__init__(message)
        self.seq = seq


def read_reply(answer: LlmCalled | Reply[Any], chat: Chat) -> tuple[Outcome, Any, bool]:
    """The outcome to log, the value, and whether the scenario can use it."""
    cut = answer.outcome == "truncated"
    if answer.outcome in ("refused", "rejected") or (cut and not chat.partial):
        return answer.outcome, None, False
    if answer.tool_calls and "tools" in chat.params:
        return "truncated" if cut else "ok", None, True
    try:
        value: Any = (
            _read_json(answer.text, chat.schema) if chat.schema else after_thinking(answer.text)
        )
        if value == "":
            raise ValueError
        if chat.parse:
            value = _finite(chat.parse(value))
    except ValueError:
        fault: Outcome = "invalid" if after_thinking(answer.text) else "empty"
        return "truncated" if cut else fault, None, False
    return "truncated" if cut else "ok", value, True


def after_thinking(text: str) -> str:
    """Some servers open the think tag in the prompt, so only the closing one shows."""
    answer = text.rpartition("</think>")[2].strip()
    return "" if answer.startswith("<think>") else answer


def _read_json(text: str, schema: "type[BaseModel]") -> Any:
    with suppress(ValueError):  # as it stands first: a string in it may hold a fence or a tag
        return _finite(schema.model_validate_json(text))
    answer = after_thinking(text)
    if len(fenced := _FENCED.findall(answer)) == 1:
        with suppress(ValueError):
            return _finite(schema.model_validate_json(fenced[0]))
    # Prose around one object is fine. Two objects fail here, since choosing would be a guess.
    lone_object = answer[answer.find("{") : answer.rfind("}") + 1] if answer[:1] != "[" else answer
    return _finite(schema.model_validate_json(lone_object))


def _finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("not a finite number")
    if isinstance(value, list | tuple):
        for item in value:
            _finite(item)
    elif isinstance(value, dict) or hasattr(value, "model_fields_set"):
        for item in (value if isinstance(value, dict) else vars(value)).values():
            _finite(item)
    return value
