"""Cutting long text into pieces.

Every piece is as it would be with no byte-order mark and with LF line ends. `start_pos` indexes the text as given.
"""

from __future__ import annotations

import json
import re
from itertools import accumulate, pairwise

from .text import plain, split_lines, text_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

    from .files import Path


def chunk_by_size(text: Path, size: int = 200_000, overlap: int = 0) -> list[str]:
    """Return strings of at most `size` characters that cover the text, each repeating `overlap` of the one before."""
    if not 0 <= overlap < size:
        raise ValueError(f"size must be positive, and overlap from 0 to size - 1; got size={size}, overlap={overlap}")
    text = plain(text_of(text, "chunk_by_size"))
    if not text:
        return []
    return [text[start : start + size] for start in range(0, max(1, len(text) - overlap), size - overlap)]


def chunk_by_headers(text: Path, pattern: str | None = None) -> list[dict[str, Any]]:
    """Return {header, content, start_pos} for each section: a Markdown heading (or line matching `pattern`) onward."""
    lines = split_lines(text := text_of(text, "chunk_by_headers"))
    if pattern is None:
        starts = _markdown_headings(lines)
    else:
        search = re.compile(pattern).search
        starts = (number for number, line in enumerate(lines) if search(line))
    return _cut(text, lines, "header", ((number, lines[number].strip()) for number in starts))


def chunk_by_timestamps(text: Path, pattern: str | None = None) -> list[dict[str, Any]]:
    """Return {timestamp, content, start_pos} for each whole log entry. Common stamps need no `pattern`."""
    from .timestamps import entry_pattern

    lines = split_lines(text := text_of(text, "chunk_by_timestamps"))
    matches = enumerate(map(entry_pattern(lines).match if pattern is None else re.compile(pattern).search, lines))
    stamps = ((number, match[(pattern is None and match.lastindex) or 0]) for number, match in matches if match)
    return _cut(text, lines, "timestamp", stamps)


def chunk_by_json_keys(text: Path) -> list[dict[str, str]]:
    """Return {key, content, value_type} for each key of a JSON object; content is the value's JSON text."""
    text = plain(text_of(text, "chunk_by_json_keys"))
    if not text.strip():
        return []
    if not isinstance(document := json.loads(text), dict):
        raise ValueError(f"Expected a JSON object, got a {type(document).__name__}. Use json.loads(text).")
    # Values are cut from the text, since writing them again would round long numbers and drop repeated keys.
    decode, next_token = json.JSONDecoder().raw_decode, re.compile(r"[^\s,:]").search
    chunks: list[dict[str, str]] = []
    end = text.index("{") + 1
    while (token := next_token(text, end)) and token[0] != "}":
        key, start = decode(text, token.start())
        start = text.index(":", start) + 1
        while text[start].isspace():
            start += 1
        value, end = decode(text, start)
        chunks.append({"key": key, "content": text[start:end], "value_type": type(value).__name__})
    return chunks


def _cut(text: str, lines: list[str], label: str, starts: Iterable[tuple[int, str]]) -> list[dict[str, Any]]:
    """One chunk from each labelled line to the next, after one for any text before the first."""
    as_given = text.split("\n" if "\n" in text else "\r")
    offsets = [int(text.startswith("\ufeff")), *accumulate(len(line) + 1 for line in as_given)]
    chunks = []
    for (first, name), (stop, _) in pairwise([(0, ""), *starts, (len(lines), "")]):
        content = "\n".join(lines[first:stop]) + ("\n" if stop < len(lines) else "")
        if name or content.strip():
            chunks.append({label: name, "content": content, "start_pos": offsets[first]})
    return chunks


def _markdown_headings(lines: list[str]) -> Iterator[int]:
    """The numbers of lines that are `#` or underlined headings, outside fenced code and front matter."""
    hashes = re.compile(r" {0,3}#{1,6}[ \t]+\S").match
    underline = re.compile(r" {0,3}(?:={2,}|-{2,})\s*").fullmatch
    title = re.compile(r" {0,3}(?![-*+] |\d+[.)] )[^\s>|<]").match
    opening = re.compile(r"\s*(?:[-*+] +|\d+[.)] +)?(`{3,}(?=[^`]*$)|~{3,})").match
    has_front_matter = (
        lines[0] == "---" and "---" in lines[1:] and re.match(r"[\w-]+:|#.*\n[\w-]+:", "\n".join(lines[1:3]))
    )
    fence = ""
    starts_block = True
    for number in range(lines.index("---", 1) + 1 if has_front_matter else 0, len(lines)):
        line = lines[number]
        if fence:
            if line.strip().startswith(fence) and not line.strip().strip(fence[0]):
                fence = ""
            starts_block = True
        elif opened := opening(line):
            fence = opened[1]
        elif hashes(line):
            starts_block = True
            yield number
        else:
            is_underline = bool(underline(line))
            if starts_block and not is_underline and title(line) and underline("".join(lines[number + 1 : number + 2])):
                yield number
            starts_block = is_underline or not line.strip()
