"""From a study's file to its cells. Every condition is checked, and no store is touched."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, TypedDict, get_args

import msgspec

from simledger.definition import Scenario
from simledger.engine.access import Access
from simledger.engine.input_file import InputFile
from simledger.engine.models.roster import DEFAULT_ROLE, RULES, Embedder, Models
from simledger.events.core import InputRead
from simledger.events.encoding import plain
from simledger.events.errors import BadInput, unknown
from simledger.registry import find, installed
from simledger.replay import start
from simledger.replay.store import is_name
from simledger.studies import design as designs
from simledger.studies.design import Choice, Design, StudySource
from simledger.studies.manifest import Cell, Condition, Manifest, digest_of, label_of
from simledger.studies.orders import Setup
from simledger.studies.results import matching

_MAX_NAME_BYTES = 70  # of a study, and of a condition within a run's name


class Changes(TypedDict, total=False):
    """What may be given beside a study's file, and takes the place of what it says."""

    name: str | None
    config: Mapping[str, Any] | None
    seeds: Sequence[int] | str | None
    model: Models | None
    embedder: Embedder | None


@dataclass(frozen=True)
class Plan:
    name: str
    scenario: Scenario
    manifest: Manifest
    setups: dict[str, Setup]  # by condition

    def setup_of(self, cell: Cell) -> Setup:
        return self.setups[cell.condition].with_seed(cell.seed)


def plan_study(study: StudySource, changes: Changes, access: Access) -> Plan:
    if isinstance(study, Mapping):
        file, design = None, designs.design_from(study)
    else:
        design = designs.read_design(file := designs.file_of(study))
    folder = file.parent if file else Path()
    scenario, address = _scenario_of(design.scenario, folder)
    name = _name_of(file.stem if file else scenario.name, design, changes)
    design, config = _changed(design, changes), changes.get("config") or {}
    conditions: dict[str, Condition] = {}
    setups: dict[str, Setup] = {}
    cells: list[Cell] = []
    files: dict[InputRead, InputRead] = {}  # one copy of each, however many conditions read it
    for choice in designs.conditions_of(design, list(scenario.config_type.model_fields)):
        label = label_of(choice.factors) or "all"
        if label in conditions:
            raise BadInput(f"The condition {label!r} is given twice. Remove or rename one.")
        for varied in sorted(dict(designs.dotted(config)).keys() & choice.settings.keys()):
            raise BadInput(f"The study varies {varied}, so --set cannot fix it. Edit the file.")
        settings = {**_beside(folder, design.set | choice.settings, scenario), **config}
        models = {DEFAULT_ROLE: RULES, **designs.models_of(changes.get("model") or choice.model)}
        try:
            job, _ = start.plan(scenario, settings, 0, models, design.embedder, access)
        except BadInput as error:
            raise BadInput(f"In the condition {label!r}: {error}") from None
        read = tuple(files.setdefault(each, each) for each in job.files)
        embedder = design.embedder or job.started.embedder
        setups[label] = setup = Setup(address, scenario.source, job.started, read, models, embedder)
        model = designs.models_text(models)
        conditions[label] = Condition(label, plain(choice.factors), model, job.started.config)
        cells += _cells_of(name, label, choice, setup)
    manifest = Manifest(
        *(scenario.name, list(conditions.values()), cells, design.about, design.measures),
        *(design.baseline, design.plots, design.paper, plain(config)),
    )
    _check(manifest)
    return Plan(name, scenario, manifest, setups)


def _scenario_of(given: Any, folder: Path) -> tuple[Scenario, str | Scenario]:
    """The scenario, and the name by which another process finds it, if there is one."""
    if isinstance(given, str | os.PathLike) and ".py" in os.fspath(given):
        path = os.fspath((folder / Path(given).expanduser()).absolute())
        found = find(path)
        return found, path if ".py:" in path else f"{path}:{found.name}"
    found = find(given)
    if found.name in installed() and find(found.name) is found:
        return found, found.name
    return found, given


