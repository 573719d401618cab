"""A reply as HTML: where its citations stand, and Markdown that would cost far more than its length."""

import io
import json
import re
import unicodedata
from pathlib import Path

import pytest

from fleet_rlm.driver.citations import check
from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.server.page import markdown
from fleet_rlm.server.page.export import ExportedTurn, turns_as_html
from fleet_rlm.server.page.places import Cited


@pytest.mark.parametrize(
    "text", ["[" * 100_000, ("|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 300 + "\n") * 5], ids=len
)
def test_what_takes_too_long_stays_text(text, monkeypatch):
    monkeypatch.setattr(markdown, "_SECONDS", 0.01)
    assert markdown.to_html(f"{text}<b>") == f"<pre>{text}&lt;b&gt;</pre>"


@pytest.mark.parametrize("mention", ["a.log:7 ", "nothing:7 "])
def test_the_search_for_citations_has_the_same_time_limit(mention, monkeypatch):
    monkeypatch.setattr(markdown, "_SECONDS", 0.01)
    cited = [Cited(path=f"{n}/a.log", line=1, end_line=1, host_path=f"/{n}") for n in range(2000)]
    assert markdown.to_html(mention * 50_000, cited).startswith("<pre>")


def test_a_reference_does_not_multiply_its_address():
    assert markdown.to_html("[a]: https://example.com\n\n" + "[a] " * 100).count("example.com") == 1


FILES = "app.log", "web app.log", "src/__init__.py", "café.log", "q 1.pdf", "q 1.pdf.txt", "logs/db.log"


@pytest.mark.parametrize(
    ("text", "pressed"),
    [
        ("See web app.log:5, not app.log:5.", {"web app.log:5": "web app.log:5", "app.log:5": "app.log:5"}),
        ("`app.log:7, 9 and 400`", {"app.log:7": "app.log:7", "9": "app.log:9", "400": "app.log:400"}),
        ("👩‍👩‍👧🎉 **app.log:3-4** 🎉cafe\u0301.log:2", {"app.log:3-4": "app.log:3", "café.log:2": "café.log:2"}),
        ("Lines 2 and 6 of `app.log`", {"Lines 2": "app.log:2", "6": "app.log:6"}),
        ("In app.log, line 1,204", {"line 1,204": "app.log:1204"}),
        ("`app.log`:3 and src/__init__.py#L4C2", {":3": "app.log:3", "src/__init__.py#L4C2": "src/__init__.py:4"}),
        ("[here](app.log#L3), [app.log:4](app.log#L4)", {"here": "app.log:3", "app.log:4": "app.log:4"}),
        ("[there](app.log:3), [app.log](app.log):4", {"there": "app.log:3", ":4": "app.log:4"}),
        ("_app.log:3_, __app.log__:4", {"app.log:3": "app.log:3", ":4": "app.log:4"}),
        ("| a |\n|-|\n| q 1.pdf:8 |\n\n# gone.py:1", {"q 1.pdf:8": "q 1.pdf.txt:8", "gone.py:1": "gone.py:1"}),
        (
            "db.log:1 or /home/me/logs/db.log:1",
            {"db.log:1": "logs/db.log:1", "/home/me/logs/db.log:1": "logs/db.log:1"},
        ),
        ("```\napp.log:1\n```\n[app.log:2](https://a.example) ![app.log:3](x) [x](mailto:app.log:4)", {}),
        ("\ufdd0<b>\ufdd10\ufdd1 `<i> app.log:1`", {"app.log:1": "app.log:1"}),
    ],
)
def test_each_mention_names_its_citation_and_the_text_stays(text, pressed):
    paths, origins = [f"/context/{name}" for name in FILES], {"/context/logs": "/home/me/logs"}
    found = check(text, paths, ["/context/"], lambda path: io.StringIO("line\n" * 2000), origins=origins)
    citations = [Cited(**each) for each in found]
    html = markdown.to_html(text, citations)
    mentions = {label: citations[int(index)] for index, label in re.findall(r'data-citation="(\d+)">([^<]*)<', html)}
    assert {label: f"{cited.path}:{cited.line}" for label, cited in mentions.items()} == pressed
    if "__init__" not in text:  # Unless it is a citation, Markdown takes that for stress.
        bare = re.sub(r'<span data-citation="\d+">([^<]*)</span>| data-citation="\d+"', r"\1", html)
        assert bare == markdown.to_html(unicodedata.normalize("NFC", text))


def test_a_run_that_was_stored_with_no_positions_has_its_citation_marked(tmp_path):
    log = Path(__file__).parents[1] / "formats/runs/20261225-214943-80e62d5c.jsonl"
    events = [StreamEvent(**json.loads(line)) for line in log.read_text().splitlines() if '"kind"' in line]
    html = turns_as_html([ExportedTurn("", events, tmp_path)], title="", heading="", timestamp="")
    assert r"2 errors (\u003cspan data-citation=\"0\">app.log:6\u003c/span>)" in html
