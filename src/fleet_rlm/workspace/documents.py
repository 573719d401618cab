"""Text copies of PDF, Office and HTML files."""

import ctypes
import functools
import logging
import os
import re
import zipfile
from collections.abc import Container
from pathlib import Path
from typing import Any

from fleet_rlm.driver.helpers import copies
from fleet_rlm.driver.helpers.lines import with_lf

logger = logging.getLogger(__name__)

SUFFIXES = (*copies.BINARY_DOCUMENTS, ".html", ".htm")
_STAMP_CHARACTERS = 200  # A scan may carry a little real text: a page number, or the scanner's name.
_OFFICE_PARTS = {
    "pictures": r"\w+/media/.+",
    "embedded files": r"(word|xl)/embeddings/.+|ppt/embeddings/ole.+",
    "charts": r"(word|xl)/charts/chart.+",
    "diagrams": r"\w+/diagrams/data.+",
    "comments": r"(xl|ppt)/comments.+",
}
_OFFICE_TEXTS = {
    "headers and footers": (r"word/(header|footer)\d*\.xml", rb"<w:t[ >]"),
    "comments": (r"word/comments\.xml", rb"<w:t[ >]"),
    "formulas that were never calculated": (r"xl/worksheets/[^/]+\.xml", rb"</f>(<v ?/>|<v></v>)?</c>"),
}


def copy_name(name: str, taken: Container[str]) -> str:
    """What a document's text copy is called, among the user's own files."""
    return name + (copies.SPARE_SUFFIX if name + copies.TEXT_SUFFIX in taken else copies.TEXT_SUFFIX)


def to_text(path: Path) -> str | None:
    """None, with a warning, if the file's text cannot be had. If a part cannot, the first line says which."""
    if (converter := load_converter()) is None:
        return None
    try:
        text: str = converter.convert_local(path).markdown
        missing = _missing_parts(path)
    except Exception as error:
        logger.warning("%s has no text copy: %s", path, " ".join(str(error).split())[:200])
        return None
    if not text.strip():
        logger.warning("%s has no text copy: no text was found in it. It may be a scan.", path)
        return None
    if missing:
        logger.warning("The text copy of %s lacks %s.", path, missing)
        text = f"{copies.NOTICE}{missing}.]\n{text}"
    # With no CR left, every reader counts its lines alike.
    return with_lf(text).replace("\r", "\n")


def _missing_parts(path: Path) -> str:
    """By content, as the converter goes: a name may have the wrong ending."""
    with path.open("rb") as file:
        head = file.read(1024)
    if head.startswith(b"PK") and zipfile.is_zipfile(path):
        return _missing_from_office_file(path)
    return _missing_from_pdf(path) if path.suffix.lower() == ".pdf" and b"%PDF-" in head else ""


def _missing_from_office_file(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:

        def named(pattern: str) -> list[str]:
            return [name for name in archive.namelist() if re.fullmatch(pattern, name)]

        kinds = [kind for kind, pattern in _OFFICE_PARTS.items() if named(pattern)]
        for kind, (pattern, sign) in _OFFICE_TEXTS.items():
            if any(re.search(sign, archive.read(name)) for name in named(pattern)):
                kinds.append(kind)
    return ", ".join(f"its {kind}" for kind in kinds)


def _missing_from_pdf(path: Path) -> str:
    import pdfplumber

    runs: list[list[int]] = []
    with pdfplumber.open(path) as pdf:
        for number, page in enumerate(pdf.pages, 1):
            readable = sum(not char["text"].startswith("(cid:") for char in page.chars)
            pictured = sum(image["width"] * image["height"] for image in page.images) / (page.width * page.height or 1)
            is_scan = pictured > 0.5 and readable < _STAMP_CHARACTERS
            if is_scan or readable < len(page.chars) / 2 or (not readable and (page.images or page.curves)):
                if runs and runs[-1][-1] == number - 1:
                    runs[-1][1:] = [number]
                else:
                    runs.append([number])
            page.close()
        pages = ", ".join("-".join(map(str, run)) for run in runs)
        return pages and f"what is scanned or drawn on page {pages} of {len(pdf.pages)}"


@functools.cache
def load_converter() -> Any:
    """MarkItDown, or `None` with a warning if it is not installed."""
    # It loads ONNX Runtime, whose uploader reports to Microsoft, and hangs a forked child as that exits.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        from markitdown import MarkItDown
    except ImportError:
        logger.warning('PDF, Office and HTML files get no text copy. For that, in a clone: pip install ".[documents]"')
        return None
    converter = MarkItDown()
    # Never freed: a forked child would wait for ONNX Runtime's threads, which it does not have.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(converter))
    return converter
