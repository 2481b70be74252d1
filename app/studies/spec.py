"""A study's file: reading it, and spelling out its conditions."""

import math
import operator
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from simledger.engine.config import read_toml
from simledger.engine.models import GivenModel, by_role, models_text, name_of
from simledger.events.errors import BadInput, unknown
from simledger.studies.manifest import Paper, Plot, text_of

MAX_CELLS = 10_000
SHIPPED = Path(__file__).with_name("shipped")

StudySource = str | os.PathLike[str] | Mapping[str, Any]


class Spec(msgspec.Struct, frozen=True):
    """From Python, the scenario, models and embedder may be objects as well as names."""

    seeds: Any
    scenario: Any = None
    command: Any = None
    about: str = ""
    model: Any = None
    models: list[Any] | None = None
    embedder: Any = None
    order: Any = "request"
    set: dict[str, Any] = {}
    grid: dict[str, Any] | None = None
    conditions: list[dict[str, Any]] | None = None
    measures: list[Any] | dict[str, Any] = []
    baseline: dict[str, Any] = {}
    plots: list[Plot] = []
    paper: Paper | None = None


class Choice(NamedTuple):
    """One value of one axis, or one of each: a condition."""

    factors: dict[str, Any]
    settings: dict[str, Any]
    model: Any = None
    seeds: list[int] | None = None


def shipped() -> dict[str, Path]:
    return {file.stem: file for file in sorted(SHIPPED.glob("*.toml"))}


def file_of(study: str | os.PathLike[str]) -> Path:
    text = os.fspath(study)
    if text in shipped():
        return shipped()[text]
    if not text.lower().endswith(".toml") and not os.path.isfile(text):  # noqa: PTH113
        raise unknown("study", text, [*shipped(), *map(str, Path().glob("*.toml"))])
    return Path(text).expanduser()


def read_spec(file: Path) -> Spec:
    return spec_from(read_toml(file, "Fix that line."))


def spec_from(content: Mapping[str, Any]) -> Spec:
    for key in content:
        if key not in Spec.__struct_fields__:
            error = unknown("study key", str(key), Spec.__struct_fields__)
            raise BadInput(f"{error} A scenario's settings go under [set] or [grid].")
    for key, example in {"scenario": '"signalling"', "seeds": "[7, 42, 123]"}.items():
        if key not in content and (key, "command" in content) != ("scenario", True):
            raise BadInput(f"The study needs a line like {key} = {example}, above any [table].")
    if "scenario" in content and "command" in content:
        raise BadInput("A study runs a scenario or a command. Keep one of the two.")
    try:
        return msgspec.convert(content, Spec)
    except msgspec.ValidationError as error:
        raise BadInput(f"The study is malformed. {str(error).replace('`$.', '`')}.") from None


def seeds_from(given: Any) -> list[int]:
    """A list of whole numbers, or text like "1-5,42"."""
    given = given.tolist() if hasattr(given, "tolist") else given  # numpy
    seeds: Sequence[Any] = given if isinstance(given, list | tuple | range) else ()
    if isinstance(given, str):
        spans = [
            re.fullmatch(r"\s*(\d{1,19})\s*(?:-\s*(\d{1,19})\s*)?", s) for s in given.split(",")
        ]
        ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) for span in spans if span]
        if all(spans) and all(ranges):
            _check_size(sum(each.stop - each.start for each in ranges))
            seeds = [seed for each in ranges for seed in each]
    _check_size(len(seeds))
    seeds = [
        operator.index(seed) if hasattr(seed, "dtype") and seed.dtype.kind in "iu" else seed
        for seed in seeds
    ]
    if not seeds or not all(type(seed) is int and -(2**63) <= seed < 2**63 for seed in seeds):
        raise BadInput(
            f"seeds cannot be {given!r:.80}. Give whole numbers that fit in 64 bits, like "
            '[7, 42, 123], or a range, like "1-20".'
        )
    if repeated := [seed for seed, count in Counter(seeds).items() if count > 1]:
        raise BadInput(
            f"The seed {repeated[0]} is given twice, and would count twice. Give each seed once."
        )
    return list(seeds)


def conditions_of(spec: Spec, settings: Sequence[str]) -> list[Choice]:
    """The listed conditions × the grid × the models. `settings` are the scenario's own names."""
    _check_places(spec, settings)
    seeds, grid = seeds_from(spec.seeds), dict(dotted(spec.grid or {}))
    if spec.grid is not None and not grid:
        raise BadInput("The grid is empty. Give it a line like window = [5, 20], or remove it.")
    if spec.conditions == []:
        raise BadInput("The list of conditions is empty. Add one, or remove the list.")
    listed = [_listed(each, settings) for each in spec.conditions or [{}]]
    fixed = (spec.set, *(each.settings for each in listed))
    if name := clash(grid, (name for table in fixed for name, _ in dotted(table))):
        raise BadInput(f"{name} is in the grid and is also set outside it. Keep one of the two.")
    axes = [_axis(name, values, name not in settings) for name, values in grid.items()]
    if spec.models is not None:
        axes.append(_axis("model", spec.models, True))
    naming = sum(any(choice.model is not None for choice in axis) for axis in (listed, *axes))
    if naming > 1 or (spec.model is not None and spec.models is not None):
        raise BadInput("The study chooses its models in two places. Keep one of them.")
    _check_size(sum(len(each.seeds or seeds) for each in listed) * math.prod(map(len, axes)))
    return [
        Choice(
            {name: value for choice in choices for name, value in choice.factors.items()},
            {name: value for choice in choices for name, value in choice.settings.items()},
            next((choice.model for choice in choices if choice.model is not None), spec.model),
            choices[0].seeds or seeds,
        )
        for choices in product(listed, *axes)
    ]


def models_of(given: Any) -> dict[str, GivenModel]:
    models = by_role(given)
    for model in models.values():
        name_of(model)  # refuses what is no model
    return models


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


def _listed(condition: dict[str, Any], settings: Sequence[str]) -> Choice:
    rest = dict(condition)
    own = {k: rest.pop(k) for k in ("name", "model", "seeds") if k in rest and k not in settings}
    factors = {"name": text_of(own["name"])} if "name" in own else dict(dotted(rest))
    if "model" in own and "name" not in own:
        factors["model"] = models_text(models_of(own["model"]))
    seeds = seeds_from(own["seeds"]) if "seeds" in own else None
    return Choice(factors, rest, own.get("model"), seeds)


def _axis(name: str, values: Any, is_free: bool) -> list[Choice]:
    if not isinstance(values, list | tuple | range) or not values:
        raise BadInput(
            f"{name} varies over {values!r:.80}, and needs a list of one or more values. "
            "A setting with one value can go under [set]."
        )
    _check_size(len(values))
    if name == "model" and is_free:
        return [Choice({name: models_text(models_of(value))}, {}, value) for value in values]
    return [Choice({name: value}, {name: value}) for value in values]


def _check_places(spec: Spec, settings: Sequence[str]) -> None:
    """In TOML, a line belongs to the last [table] above it."""
    keys = {*Spec.__struct_fields__} - {*settings}
    for table, own in ("set", spec.set), ("grid", spec.grid or {}):
        for key in own:
            if key in keys and (table, key) != ("grid", "model"):
                raise BadInput(
                    f"{key} is under [{table}], but is a key of the study and no setting. "
                    "Move its line above the first [table]."
                )


def _check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise BadInput(
            f"The study has at least {cells:,} cells, and the limit is {MAX_CELLS:,}. "
            "Use fewer seeds or values, or split it."
        )
