"""Builds the playground page by inlining its CSS and JavaScript."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from starlette.responses import HTMLResponse


@cache
def render_playground() -> HTMLResponse:
    page, style, drawing, chat = (
        files("handlers.server.playground").joinpath(name).read_text("utf-8")
        for name in ("page.html", "style.css", "drawing.js", "chat.js")
    )
    script = drawing + chat
    page = page.replace("/* style */", style).replace("/* script */", script)
    # Allow only the inlined script and style, and connections only to this origin.
    policy = (
        f"default-src 'none'; script-src {_compute_csp_hash(script)}; "
        f"style-src {_compute_csp_hash(style)}; "
        "img-src data:; connect-src 'self'; base-uri 'none'; frame-ancestors 'none'"
    )
    return HTMLResponse(page, headers={"Content-Security-Policy": policy})


def _compute_csp_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
