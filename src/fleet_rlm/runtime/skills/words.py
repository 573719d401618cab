"""Comparing what code, output, inputs and answers say, word by word."""

import json
import re
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

_WORD = re.compile(r"\d+(?:[:./-]\d+)+|\w+(?:-\w+)*")
_ESCAPE = re.compile(r"\\[A-Za-z]")
_ENDING = re.compile(r"(?<=...)(ing|ed|ure|e)?s?$")
_CITATION = re.compile(r"(?<![\w./-])[\w./-]+\.[A-Za-z]\w*:\d+(?:[-,]\d+)*")
_THOUSANDS = re.compile(r"(?<![\w,.])\d{1,3}(?:,\d{3})+(?![\w,])")


def words(text: str) -> list[str]:
    """A date, a time or a decimal is one word, and 1,234 is 1234."""
    return _WORD.findall(_THOUSANDS.sub(lambda number: number[0].replace(",", ""), _ESCAPE.sub(" ", text)))


def stem(word: str) -> str:
    """So that a question about warnings accounts for WARN."""
    return _ENDING.sub("", word.lower())


def stems(some: Iterable[str]) -> set[str]:
    """The stem of each word."""
    return set(map(stem, some))


def has_digit(word: str) -> bool:
    """Whether it may be a number, a date or an id."""
    return any(map(str.isdigit, word))


def as_text(answer: Any) -> str:
    """A typed answer as JSON, the same whatever the order of its keys."""
    answer = answer.model_dump(mode="json") if isinstance(answer, BaseModel) else answer
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False, sort_keys=True, default=str)


def claims(answer: Any) -> list[str]:
    """An answer's words, without its citations: two right answers may well cite different lines."""
    text = _CITATION.sub(" ", as_text(answer))
    return [word.lower() for word in words(re.sub(r"(?<![\w-])-(?=\d)", "minus_", text))]


def agree(replayed: Any, own: Any, wording: Iterable[str]) -> bool:
    """Typed answers must be equal. Text may differ in its `wording`, the words that the skill's code supplies."""
    if not isinstance(replayed, str) or not isinstance(own, str):
        return as_text(replayed) == as_text(own)
    ours, theirs, fixed = claims(replayed), claims(own), {word.lower() for word in wording}
    if ours == theirs:
        return bool(ours) or replayed == own
    computed, rest = [word for word in ours if has_digit(word) or word not in fixed], iter(theirs)
    same_numbers = list(filter(has_digit, ours)) == list(filter(has_digit, theirs))
    return bool(computed) and same_numbers and all(word in rest for word in computed)
