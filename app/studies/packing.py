"""A study in one file: its cells with their costs, its design and its labels."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from simledger.engine.gateway.journal import RECEIPTS
from simledger.events.encoding import encode
from simledger.events.errors import BadInput
from simledger.replay.labels import labellings_of
from simledger.replay.metadata import METADATA, Metadata
from simledger.replay.pack import SOURCE_FOLDER, shareable_receipts, write_store_pack
from simledger.replay.recording import EVENTS, Recording
from simledger.sources import trusted_file
from simledger.studies.manifest import MANIFEST, STUDIES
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
    # An override may be an input file's path. The settings hold that file's digest.
    config = study.conditions[0].config
    overrides = {key: config.get(key.partition(".")[0]) for key in study.manifest.overrides}
    manifest = msgspec.structs.replace(study.manifest, overrides=overrides)

    def files() -> Iterator[tuple[str, bytes | Recording]]:
        yield f"{STUDIES}/{study.name}/{MANIFEST}", encode(manifest)
        if source:
            yield f"{SOURCE_FOLDER}/{source.name}", source.read_bytes()
        for run in runs:
            yield f"{run.name}/{EVENTS}", run
            if run.metadata:  # with none, its cost is not known
                metadata = Metadata(events=run.metadata.events, created=run.metadata.created)
                yield f"{run.name}/{METADATA}", encode(metadata)
                yield f"{run.name}/{RECEIPTS}", shareable_receipts(run)

    write_store_pack(files(), out)


def _source_of(run: Recording, given: bool | Path) -> Path | None:
    if isinstance(given, Path):
        return given
    source = run.metadata.source if run.metadata else None
    if source is None:  # installed, so the reviewer has it
        return None
    if not run.folder or not (path := trusted_file(source, run.folder)):
        raise BadInput(
            f"{source.path} has changed since {run.name} ran, or is not under this folder. "
            "Name the file to pack with --scenario FILE."
        )
    return path
