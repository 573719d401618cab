import json
import os
import random
import shutil
import subprocess
from concurrent.futures import CancelledError

import pytest
from support import eventually

from fleet_rlm import DaytonaSandboxRuntime, ask
from fleet_rlm.errors import MergeConflict
from fleet_rlm.testing import ScriptedLM, say, use_tool
from fleet_rlm.workspace import edits, originals
from fleet_rlm.workspace.applying import apply

LINES = "".join(f"line {number}\n" for number in range(20))
MUTATE = """
import os, random, shutil
chance = random.Random(seed)
for _ in range(12):
    files = sorted(os.path.join(top, name) for top, _, names in os.walk(root) for name in names)
    old = chance.choice(files)
    new = os.path.join(root, *chance.choices(["a", "b c", "é", "d.txt", '"q'], k=chance.randint(1, 3)))
    action = chance.choice(["append", "same size", "binary", "move", "move folder", "remove", "mode", "link", "nest"])
    try:
        if action in ("append", "same size", "mode") and os.path.islink(old):
            continue
        if action in ("binary", "move", "link"):
            os.makedirs(os.path.dirname(new), exist_ok=True)
        if action == "append":
            open(old, "ab").write(b"more\\r\\nno end")
        elif action == "same size":
            status = os.stat(old)
            open(old, "r+b").write(b"X"[: status.st_size])
            os.utime(old, ns=(status.st_atime_ns, status.st_mtime_ns))
        elif action == "binary":
            open(new, "xb").write(b"\\0" + chance.randbytes(200))
        elif action == "move":
            os.rename(old, new)
        elif action == "move folder" and os.path.dirname(old) != root:
            os.rename(os.path.dirname(old), new)
        elif action == "remove" and len(files) > 2:
            os.unlink(old)
        elif action == "mode":
            os.chmod(old, os.stat(old).st_mode ^ 0o111)
        elif action == "link":
            os.symlink("nowhere", new)
        elif action == "nest":
            os.unlink(old), os.mkdir(old), open(old + "/inner", "w").close()
    except OSError:
        pass
"""
LIST = """
import os, pathlib
def listing(root):
    paths = [os.path.join(top, name) for top, _, names in os.walk(root) for name in names]
    return {
        os.path.relpath(path, root): os.readlink(path) if os.path.islink(path)
        else [pathlib.Path(path).read_bytes(), bool(os.stat(path).st_mode & 0o100)]
        for path in paths
    }
"""


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "a.txt").write_text(LINES)
    (folder / ".gitignore").write_text("build/\n")
    return folder


@pytest.fixture(params=["folder", "working tree", "commit"])
def given(request, project):
    """The agent's keywords, and where a command finds the project."""
    if request.param == "folder":
        return {"context_paths": [project]}, "../context/project"
    for command in "init -q", "add .", "-c user.name=t -c user.email=t@example.com commit -qm first":
        subprocess.run(["git", *command.split()], cwd=project, check=True)
    return {"repo_url": project, "uncommitted": request.param == "working tree"}, "."


def turn(agent, command, where="../context/project", events=None):
    agent.lm = ScriptedLM([use_tool("run_command", command=f"cd {where} && {command}"), say("Done.")])
    return agent.chat_turn("Go", on_event=[].append if events is None else events.append)


def printed(agent, command, where="../context/project"):
    return agent.execute_command("run_command", {"command": f"cd {where} && {command}"})["stdout"]


def told(agent):
    agent.lm = ScriptedLM([say("Yes.")])
    agent.chat_turn("And now?")
    return str(agent.lm.history[-1]["messages"])


@pytest.mark.slow
@pytest.mark.contract
def test_the_patch_of_random_changes_gives_exactly_the_sandboxs_tree(interp, tmp_path):
    exec(LIST, host := {})
    for seed in range(4):
        (tree := tmp_path / f"tree{seed}").mkdir()
        for name in random.Random(seed).sample(["a/x", "a/y", "b c/é", "top", "deep/er/z", "d.txt"], 5):
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            (tree / name).write_text(name + LINES)
        twin = shutil.copytree(tree, tmp_path / f"twin{seed}")
        interp.session.update_context([tree])
        for step in range(3):  # Each look builds on the one before.
            interp.execute(MUTATE, {"seed": f"{seed} {step}", "root": interp.session.context_paths[0]})
            changes = interp.session.changes()
        wanted = interp.run_cell(LIST + "listing(CONTEXT_PATHS[0])").value
        subprocess.run(["git", "apply", "--whitespace=nowarn"], input=interp.session.diff(), cwd=twin, check=True)
        apply(changes)
        assert host["listing"](twin) == host["listing"](tree) == wanted
        interp.session.update_context([tree])
        assert interp.session.diff() == b""


