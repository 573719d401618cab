"""Text copies of PDF, Office and HTML files."""

import functools
import logging
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

SUFFIXES = (".pdf", ".docx", ".pptx", ".xlsx", ".xls", ".html", ".htm")
TEXT_SUFFIX = ".txt"


def to_text(path: Path) -> str | None:
    """None, with a warning, if the file's text cannot be had."""
    if (converter := _converter()) is None:
        return None
    try:
        text: str = converter.convert_local(path).markdown
    except Exception as error:
        logger.warning("%s has no text copy: %s", path, " ".join(str(error).split())[:200])
        return None
    if not text.strip():
        logger.warning("%s has no text copy: no text was found in it. It may be a scan.", path)
        return None
    return text


@functools.cache
def _converter() -> Any:
    try:
        from markitdown import MarkItDown
    except ImportError:
        logger.warning('PDF, Office and HTML files get no text copy. For that, in a clone: pip install ".[documents]"')
        return None
    return MarkItDown()
