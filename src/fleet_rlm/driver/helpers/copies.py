"""Where the text copy of a document is. Only those of the context have one. The host uses this too."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

BINARY_DOCUMENTS = (".pdf", ".docx", ".pptx", ".xlsx", ".xls")
"""They have no lines, so to read, search or cite one means its text copy."""
TEXT_SUFFIX = ".txt"
SPARE_SUFFIX = ".fleet-rlm.txt"
"""For when the user has a file of the usual name. This copy is always made, so that theirs is never taken for it."""
NOTICE = "[Not in this text copy: "
"""How a copy starts that lacks a part of its document."""


def text_copy(document: str, exists: Callable[[str], bool]) -> str | None:
    return next(filter(exists, (document + SPARE_SUFFIX, document + TEXT_SUFFIX)), None)
