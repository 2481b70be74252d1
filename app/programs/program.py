"""An outside program: its command, and the job that runs it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from simledger.engine.execute import Code, Job
from simledger.engine.gateway import Gateway
from simledger.engine.models import AS_ASKED, GivenModel, read_catalog
from simledger.engine.options import Options
from simledger.engine.requests import DEFAULT_ROLE
from simledger.events.core import (
    PROGRAM,
    PROGRAM_EMBEDDER,
    ImageStored,
    InputRead,
    MessageAdded,
    OutputWritten,
    RunStarted,
    SchemaDeclared,
)
from simledger.events.errors import BadInput, Diverged, option
from simledger.events.log import Log
from simledger.events.writer import LogWriter
from simledger.programs.command import Command, digest_of_file, written_at
from simledger.replay.recording import Recording

if TYPE_CHECKING:
    from pydantic import BaseModel


@dataclass(frozen=True, kw_only=True, eq=False)
class Program(Code):
    command: Command
    settings: Sequence[str] = ()  # a study's, which are filled into the command
    name: str = PROGRAM
    source: None = None  # no file stands for it, as one does for a scenario

    @cached_property
    def config_type(self) -> "type[BaseModel]":
        from pydantic import create_model

        fields: dict[str, Any] = dict.fromkeys(self.settings, (Any, ...))
        return create_model("Settings", **fields)

    def check_roles(self, roles: Iterable[str], settings: Mapping[str, Any]) -> None:
        """A program's roles are the model names that it asks for, which show only as it runs."""

    def job(self, started: RunStarted, files: Iterable[InputRead]) -> Job:
        started = msgspec.structs.replace(started, scenario=PROGRAM, order="arrival")
        command = self.command.filled({**started.config, "seed": started.seed})
        return ProgramJob(started, (), self, command)


@dataclass(frozen=True)
class ProgramJob(Job):
    command: Command

    def execute(self, writer: LogWriter, gateway: Gateway | None = None) -> Exception | None:
        from simledger.programs.session import Session

        return Session(self.started, self.command, writer, gateway).run()

    def check_against(self, parent: Log, last: int) -> None:
        """Running the command has effects of its own, so the fork itself must show it."""

    def resumable_length(self, log: Log) -> int:
        """A prompt is logged with its reply. If that is missing, another may now come first."""
        length = len(log)
        while log[length - 1].type in (MessageAdded.tag, ImageStored.tag, SchemaDeclared.tag):
            length -= 1
        return length


@contextmanager
def comparing_outputs(run: Recording, code: Code) -> Iterator[None]:
    """Around a replay. An output that the log lacks is compared with the file that is there now."""
    logged = (
        {record.data.name for record in run.events(OutputWritten)} if run.started.is_program else ()
    )
    outputs = code.command.outputs if isinstance(code, Program) else ()
    paths = [each for each in outputs if Path(each).name not in logged]
    for path in paths:
        if written_at(path) is None:
            raise BadInput(
                f"{run.name} was not recorded with "
                + option("output", path)
                + ", and there is no such file."
            )
    before = {path: (written_at(path), digest_of_file(path)) for path in paths}
    yield
    for path, (time, digest) in before.items():
        if written_at(path) in (None, time):
            raise Diverged(f"{run.name} makes the same calls, but did not write {path}.")
        if digest_of_file(path) != digest:
            raise Diverged(f"{run.name} makes the same calls, but {path} has changed.")


def models_for(given: Mapping[str, GivenModel], options: Options) -> dict[str, GivenModel]:
    """A program names its own models. One that is in the models file goes to that endpoint.

    Embeddings have a role of their own, so that another chat model does not take them over.
    """
    as_asked = dict.fromkeys((DEFAULT_ROLE, PROGRAM_EMBEDDER), AS_ASKED)
    return {**as_asked, **read_catalog(options.models), **given}
