"""Hits print as `rg -n` prints them, and are plain data to code."""

import pytest

from fleet_rlm import DaytonaInterpreter

SETUP = """
import copy, json, pickle, pprint
open("a.log", "w").write("one\\nhit 1\\nhit 2\\nfour\\nfive\\nsix\\nhit 3\\n")
open("b.log", "w").write("hit 4\\ntwo\\n")
hits = search_files("hit", ["a.log", "b.log"])
"""
ALL = "a.log:2:hit 1\na.log:3:hit 2\na.log:7:hit 3\nb.log:1:hit 4"
FIRST = {"path": "a.log", "line": 2, "text": "hit 1"}


@pytest.fixture(scope="module")
def cell():
    with DaytonaInterpreter(provider="offline") as interpreter:
        interpreter.execute(SETUP)
        yield interpreter.execute


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("print(hits)", ALL),
        ("hits", ALL),
        ("hits[:2] + hits[2:]", ALL),
        ("for hit in hits: print(hit)", ALL),
        ("hits[-1:]", "b.log:1:hit 4"),
        ("hits[0]", "a.log:2:hit 1"),
        ("hits[:0]", "[]"),
        ("hit = search_files('hit', 'a.log')[0]; hit['n'] = 1; hit", repr(FIRST | {"n": 1})),
        ("json.dumps(hits[:1])", '[{"path": "a.log", "line": 2, "text": "hit 1"}]'),
        ("pickle.loads(pickle.dumps(hits[:1])), copy.deepcopy(hits[0])", repr(([FIRST], FIRST))),
        ("b'fleet' in pickle.dumps([hits, grep('a.log', 'hit')])", "False"),
        ("grep('a.log', 'hit')", "2:hit 1\n3:hit 2\n7:hit 3"),
        ("grep('a.log', 'one') + grep('b.log', 'hit')", "a.log:1:one\nb.log:1:hit 4"),
        ("same = more = hits[:1]; more += hits[3:]; same", "a.log:2:hit 1\nb.log:1:hit 4"),
        ("list(grep('a.log', 'hit'))", "['hit 1', 'hit 2', 'hit 3']"),
        ("grep('a.log', 'hit', context=1)", "1-one\n2:hit 1\n3:hit 2\n4-four\n--\n6-six\n7:hit 3"),
        (
            "grep(['a.log', 'b.log'], 'hit', context=1)[2:]",
            "a.log-6-six\na.log:7:hit 3\n--\nb.log:1:hit 4\nb.log-2-two",
        ),
    ],
)
def test_what_is_shown(cell, code, shown):
    assert cell(code).splitlines()[-len(shown.splitlines()) :] == shown.splitlines()


def test_submit_gives_plain_values(cell):
    found, lines = cell("SUBMIT(found=hits[:1], lines=grep('b.log', 'hit'))").output.values()
    assert (found, lines) == ([FIRST], ["hit 4"])
    assert (type(found), type(found[0]), type(lines[0])) == (list, dict, str)


def test_they_outlast_a_crash(cell):
    with pytest.raises(Exception, match=r"(?i)rolled back|restored|as (they were )?before"):
        cell("hits.clear(); import os; os._exit(1)")
    assert cell("hits").strip() == ALL
