"""Whether a run may be learnt. Whatever the model took from this input by eye would be stale on the next.

Each rule errs towards refusing: that costs one more run with the model, and a wrong replay costs a wrong answer.
"""

import ast
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

from fleet_rlm.runtime.skills.code import cuts, literals, live, names, roles
from fleet_rlm.runtime.skills.dataflow import Flow
from fleet_rlm.runtime.skills.layout import CALENDAR, Layout, Survey
from fleet_rlm.runtime.skills.words import as_text, has_digit, stem, stems, words

NEUTRAL = stems(
    words(
        "a across an and are as at be by for from has have in is it its of on or out per that the there this to was "
        "were with answer appear average contain count data distinct entries entry example file first followed found "
        "input last level line log match mean message most number occur occurrence path percent record result row see "
        "size sum text time top total unique value"
    )
)
"""Words that report a finding and make no claim of their own."""
_NUMERALS = set(words("two three four five six seven eight nine ten eleven twelve twice"))
_OUTSIDE_THE_INPUT = {"MEMORY_ROOT", "save_to_volume", "load_from_volume", "conversation", "core_memory"}
_YES_OR_NO = re.compile(r"(^|[.?!:] )(is|are|was|were|do|does|did|has|have|can|should|will|any|whether)\b", re.I)
_DATE_OR_TIME = re.compile(rf"\d+[:/-]\d.*|{CALENDAR.pattern}|20\d\d")
_LARGE = 100
_NEAR = 0.25


def objection(task: str, steps: Sequence[Mapping[str, str]], answer: Any, survey: Survey) -> str | None:
    """Why not, or `None`. `task` is all that is the same each time: the question and the answer's type."""
    bodies = live(step["code"] for step in steps)
    body = [statement for each in bodies for statement in each]
    flow = Flow(body)
    if not flow.submits_computed:
        return "its answer was typed in, not computed from the input"
    if outside := names(body) & _OUTSIDE_THE_INPUT:
        return f"it uses {min(outside)}, which is not a part of the input"
    layout, sample = Layout.of(survey), [word for line in survey.lines for word in words(line)]
    given = stems(words(task) + layout.labels + words(layout.header or "")) | NEUTRAL
    typed = [word for word in literals(body) if stem(word) not in given]
    seen = {word for name in survey.names for word in words(name) if has_digit(word)}
    seen |= {word for word in sample if has_digit(word) and not word.isalnum()}
    dated = next((word for word in typed if word in seen or _DATE_OR_TIME.fullmatch(word)), None)
    if copied := dated or _copied(steps, bodies, given, sample):
        return f"{copied!r} was copied into the code from this input, or from what an earlier step printed"
    if cut := next((number for number in cuts(body) if number not in given), None):
        return f"it cuts what it reads at {cut}"
    said, shown, constants = set(words(as_text(answer))), stems(sample), set(flow.constants)
    spoken = [(word, role, quoted) for word, role, quoted in roles(body) if word in said and role != "sought"]
    for word, role, quoted in spoken:
        if has_digit(word):
            is_claim = quoted or word in constants or word not in ("0", "1")
        else:
            is_claim = role == "fixed" or stem(word) in shown or word.lower() in _NUMERALS
        if is_claim and stem(word) not in given:
            return f"{word!r} in its answer was typed in, not computed from the input"
    # Here the question's own words can make a claim: "It is healthy: 3 errors".
    is_closed = _YES_OR_NO.search(task) or (" or " in task and "how many" not in task.lower())
    if is_closed and isinstance(answer, str) and {role for _, role, quoted in spoken if quoted} == {"fixed"}:
        return "its verdict was typed in, not chosen by the code"
    return None


def _copied(
    steps: Sequence[Mapping[str, str]], bodies: list[list[ast.stmt]], given: set[str], sample: list[str]
) -> str | None:
    """A literal that the model had from an earlier result. Raw lines of the input only tell it the format."""
    raw = {tuple(sample[at : at + length]) for length in (2, 3) for at in range(len(sample))}
    known, results, large = given | {"0", "1"}, set[str](), list[int]()
    values = set(sample)
    for step, body in zip(steps, bodies, strict=True):
        for word in literals(body):
            word = re.sub(r"^(\d+)[pq]$", r"\1", word)  # as sed names a line
            near = _is_large(word) and not word.endswith("00") and word not in values and _is_near(int(word), large)
            if stem(word) not in given and (stem(word) in results or near):
                return word
        # A label that the code itself printed is no result. A number may be both.
        known |= {stem(word) for word in words(step["code"]) if not has_digit(word)}
        for line in map(words, step["output"].partition("Traceback (")[0].splitlines()):
            for at, word in enumerate(line):
                if stem(word) not in known and tuple(line[max(0, at - 1) : at + 2]) not in raw:
                    results.add(stem(word))
                    if _is_large(word):
                        large.append(int(word))
        large.sort()
    return None


def _is_near(number: int, ordered: list[int]) -> bool:
    return bisect_left(ordered, number * (1 - _NEAR)) < bisect_left(ordered, number * (1 + _NEAR))


def _is_large(word: str) -> bool:
    return word.isdecimal() and len(word) < 20 and int(word) >= _LARGE
