"""Finding words in a conversation. Not in SQL: the text is stored as JSON, and each database folds case its own way."""

import unicodedata
from bisect import bisect_left
from collections.abc import Mapping, Sequence

from fleet_rlm.server.storage.records import Match, Summary

_BEFORE, _AFTER = 15, 100


def matches(query: str, summaries: Sequence[Summary], texts: Mapping[str, Sequence[str]]) -> list[Match]:
    """Those that have each word of the query in their title, or in the `texts` under their id."""
    words, found = _fold(query).split(), []
    for summary in summaries:
        title = _fold(summary.title)
        excerpt = _excerpt([word for word in words if word not in title], texts[summary.id])
        if excerpt is not None:
            found.append(Match(**dict(summary), excerpt=excerpt))
    return found


def _excerpt(words: Sequence[str], texts: Sequence[str]) -> str | None:
    """The text around the first word, if all of them occur."""
    if not words:
        return ""
    folded = [_fold(text) for text in texts]
    if not all(any(word in text for text in folded) for word in words):
        return None
    index = next(index for index, text in enumerate(folded) if words[0] in text)
    return _around(texts[index], folded[index].index(words[0]))


def _fold(text: str) -> str:
    """Without case, and with one spelling of each letter. Turkish İ folds to an i with a second dot."""
    return unicodedata.normalize("NFKC", text).casefold().replace("i\u0307", "i")


def _around(text: str, folded_place: int) -> str:
    # Folding changes lengths: ß becomes ss.
    place = bisect_left(range(len(text)), folded_place, key=lambda end: len(_fold(text[:end])))
    start = max(0, place - _BEFORE)
    return ("…" if start else "") + " ".join(text[start : place + _AFTER].split())
