"""Sending a file that a sandbox wrote, which no browser may run as a page of this site."""

from collections.abc import AsyncIterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fastapi.responses import FileResponse, Response, StreamingResponse

_BYTES = "application/octet-stream"
_HEADERS = {"X-Content-Type-Options": "nosniff", "Content-Security-Policy": "sandbox; default-src 'none'"}

FILE: dict[str, Any] = {"content": {_BYTES: {"schema": {"type": "string", "format": "binary"}}}}
"""Such a response, for the OpenAPI document."""


def inert_file(path: Path, name: str) -> FileResponse:
    """An attachment of no type."""
    return FileResponse(path, headers=_HEADERS, media_type=_BYTES, filename=name)


def inert_bytes(content: bytes) -> Response:
    """The same, of what is in memory."""
    return Response(content, headers=_HEADERS | {"Content-Disposition": "attachment"}, media_type=_BYTES)


def inert_stream(pieces: AsyncIterable[bytes], name: str, size: int) -> Response:
    """The same, of what comes in pieces. By `size`, a client can tell that it was cut short."""
    headers = {"Content-Disposition": f"attachment; filename*=utf-8''{quote(name)}", "Content-Length": str(size)}
    return StreamingResponse(pieces, headers=_HEADERS | headers, media_type=_BYTES)
