"""`uncommitted=True`: git in the sandbox says what it says at home, and nothing private travels."""

import subprocess

import pytest

from fleet_rlm import (
    ConfigurationError,
    DaytonaInterpreter,
    DaytonaSandboxRuntime,
    DaytonaWorkbenchChatAgent,
    WorkspaceError,
    ask,
)
from fleet_rlm.interpreter.smoke import run_smoke
from fleet_rlm.runtime.workspace import Workspace
from fleet_rlm.testing import ScriptedLM
from fleet_rlm.workspace.applying import apply
from fleet_rlm.workspace.changes import Change, Changes, Tree, Version
from fleet_rlm.workspace.trees import copy_history, left_behind, select_tree

STORY = "git status -sb && git diff && git diff --cached && git log --all --format='%H %D' -5"
COMMIT = "git add -A && git commit -qm step"


def sh(folder, command):
    return subprocess.run(command, shell=True, cwd=folder, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def home(tmp_path, monkeypatch):
    for role in "AUTHOR", "COMMITTER":
        monkeypatch.setenv(f"GIT_{role}_NAME", "Tester")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "tester@example.com")
    sh(tmp_path, "git init -qb work shop && cd shop && mkdir shop && echo one > shop/a.py && echo two > b.py")
    return tmp_path / "shop"


STATES = {
    "no commit": "git add b.py",
    "dirty": f"{COMMIT} && git tag v1 && echo staged >> b.py && git add b.py && echo more >> b.py && rm -r shop"
    " && echo new > 'né w.py' && echo soon > soon.py && git add -N soon.py && git update-index --split-index",
    "detached": f"{COMMIT} && git checkout -q --detach && git mv b.py c.py",
    "ahead": f"{COMMIT} && git remote add origin ../x && git update-ref refs/remotes/origin/work HEAD"
    f" && git branch -u origin/work && echo 3 > b.py && {COMMIT}",
    "merging": f"{COMMIT} && git checkout -qb other && echo x > b.py && {COMMIT} && git checkout -q work"
    f" && echo y > b.py && {COMMIT} && ! git merge other",
    "worktree": f"{COMMIT} && cd .. && mv shop main && cd main && git worktree add -q ../shop && echo x > ../shop/b.py",
    "submodule": f"git init -q ../lib && (cd ../lib && echo 1 > l.py && {COMMIT})"
    f" && git -c protocol.file.allow=always submodule -q add ../lib && {COMMIT} && echo 2 > lib/l.py",
    "autocrlf": f"git config core.autocrlf true && {COMMIT} && rm b.py && git checkout -q b.py",
    "filter": "git config filter.up.clean 'tr a-z A-Z' && echo '*.py filter=up' > .gitattributes && " + COMMIT,
    "tracked but kept back": f"echo A= > .env.example && ln -s /etc/hosts link && {COMMIT} && echo b.py > .gitignore",
}


@pytest.mark.slow
@pytest.mark.parametrize("state", STATES)
def test_git_says_what_it_says_at_home(home, state):
    sh(home, STATES[state])
    with DaytonaSandboxRuntime(provider="offline").create_session(repo_url=home, uncommitted=True) as session:
        there = session.run(STORY)
    assert there["ok"], there
    assert there["stdout"].strip() == sh(home, STORY).strip()


def test_nothing_private_travels_and_saves_follow(home, provider):
    sh(home, f"echo build > .gitignore && {COMMIT} && echo SECRET | tee build .env shop/.env.local .git/hooks/pre-push")
    sh(home, "git add .env && git remote add origin https://me:SECRET@example.com/x && git config my.token SECRET")
    index = (home / ".git/index").read_bytes()
    with DaytonaInterpreter(provider=provider, repo_url=home, uncommitted=True, context_paths=[home]) as interpreter:
        session = interpreter.session
        assert interpreter.run_cell("import os; os.path.samefile(CONTEXT_PATHS[0], REPO_PATH)").value is True
        assert (
            session.run("grep -r SECRET .; git cat-file --batch-all-objects --batch | grep -a SECRET")["stdout"] == ""
        )
        sh(home, "echo saved > shop/a.py && rm b.py")
        session.update_context([home])
        assert session.run("git status -s")["stdout"].split() == ["D", "b.py", "M", "shop/a.py"]
    assert (home / ".git/index").read_bytes() == index


def test_citations_and_guidance_come_from_the_tree(home):
    sh(home, f"{COMMIT} && echo fresh > shop/a.py && echo 'Run make check.' > AGENTS.md")
    with Workspace(provider="offline") as workspace:
        workspace.configure(home, None, [], uncommitted=True)
        assert "Run make check." in workspace.describe()
        place = workspace.session.workspace_path
        assert workspace.paths() == [place]
        answer, cited = workspace.cite(f"See shop/a.py:1 and {place}/b.py:1", mark_changes=True)
    assert answer == "See shop/a.py:1 and b.py:1"
    assert [(each.text, each.verified, each.host_path) for each in cited] == [
        ("fresh", True, str(home / "shop/a.py")),
        ("two", True, str(home / "b.py")),
    ]


def test_changing_between_context_tree_and_checkout(home, caplog):
    sh(home, f"{COMMIT} && echo fresh > b.py && echo new > c.py")
    with Workspace(provider="offline") as workspace:
        for url, uncommitted, seen in (
            (None, False, ""),
            (home, True, "fresh"),
            (home, False, "two"),
            (home, True, "fresh"),
        ):
            workspace.configure(url, None, [home], uncommitted)
            assert workspace.session.run("cat b.py ../context/shop/c.py")["stdout"].split() == [*seen.split(), "new"]
    assert "leaves out your changes to 2 files" in caplog.text


