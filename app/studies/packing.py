"""A study in one file: its cells with their costs, its design and its labels."""

import os
from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from simledger.engine.config import leaves_of
from simledger.engine.gateway import RECEIPTS, bill_files
from simledger.events.encoding import encode
from simledger.events.errors import BadInput, option
from simledger.registry import installed
from simledger.replay.folders import METADATA, Metadata
from simledger.replay.labels import labellings_of
from simledger.replay.pack import SOURCE_FOLDER, shareable_receipts, write_store_pack
from simledger.replay.recording import EVENTS, Recording
from simledger.sources import trusted_file
from simledger.studies.manifest import MANIFEST, STUDIES, Manifest, label_of
from simledger.studies.planning import slug
from simledger.studies.study import Study


def write_study_pack(study: Study, out: Path, with_source: bool | Path) -> None:
    """It holds no endpoint and no path of this machine."""
    names = [*(cell.run for cell in study.manifest.cells), *study.manifest.retired]
    runs = [run for name in names if (run := study.run(name))]
    if not runs:
        raise BadInput(f"{study.name} has no runs yet. Sweep it first.")
    about = [each for each in labellings_of(runs[0]) if any(map(each.covers, runs))]
    runs += [study.folder.store.open(each.log.name) for each in about]
    source = _source_of(runs[0], with_source) if with_source else None
    manifest, renamed = _without_paths(study.name, study.manifest)

    def files() -> Iterator[tuple[str, bytes | Recording]]:
        yield f"{STUDIES}/{study.name}/{MANIFEST}", encode(manifest)
        if source:
            yield f"{SOURCE_FOLDER}/{source.name}", source.read_bytes()
        for run in runs:
            name = renamed.get(run.name, run.name)
            yield f"{name}/{EVENTS}", run
            if run.metadata:  # with none, its cost is not known
                metadata = Metadata(events=run.metadata.events, created=run.metadata.created)
                yield f"{name}/{METADATA}", encode(metadata)
                for file, content in bill_files(run.spent, shareable_receipts(run)).items():
                    if run.ending or file == RECEIPTS:  # the other marks a run as ended
                        yield f"{name}/{file}", content

    write_store_pack(files(), out)


def _without_paths(study: str, manifest: Manifest) -> tuple[Manifest, dict[str, str]]:
    """The design without the folders of its input files, and the new names of some runs.

    The logs know an input file by its digest, but an override or a factor holds its path, and a
    factor is part of a condition's name and of its runs' names.
    """
    config = manifest.conditions[0].config
    overrides = {key: _setting(config, key) for key in manifest.overrides}
    manifest = replace(manifest, overrides=overrides)
    paths = {
        path
        for condition in manifest.conditions
        for key, value in condition.factors.items()
        for path in _texts_in(value)
        if Path(path).is_absolute() and _is_input_file(path, _setting(condition.config, key))
    }
    if not paths:
        return manifest, {}
    shared = os.path.commonpath([Path(path).parent for path in paths])

    def short(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: short(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(short, value))
        return Path(value).relative_to(shared).as_posix() if value in paths else value

    conditions = {
        each.name: replace(each, name=label_of(short(each.factors)), factors=short(each.factors))
        for each in manifest.conditions
    }
    names = {run: f"{study},retired={n}" for n, run in enumerate(manifest.retired, 1)}
    cells = []
    for cell in manifest.cells:
        condition = conditions[cell.condition].name
        names[cell.run] = f"{study},{slug(condition)},seed={cell.seed}"
        cells.append(replace(cell, run=names[cell.run], condition=condition))
    if paper := manifest.paper:
        paper = replace(paper, results=[replace(r, where=short(r.where)) for r in paper.results])
    return replace(
        manifest,
        conditions=list(conditions.values()),
        cells=cells,
        baseline=short(manifest.baseline),
        paper=paper,
        retired=[names[run] for run in manifest.retired],
    ), names


def _setting(config: Mapping[str, Any], dotted: str) -> Any:
    def inside(table: Any, key: str) -> Any:
        return table.get(key) if isinstance(table, Mapping) else None

    return reduce(inside, dotted.split("."), config)


def _is_input_file(given: str, logged: Any) -> bool:
    """Any other text is logged as it was given."""
    return logged is not None and given not in _texts_in(logged)


def _texts_in(value: Any) -> list[str]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, str)]


def _source_of(run: Recording, given: bool | Path) -> Path | None:
    if isinstance(given, Path):
        if given.suffix != ".py" or not given.is_file():
            raise BadInput(f"{given} is not a .py file. Name the file that defines the scenario.")
        return given
    source = run.metadata.source if run.metadata else None
    if source is None and run.started.scenario in installed():  # so the reader has it
        return None
    if source is None:
        raise BadInput(
            f"The scenario {run.started.scenario} came from no file that is known here. Save it "
            "in one and name that with "
            + option("source", blank="FILE")
            + ", or leave out "
            + option("source", True)
            + "."
        )
    if not run.folder or not (path := trusted_file(source, run.folder)):
        raise BadInput(
            f"{source.path} has changed since {run.name} ran, or is not under this folder. "
            "Name the file to pack with " + option("source", blank="FILE") + "."
        )
    return path
