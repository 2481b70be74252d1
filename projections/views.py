"""The SQL of the views. Names in a log are a stranger's text, so all of them are quoted."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from simledger.events.core import CORE_TYPES, MessageAdded
from simledger.events.log import Log, text_of
from simledger.events.shapes import common_shape, shape_of

_SQL_TYPES = {"int": "BIGINT", "float": "DOUBLE", "str": "VARCHAR", "bool": "BOOLEAN"}
_ENVELOPE = ("run", "seq", "actor", "causes")

CALLS = """
SELECT run, seq, actor, causes,
    coalesce(data ->> 'role', 'default') AS role,
    data ->> 'model' AS model,
    prompt_text(run, (data -> 'prompt')::BIGINT) AS prompt,
    data ->> 'text' AS reply,
    data ->> 'outcome' AS outcome,
    (data -> 'input_tokens')::BIGINT AS input_tokens,
    (data -> 'output_tokens')::BIGINT AS output_tokens,
    cost,
    latency_s,
    data -> 'params' AS params,
    data -> 'tool_calls' AS tool_calls
FROM (
    SELECT *, data ->> 'request' AS request, (data -> 'sample')::BIGINT AS sample
    FROM events WHERE type = 'llm.called'
) LEFT JOIN receipts USING (run, request, sample)
"""


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""').replace("\0", "") + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''").replace("\0", "") + "'"


def sql_type(shape: Any, *, wide: bool = False) -> str:
    match shape:
        case "int" if wide:
            return "HUGEINT"
        case str():
            return _SQL_TYPES.get(shape, "JSON")
        case [item]:
            return f"{sql_type(item, wide=wide)}[]"
        case dict() if shape and len({name.lower() for name in shape}) == len(shape):
            fields = (f"{quoted(name)} {sql_type(s, wide=wide)}" for name, s in shape.items())
            return f"STRUCT({', '.join(fields)})"
    return "JSON"


@dataclass
class TypedView:
    """One event type as a table. It has every field that any run gave the type."""

    tags: set[str] = field(default_factory=set)
    shapes: defaultdict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def wide_integers_query(self) -> str:
        """Gives a row if some integer may not fit a BIGINT."""
        return rf"SELECT 1 {self._source} AND regexp_matches(data, '[:\[,]-?\d{{19}}') LIMIT 1"

    def query(self, *, wide: bool) -> str:
        columns = list(_ENVELOPE)
        for name, shapes in self.shapes.items():
            pointer = literal("/" + name.replace("~", "~0").replace("/", "~1"))
            kind = sql_type(common_shape(shapes), wide=wide)
            value = f"nullif(events.data -> {pointer}, 'null')::{kind}"
            if kind == "VARCHAR":
                value = f"events.data ->> {pointer}"
            columns.append(f"{value} AS {quoted(f'data_{name}' if name in _ENVELOPE else name)}")
        return f"SELECT {', '.join(columns)} {self._source}"

    @property
    def _source(self) -> str:
        return f"FROM events WHERE events.type IN ({', '.join(map(literal, sorted(self.tags)))})"


def typed_views(logs: Iterable[Log], taken: set[str]) -> dict[str, TypedView]:
    """`offer.made` is the view `offer_made`, or `offer_made_events` if that name is taken."""
    found: defaultdict[str, TypedView] = defaultdict(TypedView)
    for shapes in (_core_shapes(), *(log.shapes() for log in logs)):
        for tag, shape in shapes.items():
            name = re.sub(r"\W", "_", tag.lower())
            view = found[f"{name}_events" if name in taken else name]
            view.tags.add(tag)
            for column, column_shape in shape.items():
                view.shapes[column].append(column_shape)
    return found


@cache
def _core_shapes() -> dict[str, dict[str, Any]]:
    return {tag: shape_of(kind) for tag, kind in CORE_TYPES.items()}


class PromptTexts:
    """Spells out only the prompts that a query shows. All of a long chat's would be quadratic."""

    def __init__(self, logs: Iterable[Log]) -> None:
        self._logs = {log.name: log for log in logs}
        self._messages: dict[str, dict[int, tuple[int | None, str, str]]] = {}

    def text(self, run: str, last_message: int) -> str:
        if run not in self._messages:
            self._messages[run] = self._read(self._logs[run])
        turns, seq = list[tuple[str, str]](), last_message
        while message := self._messages[run].get(seq):
            turns.append(message[1:])
            seq = message[0] or 0
        if len(turns) == 1:
            return turns[0][1]
        return "\n\n".join(f"{role}: {text}" for role, text in reversed(turns))

    @staticmethod
    def _read(log: Log) -> dict[int, tuple[int | None, str, str]]:
        messages: dict[int, tuple[int | None, str, str]] = {}
        for record in log.events(MessageAdded):
            message, earlier = record.data, messages.get(record.data.same_as or 0)
            text = earlier[2] if earlier else text_of({"content": message.content})
            messages[record.seq] = (min(record.causes, default=None), message.role, text)
        return messages
