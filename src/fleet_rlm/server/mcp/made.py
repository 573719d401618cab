"""What a call made: its files and its patch. Each is given whole or by a link to the whole. It all blocks."""

import base64
import mimetypes
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from mcp import MCPError, types

from fleet_rlm.hosts import real_path_in
from fleet_rlm.runs.files import RunFiles
from fleet_rlm.server.access import Access
from fleet_rlm.server.mcp.paths import under_root
from fleet_rlm.workspace.changes import Change, Changes, Tree

_INLINE_BYTES = 20_000
_RESOURCE_BYTES = 64 * 2**20
_LINKS = 50
_URI_START = "fleet-rlm://runs/"
_URI = re.compile(rf"{_URI_START}([0-9a-f-]+)/(.+)")


class Made(NamedTuple):
    """For a result's structured content, and for its content."""

    data: dict[str, Any]
    blocks: list[types.ContentBlock]


def made(access: Access, run_id: str, files: Mapping[str, Path], changes: Changes) -> Made:
    """`files` are in the run's folder, and the patch joins them there."""
    data: dict[str, Any] = {}
    blocks: list[types.ContentBlock] = []

    def uri(name: str) -> str:
        return f"{_URI_START}{run_id}/{quote(name)}"

    def link(name: str, path: Path) -> types.ResourceLink:
        return types.ResourceLink(name=name, uri=uri(name), size=path.stat().st_size, mime_type=_type(name))

    if files:
        data["files"] = {name: name if access.config.is_shared else str(path) for name, path in files.items()}
        data["files_uri"] = uri("")
    room = _INLINE_BYTES
    for name, path in list(files.items())[:_LINKS]:
        if (size := path.stat().st_size) <= room and (text := _text(path.read_bytes())) is not None:
            room -= size
            blocks.append(types.EmbeddedResource(resource=types.TextResourceContents(uri=uri(name), text=text)))
        else:
            blocks.append(link(name, path))
    if changes := _from_roots(access, changes):
        patch, name = changes.patch(), f"{run_id}.patch"
        (path := run_files(access, run_id).place(name)).write_bytes(patch)
        data |= {"changes": changes.summary(), "patch_file": uri(name) if access.config.is_shared else str(path)}
        if len(patch) <= _INLINE_BYTES and (text := _text(patch)):
            data["patch"] = text
        blocks.append(link(name, path))
    return Made(data, blocks)


def run_files(access: Access, run_id: str, warnings: list[str] | None = None) -> RunFiles:
    """The folder of one of the user's runs. Why a file could not be kept is added to `warnings`."""

    def emit(kind: str, text: str, **_: object) -> None:
        if kind == "warning" and warnings is not None:
            warnings.append(text)

    return RunFiles(access.run_log(run_id).artifacts, emit)


def read_resource(access: Access, uri: str) -> types.TextResourceContents | types.BlobResourceContents:
    """A file that one of this user's calls made."""
    if match := _URI.fullmatch(uri):
        folder = access.run_log(match[1]).artifacts
        with suppress(OSError, ValueError):
            if (path := real_path_in(folder, unquote(match[2]))).is_file():
                if path.stat().st_size > _RESOURCE_BYTES:
                    raise MCPError(types.INVALID_PARAMS, f"It is larger than {_RESOURCE_BYTES // 2**20} MiB.")
                content, kind = path.read_bytes(), _type(path.name)
                if (text := _text(content)) is not None:
                    return types.TextResourceContents(uri=uri, text=text, mime_type=kind)
                return types.BlobResourceContents(uri=uri, blob=base64.b64encode(content).decode(), mime_type=kind)
    raise MCPError(types.INVALID_PARAMS, "None of your calls made such a file.")


def _from_roots(access: Access, changes: Changes) -> Changes:
    """With the paths by which the caller knows the files, so that the patch applies in the root."""

    def moved(change: Change) -> Change:
        if not (place := change.tree.host and under_root(access.config, change.tree.host)):
            return change
        root, folder = place
        return replace(change, tree=Tree(root.name, root), path=f"{folder}/{change.path}".strip("/"))

    return Changes(map(moved, changes))


def _text(content: bytes) -> str | None:
    with suppress(UnicodeDecodeError):
        return None if b"\0" in content else content.decode()
    return None


def _type(name: str) -> str | None:
    kind, compression = mimetypes.guess_type(name)
    return None if compression else kind
