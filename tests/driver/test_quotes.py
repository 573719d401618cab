import gzip
import io

import pytest

from fleet_rlm.driver import citations
from fleet_rlm.runtime.evaluation.matching import matches
from fleet_rlm.workspace.citations import prose

FILES = {
    "/box/a.log": 'start\nERROR  No space left on "/var" at main.py:17\n'
    'it\'s msg="x y" in C:\\new\n\x1b[31mred\x1b[0m alert\n',
    "/box/b.log": "other\nrecovered\n",
    "/box/long.log": "x" * 5000 + " far right\n" + "filler\n" * 200 + "far down\n",
}


def check(text, **options):
    return citations.check(text, FILES, ["/box/"], lambda path: io.StringIO(FILES[path]), **options)


def found(text):
    return [each.get("quote_found") for each in check(text)]


FORMS = [
    'a.log:2 "{}"',
    "a.log:2 \u201c{}\u201d.",
    "a.log:2 '{}'",
    "a.log:2 \u2018{}\u2019",
    "a.log:2 `{}`.",
    '`a.log:2` "{}" shows it',
    "`a.log:2`: `{}`",
    '(`a.log:2 "{}"`)',
    '**a.log:2** \u2014 *"{}"*',
    'a.log:2: "{}."',
    'a.log:2:"{}"',
    'a.log:2 - "{}"',
    'a.log:2 ("{}") is why',
    'a.log:2 ["{}"]',
    '(a.log:2, "{}")',
    '[a.log:2](a.log) "{}"',
    'a.log:2:7 "{}"',
    'a.log:2 says "{}"',
    'line 2 of `a.log`: "{}"',
    'a.log, line 2: "{}"',
    '| a.log:2 | "{}" |',
    'a.log:1-3 "... {} \u2026"',
    "见a.log:2\u201c{}\u201d。",
]


@pytest.mark.parametrize("form", FORMS)
def test_quotes_as_models_write_them(form):
    assert (found(form.format("No space left")), found(form.format("Out of memory"))) == ([True], [False])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.log:2 \"ERROR No space left on '/var'\"", True),
        ('a.log:2 "left on "/var" at main.py:17"', True),
        ('a.log:2 "left on "/var" at noon"', False),
        ('a.log:2 "left on \\"/var\\" at"', True),
        ("a.log:3 'it's msg'", True),
        ('a.log:3 "msg="x y" in C:\\\\new"', True),
        ('a.log:4 "red alert"', True),
        ('a.log:2 "ERROR [...] left"', True),
        ('a.log:2 "left ... ERROR"', False),
        ('a.log:1-2 "start\nERROR"', True),
        ('a.log:1-2 "start\\nERROR"', True),
        ('a.log:1 "start ERROR"', False),
        ("a.log:2:\n> No space left", True),
        ("a.log:2\n```\nNo space left\n```", True),
        ('long.log:1 "far right"', True),
        ('long.log:1-202 "far right ... far down"', True),
        ('long.log:1-201 "far down"', False),
        ('a.log:2 "No space" and a.log:2 "Out of memory"', False),
        ('a.log:2 "Out of memory" and a.log:2 "No space"', False),
    ],
)
@pytest.mark.parametrize("block", [2**20, 23])
def test_whether_the_lines_hold_the_words(text, expected, block, monkeypatch):
    monkeypatch.setattr(citations, "_BLOCK_CHARACTERS", block)
    assert found(text) == [expected]


@pytest.mark.parametrize(
    "text",
    [
        'See a.log:2. "Retry" is next.',
        'In a.log:2, "db" is the host.',
        'It failed (a.log:2) "hard" and stopped.',
        "a.log:2: `retry()` gives up",
        "a.log:2 (`Client.retry`)",
        "In a.log:2, `rm -rf x` is run",
        "a.log:2's writer doesn't stop",
        '"a.log:2" and "b.log:1"',
        "'a.log:2', 'b.log:1'",
        "`a.log:2` and then `b.log:1`.",
        "`a.log:2`, `b.log:1`",
        '["a.log:2","b.log:1"]',
        'a.log:2\n"Next" paragraph',
        'a.log:2 "..."',
        "a.log:2:\n```\nthe fix\n```",
    ],
)
def test_the_answers_own_words_are_no_quote(text):
    assert found(text) == [None] * text.count(".log")


def test_a_quote_after_a_list_may_be_in_any_of_its_lines():
    assert (found('a.log:2,3 "No space"'), found('a.log:2,3 "Nope"')) == ([True, None], [None, False])


def test_a_records_text_is_its_quote():
    records = [{"path": "a.log", "line": line, "text": 'on "/var" at main.py:17'} for line in (2, 3)]
    assert found(prose(records)) == [True, False]


def test_it_is_said_where_the_words_are():
    wrong = check('a.log:1 "No space", a.log:9 "recovered", a.log:3 "Nope"', search_seconds=60)
    assert [each["problem"] for each in wrong] == [
        "The quoted words are not there. The words are at a.log:2",
        "The file ends at line 4. The words are at b.log:2",
        "The quoted words are not there",
    ]


@pytest.mark.parametrize(
    ("answer", "expected", "right"),
    [
        ('2 (a.log:1 "ERROR 500")', 2, True),
        ('2 (a.log:1 "ERROR 500")', 500, False),
        ('db (a.log:1: "db is down", `a.log:2` "again")', "db", True),
        ('db, see /var/log/a.log:1 ("db is down")', "db", True),
        ('a.log:1 "disk full"', "disk full", True),
    ],
)
def test_a_quote_is_no_part_of_a_scored_answer_unless_it_is_all(answer, expected, right):
    assert matches(answer, expected) is right


@pytest.mark.parametrize("line", ["disk \u300cfull\u300d now", "a\u2003b", "a\x1fb", "a\u2028b", "read\u2011only"])
def test_a_lines_own_text_is_found_in_it(line):
    answer = prose({"path": "a.log", "line": 1, "text": line})
    [cited] = citations.check(answer, FILES, ["/box/"], lambda _: io.StringIO(line))
    assert cited["quote_found"]


def test_a_hyphen_that_does_not_break_is_a_hyphen():
    [cited] = citations.check('a.log:1 "read\u2011only"', FILES, ["/box/"], lambda _: io.StringIO("read-only"))
    assert cited["quote_found"]


def test_a_truncated_file_is_a_problem_only_past_its_end(tmp_path):
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(b"one\ntwo\n")[:-6])
    right, misquoted, lost = citations.check('a.gz:1 "one", a.gz:2 "ten", a.gz:9', [str(path)], [f"{tmp_path}/"])
    assert right["verified"] and "problem" not in right
    assert misquoted["problem"] == "The quoted words are not there"
    assert "truncated" in lost["problem"]


def test_a_quote_that_ends_in_an_equals_sign_does_not_swallow_the_next_citation():
    assert found('a.log:3 "msg=" and b.log:1 "nope"') == [True, False]
