"""Messages are written for the command line. Raised in Python, they name keywords, not flags."""

import re
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

from simledger.events.errors import SimledgerError

F = TypeVar("F", bound=Callable[..., Any])

_RENAMED = {
    "set": "config",
    "price": "prices",
    "timeout": "timeout_s",
    "run": "runs",
    "with-source": "source",
}
_RENAMED_IN = {"pack": {"scenario": "source"}}  # by function
_SWITCHES = {"switch-endpoint", "allow-unusable", "retry-failed", "dry-run", "with-source"}
_WITH_A_VALUE = (
    "against api-key-env ask at base-url budget choices cluster concurrency effects embedder flip "
    "format head max-calls measure model models name order out output price reject reply retries "
    "reuse run samples scenario seed seeds set show store timeout where workers"
)
_VALUE = r"https?://[^\s,]*[^\s,.]|rerun\b|keep\b|packed\b|arrival\b|\w{12}-\d+|\S+\.py\b"
_FLAG = re.compile(
    rf"(?<![\w-])--({'|'.join([*_SWITCHES, *_WITH_A_VALUE.split()])})(?![\w-])"
    rf"(?: (?:({_VALUE}|(?<=--reuse )[\w@=+-]+)|(\S+)=IN,OUT|([\w.-]+)=(\w+)|([A-Z]+|\d+)\b))?"
)
_COMMAND = re.compile(r"`simledger (resume|fork|label|results)((?: [^`]*)?)`")


def with_keywords(function: F) -> F:
    renamed = _RENAMED | _RENAMED_IN.get(function.__name__, {})

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except SimledgerError as error:
            message = _FLAG.sub(partial(_as_keyword, renamed), str(error))
            error.args = (_COMMAND.sub(_as_call, message),)
            raise

    return cast(F, call)


def _as_keyword(renamed: dict[str, str], found: re.Match[str]) -> str:
    flag, text, priced, key, value, placeholder = found.groups()
    keyword = renamed.get(flag, flag.replace("-", "_"))
    if flag in _SWITCHES:
        return f"{keyword}=True{found[0].removeprefix(f'--{flag}')}"
    if priced or key:
        return f'{keyword}={{"{priced or key}": {"(IN, OUT)" if priced else value}}}'
    return f'{keyword}="{text}"' if text else f"{keyword}={placeholder or ''}"


def _as_call(found: re.Match[str]) -> str:
    arguments = found[2].replace(" -- COMMAND", " command=[...]")
    subject, *keywords = re.split(r' (?=[a-z_]+=[A-Z"\[])', arguments)
    name = subject.strip().strip("'")
    function = "load_study" if found[1] == "results" else found[1]
    return f"`simledger.{function}({', '.join([*[repr(name)] * bool(name), *keywords])})`"
