"""A scenario as the engine sees it: a named, versioned function with its settings."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from inspect import getclosurevars, signature
from typing import TYPE_CHECKING, Any

import msgspec

from simledger.engine import settings
from simledger.engine.execute import Job
from simledger.engine.models.roster import DEFAULT_ROLE, ModelFunction
from simledger.events.core import InputRead, RunStarted
from simledger.events.errors import BadInput, unknown

if TYPE_CHECKING:
    from pydantic import BaseModel


@dataclass(frozen=True, kw_only=True, eq=False)
class Program:
    function: Callable[..., Awaitable[Any]]
    name: str
    version: int = 1
    rules: ModelFunction | None = None
    roles: Sequence[str] = ()
    rules_defaults: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def config_type(self) -> "type[BaseModel]":
        """The annotation of the function's second parameter, if it has one."""
        from pydantic import BaseModel, create_model

        if not self._takes_config:
            return create_model("Config")
        kind = list(signature(self.function).parameters.values())[1].annotation
        if isinstance(kind, str):  # under `from __future__ import annotations`
            scope = getclosurevars(self.function).nonlocals
            with suppress(NameError):
                kind = eval(kind, self.function.__globals__, scope)
        if not isinstance(kind, type) or not issubclass(kind, BaseModel):
            raise BadInput(
                f"Write it as `async def {self.name}(run: Run, config: Config)`, "
                "where Config is a subclass of pydantic.BaseModel, defined at the top of its file."
            )
        return kind

    @cached_property
    def _takes_config(self) -> bool:
        return len(signature(self.function).parameters) > 1

    def check_roles(self, roles: Iterable[str]) -> None:
        for role in roles:
            if self.roles and role not in (DEFAULT_ROLE, *self.roles):
                raise unknown("role", role, self.roles)

    def job(self, started: RunStarted, files: Iterable[InputRead]) -> Job:
        """The scenario gets its settings from their logged form, in a first run as in a replay."""
        config = settings.from_log(self.config_type, started.config, files)
        logged, read = settings.to_log(config)
        started = msgspec.structs.replace(
            started, scenario=self.name, version=self.version, config=logged
        )

        return Job(started, read, self.function, (config,) if self._takes_config else ())
