"""What a model function returned, read as a codec reads a server's reply."""

from typing import Any

import msgspec
from msgspec.structs import replace

from simledger.engine.gateway.apis.codec import outcome_of, tool_calls_of
from simledger.engine.gateway.apis.errors import unfinished
from simledger.engine.keys import Secrets
from simledger.engine.models import Model
from simledger.engine.requests import EmbeddingResponse, ModelRequest, Request, Response
from simledger.events.encoding import clean_text, encode, plain


def response_from(
    returned: Any, request: ModelRequest, model: Model, secrets: Secrets
) -> Response | EmbeddingResponse:
    if not isinstance(request, Request):
        return EmbeddingResponse.of(model.name, returned)
    if isinstance(returned, str):
        return Response(secrets.redact(clean_text(returned)), model=model.name, role=request.role)
    if not isinstance(returned, Response):
        kind = type(returned).__name__
        raise TypeError(f"it must return the reply's text or a Response, not a {kind}")
    fields = plain(returned) | {
        "text": returned.text or "",
        "tool_calls": returned.tool_calls or (),
    }
    response = msgspec.json.decode(secrets.redact(encode(plain(fields)).decode()), type=Response)
    if (outcome := outcome_of(response.finish_reason)) is None:
        raise unfinished(response.finish_reason)
    calls = tool_calls_of(response.tool_calls, request)
    return replace(response, tool_calls=calls, outcome=outcome, model=model.name, role=request.role)
