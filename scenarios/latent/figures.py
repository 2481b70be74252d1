"""The scenario's figures. Each adviser has the same colour in all of them."""

from typing import TYPE_CHECKING, Any

from simledger import QTables, Recording, Trust
from simledger.scenarios.common import chart_key, integer_axis
from simledger.scenarios.latent.advisers import ADVISERS
from simledger.scenarios.latent.events import BodyMoved, EpisodeEnded, StepRemembered
from simledger.scenarios.latent.grid import BODY, DIRECTIONS, EMPTY, TILES, Grid, label
from simledger.scenarios.latent.measures import Measures
from simledger.scenarios.latent.world import World

if TYPE_CHECKING:
    from altair import Chart, Color, TopLevelMixin, X

Rows = list[dict[str, Any]]

_PANEL_PX = 180
_MAX_PANELS = 12
_ANGLES = {"up": 0, "right": 90, "down": 180, "left": 270}


def pca(run: Recording) -> "TopLevelMixin":
    """The path of each adviser's z in the plane of its first two principal components."""
    import altair as alt

    series = _series(run)
    rows = [
        {
            "adviser": adviser,
            "update": update,
            "x": x,
            "y": y,
            "last": update == len(updates["pc1"]),
        }
        for adviser, updates in series["latents"].items()
        for update, (x, y) in enumerate(zip(updates["pc1"], updates["pc2"], strict=True), 1)
    ]
    first, second = (f"{share:.0%} of variance" for share in series["pca_variance"])
    plane = alt.Chart({"values": rows}, width=380, height=340).encode(
        alt.X("x:Q", title=f"First component ({first})"),
        alt.Y("y:Q", title=f"Second component ({second})"),
        _by_adviser(),
    )
    return alt.layer(
        plane.mark_line(strokeWidth=1, opacity=0.6).encode(order="update:Q"),
        plane.mark_point(size=90, filled=False).transform_filter(alt.datum.update == 1),
        plane.mark_circle(size=110, opacity=1).transform_filter(alt.datum.last),
        title=chart_key("Ring: the first z. Dot: the last z."),
    )


def cosine_and_l2(run: Recording) -> "TopLevelMixin":
    """How alike each z stays to its first value, and how far each update moves it."""
    import altair as alt

    rows = [
        {"adviser": adviser, "update": update, "cosine": cosine, "l2": l2}
        for adviser, updates in _series(run)["latents"].items()
        for update, (cosine, l2) in enumerate(zip(updates["cosine"], updates["l2"], strict=True), 1)
    ]
    x = _count_axis("update", max((row["update"] for row in rows), default=0))
    lines = _lines(rows).encode(x, _by_adviser()).properties(height=170)
    return alt.vconcat(
        lines.encode(alt.Y("cosine:Q", title="Cosine to the first z").scale(zero=False)),
        lines.encode(alt.Y("l2:Q", title="L2 change of z")),
    )


def adoptions(run: Recording) -> "TopLevelMixin":
    """The steps that took each adviser's direction, beside the mean without emotion."""
    import altair as alt

    counts = _series(run)["adoptions"]
    rows = [{"adviser": adviser, "count": count} for adviser, count in counts.items()]
    most = max(1, *counts.values())
    chart = alt.Chart({"values": rows}, width=300)
    bars = chart.mark_bar().encode(
        alt.X("adviser:N", title="Adviser", sort=None).axis(labelAngle=0),
        alt.Y("count:Q", title="Adoptions").axis(integer_axis(most)).scale(domain=(0, most)),
        _by_adviser().legend(None),
    )
    others = chart.transform_filter(alt.datum.adviser != "emotion")
    mean = others.transform_aggregate(count="mean(count)").encode(y="count:Q")
    key = chart_key("Dashed line: the mean of all but emotion.")
    return alt.layer(bars, mean.mark_rule(strokeDash=(4, 4)), title=key)


def trust_and_mood(run: Recording) -> "TopLevelMixin":
    """Trust and mood after each step. Mood starts each episode at 1."""
    import altair as alt

    trust, world = Trust(), World()
    trusts: Rows = []
    moods: Rows = []
    for step, _ in enumerate(run.walk(StepRemembered, along=[trust, world]), 1):
        moods.append({"step": step, "episode": world.episode, "mood": world.mood / 100})
        trusts += [{"step": step, "adviser": a, "trust": t} for a, t in trust.scores.items()]
    steps = _count_axis("step", len(moods))
    last_steps = {row["episode"]: row["step"] for row in moods}.values()
    ends = alt.Chart({"values": [{"step": step} for step in last_steps]}).encode(steps)
    rules = ends.mark_rule(strokeDash=(1, 3), color="grey")
    upper = _lines(trusts).encode(steps, alt.Y("trust:Q", title="Trust"), _by_adviser())
    lower = alt.Chart({"values": moods}, height=130).encode(
        steps, alt.Y("mood:Q", title="Mood").scale(domain=(0, 2)), detail="episode:N"
    )
    mood = lower.mark_line(color="black", strokeWidth=1) + lower.mark_circle(color="black", size=12)
    key = chart_key("Dotted line: an episode's last step.")
    return alt.vconcat(rules + upper.properties(height=200), rules + mood, title=key)


