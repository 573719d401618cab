"""The tools that read and change files, and the workspace behind them."""

import json
import shutil

import pytest

from fleet_rlm import WorkspaceError
from fleet_rlm.runtime.agent.chat_agent import RLMReActChatAgent


@pytest.fixture
def agent(tmp_path):
    with RLMReActChatAgent(provider="offline", roots=[tmp_path]) as agent:
        yield agent


def pages(tool, name, follow, **args):
    """Each page in turn. `follow` is the argument, and the result's key for its next value."""
    while True:
        page = tool(name, **args)
        assert len(json.dumps(page, ensure_ascii=False)) < 20_000
        yield page
        if page[follow[1]] is None:
            return
        args[follow[0]] = page[follow[1]]


def test_pages_of_a_file_hold_every_line_once(tool):
    lines = [f'żółw "{number}"\t' + "x" * (number % 150) for number in range(1, 701)]
    tool("write_file", path="deep/a.txt", content="\ufeff" + "\r\n".join(lines))
    read = [page["text"] for page in pages(tool, "read_file", ("start_line", "next_line"), path="deep/a.txt")]
    assert len(read) > 2
    assert "\n".join(read).split("\n") == [f"{number}: {line}" for number, line in enumerate(lines, 1)]
    assert tool("read_file", path="deep/a.txt", start_line=2, end_line=2)["text"] == f"2: {lines[1]}"


def test_a_long_line_is_cut_and_says_so(tool):
    tool("write_file", path="min.js", content="a" * 50_000 + "NEEDLE" + "b" * 50_000)
    assert "92,006 characters cut" in tool("read_file", path="min.js")["text"]
    [match] = tool("search_files", pattern="NEEDLE")["matches"]
    assert match["text"] == "[...]" + "a" * 200 + "NEEDLE" + "b" * 194 + "[...]"


def test_what_cannot_be_read_is_explained(agent, tool):
    agent.workspace.session.write_file("d/wide.txt", "héllo\n".encode("utf-16-le"))
    for error, message, args in [
        (FileNotFoundError, "nope", {"path": "nope"}),
        (IsADirectoryError, "list_files", {"path": "d"}),
        (ValueError, "utf-16", {"path": "d/wide.txt"}),
        (ValueError, "ends before line 9", {"path": "d/wide.txt", "start_line": 9, "encoding": "utf-16"}),
        (ValueError, "count from 1", {"path": "d/wide.txt", "start_line": 0}),
    ]:
        with pytest.raises(error, match=message):
            tool("read_file", **args)
    assert tool("read_file", path="d/wide.txt", encoding="utf-16")["text"] == "1: héllo"
    assert "d/wide.txt" in tool("search_files", pattern="llo")["left_out"]
    with pytest.raises(ValueError, match="missing"):
        tool("search_files", pattern="(")


def test_lists_and_searches_page_through_everything(tool):
    tool("run_command", command="mkdir d; for n in $(seq 1000 1899); do echo hit > d/$n.py; done; echo hit > d/x.md")
    names = [f"d/{number}.py" for number in range(1000, 1900)]
    follow = "offset", "next_offset"
    assert [path for page in pages(tool, "list_files", follow, glob="*.py") for path in page["paths"]] == names
    found = pages(tool, "search_files", follow, pattern="HIT", glob="*.py", ignore_case=True)
    assert [match["path"] for page in found for match in page["matches"]] == names
    assert tool("list_files")["paths"] == ["d/"]


def test_an_edit_keeps_line_ends_bom_and_mode(agent, tool):
    session = agent.workspace.session
    session.write_file("a.sh", b"\xef\xbb\xbfone\r\ntwo\r\nthree\nfour")
    session.run("chmod 775 a.sh")
    assert tool("edit_file", path="a.sh", old="\ntwo", new="\n2\n\\1 $(x) é")["line"] == 1
    tool("edit_file", path="a.sh", old="one", new="0\n1")
    assert session.read_bytes("a.sh") == "\ufeff0\r\n1\r\n2\r\n\\1 $(x) é\r\nthree\nfour".encode()
    assert session.run("ls -l a.sh")["stdout"].startswith("-rwxrwxr-x")
    session.write_file("mac", b"a\rb\rc")
    assert tool("edit_file", path="mac", old="b\nc", new="B\nC")["line"] == 2
    assert session.read_bytes("mac") == b"a\rB\rC"


def test_an_edit_needs_exactly_one_match(agent, tool):
    tool("write_file", path="a", content="x\nx\naaa\n")
    for old, message in ("x", "lines 1, 2"), ("aa", "more than once"), ("y", "is not in"), ("", "empty"):
        with pytest.raises(ValueError, match=message):
            tool("edit_file", path="a", old=old, new="z")
    assert agent.workspace.session.read_file("a") == "x\nx\naaa\n"


