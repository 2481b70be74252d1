"""One codec for each wire format. Start at `codec.py`."""

from simledger.engine.gateway.apis.chat import ChatCompletions
from simledger.engine.gateway.apis.codec import Codec
from simledger.engine.gateway.apis.completions import Completions
from simledger.engine.gateway.apis.embeddings import Embeddings
from simledger.engine.gateway.apis.gemini import Gemini, GeminiEmbeddings
from simledger.engine.gateway.apis.messages import Messages
from simledger.engine.gateway.apis.ollama import OllamaChat, OllamaEmbeddings, OllamaGenerate
from simledger.engine.gateway.apis.responses import Responses

CHAT, RESPONSES, MESSAGES, EMBEDDINGS = ChatCompletions(), Responses(), Messages(), Embeddings()
_OF_PROGRAMS = (Gemini(), GeminiEmbeddings(), OllamaChat(), OllamaGenerate(), OllamaEmbeddings())

# By the name that a program's log gives its API. The first whose route fits takes a request.
CODECS: dict[str, Codec] = {
    each.path: each
    for each in (*_OF_PROGRAMS, CHAT, Completions(), RESPONSES, MESSAGES, EMBEDDINGS)
}
# Those that a scenario's chat can go through, by the names that `Model(api=)` takes.
CHAT_APIS: dict[str, Codec] = {"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}
