"""From an Altair chart to SVG, PNG or PDF, with no browser and no network."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from simledger.events.errors import SimledgerError
from simledger.reporting.errors import in_words
from simledger.reporting.theme import THEME

if TYPE_CHECKING:
    from altair import TopLevelMixin

MEDIA_TYPES = {"svg": "image/svg+xml", "png": "image/png", "pdf": "application/pdf"}
PNG_DOTS_PER_INCH = 300
MAX_LABEL_LENGTH = 300

# vl-convert aborts the process on a character that XML forbids, and fails on an emoji that it has
# cut in half to shorten a label.
_UNDRAWABLE = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd]")
# Vega keeps categories in plain JavaScript objects, where these names are taken.
_TAKEN_NAMES = {"constructor", "hasOwnProperty", "isPrototypeOf", "toString", "valueOf"}
_ELSEWHERE = {
    "href": re.compile(r"(?!#|data:image/(png|jpeg|gif|webp);)"),
    **dict.fromkeys(("fill", "stroke", "style"), re.compile(r"(?is).*(url\((?!#)|\\)")),
}
# Vega draws a line of one point as a path of no length, which does not show.
_LONE_POINT = re.compile(r'(<path d="M[-\d.,e]+)Z"((?:(?!linecap)[^>])*?) stroke-width="[\d.]+"')
# On a short axis Vega puts ticks between whole numbers, and "d" rounds their labels to 0 1 1 2 2.
_IS_FRACTION = "datum.value % 1 != 0"
_WHOLE_TICKS = {
    "labelExpr": f"{_IS_FRACTION} ? '' : format(datum.value, 'd')",
    **{
        key: {"condition": {"test": _IS_FRACTION, "value": 0}, "value": 1}
        for key in ("tickOpacity", "gridOpacity")
    },
}
_NO_URLS = "a figure may not load or link to a URL. Put its data and images in the chart"

_one_at_a_time = threading.Lock()  # Altair's theme, row limit and property setters are global


class FigureFailed(SimledgerError):
    """A figure's function raised an error, or its chart cannot be drawn."""


@dataclass(frozen=True)
class Figure:
    name: str
    caption: str
    chart: Callable[[], "TopLevelMixin"]

    @property
    def stem(self) -> str:
        """The name, fit for a file."""
        return re.sub(r"[^\w-]+", "_", self.name)

    def svg(self) -> str:
        try:
            with _one_at_a_time:
                return _svg_of(self.chart())
        except Exception as error:
            problem = f"The figure {self.name!r} cannot be drawn. {in_words(error)}"
            raise FigureFailed(problem) from error


def _svg_of(chart: "TopLevelMixin") -> str:
    import altair
    import vl_convert

    if not isinstance(chart, altair.TopLevelMixin):
        raise TypeError(f"its function gave a {type(chart).__name__}, not an Altair chart")
    with altair.theme.enable("none"), altair.data_transformers.disable_max_rows():
        spec = _drawable(chart.to_dict(validate=False))
        svg = vl_convert.vegalite_to_svg(spec, config=THEME, allowed_base_urls=[])
    for element in ElementTree.fromstring(svg).iter():
        for name, value in element.items():
            if (pattern := _ELSEWHERE.get(name.rpartition("}")[2])) and pattern.match(value):
                raise ValueError(_NO_URLS)
    return _LONE_POINT.sub(r'\1h0.01"\2 stroke-linecap="round" stroke-width="7"', svg)


def converted(svg: str, format: str) -> bytes:
    import vl_convert

    if format == "png":
        return vl_convert.svg_to_png(svg, ppi=PNG_DOTS_PER_INCH)
    return vl_convert.svg_to_pdf(svg) if format == "pdf" else svg.encode()


def _drawable(spec: Any, in_rows: bool = False) -> Any:
    """The chart's specification, with whatever a model wrote made safe for Vega."""
    match spec:
        case {"data": {"url": _}} if not in_rows:
            raise ValueError(_NO_URLS)
        case {"axis": {"format": "d"} | {"tickMinStep": 1} as axis} if not in_rows:
            return {**_drawable({**spec, "axis": None}), "axis": _WHOLE_TICKS | _drawable(axis)}
        case dict():
            return {
                _drawable(key): _drawable(value, in_rows or key in ("datasets", "values"))
                for key, value in spec.items()
            }
        case list() | tuple():
            return [_drawable(item, in_rows) for item in spec]
        case str() if spec in _TAKEN_NAMES:
            return f"{spec}\u200b"
        case str():
            if in_rows and len(spec) > MAX_LABEL_LENGTH and not spec.startswith("data:image/"):
                spec = f"{spec[:MAX_LABEL_LENGTH]}…"
            return _UNDRAWABLE.sub(lambda found: f"U+{ord(found[0]):04X}", spec)
    return spec
