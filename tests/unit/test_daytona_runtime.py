"""Sessions: files, commands, and handing a sandbox to another process."""

import json
import os
import subprocess
import sys

import pytest

from fleet_rlm import (
    ConfigurationError,
    DaytonaInterpreter,
    DaytonaSandboxRuntime,
    Limits,
    SandboxError,
    SandboxLost,
    SandboxSpec,
    WorkspaceError,
)
from fleet_rlm.sandbox.files import FileEntry


@pytest.fixture
def session(provider):
    with DaytonaSandboxRuntime().create_session() as made:
        yield made


@pytest.fixture(params=["daytona", "daytona-v0"])
def cloud(request, emulator, monkeypatch):
    for name, value in emulator.environment[request.param].items():
        monkeypatch.setenv(name, value)
    return emulator


@pytest.mark.contract
def test_files_and_commands(session):
    session.write_file("a b/é.txt", "\ufeffone\n")
    session.write_file("big.bin", data := os.urandom(3_000_000))
    assert (session.read_file("a b/é.txt"), session.read_bytes(f"{session.workspace_path}/big.bin")) == ("one\n", data)
    assert session.list_files() == [FileEntry("a b", "folder", 0), FileEntry("big.bin", "file", 3_000_000)]
    assert session.run("ls; echo no >&2; exit 3", cwd="a b") == {
        "exit_code": 3,
        "stdout": "é.txt\n",
        "stderr": "no\n",
        "ok": False,
    }
    assert session.phase_timings_ms.keys() >= {"sandbox_create", "driver_start"}
    assert session.sandbox_id in [info.id for info in DaytonaSandboxRuntime().list_sandboxes()]


@pytest.mark.contract
def test_failures_are_those_of_local_files(session):
    session.write_file("utf16.txt", "é".encode("utf-16"))
    with pytest.raises(FileNotFoundError, match="absent"):
        session.read_file("absent")
    with pytest.raises(IsADirectoryError):
        session.read_file(".")
    with pytest.raises(ValueError, match="encoding"):
        session.read_file("utf16.txt")
    with pytest.raises(TimeoutError, match="so far"):
        session.run("echo so far; sleep 60", timeout=0.3)
    session.delete()
    with pytest.raises(SandboxLost, match="deleted"):
        session.run("true")


@pytest.mark.contract
def test_upload_and_download_a_file_and_a_folder(session, repo, tmp_path, caplog):
    session.upload(repo, "copy")
    session.upload(repo / "link", "single.txt")
    assert session.run("copy/run.sh; ln copy/run.sh copy/second; cat single.txt")["stdout"] == "ran\ntwo"
    session.download("copy", tmp_path / "back")
    session.download("single.txt", tmp_path / "new" / "single.txt")
    assert sorted(os.listdir(tmp_path / "back")) == ["run.sh", "second", "version.txt"]
    assert os.access(tmp_path / "back" / "run.sh", os.X_OK) and (tmp_path / "new" / "single.txt").read_text() == "two"
    assert "'./link' was not downloaded" in caplog.text and "'./.git' was not downloaded" in caplog.text


def test_a_download_past_its_limit_is_refused(provider, tmp_path):
    with DaytonaSandboxRuntime().create_session(limits=Limits(download_bytes=50_000)) as session:
        session.write_file("big", bytes(100_000))
        with pytest.raises(SandboxError):
            session.download("big", tmp_path / "big")
    assert not (tmp_path / "big").exists()


@pytest.mark.contract
def test_interpreters_on_one_session_share_files_but_not_variables(session):
    with DaytonaInterpreter(session=session) as first, DaytonaInterpreter(session=session) as second:
        first.execute("x = open('shared', 'w').write('1')")
        assert second.execute("open('shared').read(), 'x' in globals()") == "('1', False)"
    assert session.read_file("shared") == "1"


@pytest.mark.contract
def test_another_checkout_replaces_the_workspace_unless_it_fails(session, repo):
    session.check_out(repo)
    with pytest.raises(WorkspaceError):
        session.check_out(repo, "nope")
    assert session.read_file("version.txt") == "two"
    session.check_out(repo, "v1")
    assert [entry.path for entry in session.list_files()] == [".git", "version.txt"]


def test_another_process_attaches_and_has_the_variables(cloud, repo):
    interp = DaytonaInterpreter(repo_url=repo)
    interp.execute("x = 41")
    handle = interp.detach(keep_seconds=7200)
    assert cloud.api_key not in handle and json.loads(handle)["version"] == 1
    cloud.advance_clock(3600)
    # It dies in the middle of a cell, and the same handle works once more.
    program = f"""
import os, fleet_rlm
interp = fleet_rlm.DaytonaInterpreter.attach({handle!r}, tools={{"die": lambda: os._exit(0)}})
interp.execute("x += 1; die()")
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    with DaytonaInterpreter.attach(handle) as again:
        assert again.execute("x, open(REPO_PATH + '/version.txt').read()") == "(42, 'two')"
    assert (cloud.created, cloud.sandboxes) == (1, [])


def test_attach_refuses_what_it_cannot_apply_and_loses_nothing(cloud, repo, caplog):
    limits = Limits(tool_calls=3)
    interp = DaytonaInterpreter(limits=limits)
    interp.execute("x = 1")
    handle = interp.detach()
    for name, value in {"limits": Limits(), "repo_url": repo, "context_paths": [repo], "volume_name": "v"}.items():
        with pytest.raises(ConfigurationError, match=f"cannot apply {name}"):
            DaytonaInterpreter.attach(handle, **{name: value})
    with DaytonaInterpreter.attach(handle, limits=limits, sandbox_spec=SandboxSpec()) as again:
        assert again.execute("x") == "1"
    assert "does not apply sandbox_spec" in caplog.text


def test_an_expired_session_says_so(cloud):
    runtime = DaytonaSandboxRuntime()
    handle = runtime.create_session().detach(60)
    cloud.advance_clock(600)
    with pytest.raises(SandboxLost, match="expired"):
        runtime.resume_session(handle)
    with pytest.raises(ConfigurationError, match="not a handle"):
        runtime.resume_session("{}")


def test_offline_cannot_detach_and_loses_nothing_by_trying():
    with DaytonaInterpreter() as interp:
        interp.execute("x = 1")
        with pytest.raises(ConfigurationError, match="offline"):
            interp.detach()
        assert interp.execute("x") == "1"
