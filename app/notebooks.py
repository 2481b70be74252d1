"""How results show in Jupyter. The classes belong to lower layers, which know nothing of it."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any

from simledger.labelling import Labels
from simledger.projections.rows import Rows
from simledger.replay.checks import Verification
from simledger.replay.comparison import Comparison, WhatIf
from simledger.replay.differences import flattened
from simledger.replay.explanation import Explanation
from simledger.replay.recording import Recording
from simledger.replay.tracing import Trace
from simledger.reporting.values import brief
from simledger.studies.audit import StudyAudit
from simledger.studies.bisection import Bisection
from simledger.studies.documents import markdown
from simledger.studies.edits import PooledEffects
from simledger.studies.study import Study
from simledger.studies.what_ifs import Effect, Effects

_MAX_ROWS = 60
_MAX_CELL_LENGTH = 300


def install() -> None:
    displays: dict[Any, Callable[[Any], str]] = {
        Recording: _run,
        Rows: _table,
        Explanation: _explanation,
        Comparison: _comparison,
        Verification: _verification,
        StudyAudit: _audit,
        WhatIf: _what_if,
        Effect: _effect,
        Effects: lambda effects: _effects(effects) + _tag("p", effects.note),
        Labels: _labels,
        **dict.fromkeys((Trace, Bisection, PooledEffects), _findings),
    }
    for kind, display in displays.items():
        kind._repr_html_ = _inert(display)
    setattr(Study, "_repr_markdown_", markdown)  # noqa: B010 (mypy does not know the attribute)


def _inert(display: Callable[[Any], str]) -> Callable[[Any], str]:
    """These classes keep MathJax from reading a model's dollar signs as mathematics."""
    return lambda value: f'<div class="tex2jax_ignore mathjax_ignore">{display(value)}</div>'


def _tag(name: str, text: object) -> str:
    return f"<{name}>{escape(str(text))}</{name}>" if text else ""


def _table(rows: Sequence[Mapping[str, Any]]) -> str:
    columns = getattr(rows, "columns", None) or list(dict.fromkeys(n for r in rows for n in r))
    lines = ["".join(f"<th>{escape(name)}</th>" for name in columns)]
    for row in rows[:_MAX_ROWS]:
        cells = (escape(brief(row.get(name), _MAX_CELL_LENGTH)) for name in columns)
        lines.append("".join(f'<td style="text-align:left">{cell}</td>' for cell in cells))
    more = _tag("p", f"and {len(rows) - _MAX_ROWS:,} more rows" * (len(rows) > _MAX_ROWS))
    return (
        f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>{more}" if columns else ""
    )


def _run(run: Recording) -> str:
    summary = run.summary()
    facts = {name: summary[name] for name in ("scenario", "seed", "model", "events", "calls")}
    results = [{"result": name, "value": value} for name, value in flattened(run.results)]
    return (
        _tag("b", f"{run.name}: {run.status}")
        + _table([facts | {"cost": str(run.costs), "head": run.head[:16]}])
        + _table(results)
    )


def _explanation(explanation: Explanation) -> str:
    parts = [_tag("b", explanation.verdict)]
    parts += [_tag("p", f"The log disagrees: {each}") for each in explanation.disagreements]
    for section in explanation.sections:
        parts += [_tag("h4", section.title), _tag("p", section.text)]
        parts += [_tag("pre", section.quote), _tag("pre", section.diff), _table(section.rows)]
    return "".join(parts)


def _comparison(comparison: Comparison) -> str:
    a, b = comparison.a, comparison.b + " " * (comparison.a == comparison.b)
    parted = f"The runs part at event {comparison.parted_at}."
    parts = [_tag("b", "The events are the same." if comparison.parted_at is None else parted)]
    parts.append(_tag("pre", comparison.parting))
    for title in ("settings", "results", "projections"):
        changes = getattr(comparison, title).items()
        parts.append(_table([{title: path, a: old, b: new} for path, (old, new) in changes]))
    return "".join(parts)


def _verification(report: Verification) -> str:
    rows = [{"check": c.name, "status": c.status, "detail": c.detail} for c in report.checks]
    return _tag("b", f"{report.run} {'is sound' if report else 'FAILS'}.") + _table(rows)


def _audit(audit: StudyAudit) -> str:
    rows = [
        {"run": run, "check": check.name, "status": check.status, "detail": check.detail}
        for run, check in audit.all_checks()
        if check.status != "ok"
    ]
    verdict = f"all {len(audit.cells):,} cells pass" if audit else "FAILS"
    return _tag("b", f"{audit.study}: {verdict}.") + _table(rows)


def _what_if(what_if: WhatIf) -> str:
    title = _tag("p", f"What if: {what_if.reversal}")
    return title + _comparison(what_if.comparison) + _tag("p", what_if.caveat)


def _effect(effect: Effect) -> str:
    note = _tag("p", "The measure is model-labelled." * effect.is_model_labelled)
    return _effects(Effects("", "", {effect.measure: effect}, [effect])) + note


def _effects(effects: Effects) -> str:
    return _tag("b", effects.title) + _table(effects.table())


def _findings(findings: Bisection | PooledEffects | Trace) -> str:
    return _tag("b", findings.title) + _table(findings.table()) + _tag("p", findings.note)


def _labels(labels: Labels) -> str:
    agreement = labels.agreement
    compared = _tag("p", agreement.in_words) + _table(agreement.pairs) if agreement else ""
    return _tag("b", labels.title) + _table(labels.table()) + compared
