"""OpenAI's legacy Completions, which only a recorded program asks."""

import re

from msgspec import convert

from simledger.engine.gateway.apis import chat, codec
from simledger.engine.gateway.apis.codec import Body, Tokens
from simledger.engine.requests import Request, Response


class Completions(chat.ChatCompletions):
    path = "completions"
    route = re.compile(codec.DEPLOYMENT + r"(?<!chat/)completions$")
    prompt_fields = ("prompt",)
    caps = ("max_tokens",)
    longest_reply = 16  # its default, which a budget's cap must not raise

    def read(self, body: Body, request: Request, tokens: Tokens) -> Response:
        def read_choice(choice: Body) -> Response:
            text, finish = convert(choice["text"], str), choice.get("finish_reason")
            logprobs = chat.logprobs_in(choice.get("logprobs"))
            return codec.response_of(body, tokens, text, finish, None, logprobs=logprobs)

        return codec.with_choices(list(map(read_choice, body["choices"])))

    def join(self, events: list[Body]) -> Body | None:
        body, choices = dict[str, object](), dict[int, Body]()
        for event in events:
            body |= {name: value for name, value in event.items() if value}
            for part in event.get("choices") or ():
                choice = choices.setdefault(part.get("index") or 0, {"text": ""})
                choice["text"] += part.get("text") or ""
                choice["finish_reason"] = part.get("finish_reason") or choice.get("finish_reason")
        is_whole = choices and all(choice["finish_reason"] for choice in choices.values())
        return body | {"choices": [choices[n] for n in sorted(choices)]} if is_whole else None

    def by_hand(self, text: str) -> tuple[Body, list[Body]]:
        choice = {"index": 0, "text": text, "finish_reason": "stop", "logprobs": None}
        whole = super().by_hand(text)[0] | {"object": "text_completion", "choices": [choice]}
        return whole, [whole]

    def _as_messages(self, given: object) -> list[Body]:
        return codec.texts_as_messages(given)
