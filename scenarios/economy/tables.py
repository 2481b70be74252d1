"""Reads a table of named columns from CSV, TSV or JSON text. Every cell stays as it was typed."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

MAX_ROWS = 100_000
_SEPARATORS = "\t,;|"
_MAX_ROWS_ABOVE_HEADER = 20

# For each column that a reader wants, the names that it may go by. An earlier name wins.
Names = Mapping[str, Sequence[str]]


class Row(NamedTuple):
    """`cells` has every column by its plain name, and the wanted ones by the reader's name too."""

    place: str
    cells: dict[str, Any]
    separator: str = ""

    def text(self, column: str) -> str:
        cell = self.cells.get(column)
        if isinstance(cell, list | dict):
            raise ValueError(f"{self.place}: the {column} is a JSON list or object. Give text")
        return "" if cell is None else json.dumps(cell) if type(cell) is bool else cell.strip()

    def filled(self, column: str) -> str:
        if not (text := self.text(column)):
            raise ValueError(f"{self.place}: the {column} is empty. Fill it in, or delete the row")
        return text


class MissingColumn(ValueError):
    def __init__(self, column: str, names: Sequence[str], place: str, found: Sequence[str]):
        listed = ", ".join(map(repr, filter(None, found)))
        super().__init__(
            f"{place}: there is no {column} column among {listed:.200}. "
            f"Head one of them {' or '.join(map(repr, names[:3]))}"
        )
        self.column = column


def read_table(text: str, required: Names, optional: Names | None = None) -> list[Row]:
    is_json = re.match(r'\s*(\[\s*)?\{\s*["}]', text)
    found = json_rows(text) if is_json else _delimited_rows(text, required)
    rows = list(islice(found, MAX_ROWS + 1))
    if not rows:
        raise ValueError("the file has no rows of data")
    if len(rows) > MAX_ROWS:
        raise ValueError(f"the file is over the limit of {MAX_ROWS:,} rows. Give a sample of it")
    for row in rows:
        own = dict(row.cells)
        for column, names in {**required, **(optional or {})}.items():
            row.cells.pop(column, None)
            if name := next((name for name in map(plain_name, names) if name in own), None):
                row.cells[column] = own[name]
            elif column in required:
                raise MissingColumn(column, names, row.place, list(own))
    return rows


def plain_name(name: str) -> str:
    """`Task ID`, `task_id` and ` task-id:` are one name."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def json_rows(text: str) -> Iterator[Row]:
    """The objects of JSON lines or of one JSON list. Numbers stay text, so 1.50 keeps its zero."""
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
    start, counted, line = 0, 0, 1
    while content := re.compile(r"\S").search(text, start):
        line += text.count("\n", counted, content.start())
        counted = content.start()
        try:
            value, start = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno} is not JSON: {error.msg}") from None
        except RecursionError:
            raise ValueError(f"line {line} is nested too deeply") from None
        is_list = isinstance(value, list)
        for n, item in enumerate(value if is_list else [value], 1):
            place = f"item {n}" if is_list else f"line {line}"
            if not isinstance(item, dict):
                raise ValueError(f"{place} is no JSON object. Give one object for each row")
            yield Row(place, {plain_name(name): cell for name, cell in item.items()})


def _delimited_rows(text: str, required: Names) -> Iterator[Row]:
    if not text.strip():
        return
    separator, header_row, header = _find_header(text, required)
    for column, names in required.items():
        if not set(map(plain_name, names)) & set(header):
            raise MissingColumn(column, names, f"row {header_row}", header)
        if twice := next((name for name in names if header.count(plain_name(name)) > 1), None):
            raise ValueError(f"row {header_row}: two columns are headed {twice!r}. Rename one")
    for number, cells in islice(_records(text, separator), header_row, None):
        if any(map(str.strip, cells[len(header) :])):
            raise ValueError(
                f"row {number} has {len(cells)} cells, and the header has {len(header)}. "
                f"Put quotes around a cell that holds a {separator!r}"
            )
        if any(map(str.strip, cells)) and list(map(plain_name, cells)) != header:
            padded = cells + [""] * len(header)
            yield Row(f"row {number}", dict(zip(header, padded, strict=False)), separator)


def _find_header(text: str, required: Names) -> tuple[str, int, list[str]]:
    """The separator and row that show most of the wanted columns. Rows above it are a title."""
    wanted = [set(map(plain_name, names)) for names in required.values()]
    options = []
    for separator in _SEPARATORS:
        with suppress(ValueError):
            for number, cells in islice(_records(text, separator), _MAX_ROWS_ABOVE_HEADER):
                header = list(map(plain_name, cells))
                matches = sum(bool(names.intersection(header)) for names in wanted)
                filled = sum(map(bool, header))
                rank = (matches, min(filled, 2), -number, len(header))
                options.append((rank, (separator, number, header)))
    if not options:
        raise ValueError("row 1 has a quote that does not pair up. Close it")
    return max(options)[1]


def _records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    lines, number = io.StringIO(text, newline=""), 0
    try:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        for number, cells in enumerate(reader, 1):
            yield number, cells
    except csv.Error as error:
        raise ValueError(
            f"row {number + 1} cannot be read ({error}). A cell that opens with a quote must "
            "close with one, and double any quote inside it"
        ) from None