def test_aliases_and_context_names_work_as_paths(agent, tool, tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/app.log").write_text("fine\nboom\n")
    (tmp_path / "notes.md").write_text("boom in context")
    agent.workspace.configure(None, None, [tmp_path / "notes.md"])
    loaded = tool("load_document", source="logs", alias="prod")
    assert (loaded["files"], loaded["size_bytes"]) == (1, 10)
    assert tool("list_documents") == [loaded]
    tool("write_file", path="./notes.md", content="boom in workspace")
    matches = tool("search_files", pattern="boom")["matches"]
    assert [match["path"] for match in matches] == ["./notes.md", "notes.md", "prod/app.log"]
    for match in matches:
        assert tool("read_file", path=match["path"], start_line=match["line"])["text"].endswith(match["text"])
    tool("edit_file", path="prod/app.log", old="boom", new="calm")
    assert tool("run_command", command=f"cat {loaded['path_in_code']}/app.log")["stdout"] == "fine\ncalm\n"
    assert (tmp_path / "logs/app.log").read_text() == "fine\nboom\n"
    with pytest.raises(ValueError, match="name in the context"):
        tool("load_document", source="logs", alias="notes.md")


def test_an_office_file_is_read_as_its_text(tool, tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["region", "sales"])
    book.active.append(["north", 41])
    book.save(tmp_path / "Q1.XLSX")
    tool("load_document", source="Q1.XLSX", alias="sales")
    assert "north | 41" in tool("read_file", path="sales")["text"]


def test_configure_starts_no_sandbox_and_shows_no_host_path(agent, repo, tmp_path, monkeypatch):
    (tmp_path / "data.csv").write_text("a")
    monkeypatch.chdir(tmp_path)
    agent.workspace.configure(repo.name, "v1", ["data.csv"])
    assert (agent.workspace.repo_url, agent.workspace.context_paths) == (str(repo), [str(tmp_path / "data.csv")])
    described = agent.workspace.describe()
    assert "a répo at v1" in described and "data.csv" in described and str(tmp_path) not in described
    agent.workspace.repo_url = "https://me:hunter2@127.0.0.1/team/app.git?token=hunter2"
    assert "app.git" in agent.workspace.describe() and "hunter2" not in agent.workspace.describe()
    assert not agent.workspace.is_started


@pytest.mark.parametrize("started", [False, True])
def test_a_failed_configure_keeps_the_earlier_state(agent, tool, repo, tmp_path, started):
    for name in "ab":
        (tmp_path / name).write_text(name)
    agent.workspace.configure(repo, "v1", [tmp_path / "a"])
    if started:
        tool("list_files")
    for bad in (repo, "no-such-ref", [tmp_path / "b"]), (tmp_path / "nope", None, []), (repo, None, [tmp_path / "c"]):
        with pytest.raises(WorkspaceError):
            agent.workspace.configure(*bad)
    assert tool("read_file", path="version.txt")["text"] == "1: one"
    assert tool("list_files")["also_loaded"] == ["a"]


def test_the_sandbox_follows_configure(agent, tool, repo, tmp_path):
    (notes := tmp_path / "notes").write_text("old")
    agent.workspace.configure(repo, "v1", [notes])
    tool("write_file", path="mine", content="kept")
    notes.write_text("newer")
    agent.workspace.configure(repo, "v1", [notes])
    assert [tool("read_file", path=path)["text"] for path in ("notes", "mine")] == ["1: newer", "1: kept"]
    agent.workspace.configure(repo, None, [notes])
    assert tool("read_file", path="version.txt")["text"] == "1: two"
    agent.workspace.configure(None, None, [])
    assert tool("run_python", code="import os; os.listdir(), REPO_PATH, CONTEXT_PATHS")["output"] == "([], None, [])"


def test_documents_come_back_and_one_that_has_gone_is_a_warning(agent, tool, tmp_path):
    for name in "kept", "gone", "context":
        (tmp_path / name).mkdir()
        (tmp_path / name / "a").write_text(name)
    agent.workspace.configure(None, None, [tmp_path / "context"])
    tool("load_document", source="kept/a", alias="one")
    tool("load_document", source="gone")
    state = json.loads(json.dumps(agent.export_state()))
    shutil.rmtree(tmp_path / "gone")
    shutil.rmtree(tmp_path / "context")
    with RLMReActChatAgent(provider="offline", roots=[tmp_path]) as resumed:
        resumed.import_state(state)
        events = []
        assert resumed.start_command("read_file", {"path": "one"}).result(events.append).value["text"] == "1: kept"
        codes = [event.payload["code"] for event in events if event.kind in ("status", "warning")]
        assert codes == ["sandbox_starting", "source_gone", "source_gone"]
        assert list(resumed.workspace.documents) == ["one"]
