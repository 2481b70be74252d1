"""Where a run's lines go. While recorded lines remain, each new one must equal the next."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from simledger.events.chain import whole_lines
from simledger.events.index import Index
from simledger.events.log import Log


@dataclass
class Mismatch(Exception):
    """`recorded` is None past the end. `made` is a line, or words for what the code awaits."""

    recorded: bytes | None
    made: bytes | str
    error: Exception | None = None  # the scenario's, if failing is how it left the recording


class Tape:
    """With `open_end`, the lines past the recording are appended there. `echo` sees every line."""

    def __init__(
        self,
        path: Path,
        length: int | None = None,
        *,
        open_end: Callable[[], BinaryIO] | None = None,
        echo: Callable[[bytes], object] | None = None,
    ) -> None:
        self.index = Index()  # of the lines put so far
        self._path = path
        self._recorded = islice(whole_lines(path), length)
        self._open_end = open_end
        self._end: BinaryIO | None = None
        self._echo = echo
        self.upcoming: bytes | None = None
        self._advance()

    def put(self, seq: int, tag: str, line: bytes) -> None:
        self.index.add(seq, tag, len(line))
        if self._end:
            self._end.write(line)
            return
        if self._echo:
            self._echo(line)
        if line != self.upcoming:
            raise Mismatch(self.upcoming, line)
        self._advance()

    def flush(self) -> None:
        if self._end:
            self._end.flush()

    def rewind(self) -> Log:
        """The log as far as it has been put."""
        self.flush()
        log = Log(self._path, self._path.parent.name)
        log.index = self.index
        return log

    def _advance(self) -> None:
        self.upcoming = next(self._recorded, None)
        if self.upcoming is None and self._open_end:
            self._end = self._open_end()
