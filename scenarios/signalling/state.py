"""The scenario's projections."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from simledger import Projection, Record, on
from simledger.scenarios.signalling.events import (
    PUBLIC,
    RECEIVER,
    SENDER,
    ChangeRefused,
    MemoryChanged,
    RoundPlayed,
)

SPAN = 50  # rounds in a block of accuracy, and the recent rounds that define a code


class Rounds(Projection, name="rounds"):
    """Every round so far."""

    def __init__(self) -> None:
        self.played: list[Record[RoundPlayed]] = []

    @on(RoundPlayed)
    def ended(self, record: Record[RoundPlayed]) -> None:
        self.played.append(record)

    def state(self) -> dict[str, int]:
        return {
            "played": len(self.played),
            "successes": sum(record.data.success for record in self.played),
            "invalid": sum(record.data.invalid is not None for record in self.played),
        }


class Memories(Projection, name="memories"):
    """Each agent's private entries, and the public ones."""

    def __init__(self) -> None:
        self.entries: dict[str, dict[str, Record[MemoryChanged]]] = {
            owner: {} for owner in (SENDER, RECEIVER, PUBLIC)
        }
        self.cuts = self.refusals = 0

    @on(MemoryChanged)
    def changed(self, record: Record[MemoryChanged]) -> None:
        change = record.data
        self.cuts += change.cut
        if change.text:
            self.entries[change.owner][change.entry] = record
        else:
            self.entries[change.owner].pop(change.entry, None)

    @on(ChangeRefused)
    def refused(self, record: Record[ChangeRefused]) -> None:
        self.refusals += 1

    def readable_by(self, agent: str) -> list[Record[MemoryChanged]]:
        owned = (self.entries[owner] for owner in (PUBLIC, agent))
        return [entries[name] for entries in owned for name in sorted(entries)]

    def texts(self, owner: str) -> dict[str, str]:
        return {name: record.data.text for name, record in self.entries[owner].items()}

    def state(self) -> dict[str, dict[str, str]]:
        return {owner: self.texts(owner) for owner in self.entries}


class CodeChange(NamedTuple):
    round: int
    object: str
    code: str
    previous: str | None


class Lexicon(Projection, name="lexicon"):
    """Each object's code: its most frequent message in the last 50 rounds that were played."""

    columns = {"round": "int", "object": "str", "code": "str", "previous": "str"}

    def __init__(self) -> None:
        self.codes: dict[str, str] = {}
        self.changes: list[CodeChange] = []
        self._recent: deque[RoundPlayed] = deque(maxlen=SPAN)

    @on(RoundPlayed)
    def ended(self, record: Record[RoundPlayed]) -> None:
        self._recent.append(record.data)
        for name, code in sorted(codes_of(uses_in(self._recent)).items()):
            if code != (previous := self.codes.get(name)):
                self.changes.append(CodeChange(record.data.round, name, code, previous))
                self.codes[name] = code

    def state(self) -> dict[str, str]:
        return dict(sorted(self.codes.items()))

    def history(self, record: Record[Any]) -> Iterable[tuple[Any, ...]]:
        return (change for change in self.changes if change.round == record.data.round)


def uses_in(rounds: Iterable[RoundPlayed]) -> list[tuple[str, str]]:
    """The target and the message of each round in which one was sent."""
    return [(each.target, each.message) for each in rounds if each.message is not None]


def codes_of(uses: list[tuple[str, str]]) -> dict[str, str]:
    """Each object's most frequent message. A tie goes to the most recent."""
    codes: dict[str, str] = {}
    for (name, message), _ in Counter(reversed(uses)).most_common():
        codes.setdefault(name, message)
    return codes
