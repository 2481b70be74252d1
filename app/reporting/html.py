"""The Jinja environment of the report and the viewer. It escapes every value."""

import re
import shlex
from base64 import b64encode
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from simledger.engine.gateway import dollars
from simledger.events.encoding import plain
from simledger.events.errors import Message
from simledger.reporting import values
from simledger.wording import with_flags

TEMPLATES = Path(__file__).with_name("templates")
STYLE = TEMPLATES / "style.css"

_links = ContextVar[tuple[Container[str], Callable[[str], str]]]("links", default=((), str))


@contextmanager
def linking(names: Container[str], address_of: Callable[[str], str]) -> Iterator[None]:
    """In a page that is rendered meanwhile, each of these names is a link."""
    token = _links.set((names, address_of))
    try:
        yield
    finally:
        _links.reset(token)


@cache
def environment(*more_templates: Path) -> Environment:
    jinja = Environment(
        loader=FileSystemLoader([*more_templates, TEMPLATES]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        finalize=lambda value: with_flags(value) if isinstance(value, Message) else value,
    )
    jinja.filters |= {
        "brief": values.brief,
        "shown": values.shown,
        "dollars": dollars,
        "breakable": _breakable,
        "linked": _linked,
        "with_links": _with_links,
        "quoted": shlex.quote,
        "plain": plain,
        "thousands": "{:,}".format,
    }
    jinja.tests["numeric"] = values.is_number
    style = STYLE.read_text("utf-8")
    jinja.globals |= {
        "layout_of": values.layout_of,
        "entry_limit": values.entry_limit,
        "image_in": values.image_in,
        "stored_image": values.stored_image,
        "told_apart": values.told_apart,
        "shade": values.shade,
        "style": style,
        "style_hash": b64encode(sha256(style.encode()).digest()).decode(),
    }
    return jinja


def _breakable(name: str) -> Markup:
    """A long name may wrap after its separators, and not in the middle of a word."""
    return Markup("<wbr>").join(re.split(r"(?<=[_,.])(?=[a-z])", name))


def _linked(value: Any) -> Any:
    names, address_of = _links.get()
    if not isinstance(value, str) or value not in names:
        return value
    return Markup('<a class="agent" href="{}">{}</a>').format(address_of(value), value)


def _with_links(sentence: str) -> Markup:
    """A name of one letter is left alone, as it may be the word "a"."""
    words = re.split(r"([\w-]+)", sentence)
    return Markup().join(_linked(word) if len(word) > 1 else word for word in words)
