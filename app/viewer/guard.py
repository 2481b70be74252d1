"""Keeps other accounts on the machine, and other sites in the browser, out of the viewer."""

import re
import secrets
from collections.abc import Awaitable, Callable
from hashlib import sha256

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse

from simledger.viewer.pages import page

# Any port, since an SSH tunnel may give it another.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
    host = request.headers.get("host", "")
    token = request.app.state.token
    cookie = f"simledger-{sha256(token.encode()).hexdigest()[:8]}"  # one for each viewer
    offered = request.query_params.get("token") or request.cookies.get(cookie, "")
    is_known = secrets.compare_digest(offered.encode(), token.encode())
    response: Response
    if not _LOOPBACK.fullmatch(host):  # a site that has pointed its own name at this machine
        response = PlainTextResponse("Open the viewer at 127.0.0.1 or localhost.", 421)
    elif _is_from_elsewhere(request, f"http://{host}"):
        response = page("elsewhere.html", 403)
    elif is_known or request.url.path.startswith(("/static/", "/style.css")):
        response = await answer(request)
    else:
        response = page("locked.html", 403)
    if is_known and "token" in request.query_params:
        response.set_cookie(cookie, token, httponly=True, samesite="strict")
    response.headers.update(_HEADERS)
    return response


def _is_from_elsewhere(request: Request, origin: str) -> bool:
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")  # "none" is the address bar, or a bookmark
    sender = request.headers.get("origin") or request.headers.get("referer") or origin
    return not f"{sender}/".startswith(f"{origin}/")
