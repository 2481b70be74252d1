"""The Jinja environment of the report and the viewer. It escapes every value."""

import re
from base64 import b64encode
from functools import cache
from hashlib import sha256
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from simledger.engine.gateway.options import dollars
from simledger.events.encoding import plain
from simledger.reporting import values

TEMPLATES = Path(__file__).with_name("templates")
STYLE = TEMPLATES / "style.css"


@cache
def environment(*more_templates: Path) -> Environment:
    jinja = Environment(
        loader=FileSystemLoader([*more_templates, TEMPLATES]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    jinja.filters |= {
        "brief": values.brief,
        "shown": values.shown,
        "dollars": dollars,
        "breakable": _breakable,
        "plain": plain,
        "thousands": "{:,}".format,
    }
    jinja.tests["numeric"] = values.is_number
    style = STYLE.read_text("utf-8")
    jinja.globals |= {
        "layout_of": values.layout_of,
        "entry_limit": values.entry_limit,
        "image_in": values.image_in,
        "shade": values.shade,
        "style": style,
        "style_hash": b64encode(sha256(style.encode()).digest()).decode(),
    }
    return jinja


def _breakable(name: str) -> Markup:
    """A long name may wrap after its separators, and not in the middle of a word."""
    return Markup("<wbr>").join(re.split(r"(?<=[_,.])(?=[a-z])", name))
