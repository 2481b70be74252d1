"""The arguments and flags that commands share, and how their text is read."""

from collections.abc import Callable
from enum import StrEnum
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from simledger.engine.access import Access, AccessOptions
from simledger.engine.input_file import read_toml
from simledger.engine.models.roster import DEFAULT_ROLE
from simledger.events.errors import BadInput


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


def _option(flag: str, metavar: str, help: str) -> Any:
    return Option(flag, metavar=metavar, help=help, show_default=False)


RunArgument = Annotated[str, Argument(metavar="RUN", help="A name in the store, or a path.")]
StoreFlag = Annotated[
    Path | None, _option("--store", "DIR", "The folder of runs. Else SIMLEDGER_STORE, else ./runs.")
]
FormatFlag = Annotated[Format, Option("--format", case_sensitive=False, help="How to print.")]
ScenarioFlag = Annotated[
    str | None, _option("--scenario", "FILE", "The scenario's code, which you trust to run.")
]
NameFlag = Annotated[str | None, _option("--name", "NAME", "The new run's name.")]
SetFlag = Annotated[list[str] | None, _option("--set", "K=V", "A setting. May be repeated.")]
ConfigFlag = Annotated[
    Path | None, _option("--config", "F.toml", "Settings; --set overrides them.")
]
ModelFlag = Annotated[
    list[str] | None, _option("--model", "[ROLE=]NAME", "`rules`, or a model on the server.")
]
EmbedderFlag = Annotated[
    str | None, _option("--embedder", "NAME", "lexical, all-MiniLM-L6-v2, or one on the server.")
]
SwitchFlag = Annotated[
    bool, Option("--switch-endpoint", help="The same models are now at another endpoint.")
]


def _access(
    base_url: Annotated[
        str | None, _option("--base-url", "URL", "An OpenAI-compatible server.")
    ] = None,
    api_key_env: Annotated[
        str | None, _option("--api-key-env", "VAR", "The variable that holds that server's key.")
    ] = None,
    concurrency: Annotated[
        int, Option(metavar="N", help="Calls in flight at once.")
    ] = Access.concurrency,
    max_calls: Annotated[int | None, _option("--max-calls", "N", "Stop before call N + 1.")] = None,
    budget: Annotated[
        float | None, _option("--budget", "USD", "Stop before spending more.")
    ] = None,
    price: Annotated[
        list[str] | None, _option("--price", "MODEL=IN,OUT", "Dollars for a million tokens.")
    ] = None,
    timeout: Annotated[
        float, Option(metavar="S", help="Seconds to wait for a reply.")
    ] = Access.timeout_s,
    retries: Annotated[
        int, Option(metavar="N", help="Retries of a failing call.")
    ] = Access.retries,
) -> AccessOptions:
    return AccessOptions(
        base_url=base_url,
        api_key_env=api_key_env,
        concurrency=concurrency,
        max_calls=max_calls,
        budget=budget,
        prices=dict(map(_price, price or ())),
        timeout_s=timeout,
        retries=retries,
    )


def asking_models(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags of `_access`. Their values come as its first argument."""
    shared = signature(_access).parameters

    @wraps(command)
    def with_access(**given: Any) -> None:
        command(_access(**{name: given.pop(name) for name in shared}), **given)

    _, *own = signature(command).parameters.values()
    vars(with_access)["__signature__"] = Signature([*own, *shared.values()])
    with_access.__annotations__ = {each.name: each.annotation for each in (*own, *shared.values())}
    return with_access


def settings_from(file: Path | None, assignments: list[str] | None) -> dict[str, Any]:
    pairs = (split(assignment, "--set", "K=V") for assignment in assignments or ())
    advice = 'Write one setting a line, like market = "auction".'
    return {**(read_toml(file, advice) if file else {}), **dict(pairs)}


def models_from(flags: list[str] | None) -> dict[str, str]:
    named = (flag if "=" in flag else f"{DEFAULT_ROLE}={flag}" for flag in flags or ())
    return dict(split(flag, "--model", "ROLE=NAME") for flag in named)


def split(text: str, flag: str, form: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise BadInput(f"{flag} takes {form}, not {text!r}.")
    return key.strip(), value


def _price(flag: str) -> tuple[str, tuple[float, float]]:
    model, amounts = split(flag, "--price", "MODEL=IN,OUT")
    try:
        usd_in, usd_out = map(float, amounts.split(","))
    except ValueError:
        raise BadInput(f"--price takes two numbers, like {model}=0.15,0.60.") from None
    return model, (usd_in, usd_out)
