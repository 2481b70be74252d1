"""`label`: ask a model about recorded calls, and compare its labels with the user's own."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec

from simledger import api
from simledger.engine.config import MAX_FILE_BYTES, InputFile
from simledger.engine.gateway import Router
from simledger.engine.models import GivenModel, models_in
from simledger.engine.options import Options
from simledger.engine.requests import DEFAULT_ROLE
from simledger.events.errors import BadInput, option, unknown
from simledger.replay.labels import MARK, SCENARIO, Labelling, label_rows, labellings_of
from simledger.replay.recording import Recording
from simledger.replay.store import RunName, Store, StorePath, is_name
from simledger.studies import Study

_PARTS = ("prompt", "reasoning", "reply", "tool_calls")
_MAX_NAME_LENGTH = 40

Call = tuple[str, int]  # a run's name and a seq


class Agreement(msgspec.Struct, frozen=True):
    """Between the model's labels and the user's. `kappa` is Cohen's, and None if undefined."""

    compared: int
    agreed: int
    kappa: float | None
    pairs: list[dict[str, Any]]  # how often each of the user's labels met each of the model's

    @property
    def in_words(self) -> str:
        kappa = "undefined" if self.kappa is None else f"{self.kappa:.2f}"
        return (
            f"It agrees with {self.agreed:,} of your {self.compared:,} labels "
            f"({self.agreed / self.compared:.0%}). Cohen's kappa is {kappa}."
        )


class Labels(msgspec.Struct, frozen=True):
    """Model-labelled calls. `runs` names the labellings, which are runs in the same store."""

    name: str
    model: str
    runs: list[str]
    counts: dict[str, int]
    unusable: int
    cost: float | None
    agreement: Agreement | None = None

    @property
    def title(self) -> str:
        total = sum(self.counts.values()) + self.unusable
        return f"{self.name}: {total:,} calls, model-labelled by {self.model}"

    def table(self) -> list[dict[str, Any]]:
        counts = self.counts | ({"(no usable answer)": self.unusable} if self.unusable else {})
        return [{"label": value, "calls": count} for value, count in counts.items()]


def label(
    run: RunName | Study,
    *,
    name: str,
    ask: str,
    model: GivenModel,
    choices: Sequence[str] | str = (),
    where: str = "true",
    show: Sequence[str] | str = ("reasoning", "reply", "tool_calls"),
    against: api.FilePath | None = None,
    store: StorePath = None,
    **options: Any,
) -> Labels:
    """Ask `model` one question about each call that meets `where`, a condition on `calls`.

    Given again, it resumes, or labels the cells that a study has gained. `against` is a table of
    the user's own labels, with the columns run, seq and value.
    """
    runs = [each for each in api.runs_in([run], store) if each.ending]
    if not runs or any(each.folder is None for each in runs):
        raise BadInput("Labels are kept beside their runs, so give ended runs in a store.")
    if not is_name(name) or len(name) > _MAX_NAME_LENGTH or "'" in name:
        raise BadInput(f"{name!r} cannot name a label. Give a short word, like threat.")
    if not ask.strip():
        raise BadInput("The question is blank. Give one with " + option("ask", blank="TEXT") + ".")
    choices, show = _listed(choices, "choices"), _listed(show, "show")
    if len(choices) == 1:
        raise BadInput("Give two or more choices, with commas between them, like yes,no.")
    if not show or set(show) - set(_PARTS):
        raise unknown("part of a call", min(set(show) - set(_PARTS), default=""), _PARTS)
    settings = {"name": name, "ask": ask, "where": where, "choices": choices, "show": show}
    beside = Store(runs[0].path.parent.parent)
    earlier = [e for e in labellings_of(runs[0]) if e.name == name and any(map(e.covers, runs))]
    for each in earlier:
        if each.settings | settings != each.settings or not _is_by(each, model, options):
            raise BadInput(
                f"These calls already have a label {name!r}, from another question or model. "
                "Choose another with " + option("name") + "."
            )
    new = [each for each in runs if not any(e.covers(each) for e in earlier)]
    # A condition may be random, so it is not asked again about runs that it has chosen from.
    chosen = _calls_of(new, where, show, beside) if new else {}
    asked = {*chosen, *_calls_in(earlier, runs)}
    if not asked:
        raise BadInput(f"No call meets the condition {where!r}. Try it on the `calls` view.")
    own = against and _read_own(Path(against), asked, choices)
    made = [
        api.resume(each.log.name, model=model, store=beside.path, **options) for each in earlier
    ]
    if new:
        heads = {each.name: each.head for each in new}
        lines = {(heads[r], seq): shown for (r, seq), shown in chosen.items()}
        config = settings | {"heads": sorted(set(heads.values())), "calls": list(_files_of(lines))}
        subject = run.name if isinstance(run, Study | Recording) else Path(run).name
        stem = f"{subject[:140]}{MARK}{name}"
        run_name = beside.free_name(stem) if stem in beside else stem
        keywords = {"config": config, "model": model, "embedder": "lexical", **options}
        made.append(api.record(SCENARIO, name=run_name, store=beside.path, **keywords))
    values = {row[:2]: row[3] for each in runs for row in label_rows(each) if row[2] == name}
    counts = Counter(value for value in values.values() if value is not None)
    costs = [each.cost for each in made]
    return Labels(
        name,
        made[0].models,
        [each.name for each in made],
        dict.fromkeys(choices, 0) | counts,
        len(values) - counts.total(),
        None if None in costs else sum(filter(None, costs)),
        _agreement(own, values) if own else None,
    )


