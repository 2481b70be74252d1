"""Draws the map as a PNG, and reads the tiles back from one."""

import base64
from io import BytesIO

from simledger.scenarios.latent.grid import BODY, EMPTY, FOOD, GOAL, SOCIAL, TRAP, WALL, Cell, Grid

CELL_PX = 32  # a cell's side; an extra row and column hold the coordinates
COLOURS = {
    EMPTY: (255, 255, 255),
    GOAL: (0, 158, 115),
    FOOD: (240, 228, 66),
    TRAP: (213, 94, 0),
    SOCIAL: (86, 180, 233),
    WALL: (90, 90, 90),
}
_INSET_PX = 4  # the body leaves this much of its cell's own colour showing


def draw_map(rows: tuple[str, ...], body: Cell) -> str:
    """A PNG in base64. Its bytes depend on Pillow's version, so call it through `run.effect`."""
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", ((len(rows[0]) + 1) * CELL_PX, (len(rows) + 1) * CELL_PX), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(CELL_PX // 2)
    pen.fontmode = "1"  # without smoothing, the file is a third smaller

    def box(x: int, y: int, inset: int = 0) -> tuple[int, int, int, int]:
        left, top, side = (x + 1) * CELL_PX, (y + 1) * CELL_PX, CELL_PX - 1
        return left + inset, top + inset, left + side - inset, top + side - inset

    def write(x: int, y: int, text: object, colour: str = "black") -> None:
        pen.text(((x + 1.5) * CELL_PX, (y + 1.5) * CELL_PX), str(text), colour, font, anchor="mm")

    for x in range(len(rows[0])):
        write(x, -1, x)
    for y, row in enumerate(rows):
        write(-1, y, y)
        for x, tile in enumerate(row):
            pen.rectangle(box(x, y), COLOURS[tile], "lightgrey")
            if tile != EMPTY:
                write(x, y, tile)
    pen.ellipse(box(*body, _INSET_PX), "black")
    write(*body, BODY, "white")
    file = BytesIO()
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def read_picture(encoded: str) -> Grid:
    """The tiles, by the colour in each cell's corner. The rule-based players use this."""
    from PIL import Image

    image = Image.open(BytesIO(base64.b64decode(encoded)))
    tiles: dict[object, str] = {colour: tile for tile, colour in COLOURS.items()}
    xs, ys = (range(CELL_PX + _INSET_PX // 2, side, CELL_PX) for side in image.size)
    return Grid(tuple("".join(tiles[image.getpixel((x, y))] for x in xs) for y in ys))
