"""The results table in Markdown and LaTeX. Whatever a user or a model wrote stays text."""

import re
from collections.abc import Sequence

from simledger.studies.presentation import NONE, results_table_of
from simledger.studies.results import ResultRow
from simledger.studies.study import Study

_TEXT_COLUMNS = 2  # the rest hold numbers
_LATEX = {
    **{special: f"\\{special}" for special in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "]": "{]}", "*": "{*}", "`": "'"},
    **{"±": r"$\pm$", "×": r"$\times$", "−": "$-$", NONE: "--"},
}


def markdown(study: Study, rows: Sequence[ResultRow] | None = None, *, runs: bool = False) -> str:
    table = results_table_of(study, rows)
    parts = [f"**{_for_markdown(table.title)}**", _markdown_table(table.columns, table.rows)]
    parts += [*map(_for_markdown, table.notes), f"Study head: `{study.head}`"]
    if runs:
        cells = [[c.run, c.condition, str(c.seed), c.status, c.head or NONE] for c in study.cells]
        parts.append(_markdown_table(["run", "condition", "seed", "status", "head"], cells))
    return "\n\n".join(filter(None, parts)) + "\n"


def latex(study: Study, rows: Sequence[ResultRow] | None = None) -> str:
    table = results_table_of(study, rows)
    heading, *body = (
        " & ".join(map(_for_latex, row)) + r" \\" for row in (table.columns, *table.rows)
    )
    alignment = "l" * _TEXT_COLUMNS + "r" * (len(table.columns) - _TEXT_COLUMNS)
    lines = [
        f"% Needs the booktabs package. Study head: {study.head}",
        *(f"% {_one_line(cell.run)} {cell.head or cell.status}" for cell in study.cells),
        r"\begin{table}\centering\scriptsize",
        rf"\caption{{{_for_latex(' '.join([f'{table.title}.', *table.notes]))}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", heading, r"\midrule", *body, r"\bottomrule"),
        *(r"\end{tabular}", r"\end{table}"),
    ]
    return "\n".join(lines) + "\n"


def _markdown_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---" if place < _TEXT_COLUMNS else "---:" for place in range(len(columns))]
    lines = [map(_for_markdown, columns), rule, *(map(_for_markdown, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def _for_markdown(text: str) -> str:
    """An underscore inside a word and brackets with no link behind them are safe as they are."""
    markup = r"[\\`*<>|&$~#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(:]"
    return re.sub(markup, lambda found: f"\\{found[0]}", _one_line(text))


def _for_latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in _one_line(text))


def _one_line(text: str) -> str:
    return " ".join(text.split())
