"""A study's plots: each condition's mean over seeds, with its interval."""

from functools import partial
from typing import TYPE_CHECKING, Any

from simledger.reporting.drawing import Figure

if TYPE_CHECKING:
    from altair import TopLevelMixin

    from simledger.studies import Study

_LOG_SCALE_FROM_RATIO = 30
_MAX_TICKS = 12


def figures_of(study: "Study") -> dict[str, Figure]:
    figures = {}
    for plot in study.plots:
        if points := study.points(plot):
            name = f"{plot.y}-by-{plot.x}" + (f"-and-{plot.colour}" if plot.colour else "")
            chart = partial(_means, points, _words(plot.x), _words(plot.y))
            figures[name] = Figure(name, _caption(study, points, plot.x, plot.y), chart)
    return figures


def _caption(study: "Study", points: list[dict[str, Any]], x: str, y: str) -> str:
    fewest, most = (pick(point["n"] for point in points) for pick in (min, max))
    seeds = f"{most} seed{'s' * (most > 1)}" if fewest == most else f"{fewest} to {most} seeds"
    caption = f"Mean {_words(y)} by {_words(x)}, over {seeds}, with the model {study.models}."
    if most > 1:
        caption += " Bars are 95% Student t intervals."
    if study.paper and any(point["published"] is not None for point in points):
        caption += f" Open diamonds are the figures of {study.paper.source} ({study.paper.model})."
    if study.status != "finished":
        caption += " Not every run of the study has finished."
    return caption


def _means(points: list[dict[str, Any]], x_title: str, y_title: str) -> "TopLevelMixin":
    """Lines over a numeric factor. Named conditions go down the side, where they can be read."""
    import altair as alt

    series = list(dict.fromkeys(point["series"] for point in points))
    numeric = all(type(point["x"]) in (int, float) for point in points)
    base = alt.Chart({"values": points})
    if len(series) > 1:
        base = base.encode(color=alt.Color("series:N", sort=series, title=None))
    if numeric:
        base, along = base.encode(x=_numeric_axis(points, x_title)), "y"
    else:
        base, along = base.encode(y=alt.Y("x:N", sort=None, title=x_title.capitalize())), "x"
        if len(series) > 1:
            base = base.encode(yOffset=alt.YOffset("series:N", sort=series))

    def measure(field: str) -> dict[str, Any]:
        scale = {"zero": False, "padding": 12, "nice": False}
        channel = {"field": field, "type": "quantitative", "title": y_title.capitalize()}
        return {along: channel | {"scale": scale, "axis": {"grid": True}}}

    shape = {"shape": alt.Shape("series:N", sort=series, title=None)} if len(series) > 1 else {}
    layers = [
        base.mark_errorbar(ticks={"size": 7}, thickness=1.25).encode(
            **measure("low"), **{f"{along}2": "high:Q"}
        ),
        base.mark_point(opacity=1, size=55).encode(**measure("mean"), **shape),
    ]
    if numeric:
        layers.insert(0, base.mark_line().encode(**measure("mean")))
    if any(point["published"] is not None for point in points):
        hollow = base.mark_point(shape="diamond", filled=False, size=90, strokeWidth=1.25)
        layers.append(hollow.encode(**measure("published")))
    chart = alt.layer(*layers)
    return chart if numeric else chart.properties(height=alt.Step(16 if shape else 28))


def _numeric_axis(points: list[dict[str, Any]], title: str) -> dict[str, Any]:
    values = sorted({point["x"] for point in points})
    is_log = values[0] > 0 and values[-1] / values[0] >= _LOG_SCALE_FROM_RATIO
    return {
        "field": "x",
        "type": "quantitative",
        "title": title.capitalize() + " (log scale)" * is_log,
        "scale": {"type": "log" if is_log else "linear", "zero": False, "padding": 16},
        "axis": {"values": values, "format": ",~g"} if len(values) <= _MAX_TICKS else {},
    }


def _words(name: str) -> str:
    return name.replace("_", " ")
