"""Compressed and encoded files read like their text, and previews say what a file or folder is."""

import bz2
import gzip
import lzma
import random
import re
import sqlite3
import tracemalloc
from contextlib import closing

import pytest

from fleet_rlm import ConfigurationError, RLMReActChatAgent, ask
from fleet_rlm.driver import agent_tools, citations, folders
from fleet_rlm.driver.helpers import files, lines, previews, search, unpacking
from fleet_rlm.driver.survey import survey
from fleet_rlm.runtime.evaluation import plain
from fleet_rlm.testing import ScriptedLM
from fleet_rlm.testing.replies import steps

TEXT = "start\r\ncafé \U0001f600 closed\r\n10%\r100%\r\nERROR No space left\r\nend"
PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
FORMS = {
    **{name: pack(TEXT.encode()) for name, pack in PACKERS.items()},
    **{f"two.{name}": pack(TEXT.encode()[:11]) + pack(TEXT.encode()[11:]) for name, pack in PACKERS.items()},
    **{name: f"\ufeff{TEXT}".encode(name) for name in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")},
    "utf-16.gz": gzip.compress(TEXT.encode("utf-16")),
    "unpacked.gz": TEXT.encode(),
}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setitem(folders.STARTED_WITH, "FLEET_RLM_ROOT", str(tmp_path))


def log(count):
    dice = random.Random(1)
    return "".join(f"{number} took {dice.random()}\n" for number in range(1, count + 1)).encode()


def saved(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return str(path)


@pytest.mark.parametrize("form", FORMS)
def test_every_reader_gives_the_text(tmp_path, form):
    path, bare = saved(tmp_path / f"app.{form}", FORMS[form]), saved(tmp_path / "bare", TEXT.encode())
    assert search.search_files("No space", path) == [{"path": path, "line": 4, "text": "ERROR No space left"}]
    assert files.read_file(path) == TEXT.replace("\r\n", "\n")
    assert citations.check(f"app.{form}:2", [path], [])[0]["text"] == "café \U0001f600 closed"
    assert agent_tools.next_chunk(path, 1000, 1)["size_bytes"] == agent_tools.measure(path)["size_bytes"]
    assert re.search("5 lines.*in full:\nstart\ncafé.*\nend$", previews.preview(path, 1000)[1], re.DOTALL)
    assert survey([path], ["café"]) | {"names": 0, "marks": 0} == survey([bare], ["café"]) | {"names": 0, "marks": 0}
    assert "ERROR No space left\nend" in plain._text([path], 1000)


@pytest.mark.parametrize("name", PACKERS)
def test_a_damaged_file_gives_its_start_and_says_so(tmp_path, capsys, name):
    first, second = PACKERS[name](b"one\ntwo\n"), PACKERS[name](log(50))
    flipped = second[:20] + bytes(byte ^ 255 for byte in second[20:40]) + second[40:]
    for word, rest in ("truncated", second[:30]), ("corrupt", flipped), ("corrupt", b"not compressed at all"):
        path = saved(tmp_path / f"app.{name}", first + rest)
        assert [hit["line"] for hit in search.search_files("two", path)] == [2]
        assert word in capsys.readouterr().err and word in previews.preview(path, 1000)[1]
        assert word in citations.check(f"app.{name}:400", [path], [])[0]["problem"]
        with pytest.raises(OSError, match=f"app.{name} .*{word}"):
            files.read_file(path)


@pytest.mark.parametrize(("unit", "reason"), [(b"x", "a line of over"), (b"a\n", "times its size")])
def test_a_bomb_is_stopped_in_flat_memory(tmp_path, monkeypatch, capsys, unit, reason):
    monkeypatch.setattr(unpacking, "_LINE_BYTES" if unit == b"x" else "_SUSPECT_BYTES", 2**18)
    path = saved(tmp_path / "bomb.gz", gzip.compress(unit * 2**22) * 200)
    assert search.search_files("ERROR", path) == [] and reason in capsys.readouterr().err
    tracemalloc.start()
    try:
        with pytest.raises(OSError, match=reason):
            files.read_file(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_a_log_that_repeats_itself_is_no_bomb(tmp_path):
    path = saved(tmp_path / "flood.gz", gzip.compress(b"retrying in a moment\n" * 10**5) * 20)
    assert lines.text_size(path) == 42_000_000


@pytest.mark.parametrize("encoding", ["", "cp1252"])
def test_other_compression_is_named_with_what_to_do(tmp_path, monkeypatch, capsys, encoding):
    monkeypatch.setitem(folders.STARTED_WITH, lines.ENCODING_VARIABLE, encoding)
    path = saved(tmp_path / "context/app.log.zst", b"\x28\xb5\x2f\xfd\x04\x58\x31ERROR\n")
    assert search.search_files("ERROR", path) == []
    assert "zstd -d" in capsys.readouterr().err and "zstd -d" in previews.preview(path, 1000)[1]
    with pytest.raises(ValueError, match="zstd -d"):
        files.read_file(path)


@pytest.mark.parametrize("form", PACKERS)
def test_a_compressed_file_is_not_edited(tmp_path, form):
    (path := tmp_path / f"app.{form}").write_bytes(FORMS[form])
    with pytest.raises(ValueError, match="is compressed"):
        agent_tools.edit(str(path), "start", "stop")
    with pytest.raises(ValueError, match="is compressed"):
        agent_tools.write(str(path), "stop")
    assert path.read_bytes() == FORMS[form]


@pytest.mark.parametrize("encoding", ["utf-32-le", "utf-32-be"])
def test_an_edit_keeps_utf_32(tmp_path, encoding):
    (path := tmp_path / "app.log").write_bytes(FORMS[encoding])
    agent_tools.edit(str(path), "café", "thé")
    assert path.read_bytes() == f"\ufeff{TEXT}".replace("café", "thé").encode(encoding)


def asked(path, **options):
    code = "hits = search_files('café', files); print(hits)"
    submit = "SUBMIT(answer=' '.join(f\"{hit['path']}:{hit['line']}\" for hit in hits) or 'none')"
    events = []
    result = ask("Where?", path, lm=ScriptedLM(steps([code, submit])), on_event=events.append, **options)
    return result, [event.text for event in events if event.payload.get("code") == "text_left_out"]


@pytest.mark.parametrize("before", [1, 20_000])
def test_another_encoding_is_not_guessed_but_can_be_given(tmp_path, before):
    path = saved(tmp_path / "app.log", b"start\n" * before + "café €5\n".encode("cp1252"))
    result, [warning] = asked(path)
    assert result.answer == "none" and "not UTF-8" in result.trajectory[0]["output"]
    assert "not UTF-8 in app.log" in warning and "--encoding" in warning
    result, warnings = asked(path, encoding="cp1252")
    assert [(each.line, each.text) for each in result.citations] == [(before + 1, "café €5")] and not warnings


@pytest.mark.parametrize("form", ["gz", "utf-16-le"])
def test_ask_cites_a_file_under_its_own_name(tmp_path, provider, form):
    result, warnings = asked(saved(tmp_path / f"app.log.2.{form}", FORMS[form]), provider=provider)
    assert [(each.path, each.line, each.verified) for each in result.citations] == [(f"app.log.2.{form}", 2, True)]
    assert not warnings


def test_the_agent_reads_and_edits_in_the_given_encoding(tmp_path, provider):
    with RLMReActChatAgent(encoding="cp1252", provider=provider) as agent:
        agent.workspace.configure(None, None, [saved(tmp_path / "app.log", "café\n".encode("cp1252"))])
        agent.tools["edit_file"](path="app.log", old="café", new="thé")
        agent.tools["write_file"](path="mine.txt", content="thé\n")
        assert [hit["text"] for hit in agent.tools["search_files"](pattern="thé")["matches"]] == ["thé", "thé"]
        session = agent.workspace.session
        assert session.run(f"wc -c < {session.context_paths[0]}")["stdout"].strip() == "4"


@pytest.mark.parametrize("encoding", ["klingon", "base64", "", 8])
def test_a_bad_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(ConfigurationError, match="encoding must be"):
        ask("Where?", tmp_path, lm=ScriptedLM([]), encoding=encoding)


def test_a_database_is_sent_as_it_is(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "shop.db")) as database:
        database.executescript("create table sales(n); insert into sales values (7)")
    assert "a SQLite database" in previews.preview(str(path), 1000)[1]
    code = "import sqlite3; SUBMIT(answer=str(sqlite3.connect(files[0]).execute('select n from sales').fetchone()))"
    assert ask("How many?", path, lm=ScriptedLM(steps([code]))).answer == "(7,)"


@pytest.mark.parametrize("form", ["utf-8", "utf-16", "gz"])
def test_a_large_file_is_previewed_from_samples(tmp_path, form):
    data = gzip.compress(log(100_000), 1) if form == "gz" else log(100_000).decode().encode(form)
    shown = previews.preview(saved(tmp_path / "app.log", data), 1000)[1]
    assert 90_000 <= int(re.search(r"about ([\d,]+) lines", shown)[1].replace(",", "")) <= 110_000
    assert "\n1 took" in shown and ("\n100000 took" in shown) == (form != "gz") and len(shown) < 1400


def test_a_folder_is_previewed_as_a_bounded_tree(tmp_path, monkeypatch):
    for name in "README.md", "src/app/main.py", ".git/HEAD", *(f"logs/{number}.log" for number in range(200)):
        saved(tmp_path / "repo" / name, b"12345")
    size, shown = previews.preview(str(tmp_path / "repo"), 400)
    assert size == 1010 and "202 files, 1,010 bytes. It describes itself in README.md" in shown
    assert "\n  src/: 1 file, 5 bytes" in shown and " more" in shown and ".git" not in shown
    monkeypatch.setattr(previews, "_ENTRIES", 100)
    assert "logs/: at least 48 files" in previews.preview(str(tmp_path / "repo"), 400)[1]
