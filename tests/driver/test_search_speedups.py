"""The short cuts of a search, with `rg` and without, find just what trying each line does."""

import random
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from fleet_rlm.driver.helpers import needles, scan
from fleet_rlm.driver.helpers.search import grep, search_files

WORDS = [
    "disk",
    "DISK",
    "di\u017f\u212a",
    "D\u0130SK",
    "d\u0131sk",
    "ok",
    "é",
    "É",
    "盘",
    "7",
    " ",
    ".",
    "\t",
    "\ufeff",
]
BYTES = [*(word.encode() for word in WORDS), b"\xff", b"\xe7\x9b", b"\r", b"\x0c", b"-" * 40]
ATOMS = [*WORDS[:11], "is", "k", r"\.", ".", r"\w", r"\d", r"\b", "^", "$", r"\r", r"\Z", "[ks]", "[^o]", "\ufffd"]
FORMS = ["{}{}"] * 4 + ["{}|{}", "({}|{})", "(?:{})?{}", "(?:{})+{}", "(?:{}){{0,2}}{}", "{}.*{}", "(?:{}|){}"]
FORMS += ["(?={}){}", "(?!{}){}", "{}(?!{})", "(?<=ok){}{}", "(?<!ok){}{}", "(?i:{}){}", "(?-i:{}){}"]


@pytest.fixture(autouse=True)
def small_sizes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scan, "_BLOCK_BYTES", 128)
    monkeypatch.setattr(scan, "_LARGE_BYTES", 128)
    monkeypatch.setattr(scan, "_BYTES_WORTH_A_PROCESS", 0)


@pytest.fixture(params=["rg", "no rg"])
def started(request, monkeypatch, needs):
    """The processes that were started, or None where there is no `rg` to start."""
    if request.param == "no rg":
        monkeypatch.setenv("PATH", "/nowhere")
        return None
    needs("rg")
    processes, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: processes.append(start(*a, **k)) or processes[-1])
    return processes


def some_pattern(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice(ATOMS)
    return rng.choice(FORMS).format(some_pattern(rng, depth - 1), some_pattern(rng, depth - 1))


def some_file(rng):
    ends = rng.choice([[b"\n"], [b"\r\n"], [b"\r"], [b"\n", b"\r\n"]])
    lines = (b"".join(rng.choices(BYTES, k=rng.randrange(5))) + rng.choice(ends) for _ in range(rng.randrange(60)))
    start = rng.choice([b"", b"\xef\xbb\xbf"]) + rng.choice([b"a", b"disk", b"a" * 120 + ends[0] + b"disk"])
    return start + b"".join(lines) + rng.choice([b"", b"disk", b"disk\r"])


def lines_of(data):
    text = data.decode("utf-8-sig", "replace")
    return (text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")).removesuffix("\n").split("\n")


def test_the_matches_are_those_of_trying_each_line(started, capsys):
    rng, matches = random.Random(1), 0
    for _ in range(100):
        contents = {name: some_file(rng) for name in ("-", ".hidden", "a:1", "b\nc", "é")}
        for name, data in contents.items():
            Path(name).write_bytes(data)
        regex = re.compile(some_pattern(rng, rng.randrange(4)), rng.choice([0, re.I, re.I, re.I | re.A, re.X]))
        context, expected, around = rng.randrange(3), [], []
        for name, data in contents.items():
            lines = lines_of(data)
            shown = [f"{name}:{number}:{line}" for number, line in enumerate(lines, 1)]
            for at in (at for at, line in enumerate(lines) if regex.search(line)):
                expected.append({"path": name, "line": at + 1, "text": lines[at]})
                around.append("\n".join(shown[max(0, at - context) : at + context + 1]))
        assert search_files(regex) == expected, regex
        assert grep(Path(), regex, context=context) == around, regex
        matches += len(expected)
    assert matches > 2000
    assert started is None or len(started) > 40


def test_no_other_character_is_taken_for_an_ascii_letter():
    others = "".join(map(chr, range(128, sys.maxunicode + 1)))
    assert set(re.findall("(?i)[\0-\x7f]", others)) == set("".join(needles.FOLDS.values()))


@pytest.mark.parametrize("pattern", ["café", "caf. closed", r"caf\w", "(?i)CAFÉ"])
def test_bytes_that_may_hide_a_match_are_named(started, pattern, capsys):
    Path("a.log").write_bytes(b"fine\n" * 500 + b"caf\xe9 closed\n")
    search_files(pattern)
    assert re.search("not UTF-8.*a.log", capsys.readouterr().err)


def test_only_a_file_that_starts_as_binary_is_left_out(started, capsys):
    Path("a.bin").write_bytes(b"\0" + b"fine\n" * 500 + b"disk\n")
    Path("crashed.log").write_bytes(b"fine\n" * 500 + b"\0\0disk\n")
    Path(".ignore").write_text("*.log\n")
    assert search_files("disk") == [{"path": "crashed.log", "line": 501, "text": "\0\0disk"}]
    assert re.search("binary.*a.bin", capsys.readouterr().err)


@pytest.mark.parametrize("ending", ["kill -9 $$", "echo 'a.log: Input/output error' >&2", "printf ./a.log; exit 2"])
def test_a_search_goes_on_where_rg_failed(ending, tmp_path, monkeypatch):
    Path("rg").write_text(f"#!/bin/sh\n: >ran; printf './a.log\\000%s\\n' 101:500:disk; {ending}\n")
    Path("rg").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("a.log", "b.log"):
        Path(name).write_text(("fine\n" * 100 + "disk\n") * 2)
    assert [hit["line"] for hit in search_files("disk", glob="*.log")] == [101, 202] * 2
    assert Path("ran").exists()


def test_a_limit_stops_the_reading(started, capsys):
    Path("a.log").write_bytes((b"fine\n" * 100 + b"disk\n") * 20_000 + b"disk \xff\n")
    tracemalloc.start()
    try:
        assert len(search_files("disk", limit=1)) == 1
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()
    assert "UTF-8" not in capsys.readouterr().err
    assert started is None or [process.returncode for process in started] == [-9]
