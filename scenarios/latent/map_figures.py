"""The figures that are drawn on the map."""

from typing import TYPE_CHECKING, Any

from simledger import QTables, Recording
from simledger.scenarios.latent.advisers import ADVISERS
from simledger.scenarios.latent.events import BodyMoved, EpisodeEnded
from simledger.scenarios.latent.grid import BODY, DIRECTIONS, EMPTY, Grid, label
from simledger.scenarios.latent.world import World

if TYPE_CHECKING:
    from altair import Chart, TopLevelMixin

_PANEL_PX = 180
_MAX_PANELS = 12
_ANGLES = {"up": 0, "right": 90, "down": 180, "left": 270}


def routes(run: Recording) -> "TopLevelMixin":
    """The last routes, up to 12, with a dot a step. B start, G goal, F food, T trap, S social."""
    board = _Board(run)
    outcomes = {ended.data.episode: ended.data.outcome for ended in run.events(EpisodeEnded)}
    stops: dict[int, list[dict[str, Any]]] = {}
    for move in (record.data for record in run.events(BodyMoved)):
        (x, y), (start_x, start_y) = move.path[-1], move.path[0]
        route = stops.setdefault(move.episode, [{"step": 0, "x": start_x, "y": start_y}])
        route.append({"step": move.step, "x": x, "y": y})
    panels = {}
    for episode, route in list(stops.items())[-_MAX_PANELS:]:
        title = f"Episode {episode}: {outcomes.get(episode, 'unfinished')} at step {len(route) - 1}"
        line = board.chart(route).mark_line(strokeWidth=3, opacity=0.5).encode(order="step:Q")
        dots = board.chart(route[1:]).mark_circle(size=board.cell_area / 6, opacity=0.5)
        end = board.chart(route[-1:]).mark_point(size=board.cell_area, filled=False)
        panels[title] = [line, dots, end]
    return board.side_by_side(panels)


def q_tables(run: Recording) -> "TopLevelMixin":
    """The final Q-tables. Each direction tried from a cell is an arrow, coloured by its value."""
    import altair as alt

    board, tables = _Board(run), run.view(QTables).tables
    arrows: list[dict[str, Any]] = [
        {"adviser": adviser, "x": x + 0.36 * dx, "y": y + 0.36 * dy, "angle": _ANGLES[way], "q": q}
        for adviser in ADVISERS
        for y, row in enumerate(board.grid.rows)
        for x in range(len(row))
        for way, (dx, dy) in DIRECTIONS.items()
        if (q := tables.get(adviser, {}).get(label((x, y)), {}).get(way)) is not None
    ]
    reach = max((abs(arrow["q"]) for arrow in arrows), default=0) or 1
    value = alt.Fill("q:Q", title="Q").scale(domain=(-reach, reach), domainMid=0)
    return board.side_by_side(
        {
            adviser: [
                board.chart([arrow for arrow in arrows if arrow["adviser"] == adviser])
                .mark_point(shape="triangle-up", size=board.cell_area / 4, opacity=1)
                .encode(value, alt.Angle("angle:Q").scale(None))
                .encode(stroke=alt.value("grey"), strokeWidth=alt.value(0.4))
            ]
            for adviser in ADVISERS
        }
    )


class _Board:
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

    def side_by_side(self, panels: dict[str, list["Chart"]]) -> "TopLevelMixin":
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
        return alt.concat(*drawn or [floor + letters], columns=3)