def test_a_sessions_diff_has_what_was_committed_there_and_no_leftovers(provider, given):
    keywords, where = given
    with DaytonaSandboxRuntime(provider=provider).create_session(**keywords) as session:
        assert session.diff() == b""
        leftovers = "mkdir build __pycache__ && touch build/x __pycache__/x.pyc .env a.txt"
        commit = "git add new && git -c user.name=t -c user.email=t@example.com commit -qm new"
        session.run(f"cd {where} && {leftovers} && echo 1 > new && {commit}")
        assert session.changes().paths == ["new"] and b"+1\n" in session.diff()


@pytest.mark.slow
def test_a_single_file_is_followed_and_text_copies_are_not(interp, project):
    (page := project / "page.html").write_text("<p>Hello</p>")
    interp.session.update_context([project, project / "a.txt", page])
    interp.session.run(
        "cd ../context && for name in a.txt page.html.txt project/page.html.txt; do echo x >> $name; done"
    )
    apply(changes := interp.session.changes())
    assert changes.paths == ["a.txt"] and (project / "a.txt").read_text() == LINES + "x\n"


@pytest.mark.slow
def test_edits_come_back_in_a_resumed_conversation_and_are_applied_once(make_agent, project, given):
    keywords, where = given
    agent, events = make_agent(**keywords), []
    assert turn(agent, "echo last >> a.txt", where, events).changes.paths == ["a.txt"]
    assert "+last" in next(event.payload["diff"] for event in events if event.payload.get("code") == "edited")
    assert turn(agent, "echo 1 > new", where).changes.paths == ["new"]

    resumed = make_agent()
    resumed.import_state(json.loads(json.dumps(agent.export_state())))
    assert resumed.changes() == agent.changes() and not resumed.workspace.is_started
    assert [told(resumed).count("did not come back") for _ in range(2)] == [1, 1]  # Earlier turns stay in the prompt.
    assert printed(resumed, "tail -qn1 a.txt new", where) == "last\n1\n"
    assert resumed.undo_changes().paths == ["new"] and not resumed.undo_changes()
    assert (project / "a.txt").read_text() == LINES

    (project / "a.txt").write_text("mine\n" + LINES)
    assert resumed.apply_changes().paths == ["a.txt"] and not resumed.changes()
    assert (project / "a.txt").read_text() == f"mine\n{LINES}last\n" and not (project / "new").exists()
    resumed.shutdown()
    assert turn(resumed, "echo again >> a.txt", where).changes and resumed.apply_changes()
    assert (project / "a.txt").read_text() == f"mine\n{LINES}last\nagain\n"


def test_a_users_save_is_merged_or_reported_and_never_undoes_an_edit(make_agent, project):
    agent, events = make_agent(context_paths=[project]), []
    turn(agent, "echo last >> a.txt")
    (project / "a.txt").write_text("mine\n" + LINES)
    assert not turn(agent, "true").changes
    assert printed(agent, "cat a.txt") == f"mine\n{LINES}last\n" and "+mine" not in agent.changes().diff()

    (project / "a.txt").write_text(f"mine\n{LINES}other\n")
    turn(agent, "true", events=events)
    assert [event.payload["code"] for event in events if event.kind == "warning"] == ["edit_conflict"]
    assert "+other" in str(agent.lm.history[0]["messages"]) and printed(agent, "tail -n1 a.txt") == "last\n"
    with pytest.raises(MergeConflict):
        agent.apply_changes()
    agent.undo_changes()
    assert printed(agent, "tail -n1 a.txt") == "other\n" and not agent.changes()


