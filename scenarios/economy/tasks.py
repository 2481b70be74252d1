"""Tasks: reading questions with answers, holding some out, and putting the rest in order."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from hashlib import sha256
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from simledger import Stream
from simledger.scenarios.economy.tables import MissingColumn, Row, plain_name, read_table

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
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|NAME\?|(?:DIV/0|NULL|NUM|REF|VALUE)!)")


class Item(NamedTuple):
    """A line of a rubric. One with no points is a veto: an answer that meets it scores 0."""

    points: float
    text: str


@dataclass(frozen=True)
class Task:
    """Agents see only `prompt`. Tasks of one `group` go to the same side of the split.

    `meta` is the domain's own. `tolerance` is for the numeric scorer, and `rubric` for the judge.
    """

    id: str
    prompt: str
    reference: str | None = None
    level: int = 0
    group: str = ""
    split: str = ""
    scorer: str = "exact"
    meta: Mapping[str, Any] = field(default_factory=dict)
    tolerance: Fraction = Fraction(0)
    rubric: Sequence[Item] = ()


def fingerprint(question: str) -> str:
    """Equal for questions that differ only in letter case and spacing."""
    return sha256(" ".join(question.casefold().split()).encode(errors="replace")).hexdigest()[:12]


def question_rows(text: str, settings: "Settings") -> list[Row]:
    """The rows of a question file. Only a frozen run may do without answers."""
    asked, answered = settings.question_column, settings.answer_column
    if asked and answered and plain_name(asked) == plain_name(answered):
        raise ValueError("question_column and answer_column are one column. Change either")
    question = {"question": [asked] if asked else _other_than(answered, _QUESTION)}
    answer = {"answer": [answered] if answered else _other_than(asked, _ANSWER)}
    try:
        if settings.population and not answered:
            rows = read_table(text, question, answer | _OPTIONAL)
        else:
            rows = read_table(text, question | answer, _OPTIONAL)
    except MissingColumn as missing:
        raise ValueError(f"{missing}, or name it with --set {missing.column}_column=NAME") from None
    if not asked and {"a", "b", "c"} <= rows[0].cells.keys():
        raise ValueError(
            "the columns A, B and C look like choices, which agents would not see. Put them in "
            "the question's cell, and delete those columns"
        )
    return rows


def task_of(row: Row) -> Task:
    prompt, split = row.filled("question"), row.text("split").lower()
    if len(prompt) > MAX_QUESTION_LENGTH:
        raise ValueError(f"{row.place}: the question is over {MAX_QUESTION_LENGTH:,} characters")
    if split and split not in _SPLITS:
        raise ValueError(f"{row.place}: the split is {split!r:.40}. Write train or test")
    if _SPREADSHEET_ERROR.fullmatch(answer := row.text("answer")):
        raise ValueError(f"{row.place}: the answer is the error {answer}. Mend its formula")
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


def _other_than(taken: str | None, names: Sequence[str]) -> list[str]:
    """A column that the user has named for one use is never found for the other."""
    return [name for name in names if name != plain_name(taken or "")]


def _side_key(task: Task) -> str:
    return task.group or fingerprint(task.prompt)


def _refuse_overlap(train: Sequence[Task], test: Sequence[Task]) -> None:
    trained = {_side_key(task): task for task in train}
    for task in sorted(test, key=lambda task: task.id):
        if twin := trained.get(_side_key(task)):
            raise ValueError(
                f"the test task {task.id!r} repeats the training task {twin.id!r}. Delete one"
            )
