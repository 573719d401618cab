import io
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet_rlm.driver import citations
from fleet_rlm.driver.helpers.search import search_files
from fleet_rlm.runtime.evaluation.matching import matches

NAMES = [
    "app.log",
    "stdin",
    "src/pkg/main.py",
    "src/util.py",
    "tests/util.py",
    "my app.log",
    "re\u0301sume\u0301 (2).txt",
    "app/[id]/page.tsx",
    "report.pdf",
    "report.pdf.txt",
    "spec.pdf",
    "spec.pdf.txt",
    "spec.pdf.fleet-rlm.txt",
    "src/__init__.py",
    "run_1 [old].log",
    "data.js",
    "data.json",
]


def check(text):
    def opener(path):
        return io.StringIO("".join(f"{path} {number}\n" for number in range(1, 101)))

    return citations.check(text, [f"/box/context/{name}" for name in NAMES], ["/box/context/"], opener)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("See app.log:3.", [("app.log", 3, 3)]),
        (
            "(`app.log:3-5`), **app.log**:7, app.log:L8\u20139",
            [("app.log", 3, 5), ("app.log", 7, 7), ("app.log", 8, 9)],
        ),
        ("stdin:1,3-4, 6 and 8.", [("stdin", 1, 1), ("stdin", 3, 4), ("stdin", 6, 6), ("stdin", 8, 8)]),
        ("app.log:3, 5 times; app.log:3, 10:30; ./app.log:3", [("app.log", 3, 3)]),
        ("main.py:2:17: bad, src\\util.py:4", [("src/pkg/main.py", 2, 2), ("src/util.py", 4, 4)]),
        ("It is in my app.log:2", [("my app.log", 2, 2)]),
        ("In résumé (2).txt:1", [("résumé (2).txt", 1, 1)]),
        ("[app/[id]/page.tsx:9](x)", [("app/[id]/page.tsx", 9, 9)]),
        ("/box/context/src/util.py:100", [("src/util.py", 100, 100)]),
        ("report.pdf:2 report.pdf.txt:3", [("report.pdf.txt", 2, 2), ("report.pdf.txt", 3, 3)]),
        ("见app.log:3。", [("app.log", 3, 3)]),
        ("At 10:30:01, 2026-01-02T03:04:05Z or [25/Dec/2026:10:00:01], 3:1, count:3, python:3.12", []),
        ("http://a.test:80/app.log:3 localhost:8080 db.internal:5432 10.0.0.1:22 me@box.xy:22", []),
        ("app.log:2026-01-02 started", []),
    ],
)
def test_what_counts_as_a_citation(text, expected):
    found = check(text)
    assert [(item["path"], item["line"], item["end_line"]) for item in found] == expected
    assert all(item["verified"] and item["text"].endswith(f" {item['end_line']}") for item in found)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *(
            (text, "app.log:3")
            for text in [
                "**app.log:3**",
                "_app.log:3_",
                "__app.log__:3",
                "**`app.log`**:3",
                "app.log:**3**",
                '"app.log":3',
                "[app.log]:3",
                "app.log\uff1a3",
                "[here](app.log#L3)",
                "[app.log:3](./app.log#L3)",
                "[app.log](https://a.test/x):3",
                "[line 3](app.log)",
                "[log](file:///box/context/app.log:3)",
                "app.log line 3",
                "`app.log`, line 3, says",
                "**app.log** (line 3)",
                "app.log: line 3",
                "**app.log:** line 3",
                "app.log at line 3 in the morning",
                "app.log (L3)",
                "Line 3 of `app.log` has it",
                "Unlike stdin, line 3 in the file app.log.",
                "app.log:3 - 5 errors",
                "app.log:3\u20145 errors",
                "app.log:3:ERROR",
            ]
        ),
        *(
            (text, "app.log:3-5")
            for text in [
                "app.log#L3-L5",
                "app.log#L3C2-L5C9",
                "app.log:3..5",
                "app.log:3 - 5.",
                "app.log lines 3 to 5 say",
            ]
        ),
        *(
            (text, "app.log:3 app.log:5 app.log:7-8")
            for text in [
                "app.log:[3, 5, 7-8]",
                "app.log (line 3, line 5 and lines 7-8)",
                "Line 3, line 5 and lines 7-8 of app.log",
                "In app.log at lines 3, 5 and 7-8, 12 packages were set up",
                "`app.log:3`, `:5` and `:7-8`",
                "app.log (lines 3, 5, and 7-8)",
                "Lines 3, 5 and 7\u20138 of app.log show",
            ]
        ),
        ('File "src/pkg/main.py", line 12, in run', "src/pkg/main.py:12"),
        ("[x](my%20app.log#L2), [y](<my app.log:3>), line 4 of my app.log", "my app.log:2 my app.log:3 my app.log:4"),
        ("`run_1 [old].log:2`, run\\_1 \\[old\\].log:3", "run_1 [old].log:2 run_1 [old].log:3"),
        ("stdin line 3 and line 5 of app.log", "stdin:3 app.log:5"),
        ("data.json line 3", "data.json:3"),
        ("app.log line 3 and line 5 of the output", "app.log:3"),
        ("src\\__init__.py:2 _src/__init__.py:3_", "src/__init__.py:2 src/__init__.py:3"),
        ("app.log:[25/Dec/2026:10:00:01] app.log:[10:30]", ""),
        ("spec.pdf:2, spec.pdf.txt:3", "spec.pdf.fleet-rlm.txt:2 spec.pdf.txt:3"),
        ("On line 3 of the output, deadline 4, cache L2, app.log has 3 lines, app.log: 3 errors", ""),
    ],
)
def test_citations_as_models_write_them(text, expected):
    found = check(text)
    spans = [
        f"{item['path']}:{item['line']}" + f"-{item['end_line']}" * (item["end_line"] > item["line"]) for item in found
    ]
    assert " ".join(spans) == expected
    assert all(item["text"].endswith(f"{item['path']} {item['end_line']}") for item in found)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("app.log, line 1,204", [(1204, 1204)]),
        ("lines 1,234\u20131,240 of app.log", [(1234, 1240)]),
        ("app.log:990-1,010", [(990, 1010)]),
        ("app.log, lines 1,204 and 1,310 say", [(1204, 1204), (1310, 1310)]),
        ("app.log:95,120", [(95, 95), (120, 120)]),
        ("app.log:300,100", [(300, 300), (100, 100)]),
    ],
)
def test_a_line_number_may_have_thousands(text, expected):
    assert [(item["line"], item["end_line"]) for item in check(text)] == expected


