"""`--package`, `--python`, `--snapshot` and `--image`, on each command that takes them."""

import asyncio
import os
import sys
import venv

import pytest
from mcp import Client, StdioServerParameters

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
