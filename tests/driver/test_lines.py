"""Lines are counted as `grep -n` counts them, and an edit changes only what was meant."""

import os
import random
import subprocess

import pytest

from fleet_rlm import ask, chunk_by_headers
from fleet_rlm.driver import agent_tools, citations, folders
from fleet_rlm.driver.helpers import files, scan, search
from fleet_rlm.driver.helpers.search import grep
from fleet_rlm.testing import ScriptedLM


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setitem(folders.STARTED_WITH, "FLEET_RLM_ROOT", str(tmp_path))


def test_every_reader_agrees_with_grep(tmp_path, monkeypatch):
    dice = random.Random(7)
    for case in range(150):
        pieces = dice.choices(["hit", "é", "\n", "\n", "\r\n", "\r", "\f", "\v", "\x1c", "\x85", "\u2028"], k=20)
        pieces.insert(dice.randrange(20), "\n")
        text = dice.choice(["", "\ufeff"]) + "".join(pieces) + dice.choice(["\n", "end"])
        (path := tmp_path / f"{case}.log").write_bytes(text.encode())
        printed = subprocess.run(["grep", "-an", "hit", path], capture_output=True, env=os.environ | {"LC_ALL": "C"})
        rows = [row.partition(":") for row in printed.stdout.decode().split("\n")[:-1]]
        expected = {int(number): line.removeprefix("\ufeff").removesuffix("\r") for number, _, line in rows}
        for module, size in (scan, "_BLOCK_BYTES"), (scan, "_LARGE_BYTES"), (citations, "_BLOCK_CHARACTERS"):
            monkeypatch.setattr(module, size, dice.randint(1, 9))

        assert {hit["line"]: hit["text"] for hit in search.search_files("hit", path)} == expected
        assert grep(text, "hit") == grep(path, "hit") == list(expected.values())
        assert grep(text, "hit", context=2) == grep(path, "hit", context=2)
        starts = [chunk["start_pos"] for chunk in chunk_by_headers(text, "hit") if chunk["header"]]
        assert [text.count("\n", 0, start) + 1 for start in starts] == list(expected)
        mapped = agent_tools.next_chunk(str(path), 10_000, 1)["text"].split("\n")
        for number, line in expected.items():
            assert files.read_file(path, number, number) == line + "\n" or line.endswith("end")
            assert agent_tools.read_lines(str(path), number, number, "utf-8-sig")["text"] == f"{number}: {line}"
            assert citations.check(f"{case}.log:{number}", [str(path)], [])[0]["text"] == line
            assert mapped[number] == f"{number}: {line}".rstrip("\r")


@pytest.mark.parametrize(
    "content", [b"start\n10%\r50%\r100%\nbuild\nERROR boom\n", b"start\r100%\rbuild\rERROR boom\r"]
)
def test_a_cr_ends_a_line_only_where_nothing_else_does(tmp_path, content):
    (path := tmp_path / "ci.log").write_bytes(content)
    assert [hit["line"] for hit in search.search_files("ERROR", path)] == [4]
    assert files.read_file(path, 4) == "ERROR boom\n"
    assert grep(content.decode(), "ERROR") == ["ERROR boom"]
    assert chunk_by_headers(content.decode(), "ERROR")[1]["start_pos"] == content.index(b"ERROR")
    assert citations.check("ci.log:4", [str(path)], [])[0]["text"] == "ERROR boom"
    assert agent_tools.next_chunk(str(path), 1000, 1)["text"].endswith("\n4: ERROR boom")
    assert agent_tools.edit(str(path), "boom", "calm")["line"] == 4
    assert path.read_bytes() == content.replace(b"boom", b"calm")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("\ufeffé\r\ntwo\r\nend\r\n", "utf-8"),
        ("é\r\ntwo\nmid\r\ntwo\r\nend\n\r\nlast", "utf-8"),
        ("é\rtwo\rend\r", "utf-8"),
        ("é\r50%\ntwo\nend\n", "utf-8"),
        ("\ufeffé\r\ntwo\r\nend", "utf-16-le"),
        ("\ufeffé\ntwo\nend", "utf-16-be"),
    ],
)
def test_what_is_read_changed_and_written_differs_only_there(tmp_path, text, encoding):
    (path := tmp_path / "a").write_bytes(text.encode(encoding))
    path.chmod(0o775)
    read = files.read_file(path, encoding="utf-8-sig" if encoding == "utf-8" else "utf-16")
    changed = text.replace("é", "É").replace("end", "END")
    for change in agent_tools.write, lambda name, new: agent_tools.edit(name, read, new):
        path.write_bytes(text.encode(encoding))
        change(str(path), read.replace("é", "É").replace("end", "END"))
        assert path.read_bytes() == changed.encode(encoding) and path.stat().st_mode & 0o777 == 0o775


def test_an_unknown_encoding_is_not_changed_unasked(tmp_path):
    (path := tmp_path / "a").write_bytes(original := "café\r\none\r\n".encode("latin-1"))
    with pytest.raises(ValueError, match="not UTF-8"):
        agent_tools.write(str(path), "café\ntwo\n")
    with pytest.raises(ValueError, match="not UTF-8"):
        agent_tools.edit(str(path), "one", "two")
    assert path.read_bytes() == original
    agent_tools.write(str(path), "tea\n")
    assert path.read_bytes() == b"tea\r\n"


def test_a_model_is_told_where_python_would_miscount_lines(tmp_path):
    redraws = "".join(f"{done}%\r" for done in range(2000))
    (tmp_path / "ci.log").write_bytes(f"start\n{redraws}\nERROR boom\n".encode())
    (tmp_path / "dos.log").write_bytes(b"one\r\ntwo\r\n")
    lm = ScriptedLM.cells("texts = [read_file(name) for name in files]", "SUBMIT('done')")
    ask("?", tmp_path / "ci.log", tmp_path / "dos.log", lm=lm, provider="offline")
    first, second = lm.requests
    assert "ERROR boom" in first and first.count("inside lines") == 1
    assert "[ci.log has" in second and "[dos.log has" not in second


def test_only_bytes_that_are_not_utf_8_are_reported_as_such(tmp_path, capsys):
    (path := tmp_path / "a.log").write_bytes("hit \ufffd\n".encode())
    assert grep(path, "hit") == ["hit \ufffd"]
    assert capsys.readouterr().err == ""
    path.write_bytes(b"hit \xff\n")
    assert grep(path, "hit") == ["hit \ufffd"]
    assert "left out the bytes that are not UTF-8" in capsys.readouterr().err
