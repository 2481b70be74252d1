"""A study's plots: each condition's mean over seeds, with its interval."""

from functools import partial
from typing import TYPE_CHECKING, Any

from simledger.events.errors import BadInput
from simledger.reporting.drawing import Figure
from simledger.studies.manifest import Plot, text_of
from simledger.studies.measures import uses_labels

if TYPE_CHECKING:
    from altair import TopLevelMixin

    from simledger.studies import Study

_LOG_SCALE_FROM_RATIO = 30
_MAX_TICKS = 12
_NUDGE_PIXELS = 4

Points = list[dict[str, Any]]


def figures_of(study: "Study") -> dict[str, Figure]:
    figures: dict[str, Figure] = {}
    for plot in study.plots:
        name = f"{plot.y}-by-{plot.x}" + (f"-and-{plot.colour}" if plot.colour else "")
        name += f"-{len(figures) + 1}" * (name in figures)
        if plot.query is not None and study.progress.get("finished"):
            figures[name] = Figure(name, _band_caption(study, plot), partial(_bands, study, plot))
        elif plot.query is None and (points := study.points(plot)):
            chart = partial(
                _means, points, _title(plot.x), _y_title(study, plot), _series_title(study, points)
            )
            figures[name] = Figure(name, _caption(study, points, plot.x, plot.y), chart)
    return figures


def _y_title(study: "Study", plot: Plot) -> str:
    """An image is often shared without its caption, so the axis says where labels came from."""
    is_labelled = uses_labels(plot.query or study.definitions.get(plot.y))
    return _title(plot.y) + " (model-labelled)" * is_labelled


def _band_caption(study: "Study", plot: Plot) -> str:
    caption = (
        f"Mean {_words(plot.y)} by {_words(plot.x)} across seeds, with the model {study.models}. "
        "Bands are 95% Student t intervals at each point."
    )
    caption += " The values are model-labelled." * uses_labels(plot.query)
    return caption + " Not every run of the study has finished." * (study.status != "finished")


def _bands(study: "Study", plot: Plot) -> "TopLevelMixin":
    import altair as alt

    points = study.curves(plot)
    if not points:
        raise BadInput("Its query gives no rows with numbers.")
    series = list(dict.fromkeys(point["series"] for point in points))
    parts = [name for condition in study.conditions for name in condition.factors if name != "name"]
    title = _title(", ".join(dict.fromkeys([*parts, *filter(None, [plot.colour])]))) or None
    legend = {"title": title, "labelLimit": 400} if len(series) > 1 else None
    colour = {"field": "series", "type": "nominal", "scale": {"domain": series}, "legend": legend}
    x: dict[str, Any] = {"field": "x", "type": "quantitative", "title": _title(plot.x)}
    if all(point["x"].is_integer() for point in points):
        x |= {"axis": {"tickMinStep": 1}}
    base = alt.Chart({"values": points}).encode(
        x=x | {"scale": {"zero": False, "nice": False}}, color=colour
    )
    y = {"type": "quantitative", "title": _y_title(study, plot), "scale": {"zero": False}}
    band = base.mark_area(opacity=0.18).encode(y=y | {"field": "low"}, y2="high:Q")
    chart: TopLevelMixin = alt.layer(band, base.mark_line().encode(y=y | {"field": "mean"}))
    return chart


def _caption(study: "Study", points: Points, x: str, y: str) -> str:
    fewest, most = (pick(point["n"] for point in points) for pick in (min, max))
    seeds = f"{most} seed{'s' * (most > 1)}" if fewest == most else f"{fewest} to {most} seeds"
    caption = f"Mean {_words(y)} by {_words(x)}, over {seeds}, with the model {study.models}."
    if most > 1:
        caption += " Bars are 95% Student t intervals."
    if study.paper and any(point["published"] is not None for point in points):
        caption += f" Open diamonds are the figures of {study.paper.source} ({study.paper.model})."
    if absent := len(study.conditions) - len(points):
        caption += (
            f" Left out, for want of a value: {absent} of {len(study.conditions)} conditions."
        )
    if uses_labels(study.definitions.get(y)):
        caption += " The values are model-labelled."
    if study.status != "finished":
        caption += " Not every run of the study has finished."
    return caption


def _series_title(study: "Study", points: Points) -> str | None:
    """The factor that the series are values of. With several, each label names its own."""
    factors = {condition.name: condition.factors for condition in study.conditions}
    for name in factors[points[0]["condition"]]:
        if all(text_of(factors[p["condition"]].get(name)) == p["series"] for p in points):
            return _title(name)
    return None


def _means(points: Points, x_title: str, y_title: str, series_title: str | None) -> "TopLevelMixin":
    """Lines over a numeric factor. Named conditions go down the side, where they can be read."""
    import altair as alt

    series = list(dict.fromkeys(point["series"] for point in points))
    key: dict[str, Any] = {"field": "series", "type": "nominal", "scale": {"domain": series}}
    legend = key | {"legend": {"title": series_title} if len(series) > 1 else None}
    is_numeric = all(type(point["x"]) in (int, float) for point in points)
    if is_numeric:  # a nudge keeps the intervals at one value from hiding each other
        middle = (len(series) - 1) / 2
        points = [
            p | {"nudge": _NUDGE_PIXELS * (series.index(p["series"]) - middle)} for p in points
        ]
        nudge = {"value": {"expr": "datum.nudge"}}
        along, place = "y", {"x": _numeric_axis(points, x_title), "xOffset": nudge}
    else:
        names = {"field": "x", "type": "nominal", "sort": None, "axis": {"labelLimit": 480}}
        along, place = "x", {"y": names | {"title": x_title}, "yOffset": key}
    base = alt.Chart({"values": points}).encode(**place, color=legend)

    def measure(field: str) -> dict[str, Any]:
        scale = {"zero": False, "padding": 12, "nice": False}
        channel = {"field": field, "type": "quantitative", "title": y_title}
        return {along: channel | {"scale": scale, "axis": {"grid": True}}}

    layers = [
        base.mark_rule(strokeWidth=1.25).encode(**measure("low"), **{f"{along}2": "high:Q"}),
        base.mark_point(opacity=1, size=55).encode(**measure("mean"), shape=legend),
    ]
    if is_numeric:
        layers.insert(0, base.mark_line().encode(**measure("mean")))
    if any(point["published"] is not None for point in points):
        hollow = base.mark_point(
            shape="diamond", filled=False, opacity=1, size=90, strokeWidth=1.25
        )
        note = alt.Title("Open diamonds: as published", fontSize=11, fontWeight="normal")
        layers.append(hollow.encode(**measure("published")).properties(title=note))
    chart: TopLevelMixin = alt.layer(*layers)
    return chart if is_numeric else chart.properties(height=alt.Step(16))


def _numeric_axis(points: Points, title: str) -> dict[str, Any]:
    values = sorted({point["x"] for point in points})
    is_log = values[0] > 0 and values[-1] / values[0] >= _LOG_SCALE_FROM_RATIO
    # Vega thins a log scale's ticks down to about `tickCount`, even those that it is given.
    ticks = {"values": values, "tickCount": 100, "format": ",~g", "labelOverlap": "greedy"}
    return {
        "field": "x",
        "type": "quantitative",
        "title": title + " (log scale)" * is_log,
        "scale": {
            "type": "log" if is_log else "linear",
            "zero": False,
            "padding": 20,
            "nice": False,
        },
        "axis": ticks if len(values) <= _MAX_TICKS else {},
    }


def _words(name: str) -> str:
    return name.replace("_", " ")


def _title(name: str) -> str:
    return _words(name[:1].upper() + name[1:])
