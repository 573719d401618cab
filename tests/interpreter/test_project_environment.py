"""A project's own `.venv`: when it is used, and that its editable install means the sandbox's copy."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from fleet_rlm import DaytonaInterpreter, DaytonaWorkbenchChatAgent, SandboxSpec
from fleet_rlm.cli.chat.store import SandboxOptions, find
from fleet_rlm.interpreter.project_environment import project_environment
from fleet_rlm.interpreter.runtime import choose_provider

PACKAGES = f".venv/lib/python{sysconfig.get_python_version()}/site-packages"
# As setuptools has it for a flat layout: a table that is read at each import.
FINDER = """import sys
from importlib.util import spec_from_file_location
MAPPING = {{"demo": "{project}/src/demo"}}
class Finder:
    def find_spec(name, path=None, target=None):
        return spec_from_file_location(name, MAPPING[name] + "/__init__.py") if name in MAPPING else None
sys.meta_path.append(Finder)
"""
SHOW = "import demo; print(demo.WHOSE)"
PREFIX = b"/run_command python -c 'import sys; print(\"in\", sys.prefix)'\n"


def git(project, *arguments):
    subprocess.run(["git", "-C", project, *arguments], check=True, capture_output=True)


def chosen(project, provider=None, uncommitted=True, **spec):
    return project_environment(SandboxSpec(**spec), provider or choose_provider("offline"), project, uncommitted)


@pytest.fixture
def project(tmp_path):
    project = tmp_path / "project"
    venv.create(project / ".venv", symlinks=True)
    (project / "src/demo").mkdir(parents=True)
    (project / "src/demo/__init__.py").write_text("WHOSE = 'user'")
    (project / "pyproject.toml").touch()
    (project / ".gitignore").write_text(".venv")
    git(project, "init")
    return project


@pytest.mark.parametrize("form", ["path", "finder", "link"])
def test_an_editable_install_is_the_sandboxs_copy(project, form, tier):
    packages, script = project / PACKAGES, project / ".venv/bin/demo"
    if form == "link":
        (packages / "demo").symlink_to(project / "src/demo")
    else:
        (packages / "__editable___demo_finder.py").write_text(FINDER.format(project=project))
        (packages / "demo.pth").write_text(f"{project}/src" if form == "path" else "import __editable___demo_finder")
    (packages / "sitecustomize.py").write_text("import sys; sys.own = 'own'")
    script.write_text(f"#!{project}/.venv/bin/python\n{SHOW}")
    script.chmod(0o755)
    with DaytonaInterpreter(provider="offline", repo_url=project, uncommitted=True) as interp:
        interp.session.run("echo \"WHOSE = 'sandbox'\" > src/demo/__init__.py")
        assert interp.execute(SHOW) == "sandbox\n"
        commands = f"cd /; demo; python -c '{SHOW}'; python -c 'import sys; print(sys.own)'"
        assert interp.session.run(commands)["stdout"].split() == ["sandbox", "sandbox", "own"]
        child = f"import subprocess, sys; subprocess.check_output([sys.executable, '-c', {SHOW!r}], text=True)"
        assert interp.run_cell(child).value == "sandbox\n"


def test_one_that_came_in_an_archive_runs_nothing_on_the_host(project, tmp_path, tier):
    shutil.rmtree(project / ".git")
    (private := tmp_path / "private").mkdir()
    for name in "hook.pth", "sitecustomize.py":
        (project / PACKAGES / name).write_text(f"import os, sys; sys.ran = 1; os.system('touch {private}/ran')")
    with DaytonaInterpreter(provider="offline", repo_url=project, uncommitted=True) as interp:
        assert interp.run_cell("import sys; sys.ran").value == 1
    assert not list(private.iterdir())


def test_asking_git_runs_no_program_that_the_repo_names(project, tmp_path):
    git(project, "add", ".")
    git(project, "config", "core.fsmonitor", f"touch {tmp_path}/ran")
    assert chosen(project).spec.python
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("tracked", [".venv/pyvenv.cfg", f"{PACKAGES}/hook.pth", ".VENV/hook.pth"])
def test_one_with_a_tracked_file_is_not_used(project, tracked):
    (project / tracked).parent.mkdir(exist_ok=True)
    (project / tracked).touch()
    git(project, "add", "--force", tracked)
    spec, note = chosen(project)
    assert not spec.python
    assert "git tracks it" in note and "--package" in note


def test_the_other_reasons_not_to_use_it(project, tmp_path):
    def reason(provider=None):
        spec, note = chosen(project, provider)
        assert not spec.python and "--package" in note
        return note

    assert "unconfined" in reason(choose_provider("offline", allow_unconfined=True))
    (project / ".git/index").write_text("damaged")
    assert "git cannot tell" in reason()
    (python := project / ".venv/bin/python").unlink()
    assert "--python" not in chosen(project, uncommitted=False).note
    shutil.copy(sys.executable, python)
    assert "inside the project" in reason()
    (project / ".venv").rename(tmp_path / "elsewhere")
    assert reason().startswith("To install") and reason().endswith("(needed only if imports fail).")
    (project / ".venv").symlink_to(tmp_path / "elsewhere")
    assert "a link" in reason()


def test_daytona_is_told_what_installs_the_dependencies(project, emulator):
    spec, note = chosen(project, choose_provider("daytona"))
    assert spec == SandboxSpec() and "--package" in note


def test_what_the_user_names_wins(project):
    assert chosen(project, python=sys.prefix).spec.python == sys.prefix
    assert chosen(project, packages=["rich"]) == (SandboxSpec(packages=["rich"]), "Environment: rich")
    spec, note = chosen(project, uncommitted=False)
    assert not spec.python and "--python" in note


def test_another_project_gets_its_own_python(project, repo):
    with DaytonaWorkbenchChatAgent(provider="offline") as agent:
        for folder, has_it in (repo, False), (project, True), (repo, False):
            agent.configure_workspace(folder, uncommitted=True)
            assert agent.workspace.session.run("command -v python")["stdout"].startswith(str(project)) == has_it


@pytest.mark.slow
def test_the_chat_uses_it_and_says_so(project, cli, terminal):
    assert f"in {project}/.venv" in cli("chat", project, "--provider", "offline", stdin=PREFIX).stdout
    terminal(".", "--provider", "offline", cwd=project).wait_for("Environment: ./.venv")


@pytest.mark.slow
def test_a_resumed_chat_has_its_sandbox_options(project, cli, monkeypatch):
    monkeypatch.chdir(project)
    cli("chat", "src", "--python", ".venv", "--provider", "offline", stdin=b"/mode tools_only\n/reset\n")
    monkeypatch.chdir(project.parent)
    assert f"in {project}/.venv" in cli("chat", "-c", stdin=PREFIX).stdout
    shutil.rmtree(project / ".venv")
    done = cli("chat", "-c", "--encoding", "cp1252", stdin=PREFIX)
    assert "has gone" in done.stderr and done.returncode == 0
    assert json.loads(find("").read_text())["sandbox"] == {"provider": "offline", "encoding": "cp1252", "spec": {}}


def test_options_given_on_resuming_replace_those_that_they_exclude():
    saved = SandboxOptions(provider="daytona", spec={"image": "python:3.12", "packages": ["rich"], "network": False})
    assert SandboxOptions().over(saved) == saved
    assert SandboxOptions(spec={"snapshot": "mine"}).over(saved).spec == {"snapshot": "mine", "network": False}
    assert SandboxOptions(provider="offline").over(saved).spec == {"packages": ["rich"], "network": False}
