"""A setting that names a text file. The log holds the text, so a replay needs no file."""

import os
import tomllib
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

from simledger.events.errors import BadInput

MAX_FILE_BYTES = 30 * 2**20
DIGEST_PREFIX = "sha256:"


@dataclass(frozen=True)
class InputFile:
    """Give it a path in the settings; read `.text` in the scenario."""

    sha256: str
    text: str = field(repr=False)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "InputFile":
        try:
            with Path(path).expanduser().open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
            if len(content) > MAX_FILE_BYTES:
                raise ValueError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
            return cls(sha256(content).hexdigest(), content.decode("utf-8-sig"))
        except OSError as error:
            raise ValueError(f"{path} cannot be read: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ValueError(
                f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8')"
            ) from None

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        from pydantic_core import core_schema

        return core_schema.with_info_plain_validator_function(
            cls._validate,
            serialization=core_schema.plain_serializer_function_ser_schema(
                cls._serialise, info_arg=True
            ),
        )

    @classmethod
    def _validate(cls, value: Any, info: Any) -> "InputFile":
        context = info.context or {}
        if isinstance(value, cls):
            return value
        if isinstance(value, str) and (known := context.get("files", {}).get(value)):
            return cls(known.sha256, known.text)
        if isinstance(value, str) and "may_read" in context and not context["may_read"](value):
            raise ValueError("the log does not hold this file")
        if not isinstance(value, str | os.PathLike):
            raise ValueError("give the path of a file")
        return cls.read(value)

    def _serialise(self, info: Any) -> str:
        name = DIGEST_PREFIX + self.sha256
        if info.context:
            info.context["files"][name] = self
        return name


def read_toml(file: Path, advice: str) -> dict[str, Any]:
    """`advice` says what to do if the file is not TOML."""
    try:
        return tomllib.loads(InputFile.read(file).text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInput(f"{file} is not valid TOML: {error}. {advice}") from None
    except ValueError as error:
        raise BadInput(f"{error}.") from None