def routes(run: Recording) -> "TopLevelMixin":
    """The body's route in each episode, up to the last 12."""
    panel = _MapChart(run)
    outcomes = {ended.data.episode: ended.data.outcome for ended in run.events(EpisodeEnded)}
    stops: dict[int, list[dict[str, Any]]] = {}
    for move in (record.data for record in run.events(BodyMoved)):
        (x, y), (start_x, start_y) = move.path[-1], move.path[0]
        route = stops.setdefault(move.episode, [{"step": 0, "x": start_x, "y": start_y}])
        route.append({"step": move.step, "x": x, "y": y})
    panels = {}
    for episode, route in list(stops.items())[-_MAX_PANELS:]:
        title = f"Episode {episode}: {outcomes.get(episode, 'unfinished')} at step {len(route) - 1}"
        line = panel.chart(route).mark_line(strokeWidth=3, opacity=0.5).encode(order="step:Q")
        dots = panel.chart(route[1:]).mark_circle(size=panel.cell_area / 6, opacity=0.5)
        end = panel.chart(route[-1:]).mark_point(size=panel.cell_area, filled=False)
        panels[title] = [line, dots, end]
    return panel.side_by_side(panels, "Dot: a step's end. Ring: the route's end.")


def q_tables(run: Recording) -> "TopLevelMixin":
    """The final Q-tables. Each direction tried from a cell is an arrow, coloured by its value."""
    import altair as alt

    panel, tables = _MapChart(run), run.view(QTables).tables
    arrows: list[dict[str, Any]] = [
        {"adviser": adviser, "x": x + 0.36 * dx, "y": y + 0.36 * dy, "angle": _ANGLES[way], "q": q}
        for adviser in ADVISERS
        for y, row in enumerate(panel.grid.rows)
        for x in range(len(row))
        for way, (dx, dy) in DIRECTIONS.items()
        if (q := tables.get(adviser, {}).get(label((x, y)), {}).get(way)) is not None
    ]
    reach = max((abs(arrow["q"]) for arrow in arrows), default=0) or 1
    value = alt.Fill("q:Q", title="Q").scale(domain=(-reach, reach), domainMid=0)
    return panel.side_by_side(
        {
            adviser: [
                panel.chart([arrow for arrow in arrows if arrow["adviser"] == adviser])
                .mark_point(shape="triangle-up", size=panel.cell_area / 4, opacity=1)
                .encode(value, alt.Angle("angle:Q").scale(None))
                .encode(stroke=alt.value("grey"), strokeWidth=alt.value(0.4))
            ]
            for adviser in ADVISERS
        },
        "Arrow: a direction tried from that cell.",
    )


class _MapChart:
    """Charts whose axes are the map's."""

    def __init__(self, run: Recording) -> None:
        laid = run.view(World).laid
        self.grid = Grid(laid.rows).marked(BODY, laid.start) if laid.rows else Grid((EMPTY,))
        self._width, self._height = len(self.grid.rows[0]), len(self.grid.rows)
        self._cell_px = max(_PANEL_PX / max(self._width, self._height), 10)
        self.cell_area = self._cell_px * self._cell_px

    def chart(self, rows: list[dict[str, Any]]) -> "Chart":
        import altair as alt

        width, height = self._width, self._height
        x = alt.X("x:Q", title="x").scale(domain=(-0.5, width - 0.5), nice=False, zero=False)
        y = alt.Y("y:Q", title="y").scale(domain=(height - 0.5, -0.5), nice=False, zero=False)
        chart: Chart = alt.Chart({"values": rows}).encode(
            x.axis(values=list(range(width)), format="d", grid=False),
            y.axis(values=list(range(height)), format="d", grid=False, titleAngle=0),
        )
        return chart.properties(width=width * self._cell_px, height=height * self._cell_px)

    def side_by_side(self, panels: dict[str, list["Chart"]], marks: str) -> "TopLevelMixin":
        """A copy of the map for each title, with those layers between its cells and its letters."""
        import altair as alt

        rows = enumerate(self.grid.rows)
        cells = self.chart(
            [{"x": x, "y": y, "tile": tile} for y, row in rows for x, tile in enumerate(row)]
        )
        floor = cells.mark_square(size=0.85 * self.cell_area, color="grey", opacity=0.08)
        tiles = cells.transform_filter(alt.datum.tile != EMPTY)
        halos = tiles.mark_circle(size=0.4 * self.cell_area, color="white", opacity=0.85)
        letters = halos + tiles.mark_text(fontSize=0.55 * self._cell_px).encode(text="tile:N")
        drawn = [alt.layer(floor, *layers, letters, title=name) for name, layers in panels.items()]
        names = {tile: name for tile, name in TILES.items() if tile != EMPTY} | {BODY: "start"}
        shown = (f"{tile} {name}" for tile, name in names.items() if self.grid.cells(tile))
        key = chart_key(marks, f"{', '.join(shown)}.")
        return alt.concat(*drawn or [floor + letters], columns=3, title=key)


def _series(run: Recording) -> dict[str, Any]:
    return run.results or run.view(Measures).series()


def _lines(rows: Rows) -> "Chart":
    import altair as alt

    dots = alt.OverlayMarkDef(size=12)  # without them, a series of one value would not show
    chart: Chart = alt.Chart({"values": rows}).mark_line(strokeWidth=1.5, point=dots)
    return chart


def _count_axis(field: str, last: int) -> "X":
    import altair as alt

    last = max(1, last)
    x = alt.X(f"{field}:Q", title=field.capitalize())
    return x.scale(domain=(0, last), nice=False).axis(integer_axis(last))


def _by_adviser() -> "Color":
    import altair as alt

    return alt.Color("adviser:N", title="Adviser").scale(domain=list(ADVISERS))
