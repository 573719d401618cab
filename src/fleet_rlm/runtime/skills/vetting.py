"""Whether a run may be learnt. Whatever the model took from this input by eye would be stale on the next.

Each rule errs towards refusing: that costs one more run with the model, and a wrong replay costs a wrong answer.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fleet_rlm.runtime.skills.dataflow import Flow, literals, names, statements
from fleet_rlm.runtime.skills.layout import Layout, Survey
from fleet_rlm.runtime.skills.words import as_text, has_digit, stem, stems, words

FILLER = set(words("a an and are as at be by for from has have in is it of on or that the there to was were with"))
_NUMERALS = set(words("two three four five six seven eight nine ten eleven twelve twice"))
_OUTSIDE_THE_INPUT = {"MEMORY_ROOT", "save_to_volume", "load_from_volume", "conversation", "core_memory"}
_LARGE = 100
_NEAR = 0.25


def objection(task: str, steps: Sequence[Mapping[str, str]], answer: Any, survey: Survey) -> str | None:
    """Why not, or `None`. `task` is all that is the same each time: the question and the answer's type."""
    body = [statement for step in steps for statement in statements(step["code"])]
    flow = Flow(body)
    if not flow.submits_computed:
        return "its answer was typed in, not computed from the input"
    if outside := names(body) & _OUTSIDE_THE_INPUT:
        return f"it uses {min(outside)}, which is not a part of the input"
    layout, sample = Layout.of(survey), [word for line in survey.lines for word in words(line)]
    given = stems(words(task)) | stems(layout.labels + words(layout.header or "")) | stems(FILLER)
    typed = [word for word in literals(body) if stem(word) not in given]
    dated = {word for name in survey.names for word in words(name) if has_digit(word)}
    seen = dated | {word for word in sample if has_digit(word) and not word.isalnum()}
    if copied := next((word for word in typed if word in seen), None) or _copied(steps, given, sample):
        return f"{copied!r} was copied into the code from this input, or from what an earlier step printed"
    said, shown = set(words(as_text(answer))), stems(sample)
    for word in filter(said.__contains__, typed):
        is_number = word.lower() in _NUMERALS or (has_digit(word) and (word not in "01" or word in flow.constants))
        if is_number or (not has_digit(word) and stem(word) in shown):
            return f"{word!r} in its answer was typed in, not computed from the input"
    return None


def _copied(steps: Sequence[Mapping[str, str]], given: set[str], sample: list[str]) -> str | None:
    """A literal that the model had from an earlier result. Raw lines of the input only tell it the format."""
    raw = f" {' '.join(sample)} "
    known, results = given | {"0", "1"}, set[str]()
    for step in steps:
        large = [int(word) for word in results if _is_large(word)]
        for word in literals(statements(step["code"])):
            word = re.sub(r"^(\d+)[pq]$", r"\1", word)  # as sed names a line
            near = _is_large(word) and any(abs(int(word) - number) <= _NEAR * number for number in large)
            if stem(word) not in given and (stem(word) in results or near):
                return word
        # A label that the code itself printed is no result. A number may be both.
        known |= {stem(word) for word in words(step["code"]) if not has_digit(word)}
        for line in map(words, step["output"].partition("Traceback (")[0].splitlines()):
            for at, word in enumerate(line):
                around = line[max(0, at - 1) : at + 2]
                if stem(word) not in known and (len(line) == 1 or f" {' '.join(around)} " not in raw):
                    results.add(stem(word))
    return None


def _is_large(word: str) -> bool:
    return word.isdecimal() and len(word) < 20 and int(word) >= _LARGE
