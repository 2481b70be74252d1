"""One attempt at a chat or embedding call, through the openai SDK."""

import asyncio
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import httpx2
import msgspec
import openai

from simledger.engine.access import Access
from simledger.engine.journal import Receipt
from simledger.engine.models import wire
from simledger.engine.models.dialect import Dialect, unsupported_in
from simledger.engine.models.endpoint import Endpoint
from simledger.engine.models.failures import PassingFailure, Rejection, failure_of, warn
from simledger.engine.models.prices import Prices
from simledger.engine.models.roster import pack_vector
from simledger.engine.questions import OUTPUT_CAPS, Question, Request, TextToEmbed
from simledger.events.core import Answer, LlmCalled, TextEmbedded
from simledger.events.encoding import encode, plain
from simledger.events.errors import Stopped

BUDGET_OUTPUT_CAP = 4096  # tokens, for a request with no cap under a dollar budget
_MAX_IMAGE_TOKENS = 50_000  # gpt-4o-mini bills up to 48,169 for one image
_TEMPLATE_TOKENS = 256  # for what a server adds to the prompt
_RETRIES_BEFORE_CONTACT = 2  # a server that has never answered is more likely a wrong address


class Server:
    def __init__(self, endpoint: Endpoint, access: Access, models: Iterable[str]) -> None:
        self._address = endpoint.address
        self._timeout_s = access.timeout_s
        self._secrets = endpoint.secrets()
        self._prices = Prices(self._address, access.prices)
        self._output_cap = None if access.budget is None else BUDGET_OUTPUT_CAP
        self._dialects: defaultdict[str, Dialect] = defaultdict(Dialect)
        self._has_answered = self._has_rejected = False
        key = endpoint.key()
        if access.budget is not None:
            self._prices.require(models)
        self._client = openai.AsyncOpenAI(
            base_url=endpoint.url,
            api_key=key or "none",
            default_query=endpoint.query,
            default_headers={} if endpoint.is_default else _without_openai_headers(key),
            timeout=httpx2.Timeout(access.timeout_s, connect=min(access.timeout_s, 10)),
            max_retries=0,  # each attempt must pass the budget, so the courier retries
        )

    async def close(self) -> None:
        await self._client.close()

    def ceiling_usd(self, question: Question, model: str) -> float:
        """The most that the call can cost. A token is never shorter than a byte."""
        if isinstance(question, TextToEmbed):
            return self._prices.usd(model, len(question.text.encode()) + 2, 0) or 0.0
        assert isinstance(question, Request)
        body = self._dialects[model].body(question, model, BUDGET_OUTPUT_CAP)
        sent = encode(body)
        tokens_in = len(sent) + _TEMPLATE_TOKENS + sent.count(b'"image_url":') * _MAX_IMAGE_TOKENS
        tokens_out = max(int(body.get(name) or 0) for name in OUTPUT_CAPS)
        return self._prices.usd(model, tokens_in, tokens_out) or 0.0

    async def ask(self, question: Question, model: str) -> tuple[Answer, Receipt]:
        if isinstance(question, TextToEmbed):
            return await self._embed(question, model)
        assert isinstance(question, Request)
        try:
            reply, adaptations = await self._chat(question, model)
        except Rejection as rejection:
            if not self._has_rejected:  # a scenario may let the agent abstain, and say nothing
                self._has_rejected = True
                warn("rejected", model=model, cause=rejection.message)
            call = (question.key, question.sample, model)
            answer = LlmCalled(*call, rejection.message, "rejected", role=question.role)
            return answer, Receipt(question.key, question.sample, usd=0.0)
        choice, usage = reply.choices[0], wire.Usage.of(reply.usage)
        answer = LlmCalled(
            question.key,
            question.sample,
            model,
            choice.text,
            choice.outcome,
            role=question.role,
            tool_calls=choice.tool_calls(question.key, question.sample),
            input_tokens=usage.prompt_tokens,
            output_tokens=usage.output_tokens,
        )
        receipt = Receipt(question.key, question.sample, adaptations=adaptations)
        receipt.provider_id, receipt.cached_tokens = str(reply.id or "") or None, usage.cached
        if usage.prompt_tokens is not None and usage.output_tokens is not None:
            tokens = (usage.prompt_tokens, usage.output_tokens, usage.cached or 0)
            receipt.usd = self._prices.usd(model, *tokens)
        return answer, receipt

    async def _chat(self, request: Request, model: str) -> tuple[wire.Completion, tuple[str, ...]]:
        dialect, tried = self._dialects[model], set()
        while True:
            body = dialect.body(request, model, self._output_cap)
            adaptations = tuple(sorted(dialect.adaptations))
            try:
                return await self._post("/chat/completions", body, wire.Completion), adaptations
            except Rejection as rejection:
                adaptation = dialect.adaptation_for(rejection, body)
                if adaptation is None and (name := unsupported_in(rejection, request.params)):
                    raise Stopped(  # it would refuse every such call, not just this one
                        f"{model} takes no parameter {name!r}: {rejection.message}\n"
                        "Take it out of the scenario, and use `simledger fork`."
                    ) from None
                if adaptation is None or adaptation in tried:
                    raise
                tried.add(adaptation)
                if adaptation not in dialect.adaptations:
                    dialect.adaptations.add(adaptation)
                    warn("adapting", model=model, to=adaptation, cause=rejection.message)

    async def _embed(self, question: TextToEmbed, model: str) -> tuple[Answer, Receipt]:
        body = {"model": model, "input": question.text}
        try:
            reply = await self._post("/embeddings", body, wire.Embeddings)
        except Rejection as rejection:
            raise Stopped(f"{model} would not embed a text: {rejection.message}") from None
        tokens = wire.Usage.of(reply.usage).prompt_tokens
        packed = pack_vector(reply.data[0].embedding)
        usd = None if tokens is None else self._prices.usd(model, tokens, 0)
        answer = TextEmbedded(question.key, question.sample, model, question.text, packed, tokens)
        return answer, Receipt(question.key, question.sample, usd)

    async def _post(self, path: str, body: dict[str, Any], kind: type[wire.Body]) -> wire.Body:
        response = await self._send(path, body)
        self._has_answered = True
        content = self._read(response.text)
        if not response.is_success or (isinstance(content, dict) and content.get("error")):
            raise failure_of(
                response.status_code, content, response.headers, self._address, body["model"]
            )
        try:
            return msgspec.convert(content, kind)
        except msgspec.ValidationError:
            start = " ".join(str(content).split())[:120]
            problem = f"{self._address} answered 200, but with no reply in it: {start}"
        raise PassingFailure(problem, maybe_billed=True)

    async def _send(self, path: str, body: dict[str, Any]) -> httpx2.Response:
        try:
            async with asyncio.timeout(self._timeout_s):  # the SDK's starts anew with every byte
                return await self._client.post(path, body=body, cast_to=httpx2.Response)
        except TimeoutError as error:
            cause: BaseException | None = error
        except openai.APIStatusError as error:
            return error.response
        except openai.APIConnectionError as error:
            cause = error.__cause__
        # Raised out here, with no context: the SDK's error can hold the URL and its secrets.
        if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
            failure = PassingFailure(f"{self._address} cannot be reached. Is the server running?")
            if not self._has_answered:
                failure.max_retries = _RETRIES_BEFORE_CONTACT
            raise failure
        problem = f"The call to {self._address} broke off ({type(cause).__name__})."
        raise PassingFailure(problem, maybe_billed=True)

    def _read(self, text: str) -> Any:
        """JSON if it is that, else text. Secrets go first, in case the server echoes one."""
        for secret in self._secrets:
            for spelling in secret, json.dumps(secret)[1:-1].replace("/", r"\/"):
                text = text.replace(spelling, "[redacted]")
        try:
            return plain(json.loads(text, parse_constant=str))  # msgspec refuses lone surrogates
        except (ValueError, RecursionError):
            return text


def _without_openai_headers(key: str | None) -> dict[str, Any]:
    """The SDK reads these from the environment. They are meant for OpenAI, not any server."""
    custom = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    names = [line.partition(":")[0].strip() for line in custom if ":" in line]
    others = [name for name in names if name.lower() != "authorization"]
    omitted = dict.fromkeys(["OpenAI-Organization", "OpenAI-Project", *others], openai.omit)
    return {**omitted, "Authorization": f"Bearer {key or 'none'}"}
