"""Where a document may come from, and its stand-in on the host, which gives it its name in the sandbox."""

import mimetypes
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from fleet_rlm.driver.helpers.copies import ARCHIVES
from fleet_rlm.hosts import absolute, allowed_name, is_forbidden, is_foreign_share, is_legible, link_or_copy
from fleet_rlm.sandbox.archives import is_private
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.workspace.documents import SUFFIXES

_ALIAS_BYTES = 200
_OFFICE = "application/vnd.openxmlformats-officedocument"
_OFFICE_SUFFIXES = {  # Not every system's table of types has these.
    f"{_OFFICE}.wordprocessingml.document": ".docx",
    f"{_OFFICE}.presentationml.presentation": ".pptx",
    f"{_OFFICE}.spreadsheetml.sheet": ".xlsx",
}


def is_url(source: str) -> bool:
    """Whether a source is to be fetched, not read from this machine."""
    return "://" in source


def permitted(source: str, roots: Sequence[StrPath]) -> Path:
    """The real path of a file or folder under one of the roots. Outside them, it does not tell what exists."""
    real_roots = [Path(os.path.realpath(os.path.expanduser(root))) for root in roots]
    given = os.path.expanduser(source)
    starts = () if is_foreign_share(given, real_roots) else (Path(), *real_roots)
    paths = [Path(os.path.realpath(start / given)) for start in starts]
    inside = [(path, path.relative_to(root)) for path in paths for root in real_roots if path.is_relative_to(root)]
    if not inside:
        raise PermissionError(f"{source} is outside the folders that the user has allowed. Ask the user to add it.")
    allowed = [path for path, rest in inside if not any(map(is_private, rest.parts))]
    if not allowed:
        raise PermissionError(f"{source} cannot be loaded: .env files and .git are private.")
    # Path.is_file would quote the host's path if the name is too long.
    if found := next((path for path in allowed if os.path.isfile(path) or os.path.isdir(path)), None):
        return found
    raise FileNotFoundError(f"There is no file or folder {source} in the folders that the user has allowed.")


def default_alias(source: str) -> str:
    """The last part of its path; of a URL with none, the host."""
    if not is_url(source):
        return os.path.basename(absolute(source))
    parts = urlsplit(source)
    return re.sub(r"[^\w.-]+", "_", PurePosixPath(unquote(parts.path)).name or parts.hostname or "page")[:50]


def check_alias(alias: str) -> None:
    """Raise `ValueError` unless it can be a file's name."""
    if not is_legible(alias) or "/" in alias or not alias.strip(". ") or len(alias.encode()) > _ALIAS_BYTES:
        raise ValueError(f"An alias is a short name without '/', not {alias!r:.100}.")
    if is_forbidden(alias):
        raise ValueError(f"Windows has no file called {alias!r}. Give another alias, such as {allowed_name(alias)!r}.")


def stand_in(source: str, alias: str, folder: Path) -> Path:
    """A link to a file or folder, or a URL's content. It keeps a suffix that earns it a text copy, or unpacking."""
    download = None
    if is_url(source):
        from fleet_rlm.workspace import web  # slow to import

        download = web.fetch(source)
    if not download:
        suffix = Path(source).suffix if os.path.isfile(source) else ""
    elif download.media_type in ("", "application/octet-stream"):
        suffix = PurePosixPath(urlsplit(source).path).suffix
    else:
        suffix = _OFFICE_SUFFIXES.get(download.media_type) or mimetypes.guess_extension(download.media_type) or ""
    suffix = suffix.lower() if suffix.lower() in SUFFIXES else ""
    own_name = (urlsplit(source).path if download else source if os.path.isfile(source) else "").lower()
    if not suffix and not alias.lower().endswith(ARCHIVES):
        is_zip = download and download.media_type == "application/zip"
        suffix = ".zip" if is_zip else next(filter(own_name.endswith, ARCHIVES), "")
    path = folder / (alias if alias.lower().endswith(suffix) else alias + suffix)
    if download:
        path.write_bytes(download.content)
    else:
        link_or_copy(source, path)
    return path
