"""Serves the page at `/`, and its files under `/page/`."""

from __future__ import annotations

from pathlib import Path

from fastapi import APIRouter, Request
from starlette.responses import Response
from starlette.staticfiles import StaticFiles

_OWN = ("script-src", "worker-src", "style-src", "font-src", "img-src", "connect-src")
_FORBIDDEN = ("default-src", "base-uri", "form-action", "frame-ancestors")
_HEADERS = {
    "content-security-policy": "; ".join(
        [*(f"{kind} 'none'" for kind in _FORBIDDEN), *(f"{kind} 'self'" for kind in _OWN)]
    ),
    "x-content-type-options": "nosniff",
    # The browser asks each time, so that an upgrade never mixes old modules with new ones.
    "cache-control": "no-cache",
}

router = APIRouter(include_in_schema=False)
_files = StaticFiles(directory=Path(__file__).with_name("static"))


@router.api_route("/", methods=["GET", "HEAD"])
async def home(request: Request) -> Response:
    return await page_file(request, "index.html")


@router.get("/page/{path:path}")
async def page_file(request: Request, path: str) -> Response:
    response = await _files.get_response(path, request.scope)
    response.headers.update(_HEADERS)
    return response