def test_a_long_line_of_mentions_costs_few_lookups_for_each(monkeypatch):
    tried, find = [], citations._Names._find
    monkeypatch.setattr(citations._Names, "_find", lambda names, name: tried.append(name) or find(names, name))
    assert len(check("".join(f"see line {number} of app.log, " for number in range(1, 301)))) == 300
    assert len(tried) < 300 * 10


def test_a_repos_document_has_no_text_copy():
    paths, roots = ["/box/workspace/a.pdf", "/box/workspace/a.pdf.txt"], ["/box/workspace/", "/box/context/"]
    [found] = citations.check("a.pdf:1", paths, roots, lambda path: io.StringIO("\0" if path.endswith("pdf") else "a"))
    assert (found["path"], found["verified"]) == ("a.pdf", False)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("gone.py:1", "no such file"),
        ("other/main.py:1", "no such file"),
        ("ain.py:1", "no such file"),
        ("../../etc/passwd:1", "no such file"),
        ("util.py:1", "2 files"),
        ("app.log:101", "ends at line 100"),
        ("app.log:99-101", "ends at line 100"),
        ("app.log:0", "from 1"),
        ("app.log:9-2", "upwards"),
    ],
)
def test_one_that_points_nowhere_is_flagged(text, problem):
    [found] = check(f"As {text} shows.")
    assert (found["path"], found["verified"]) == (text.partition(":")[0], False) and problem in found["problem"]


@given(st.text("ab\r\n\f\u2028é", max_size=30), st.booleans(), st.integers(1, 5))
def test_lines_are_numbered_as_search_files_does(tmp_path_factory, content, bom, block):
    (path := tmp_path_factory.getbasetemp() / "a.txt").write_bytes(content.encode("utf-8-sig" if bom else "utf-8"))
    lines = [match["text"] for match in search_files("", str(path))]
    text = " ".join(f"a.txt:{number}" for number in range(1, len(lines) + 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(citations, "_BLOCK_CHARACTERS", block)
        *found, past = citations.check(text, [str(path)], [])
    assert [item["text"] for item in found] == lines and not past["verified"]


def test_a_huge_line_or_range_costs_little_memory(tmp_path):
    (path := tmp_path / "a.txt").write_text("x" * 30_000_000 + "\nline" * 100_000)
    tracemalloc.start()
    line, span = citations.check("a.txt:1, a.txt:2-100001", [str(path)], [])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15e6 and line["text"] == "x" * 1000 + "..." and span["text"] == "line\n" * 40 + "..."


@pytest.mark.parametrize("lines", [":3-5", ":3..5", ":3 to 5", "#L3-L5", "#L3C1-L5C9", "\uff1a3-5"])
def test_what_is_read_as_a_citation_is_no_number_of_a_scored_answer(lines):
    answer = f"42 (app.log{lines})"
    assert [(found["line"], found["end_line"]) for found in citations.check(answer, [], [])] == [(3, 5)]
    assert matches(answer, "42")