def test_a_subfolder_comes_without_the_rest(home):
    with DaytonaSandboxRuntime(provider="offline").create_session() as session:
        session.check_out(home / "shop", uncommitted=True)
        assert [entry.path for entry in session.tree().entries] == ["a.py"]


@pytest.mark.parametrize("given", [{}, {"repo_url": "https://example.com/x"}, {"repo_url": ".", "repo_ref": "main"}])
def test_uncommitted_needs_a_working_tree(given):
    with pytest.raises(ConfigurationError, match="uncommitted"):
        DaytonaInterpreter(uncommitted=True, **given)


def test_the_trees_files_have_their_encoding_and_text_copies(home):
    (home / "menu.txt").write_bytes("café\n".encode("cp1252"))
    (home / "page.html").write_text("<p>Hello</p>")
    with DaytonaWorkbenchChatAgent(
        provider="offline", repo_url=home, uncommitted=True, context_paths=[home], encoding="cp1252"
    ) as agent:
        found = agent.execute_command("search_files", {"pattern": "café|^one"})["matches"]
        assert [match["path"] for match in found] == ["menu.txt", "shop/a.py"]
        assert "one" in str(agent.execute_command("read_file", {"path": "shop/a.py"}))
        assert agent.workspace.session.run("git status -s")["stdout"].split() == sh(home, "git status -s").split()


def test_a_resumed_conversation_has_the_tree_unless_it_has_gone(home):
    state = DaytonaWorkbenchChatAgent(repo_url=home, uncommitted=True).export_state()
    agent = DaytonaWorkbenchChatAgent()
    agent.import_state(state)
    agent.configure_workspace()
    assert agent.workspace.tree == home
    home.rename(home.with_name("moved"))
    agent.configure_workspace()
    assert agent.workspace.repo_url is None


def test_a_folder_whose_git_is_broken_goes_as_a_plain_one(home):
    sh(home, "rm -rf .git && echo 'gitdir: /gone' > .git")
    with DaytonaSandboxRuntime(provider="offline").create_session(repo_url=home, uncommitted=True) as session:
        assert session.run("ls -A")["stdout"].split() == ["b.py", "shop"]


@pytest.mark.slow
def test_bare_fleet_offers_the_repo(home, serve, terminal):
    serve()
    declined = terminal(cwd=home / "shop")
    declined.type("\r")
    declined.wait_for("Nothing is loaded")
    taken = terminal(cwd=home / "shop")
    taken.type("y\r")
    taken.wait_for("Working on a copy of")
    taken.type("/run_command git status -sb\r")
    taken.wait_for("No commits yet on work")


def test_no_program_that_a_folders_git_names_is_run(home, tmp_path):
    sh(home, f"git init -q lib && (cd lib && echo 1 > l.py && {COMMIT}) && {COMMIT}")
    for repo in home, home / "lib":
        sh(repo, "echo '*.py filter=a=b' > .git/info/attributes && touch -d 2001-01-01 *.py")
        for key in "filter.a=b.clean", "filter.a=b.process", "core.fsmonitor":
            sh(repo, f"git config {key} 'touch {tmp_path}/ran; false'")
    sh(home, "git config filter.a=b.required true && echo new > c.py")
    assert "1 file." in left_behind(home)
    assert copy_history(home, tmp_path / "copy", 60)
    assert (home / "lib/l.py", "shop/lib/l.py") in select_tree(home, "shop")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "is_told"), [("shop/.env", True), (".env.example", False)])
def test_a_secret_in_the_history_is_told_of(home, tmp_path, caplog, name, is_told):
    sh(home, f"echo A=1 > {name} && {COMMIT} && rm {name} && {COMMIT}")
    copy_history(home, tmp_path / "copy", 60)
    assert ("A .env file was committed" in caplog.text) == is_told


@pytest.mark.parametrize("uncommitted", [False, True])
def test_ask_has_the_guidance_and_gives_the_changes(home, uncommitted):
    sh(home, f"echo 'Run make check.' > AGENTS.md && {COMMIT} && echo fresh > b.py")
    lm = ScriptedLM.cells("from pathlib import Path\nPath('c.py').write_text('x')\nSUBMIT(Path('b.py').read_text())")
    result = ask("What?", repo_url=home, uncommitted=uncommitted, provider="offline", lm=lm)
    assert (result.answer.strip(), result.changes.paths) == ("fresh" if uncommitted else "two", ["c.py"])
    assert "Run make check." in lm.requests[0]


def test_an_apply_that_was_killed_is_told_of(home):
    sh(home, "mkdir .fleet-rlm-apply-x && mv b.py .fleet-rlm-apply-x/0.old")
    change = Change(Tree("shop", home), "b.py", Version("file", b"two\n"), Version("file", b"new\n"))
    with pytest.raises(WorkspaceError, match=r"cut off.*fleet-rlm-apply-x"):
        apply(Changes([change]))
    assert (home / ".fleet-rlm-apply-x/0.old").read_text() == "two\n"


@pytest.mark.slow
def test_an_attached_interpreter_still_has_the_tree(home, emulator):
    first = DaytonaInterpreter(provider="daytona", repo_url=home, uncommitted=True)
    first.start()
    with DaytonaInterpreter.attach(first.detach()) as interpreter:
        assert interpreter.run_cell("open(REPO_PATH + '/b.py').read()").value == "two\n"
        with pytest.raises(ConfigurationError, match="has no diff"):
            interpreter.session.diff()


def test_the_smoke_check_takes_a_tree_with_no_commit(home):
    assert not run_smoke(str(home), provider="offline", uncommitted=True).error_message
