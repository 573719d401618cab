"""Where a document's text copy and an archive's files are. Only the context has them. The host uses this too."""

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
ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
UNPACKED = ".unpacked/"
"""In the context, where each archive that the user named is a folder of the same name."""


def text_copy(document: str, exists: Callable[[str], bool]) -> str | None:
    return next(filter(exists, (document + SPARE_SUFFIX, document + TEXT_SUFFIX)), None)


def is_text_copy(path: str) -> bool:
    document = path.lower().removesuffix(TEXT_SUFFIX)
    is_named_so = path.endswith(TEXT_SUFFIX) and document.endswith((*BINARY_DOCUMENTS, ".html", ".htm"))
    return is_named_so or path.endswith(SPARE_SUFFIX)
