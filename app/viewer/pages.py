"""What every page's handler needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, urlencode

from fastapi import Depends, Request
from fastapi.responses import HTMLResponse

from simledger.reporting.html import environment
from simledger.viewer.run_cache import RunCache

TEMPLATES = Path(__file__).with_name("templates")


async def _shelf_of(request: Request) -> RunCache:
    cache: RunCache = request.app.state.cache
    return cache


TheCache = Annotated[RunCache, Depends(_shelf_of)]


def address(*parts: object, query: Mapping[str, Any] | None = None, **more: Any) -> str:
    """A URL on this site. Blank parameters are left out."""
    path = "/" + "/".join(quote(str(part), safe="") for part in parts)
    given = {
        key: value for key, value in {**(query or {}), **more}.items() if value not in ("", None)
    }
    return f"{path}?{urlencode(given)}" if given else path


def page(template: str, status_code: int = 200, /, **context: Any) -> HTMLResponse:
    html = environment(TEMPLATES).get_template(template).render(context, address=address)
    return HTMLResponse(html, status_code)