def _name_of(stem: str, design: Design, changes: Changes) -> str:
    """Another model makes another study, so one file serves for a rehearsal and the real thing."""
    if (name := changes.get("name")) is None:
        models = designs.models_text(designs.models_of(changes.get("model")))
        own = designs.models_text(designs.models_of(design.model or RULES))
        is_own = not models or (models == own and design.models is None)
        name = stem if is_own else f"{stem}@{models.replace(', ', ',')}"
        return name if is_name(name) and len(name.encode()) <= _MAX_NAME_BYTES else _slug(name)
    if not is_name(name) or len(name.encode()) > _MAX_NAME_BYTES:
        raise BadInput(
            f"{name!r} cannot name a study. Start with a letter or digit, go on with those or "
            f". , = + @ _ -, and stay within {_MAX_NAME_BYTES} bytes."
        )
    return name


def _changed(design: Design, changes: Changes) -> Design:
    fields: dict[str, Any] = {"embedder": changes.get("embedder") or design.embedder}
    if not isinstance(fields["embedder"], str | None) and not callable(fields["embedder"]):
        raise BadInput('The embedder takes one name, like embedder = "lexical".')
    if changes.get("model"):
        fields["models"] = None
    if (seeds := changes.get("seeds")) is not None:
        fields["seeds"] = seeds
        fields["conditions"] = design.conditions and [
            {key: value for key, value in each.items() if key != "seeds"}
            for each in design.conditions
        ]
    return msgspec.structs.replace(design, **fields)


def _beside(folder: Path, settings: dict[str, Any], scenario: Scenario) -> dict[str, Any]:
    """A file that a study names lies beside the study, wherever the command is typed."""

    def located(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(located, value))
        return str(folder / Path(value).expanduser()) if isinstance(value, str) else value

    fields = scenario.config_type.model_fields.items()
    files = {
        n for n, field in fields if InputFile in (field.annotation, *get_args(field.annotation))
    }
    return {name: located(value) if name in files else value for name, value in settings.items()}


def _cells_of(study: str, label: str, choice: Choice, setup: Setup) -> list[Cell]:
    stem = f"{study},{_slug(label)}" if choice.factors else study
    return [
        Cell(f"{stem},seed={seed}", label, seed, digest_of(setup.with_seed(seed).started))
        for seed in choice.seeds or ()
    ]


def _slug(text: str) -> str:
    """Safe in a shell and on any file system. A hash stands in for what is lost on the way."""
    exact = text.replace(", ", ",").replace(" ", "-")
    slug = re.sub(r"[^a-z0-9_.,=+@-]+", "_", exact.lower()).lstrip(".,=+@-").rstrip(".")
    if slug == exact and 0 < len(slug) <= _MAX_NAME_BYTES:
        return slug
    return f"{slug[: _MAX_NAME_BYTES - 7] or '_'}-{sha256(text.encode()).hexdigest()[:6]}"


def _check(manifest: Manifest) -> None:
    owners: dict[str, str] = {}
    for cell in manifest.cells:
        for key, fault in (cell.digest, "are the same"), (cell.run, "have names too alike"):
            if (other := owners.setdefault(key, cell.condition)) != cell.condition:
                raise BadInput(
                    f"The conditions {other!r} and {cell.condition!r} {fault}. Change one."
                )
    conditions = manifest.conditions
    matching(conditions, manifest.baseline, "baseline")
    for figures in manifest.paper.results if manifest.paper else ():
        matching(conditions, figures.where, "published result")
        if not all(map(math.isfinite, (*figures.mean.values(), *figures.sd.values()))):
            raise BadInput("A published figure is nan or inf. Leave out one that is not known.")
    factors = {name for condition in conditions for name in condition.factors}
    for plot in manifest.plots:
        if plot.colour is not None and plot.colour not in factors:
            raise BadInput(f"In a plot's colour: {unknown('factor', plot.colour, factors)}")
