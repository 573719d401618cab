"""`serve-api`, `web` and `serve-mcp` as processes."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
from support import eventually

from fleet_rlm import DaytonaSandboxRuntime

pytestmark = pytest.mark.slow

HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


@contextmanager
def started(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-m", "fleet_rlm", *map(str, arguments)], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def sandboxes_of(process):
    return [
        each
        for each in DaytonaSandboxRuntime().list_sandboxes()
        if each.labels.get("fleet-rlm-pid") == str(process.pid)
    ]


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(("command", "stop"), [("serve-api", signal.SIGTERM), ("web", signal.SIGINT)])
def test_the_link_logs_in_and_a_stop_leaves_no_sandbox(tmp_path, monkeypatch, command, stop):
    (browser := tmp_path / "browser").write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/opened\n')
    browser.chmod(0o755)
    monkeypatch.setenv("BROWSER", str(browser))
    with started(command, "--port", 0, "--root", tmp_path, "--provider", "offline") as server:
        address, token = (link := server.stdout.readline()).strip().split("#token=")
        assert address.startswith("http://127.0.0.1:")
        with httpx.Client(
            base_url=f"{address}api/v1", headers={"Authorization": f"Bearer {token}"}, timeout=60
        ) as http:
            assert http.get("runtime/status").json()["roots"] == [str(tmp_path)]
            assert http.get("runtime/volume/tree").status_code == 200
        if command == "web":
            assert eventually(lambda: (tmp_path / "opened").exists() and (tmp_path / "opened").read_text()) == link
        assert (tmp_path / "opened").exists() == (command == "web")
        assert len(sandboxes_of(server)) == 1
        server.send_signal(stop)
        assert server.communicate(timeout=60) == ("", "")
        assert (server.returncode, sandboxes_of(server)) == (128 + stop, [])


@pytest.mark.parametrize("stop", [signal.SIGTERM, None], ids=["SIGTERM", "end of input"])
def test_serve_mcp_stops_in_mid_cell_and_leaves_no_sandbox(stop):
    code = "import time; print('working', flush=True); time.sleep(600)"
    call = {"name": "run_python", "arguments": {"code": code}, "_meta": {"progressToken": 1}}
    with started("serve-mcp", "--provider", "offline") as server:
        for message in (
            {"id": 1, "method": "initialize", "params": HELLO},
            {"method": "notifications/initialized"},
            {"id": 2, "method": "tools/call", "params": call},
        ):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)
        assert any("working" in line for line in server.stdout)
        assert len(sandboxes_of(server)) == 1
        server.send_signal(stop) if stop else server.stdin.close()
        assert server.wait(60) == (-stop if stop else 0)
        assert (server.stderr.read(), sandboxes_of(server)) == ("", [])


def test_a_busy_port_is_one_line(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("serve-api", "--port", taken.getsockname()[1])
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "already in use. Choose another --port" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "setting", "named"),
    [
        (["serve-api", "--port=0"], "DATABASE_URL=nonsense", "DATABASE_URL"),
        (["serve-mcp"], "FLEET_RLM_PROVIDER=daytona", "DAYTONA_API_KEY"),
    ],
)
def test_a_bad_setting_is_one_line(cli, env_file, arguments, setting, named):
    env_file.write_text(setting)
    done = cli(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    assert named in done.stderr


@pytest.mark.parametrize(("command", "module", "extra"), [("web", "fastapi", "server"), ("serve-mcp", "mcp", "mcp")])
def test_a_missing_extra_is_one_line(command, module, extra):
    done = python(f"import sys; sys.modules[{module!r}] = None; from fleet_rlm.cli import main; main()", command)
    assert (done.returncode, done.stderr) == (
        1,
        f'Error: This needs the extra {extra}. In a clone, run: pip install ".[{extra}]"\n',
    )


def test_an_import_names_the_missing_extra():
    done = python("import sys; sys.modules['fastapi'] = None; from fleet_rlm.server import create_app")
    assert done.stderr.endswith('pip install ".[server]"\n')


def test_help_and_the_package_import_nothing_slow():
    report = "import atexit, sys; atexit.register(lambda: print({'dspy', 'fastapi', 'mcp'} & set(sys.modules)))"
    done = python(f"{report}; import fleet_rlm.server; from fleet_rlm.cli import main; main()", "serve-api", "--help")
    assert "--root" in done.stdout
    assert done.stdout.endswith("set()\n")
