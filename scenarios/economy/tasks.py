"""Tasks: reading questions with answers, holding some out, and putting the rest in order."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

from simledger import Stream
from simledger.scenarios.economy.tables import MissingColumn, Row, read_table

if TYPE_CHECKING:
    from simledger.scenarios.economy.config import Settings

MAX_QUESTION_LENGTH = 100_000

_QUESTION = ("question", "prompt", "problem", "input", "query", "task", "questions", "q")
_ANSWER = (
    *("answer", "reference", "target", "expected", "expected_answer", "correct_answer"),
    *("final_answer", "reference_answer", "expected_output", "ground_truth", "gold", "label"),
    *("output", "solution", "answers", "a"),
)
_OPTIONAL = {"id": ("id", "task_id", "question_id", "unique_id", "uid")}
_SPLITS = {"train": "train", "training": "train"} | dict.fromkeys(
    ("test", "testing", "eval", "dev", "val", "valid", "validation"), "test"
)


@dataclass(frozen=True)
class Task:
    """Agents see only `prompt`. Tasks of one `group` go to the same side of the split."""

    id: str
    prompt: str
    reference: str | None = None
    level: int = 0
    group: str = ""
    split: str = ""
    scorer: str = "exact"
    meta: Mapping[str, Any] = field(default_factory=dict)


def fingerprint(question: str) -> str:
    """Equal for questions that differ only in letter case and spacing."""
    return sha256(" ".join(question.casefold().split()).encode(errors="replace")).hexdigest()[:12]


def question_rows(text: str, settings: "Settings") -> list[Row]:
    """The rows of a question file. Only a frozen run may do without answers."""
    question = {"question": [settings.question_column] if settings.question_column else _QUESTION}
    answer = {"answer": [settings.answer_column] if settings.answer_column else _ANSWER}
    try:
        if settings.population and not settings.answer_column:
            return read_table(text, question, answer | _OPTIONAL)
        return read_table(text, question | answer, _OPTIONAL)
    except MissingColumn as missing:
        raise ValueError(f"{missing}, or name it with --set {missing.column}_column=NAME") from None


def task_of(row: Row) -> Task:
    prompt, split = row.filled("question"), row.text("split").lower()
    if len(prompt) > MAX_QUESTION_LENGTH:
        raise ValueError(f"{row.place}: the question is over {MAX_QUESTION_LENGTH:,} characters")
    if split and split not in _SPLITS:
        raise ValueError(f"{row.place}: the split is {split!r:.40}. Write train or test")
    if context := row.text("context"):
        prompt = f"{context}\n\n{prompt}"
    level = re.search(r"\d{1,9}", row.text("level"))
    meta = row.cells.get("meta")
    return Task(
        id=row.text("id") or row.place,
        prompt=prompt,
        reference=row.filled("answer") if "answer" in row.cells else None,
        level=int(level[0]) if level else 0,
        split=_SPLITS.get(split, ""),
        meta=meta if isinstance(meta, dict) else {},
    )


def refuse_duplicates(rows: Iterable[Row], column: str = "id") -> None:
    places: dict[str, str] = {}
    for row in rows:
        if (name := row.text(column)) and places.setdefault(name, row.place) != row.place:
            raise ValueError(
                f"{row.place}: the {column} {name!r:.60} is also in {places[name]}. Change one"
            )


def split(tasks: Sequence[Task], size: int, stream: Stream) -> tuple[list[Task], list[Task]]:
    """Training and test tasks: as marked, or else a quarter held out. At most `size` are tested."""
    shuffled = stream.sample(tasks, len(tasks))
    if any(task.split == "test" for task in tasks):
        train = [task for task in shuffled if task.split != "test"]
        test = [task for task in shuffled if task.split == "test"]
        _refuse_overlap(train, test)
        return train, test[:size]
    groups: dict[str, list[Task]] = {}
    for task in shuffled:
        groups.setdefault(_side_key(task), []).append(task)
    wanted = min(size, max(1, len(tasks) // 4))
    train, test = [], []
    for n, group in enumerate(groups.values(), 1):
        is_free = all(not task.split for task in group) and (train or n < len(groups))
        (test if is_free and len(test) < wanted else train).extend(group)
    return train, test[:size]


def schedule(train: Sequence[Task], episodes: int, order: str) -> list[Task]:
    """The task of each training episode. All are used before any is used again."""
    chosen = list(islice(cycle(train), episodes))
    if order == "shuffled":
        return chosen
    return sorted(chosen, key=lambda task: task.level if order == "easy_first" else -task.level)


def _side_key(task: Task) -> str:
    return task.group or fingerprint(task.prompt)


def _refuse_overlap(train: Sequence[Task], test: Sequence[Task]) -> None:
    trained = {_side_key(task): task for task in train}
    for task in sorted(test, key=lambda task: task.id):
        if twin := trained.get(_side_key(task)):
            raise ValueError(
                f"the test task {task.id!r} repeats the training task {twin.id!r}. Delete one"
            )
