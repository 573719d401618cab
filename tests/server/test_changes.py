"""A conversation's changes over HTTP: listed, downloaded and applied."""

import shutil
from contextlib import ExitStack

import pytest
from chat_server import Address, serving
from support import eventually

from fleet_rlm.server import ServerRuntimeConfig
from fleet_rlm.testing.scripted import ScriptedLM, say, use_tool

pytestmark = pytest.mark.slow

EDIT = """
import os
open('version.txt', 'w').write('three')
open('new é.bin', 'wb').write(bytes(range(256)))
open('long.txt', 'w').write('line\\n' * 30_000)
os.remove('link')
os.chmod('run.sh', 0o644)
"""
UPLOAD_EDIT = "open(CONTEXT_PATHS[0], 'a').write('more\\n')"


@pytest.fixture
def local(monkeypatch):
    """Starts the owner's server, with a model that runs these cells in a turn each."""
    monkeypatch.setattr(Address, "token", lambda *_: "token")

    def start(roots, *cells):
        lm = ScriptedLM([reply for code in cells for reply in (use_tool("run_python", code=code), say("Done."))])
        return servers.enter_context(serving(ServerRuntimeConfig(token="token", lm=lm, roots=roots)))

    with ExitStack() as servers:
        yield start


def sets(chat):
    return chat.request("GET", "/changes").raise_for_status().json()["sets"]


def apply(chat, changes, **body):
    return chat.request("POST", f"/changes/{changes['id']}/apply", json=body)


def test_after_a_restart_the_patch_and_apply_give_the_same_files_and_leave_an_upload_waiting(
    local, repo, git, tmp_path
):
    first = local([tmp_path], EDIT + UPLOAD_EDIT)
    chat = first.chat().create()
    chat.request("PUT", "/uploads/notes.txt", content=b"notes\n").raise_for_status()
    chat.turn(repo_url=str(repo))
    first.stop()
    server = local([tmp_path], "print(open('version.txt').read(), open(CONTEXT_PATHS[0]).read())")
    chat = server.chat(chat.session_id)
    edits, upload = sets(chat)
    assert [file["path"] for file in edits["files"]] == ["link", "long.txt", "new é.bin", "run.sh", "version.txt"]
    diffs = [chat.request("GET", f"/changes/{edits['id']}/files/{index}/diff").json() for index in range(5)]
    assert (len(diffs[1]["lines"]), diffs[1]["more_lines"]) == (2000, 28_001)
    assert diffs[2]["is_binary"] and not diffs[3]["lines"] and "+three" in diffs[4]["lines"]

    clone = shutil.copytree(repo, tmp_path / "clone", symlinks=True)
    (tmp_path / "a.patch").write_bytes(chat.request("GET", f"/changes/{edits['id']}/patch").content)
    git(clone, "apply", str(tmp_path / "a.patch"))
    assert not git(repo, "status", "--porcelain")
    assert apply(chat, edits).status_code == 200
    for folder in repo, clone:
        git(folder, "add", "-A")
    assert git(repo, "write-tree") == git(clone, "write-tree") and (repo / "version.txt").read_text() == "three"

    assert apply(chat, edits).json()["code"] == "changes_outdated"
    assert sets(chat) == [upload] and apply(chat, upload).json()["code"] == "cannot_apply"
    assert chat.request("GET", f"/changes/{upload['id']}/files/0").content == b"notes\nmore\n"
    assert "changes_left_out" not in [event["payload"].get("code") for event in chat.turn()]
    assert r"three notes\nmore" in server.lm.requests[-1].replace("\n", r"\n") and sets(chat) == [upload]


def test_apply_takes_only_what_was_listed_and_only_under_the_roots(local, repo, tmp_path):
    first = local([repo], EDIT, "open('version.txt', 'w').write('four')")
    chat = first.chat()
    chat.turn(repo_url=str(repo))
    [seen] = sets(chat)
    chat.turn()
    assert apply(chat, seen).json()["code"] == "changes_outdated"
    first.stop()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    chat = local([elsewhere]).chat(chat.session_id)
    [edits] = sets(chat)
    assert not edits["applies_to"] and apply(chat, edits, prefer="agent").status_code == 403
    assert (repo / "version.txt").read_text() == "two"


def test_a_shared_server_gives_the_patch_to_its_owner_and_never_applies(chat_server, repo):
    server = chat_server(use_tool("run_python", code=EDIT), say("Done."), roots=[repo])
    chat = server.chat()
    chat.turn(repo_url=str(repo))
    [edits] = sets(chat)
    assert str(repo.parent) not in str(edits) and edits["cannot_apply"]
    assert apply(chat, edits).status_code == 403 and (repo / "version.txt").read_text() == "two"
    patch = f"/changes/{edits['id']}/patch"
    assert b"+three" in chat.request("GET", patch).content
    assert server.chat(chat.session_id, user="bob").request("GET", patch).status_code == 404


def test_apply_waits_for_the_turn_and_no_preference_overrides_a_rule(local, repo):
    lm = ScriptedLM([use_tool("run_command", command="ln -s .. up"), use_tool("ask_user", question="Go?"), say("Ok.")])
    with serving(ServerRuntimeConfig(token="token", lm=lm, roots=[repo])) as server:
        chat = server.chat()
        question = chat.turn(repo_url=str(repo), until="hitl_request")[-1]
        [edits] = eventually(lambda: sets(chat))
        assert apply(chat, edits).json()["code"] == "turn_running"
        chat.reply(question, answer="Yes")
        chat.events()
        [conflict] = apply(chat, edits, prefer="agent").json()["conflicts"]
    assert (conflict["why"], conflict["is_clash"]) == ("it is a link that leaves the folder", False)
    assert not (repo / "up").is_symlink()
