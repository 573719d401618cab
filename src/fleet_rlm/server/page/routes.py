"""Serving the page."""

from fastapi import APIRouter
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.page import POLICY, STATIC
from fleet_rlm.server.page.markdown import to_html
from fleet_rlm.server.page.places import Cited
from fleet_rlm.server.routes import CurrentCaller

# Not `mimetypes`, whose answer for .js depends on the machine.
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_FILES = {path.relative_to(STATIC).as_posix(): path for path in STATIC.rglob("*") if path.suffix in _TYPES}
_HEADERS = {
    "Content-Security-Policy": f"{POLICY}; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
}

router = APIRouter()


class Markdown(BaseModel):
    """The text to draw, and the citations of its `final` event."""

    text: str
    citations: list[Cited] = Field([], max_length=2000)


class Html(BaseModel):
    """It is safe to put in the page."""

    html: str


@router.get("/", include_in_schema=False)
async def index() -> FileResponse:
    """The page."""
    return await static("index.html")


@router.get("/static/{name:path}", include_in_schema=False)
async def static(name: str) -> FileResponse:
    """One of the page's scripts, styles and icons."""
    if not (path := _FILES.get(name)):
        raise ApiError(404, "not_found", "The page has no such file.")
    return FileResponse(path, headers=_HEADERS, media_type=_TYPES[path.suffix])


@router.post("/api/v1/markdown")
def markdown(caller: CurrentCaller, body: Markdown) -> Html:
    """A reply as HTML, without raw HTML, images, or links that are not to the web."""
    return Html(html=to_html(body.text, body.citations))