def _listed(given: Sequence[str] | str, what: str) -> list[str]:
    items = [item.strip() for item in (given.split(",") if isinstance(given, str) else given)]
    if len({item.casefold() for item in items}) < len(items) or not all(items):
        raise BadInput(option(what) + " has a blank or repeated item. Write it like yes,no.")
    return items


def _is_by(labelling: Labelling, model: GivenModel, options: dict[str, Any]) -> bool:
    given = Router.of({DEFAULT_ROLE: model}, "lexical", Options(**options)).model(DEFAULT_ROLE)
    return given.identity == models_in(labelling.log.started)[DEFAULT_ROLE].identity


def _calls_of(runs: list[Recording], where: str, show: list[str], store: Store) -> dict[Call, Any]:
    query = f"SELECT run, seq, {', '.join(show)} FROM calls WHERE ({where}\n) ORDER BY run, seq"
    rows = api.sql(query, runs=runs, store=store.path)
    return {(row["run"], row["seq"]): {p: row[p] for p in show if row[p]} for row in rows}


def _calls_in(labellings: list[Labelling], runs: list[Recording]) -> Iterator[Call]:
    """The calls of these runs that the labellings ask about, even if they have not finished."""
    names = defaultdict[str, list[str]](list)
    for run in runs:
        names[run.head].append(run.name)
    for file in (file for each in labellings for file in each.log.opening[1]):
        for head, seq, _ in map(json.loads, file.text.split("\n")):
            yield from ((name, seq) for name in names[head])


def _files_of(calls: dict[tuple[str, int], Any]) -> Iterator[InputFile]:
    """The calls go into the labelling's log, so that it replays without the labelled runs."""
    batches, size = [list[str]()], 0
    for (head, seq), shown in calls.items():
        line = json.dumps([head, seq, shown], ensure_ascii=False)
        if batches[-1] and (size := size + len(line)) > MAX_FILE_BYTES // 8:
            batches.append([])
            size = len(line)
        batches[-1].append(line)
    for text in map("\n".join, filter(None, batches)):
        yield InputFile(sha256(text.encode()).hexdigest(), text)


def _read_own(file: Path, calls: set[Call], choices: list[str]) -> dict[Call, str]:
    from simledger.tasks import read_rows

    runs, own = {run for run, _ in calls}, dict[Call, str]()
    by_case = {choice.casefold(): choice for choice in choices}
    for place, row in read_rows(file, ("seq",)):
        value = _text_of(row.get("value", row.get("label")))
        run = str(row.get("run") or (min(runs) if len(runs) == 1 else "")).strip()
        seq = _plain_number(_text_of(row.get("seq")))
        if not value:
            continue
        if not seq.isdecimal() or (call := (run, int(seq))) not in calls:
            raise BadInput(f"{file}, {place}: run {run!r} has no chosen call at seq {seq!r}.")
        if choices and value.casefold() not in by_case:
            value = _plain_number(value)
        if choices and value.casefold() not in by_case:
            raise BadInput(f"{file}, {place}: {value!r} is not one of {', '.join(choices)}.")
        value = by_case.get(value.casefold(), value)
        if own.setdefault(call, value) != value:
            raise BadInput(f"{file}, {place}: that call has another label above. Keep one.")
    if not own:
        raise BadInput(f"{file} has no labels. Give it the columns run, seq and value.")
    return own


def _text_of(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


def _plain_number(text: str) -> str:
    """A spreadsheet or a data frame may write 3 as 3.0 or 3.00E+00."""
    try:
        return str(int(float(text))) if float(text).is_integer() else text
    except ValueError:
        return text


def _agreement(own: dict[Call, str], values: dict[Any, str | None]) -> Agreement:
    """A call that the model gave no usable label counts as a disagreement."""
    pairs = Counter((value, values.get(call)) for call, value in own.items())
    total, agreed = len(own), sum(n for (mine, its), n in pairs.items() if mine == its)
    mine, its = Counter(own.values()), Counter(values.get(call) for call in own)
    by_chance = sum(n * its[value] for value, n in mine.items()) / total**2
    kappa = None if by_chance == 1 else (agreed / total - by_chance) / (1 - by_chance)
    rows = [{"yours": a, "model-labelled": b, "calls": n} for (a, b), n in pairs.most_common()]
    return Agreement(total, agreed, kappa, rows)
