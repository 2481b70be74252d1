"""Where a run's lines go. While recorded lines remain, each new one must equal the next."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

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
        log: Log,
        length: int,
        *,
        open_end: Callable[[], BinaryIO] | None = None,
        echo: Callable[[bytes], object] | None = None,
    ) -> None:
        self._log = log
        self._recorded = log.lines(range(length)) if length else iter(())
        self._open_end = open_end
        self._end: BinaryIO | None = None
        self._echo = echo
        self.upcoming: bytes | None = None
        self._advance()

    def put(self, line: bytes) -> None:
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

    def rewind(self) -> Iterator[bytes]:
        """The lines from the start of the log."""
        self.flush()
        with self._log.path.open("rb") as file:
            yield from file

    def _advance(self) -> None:
        self.upcoming = next(self._recorded, None)
        if self.upcoming is None and self._open_end:
            self._end = self._open_end()
