"""The options that describe the sandbox, on each command that takes them."""

import asyncio
import os
import sys
import venv
import zipfile

import pytest
from mcp import Client, StdioServerParameters

from fleet_rlm import SandboxSpec, ask
from fleet_rlm.testing import ScriptedServer

pytestmark = pytest.mark.slow
PREFIX = "import sys; print(sys.prefix)"


@pytest.fixture
def env(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEET_RLM_PROVIDER", "offline")
    venv.create(tmp_path / "env", symlinks=True)
    return tmp_path / "env"


def test_exec_and_chat_run_in_the_environment(cli, env):
    assert cli("exec", "--python", env, PREFIX).stdout == f"{env}\n"
    assert str(env) in cli("chat", "--python", env, stdin=f"/run_python {PREFIX}\n".encode()).stdout.replace("\n", "")


def test_ask_does_too(cli, env, monkeypatch):
    with ScriptedServer.cells("import sys; SUBMIT(answer=sys.prefix)") as model:
        for name, value in model.environment.items():
            monkeypatch.setenv(name, value)
        assert cli("ask", "Where?", "--python", env, stdin=b"text").stdout.strip() == str(env)


def test_on_a_server_only_the_operator_chooses(env):
    async def call(*requests):
        arguments = ["-m", "fleet_rlm", "serve-mcp", "--python", str(env)]
        async with Client(StdioServerParameters(command=sys.executable, args=arguments, env={**os.environ})) as client:
            return [await client.call_tool("run_python", {"code": PREFIX, **more}) for more in requests]

    plain, *chosen = asyncio.run(call({}, {"python": sys.prefix}, {"packages": ["absent"]}))
    assert plain.content[0].text.strip() == str(env) and all(result.is_error for result in chosen)


def test_a_missing_module_names_the_option_once(cli, env):
    done = cli("exec", "import absent")
    assert done.returncode == 1 and done.stderr.count("--package NAME") == 1
    assert done.stderr.startswith("Warning: ")


def write_wheel(folder, name, metadata=""):
    info, path = f"{name}-1.dist-info", folder / f"{name}-1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}.py", f"NAME = {name!r}")
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{metadata}")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return path


def test_a_local_wheel_is_installed_and_its_new_dependency_is_said_once(cli, env, tmp_path, monkeypatch):
    for name in "UV_OFFLINE", "UV_NO_CACHE", "PIP_NO_INDEX":
        monkeypatch.setenv(name, "1")
    for name in "UV_FIND_LINKS", "PIP_FIND_LINKS":
        monkeypatch.setenv(name, str(tmp_path))
    done = cli("exec", "--package", write_wheel(tmp_path, "mine"), "import mine; print(mine.NAME)")
    assert (done.stdout, done.stderr) == ("mine\n", "")

    write_wheel(tmp_path, "tiny")
    mine = write_wheel(tmp_path, "mine", "Requires-Dist: tiny\n")
    with ScriptedServer.cells("import mine, tiny; SUBMIT(answer=tiny.NAME)") as model:
        for name, value in model.environment.items():
            monkeypatch.setenv(name, value)
        done = cli("ask", "Which?", "--package", mine, stdin=b"text")
    assert done.stdout == "tiny\n"
    assert done.stderr == f"Warning: Since its last build, {mine.name} now needs tiny.\n"


def test_the_provider_gets_the_snapshot_and_the_image(cli, env):
    assert "No offline snapshot named 'absent'" in cli("exec", "1", "--snapshot", "absent").stderr
    assert "cannot honour SandboxSpec.image" in cli("exec", "1", "--image", "python:3.12").stderr


@pytest.mark.parametrize("command", [["ask", "Why?"], ["exec", "1"], ["chat"], ["web", "--port=0"], ["serve-mcp"]])
def test_a_bad_choice_is_refused_before_anything_starts(cli, env, command):
    for options, reason in [
        (["--python", env, "--package", "numpy"], "python is used as it is"),
        (["--python", env / "absent"], "no such file"),
        (["--snapshot", ""], "--snapshot is empty"),
    ]:
        done = cli(*command, *options)
        assert done.returncode == 2 and reason in done.stderr


def test_a_closed_network_keeps_the_variables_of_follow_ups_on_daytona(cli, emulator, monkeypatch):
    with ScriptedServer.cells("n = 6; SUBMIT('a')", "SUBMIT(str(n * 7))", "SUBMIT(str(n))") as model:
        for name, value in model.environment.items():
            monkeypatch.setenv(name, value)
        assert cli("ask", "First?", "--no-network", stdin=b"text").stdout == "a\n"
        done = cli("ask", "--follow", "last", "And?")
        assert (done.stdout, done.stderr) == ("42\n", "")
        assert ask("Then?", follow="last", sandbox_spec=SandboxSpec(cpu=1)).answer == "6"
    assert emulator.created == 3
