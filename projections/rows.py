"""A query's result."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Self

from simledger.events.errors import BadInput


@dataclass(frozen=True)
class Cursor:
    """Rows that are fetched as they are read."""

    columns: list[str]
    rows: Iterator[dict[str, Any]]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self.rows


class Rows(list[dict[str, Any]]):
    """A list of dicts that knows its columns, even when it is empty."""

    columns: list[str]

    @classmethod
    def of(cls, cursor: Cursor) -> Self:
        rows = cls(cursor)
        rows.columns = cursor.columns
        return rows

    def to_pandas(self) -> Any:
        return _library("pandas").DataFrame(self._by_column())

    def to_polars(self) -> Any:
        return _library("polars").DataFrame(self._by_column(), strict=False)

    def _by_column(self) -> dict[str, list[Any]]:
        return {name: [row[name] for row in self] for name in self.columns}


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise BadInput(f"{name} is not installed. Run pip install {name}.") from None