@pytest.mark.parametrize("kept", [True, False])
def test_a_save_before_the_edit_is_noticed_is_never_overwritten(interp, project, monkeypatch, kept):
    monkeypatch.setattr(originals, "_KEPT_FILES", 10 * kept)
    interp.session.update_context([project])
    (project / "a.txt").write_text("mine\n" + LINES)
    interp.session.run("echo last >> ../context/project/a.txt")
    if kept:
        apply(interp.session.changes())
    else:
        with pytest.raises(MergeConflict):
            apply(interp.session.changes())
    assert (project / "a.txt").read_text() == "mine\n" + LINES + "last\n" * kept


@pytest.mark.parametrize("kept", [True, False])
@pytest.mark.parametrize("saved", ["", "mine\n"])
@pytest.mark.parametrize("action", ["apply", "discard", "undo"])
def test_an_edit_that_is_settled_leaves_no_conflict(make_agent, project, monkeypatch, caplog, action, saved, kept):
    monkeypatch.setattr(originals, "_KEPT_FILES", 10 * kept)
    agent, events = make_agent(context_paths=[project]), []
    turn(agent, "echo last >> a.txt")
    (project / "a.txt").write_text(saved + LINES)
    assert getattr(agent, f"{action}_changes")().paths == ["a.txt"]
    turn(agent, "true", events=events)
    expected = saved + LINES + "last\n" * (action == "apply")
    assert (project / "a.txt").read_text() == printed(agent, "cat a.txt") == expected
    assert not agent.changes()
    assert not [event.text for event in events if event.kind == "warning"] + caplog.messages


def test_a_failed_turn_and_a_lost_sandbox_keep_their_edits(make_agent, project):
    agent = make_agent(context_paths=[project])
    agent.lm = ScriptedLM([use_tool("write_file", path="project/new", content="1")])
    with pytest.raises(Exception, match="script"):
        agent.chat_turn("Go")
    agent.workspace.session.delete()
    assert agent.changes().paths == ["new"]
    turn(agent, "true")  # It finds that out.
    assert turn(agent, "echo 2 >> new").changes and printed(agent, "cat new") == "12\n"


def test_a_turn_that_is_cancelled_in_a_command_keeps_its_edits(make_agent, project):
    agent = make_agent(context_paths=[project])
    agent.lm = ScriptedLM([use_tool("run_command", command="echo 1 > ../context/project/new; sleep 60")])
    running = agent.start_turn("Go")
    eventually(lambda: agent.workspace.is_started and agent.workspace.session.run("cat ../context/project/new")["ok"])
    running.cancel()
    with pytest.raises(CancelledError):
        running.result()
    assert agent.export_state()["changes"]["last"]["files"][0]["path"] == "new"


def test_changing_the_repo_sets_its_edits_aside_until_it_is_back(make_agent, repo, caplog):
    agent = make_agent(repo_url=repo)
    turn(agent, "echo edited > version.txt", ".")
    agent.configure_workspace(repo_ref="v1")
    assert "set aside" in caplog.text and not agent.changes() and "one" in printed(agent, "cat version.txt", ".")
    agent.configure_workspace(repo_ref="")
    assert printed(agent, "cat version.txt", ".") == "edited\n"
    assert agent.discard_changes() and not agent.changes() and "two" in printed(agent, "cat version.txt", ".")


def test_what_is_past_a_limit_is_named_and_no_moved_file_is_lost(interp, project, monkeypatch, caplog):
    monkeypatch.setattr(edits, "MAX_BYTES", 200)
    interp.session.update_context([project])
    interp.session.run("cd ../context/project && mv a.txt b.txt && seq 100 >> b.txt && echo 1 > small")
    assert interp.session.changes().paths == ["small"] and "b.txt (too large)" in caplog.text


def test_a_checkouts_link_does_not_show_the_hosts_file(interp, repo, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/secret").write_text("private")
    os.symlink(tmp_path / "outside", repo / "out")
    for command in "add out", "-c user.name=t -c user.email=t@example.com commit -qm link":
        subprocess.run(["git", *command.split()], cwd=repo, check=True)
    interp.session.check_out(repo)
    interp.session.run("rm out && mkdir out && echo x > out/secret")
    assert interp.session.changes().paths == ["out", "out/secret"] and b"private" not in interp.session.diff()


def test_ask_gives_its_changes(provider, project):
    lm = ScriptedLM.cells("open(files[0] + '/new', 'w').write('1'); SUBMIT(answer='Done')")
    assert ask("Add a file", project, lm=lm, provider=provider).changes.paths == ["new"]
