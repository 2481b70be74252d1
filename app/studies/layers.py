"""A cell's settings: a condition's over those of `[set]`, in the form that a lone run takes."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any, get_args, get_origin

from simledger.engine.input_file import InputFile


def dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, Mapping) and value:
            yield from dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def clash(names: Iterable[str], others: Iterable[str]) -> str | None:
    """The first of `names` that is one of `others`, or lies inside one, or holds one."""
    for name, other in product(names, others):
        if f"{name}.".startswith(f"{other}.") or other.startswith(f"{name}."):
            return name
    return None


def layered(fixed: Mapping[str, Any], own: Mapping[str, Any], config: type) -> dict[str, Any]:
    """Part of a nested setting keeps the rest. A plain dict given whole is replaced."""
    settings = {**fixed, **own}
    for name, value in own.items():
        below, kind = fixed.get(name), _kind_at(config, name)
        is_plain = any(get_origin(each) in (dict, Mapping) or each is dict for each in _parts(kind))
        if isinstance(value, Mapping) and isinstance(below, Mapping) and not is_plain:
            settings[name] = {**below, **value}
    return settings


def beside(folder: Path, value: Any, kind: Any) -> Any:
    """A file that a study names lies beside the study, wherever the command is typed."""
    if isinstance(value, Mapping):
        return {key: beside(folder, item, _kind_at(kind, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [beside(folder, item, kind) for item in value]
    parts = list(_parts(kind))  # these take in a Literal's words
    if InputFile in parts and isinstance(value, str) and value not in ("null", *parts):
        return str(folder / Path(value).expanduser())
    return value


def _kind_at(kind: Any, key: str) -> Any:
    """The annotation of a dotted setting. An entry of a plain dict has the dict's own."""
    for name in str(key).split("."):
        for model in [each for each in _parts(kind) if hasattr(each, "model_fields")][:1]:
            kind = getattr(model.model_fields.get(name), "annotation", None)
    return kind


def _parts(kind: Any) -> Iterator[Any]:
    yield kind
    for inner in get_args(kind):
        yield from _parts(inner)
