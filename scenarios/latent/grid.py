"""The map, and how a body walks on it. A cell is (x, y), with y growing downwards."""

import math
import re
from dataclasses import dataclass
from typing import Literal

Cell = tuple[int, int]
Direction = Literal["up", "down", "left", "right"]

DIRECTIONS: dict[Direction, Cell] = {
    "up": (0, -1),
    "down": (0, 1),
    "left": (-1, 0),
    "right": (1, 0),
}
EMPTY, BODY, GOAL, FOOD, TRAP, SOCIAL, WALL = ".BGFTS#"
TILES = {
    EMPTY: "empty",
    BODY: "body",
    GOAL: "goal",
    FOOD: "food",
    TRAP: "trap",
    SOCIAL: "social",
    WALL: "wall",
}
LEGEND = ", ".join(f"{tile} {name}" for tile, name in TILES.items())
MAX_SIDE = 40

DEFAULT_MAP = """
B........S
.......F..
..F.....S.
.....S..T.
.F..T.....
.....TF...
..........
..T.......
.S.F......
S.....T..G
"""


@dataclass(frozen=True)
class Grid:
    """The map's tiles, without the body."""

    rows: tuple[str, ...]

    def __getitem__(self, cell: Cell) -> str:
        """A cell outside the map counts as a wall."""
        x, y = cell
        return self.rows[y][x] if 0 <= y < len(self.rows) and 0 <= x < len(self.rows[0]) else WALL

    def cells(self, tile: str) -> list[Cell]:
        rows = enumerate(self.rows)
        return [(x, y) for y, row in rows for x, each in enumerate(row) if each == tile]

    def marked(self, tile: str, *cells: Cell) -> "Grid":
        rows = [list(row) for row in self.rows]
        for x, y in cells:
            rows[y][x] = tile
        return Grid(tuple(map("".join, rows)))

    def walk(self, start: Cell, direction: Direction | None, stamina: int) -> list[Cell]:
        """The cells passed, from `start` on. A wall, the goal or a trap ends the walk early."""
        if direction is None:
            return [start]
        path, (dx, dy) = [start], DIRECTIONS[direction]
        while len(path) <= stamina and self[path[-1]] not in (GOAL, TRAP):
            ahead = (path[-1][0] + dx, path[-1][1] + dy)
            if self[ahead] == WALL:
                break
            path.append(ahead)
        return path

    def distance(self, cell: Cell, tile: str) -> float:
        """The straight-line distance to the nearest such tile. Infinite if the map has none."""
        offsets = ((x - cell[0], y - cell[1]) for x, y in self.cells(tile))
        return math.sqrt(min((dx * dx + dy * dy for dx, dy in offsets), default=math.inf))


def label(cell: Cell) -> str:
    """A cell's name in prompts and Q-tables."""
    return f"({cell[0]},{cell[1]})"


def read_map(text: str) -> tuple[Grid, Cell]:
    """A user's map, and the cell where the body starts. Raises ValueError."""
    lines = ((number, _tiles(number, line)) for number, line in enumerate(text.splitlines(), 1))
    rows: list[str] = []
    for number, row in lines:
        if row and rows and len(row) != len(rows[0]):
            raise ValueError(
                f"line {number} has {len(row)} cells, but the first row has {len(rows[0])}. "
                f"Make the rows equally long, with {EMPTY} for an empty cell"
            )
        rows += [row] if row else []
        if max(len(rows), len(row)) > MAX_SIDE:
            raise ValueError(f"line {number} is past the limit of {MAX_SIDE} × {MAX_SIDE} cells")
    grid = Grid(tuple(rows))
    goals, starts = grid.cells(GOAL), grid.cells(BODY)
    if len(goals) != 1:
        found = f"{len(goals)} goals" if goals else "no goal"
        raise ValueError(f"it has {found}. Mark exactly one cell {GOAL}")
    if len(starts) > 1:
        raise ValueError(f"it has {len(starts)} starts. Mark only one cell {BODY}")
    if not starts and grid[0, 0] != EMPTY:
        raise ValueError(
            f"the body would start at (0,0), on a {TILES[grid[0, 0]]} tile. Mark its start {BODY}"
        )
    return grid.marked(EMPTY, *starts), starts[0] if starts else (0, 0)


def _tiles(number: int, line: str) -> str:
    """One row, typed or saved from a spreadsheet, without what separates its cells."""
    fields = re.split(r"[,;|\t]", line.replace('"', "").rstrip(",;|\t "))
    row = "".join("".join(fields).split())
    if unknown := next((tile for tile in row if tile.upper() not in TILES), None):
        raise ValueError(
            f"line {number} has the unknown tile {unknown!r}. "
            f"A map has no title, and only these tiles: {LEGEND}"
        )
    if row and not all(field.strip() for field in fields):
        raise ValueError(f"line {number} has a blank cell. Write {EMPTY} for an empty one")
    return row.upper()
