"""One codec for each wire format. Start at `codec.py`."""

from simledger.engine.gateway.apis.chat import ChatCompletions
from simledger.engine.gateway.apis.codec import Codec
from simledger.engine.gateway.apis.embeddings import Embeddings
from simledger.engine.gateway.apis.messages import Messages
from simledger.engine.gateway.apis.responses import Responses

CHAT, RESPONSES, MESSAGES, EMBEDDINGS = ChatCompletions(), Responses(), Messages(), Embeddings()

# By the path under a base URL, which is also how a program's log names its API.
CODECS: dict[str, Codec] = {each.path: each for each in (CHAT, RESPONSES, MESSAGES, EMBEDDINGS)}
# Those that a scenario's chat can go through, by the names that `Model(api=)` takes.
CHAT_APIS: dict[str, Codec] = {"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}
