"""Which model answers for each role, and which embedder."""

import struct
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING

from msgspec.structs import replace

from simledger.engine.access import Access
from simledger.engine.models.embedders import LOCAL_EMBEDDERS
from simledger.engine.models.endpoint import Endpoint
from simledger.engine.questions import EffectToRun, Question, Request, TextToEmbed
from simledger.events.core import Answer, LlmCalled, TextEmbedded
from simledger.events.encoding import clean_text, plain
from simledger.events.errors import BadInput, SimledgerError, Stopped

if TYPE_CHECKING:
    from simledger.engine.models.server import Server

RULES = "rules"
DEFAULT_ROLE = "default"
EMBEDDER = "(embedder)"  # stands for it where it is listed among the roles
FUNCTION = "function:"

ModelFunction = Callable[[Request], str]
Model = str | ModelFunction
Models = Model | Mapping[str, Model]
Embedder = str | Callable[[str], Sequence[float]]


def by_role(models: Models | None) -> dict[str, Model]:
    if models is None:
        return {}
    return dict(models) if isinstance(models, Mapping) else {DEFAULT_ROLE: models}


def name_of(model: Model | Embedder) -> str:
    """The name that the log gives a model."""
    if not isinstance(model, str):
        return FUNCTION + getattr(model, "__name__", type(model).__name__)
    if not model.strip():
        raise BadInput("A model's name is blank. Give a name, such as rules or gpt-4o-mini.")
    return model


def is_served(name: str) -> bool:
    """Whether a model of this name is reached through a server."""
    return name != RULES and name not in LOCAL_EMBEDDERS and not name.startswith(FUNCTION)


def served_among(models: Mapping[str, str], embedder: str) -> list[str]:
    return list(filter(is_served, (*models.values(), embedder)))


def models_text(models: Mapping[str, Model]) -> str:
    """Such as `gpt-4o-mini, editor=gpt-4o`."""
    roles = sorted(models, key=lambda role: (role != DEFAULT_ROLE, role))
    return ", ".join(f"{role}=" * (role != DEFAULT_ROLE) + name_of(models[role]) for role in roles)


class Roster:
    def __init__(
        self,
        models: Mapping[str, Model],
        embedder: Embedder,
        rules: ModelFunction | None,
        access: Access,
        endpoint: Callable[[], Endpoint],
    ) -> None:
        """`endpoint` is called when a server is first needed, and may refuse."""
        self.names = {role: name_of(models[role]) for role in sorted(models)}
        self.embedder_name = name_of(embedder)
        self._functions = {role: rules if m == RULES else m for role, m in models.items()}
        self._served = {role: is_served(name) for role, name in self.names.items()}
        self._embed = LOCAL_EMBEDDERS.get(embedder) if isinstance(embedder, str) else embedder
        self._access = access
        self._endpoint = endpoint
        self._server: Server | None = None
        if access.budget is not None and any(n.startswith(FUNCTION) for n in self.names.values()):
            raise BadInput(
                "A function has no price, so a dollar budget cannot hold. Use max_calls."
            )

    @property
    def served(self) -> list[str]:
        return served_among(self.names, self.embedder_name)

    @property
    def functions(self) -> dict[str, Callable[..., object]]:
        """The models that are functions in this process, by role."""
        by_role = {**self._functions, EMBEDDER: self._embed}
        return {role: model for role, model in by_role.items() if callable(model)}

    @property
    def rule_based(self) -> set[str]:
        return {role for role, name in self.names.items() if name == RULES}

    def server(self) -> "Server":
        if self._server is None:
            from simledger.engine.models.server import Server

            self._server = Server(self._endpoint(), self._access, self.served)
        return self._server

    def name_for(self, question: Question) -> str:
        if isinstance(question, Request):
            return self.names.get(question.role) or self.names[DEFAULT_ROLE]
        return self.embedder_name

    def answers_here(self, question: Question) -> bool:
        """Whether a function in this process answers, with no server and no journal."""
        if isinstance(question, Request):
            return not self._served.get(question.role, self._served[DEFAULT_ROLE])
        return not isinstance(question, EffectToRun) and not is_served(self.embedder_name)

    def answer(self, question: Question) -> Answer:
        name = self.name_for(question)
        try:
            if isinstance(question, Request):
                return LlmCalled(question.key, question.sample, name, self._chat(question), "ok")
            assert isinstance(question, TextToEmbed)
            if self._embed is None:
                raise BadInput(f"The embedder is {name}. Pass it as embedder=, from Python.")
            packed = pack_vector(self._embed(question.text))
            return TextEmbedded(question.key, question.sample, name, question.text, packed)
        except SimledgerError:
            raise
        except Exception as error:
            raise Stopped(f"The model {name} raised an error") from error

    def _chat(self, request: Request) -> str:
        function = self._functions.get(request.role, self._functions[DEFAULT_ROLE])
        if function is None:
            raise BadInput(
                "This scenario has no rule-based players. Name a model with --model, "
                "or give it some with @scenario(rules=...)."
            )
        if isinstance(function, str):
            raise BadInput(f"The model is {function}. Pass it as model=, from Python.")
        if request.params:  # they are logged afterwards, so the function gets its own
            request = replace(request, params=deepcopy(request.params))
        text = function(request)
        if not isinstance(text, str):
            raise TypeError(f"it must return the reply's text, not a {type(text).__name__}")
        return clean_text(text)


def pack_vector(vector: Sequence[float]) -> bytes:
    values = plain(vector)
    return struct.pack(f"<{len(values)}f", *values)
