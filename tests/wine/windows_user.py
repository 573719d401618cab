"""A Windows user's tasks, with Windows' CPython under Wine. The emulator and the model run on Linux.

`make test-wine` runs this file, whose name keeps it out of the other lanes.
"""

import io
import json
import os
import pty
import re
import socket
import socketserver
import subprocess
import tempfile
import threading
import zipfile
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from xmlrpc.server import SimpleXMLRPCServer

import anyio
import httpx
import pytest
from mcp import Client, StdioServerParameters
from websockets.sync.client import connect

from fleet_rlm.testing import ScriptedServer, say, use_tool

PREFIX = Path(os.environ["WINEPREFIX"])
DRIVE = PREFIX / "drive_c"
PYTHON = r"C:\python\python.exe"
FLEET_RLM = ["wine", PYTHON, "-m", "fleet_rlm"]
ANSWER = "Café 日本語 ✓"


def on_windows(path):
    return str(PureWindowsPath("C:/", path.relative_to(DRIVE)))


@pytest.fixture(autouse=True)
def folder(emulator, monkeypatch):
    """The user's working directory, on drive C, with a log in it."""
    with tempfile.TemporaryDirectory(dir=DRIVE) as scratch:
        folder = Path(scratch, "Mes données")
        (folder / "logs/old").mkdir(parents=True)
        (folder / "logs/old/app.log").write_bytes(b"started\r\nNo space left\r\n")
        (settings := Path(scratch, "settings")).touch()
        monkeypatch.setenv("FLEET_RLM_ENV_PATH", on_windows(settings))
        monkeypatch.setenv("FLEET_RLM_HOME", on_windows(Path(scratch, "home")))
        with monkeypatch.context() as inside:
            inside.chdir(folder)
            yield folder


def linux_git(arguments, cwd, variables, stdin):
    def on_linux(text):
        return re.sub(r"C:[\\/].*", lambda path: str(DRIVE.joinpath(*PureWindowsPath(path[0]).parts[1:])), text)

    environment = os.environ | {name: on_linux(value) for name, value in variables.items()}
    command = ["git", *(on_linux(argument).replace("=nul", "=/dev/null") for argument in arguments)]
    done = subprocess.run(command, cwd=on_linux(cwd), env=environment, input=stdin, capture_output=True)
    return done.returncode, done.stdout.replace(bytes(DRIVE), b"C:"), done.stderr


@pytest.fixture
def git(folder, monkeypatch):
    """Makes `folder` a repo, and puts on the PATH a git.exe that is pip's launcher for scripts, with git_relay.py."""
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.invalid"
    for command in ["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]:
        subprocess.run(["git", *identity, *command], check=True)
    launcher = next(DRIVE.glob("python/lib/*/site-packages/pip/_vendor/distlib/t64.exe"))
    with zipfile.ZipFile(script := io.BytesIO(), "w") as archive:
        archive.write(Path(__file__).with_name("git_relay.py"), "__main__.py")
    (folder.parent / "git.exe").write_bytes(launcher.read_bytes() + f"#!{PYTHON} -S\n".encode() + script.getvalue())
    with SimpleXMLRPCServer(("127.0.0.1", 0), logRequests=False, use_builtin_types=True) as server:
        server.register_function(linux_git, "git")
        monkeypatch.setenv("LINUX_GIT_URL", f"http://127.0.0.1:{server.server_address[1]}")
        monkeypatch.setenv("WINEPATH", on_windows(folder.parent), prepend=";")
        threading.Thread(target=server.serve_forever).start()
        yield
        server.shutdown()


def pour(source, sink):
    with suppress(OSError):
        while chunk := source.recv(65536):
            sink.sendall(chunk)
        sink.shutdown(socket.SHUT_WR)


@pytest.fixture
def docker_over_tcp(docker_engine, monkeypatch):
    """Wine has no way to a Unix socket, so the tests' engine is relayed to loopback."""
    path = os.environ["DOCKER_HOST"].removeprefix("unix://")

    def relay(client, *_):
        with socket.socket(socket.AF_UNIX) as engine:
            engine.connect(path)
            threading.Thread(target=pour, args=(client, engine), daemon=True).start()
            pour(engine, client)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay) as server:
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{server.server_address[1]}")
        threading.Thread(target=server.serve_forever).start()
        yield
        server.shutdown()


def run(*arguments, model=None, typed=""):
    environment = os.environ | (model.environment if model else {})
    done = subprocess.run([*FLEET_RLM, *arguments], input=typed.encode(), capture_output=True, env=environment)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
    assert b"Traceback" not in done.stderr, done.stderr.decode(errors="replace")
    return done.stdout.decode()


def test_the_smoke_check_completes(git, emulator):
    report = json.loads(run("daytona-smoke", "--repo", "."))
    assert (report["provider"], report["termination_phase"], report["file_count"]) == ("daytona", "completed", 1)
    assert (emulator.created, emulator.sandboxes) == (1, [])


def test_docker_passes_the_smoke_check_and_answers(git, docker_over_tcp):
    report = json.loads(run("daytona-smoke", "--repo", ".", "--provider", "docker"))
    assert (report["provider"], report["termination_phase"]) == ("docker", "completed")
    with ScriptedServer.cells("SUBMIT(str(search_files('space')))") as model:
        assert "No space left" in run("ask", "Why?", "logs", "--provider", "docker", model=model)


def test_a_console_shows_an_answer_that_its_code_page_lacks():
    screen, terminal = pty.openpty()
    shown, streams = b"", dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with (
        ScriptedServer.cells(f"SUBMIT({ANSWER!r})") as model,
        subprocess.Popen([*FLEET_RLM, "ask", "Why?", "logs"], env=os.environ | model.environment, **streams) as ask,
        open(screen, "rb", buffering=0) as output,
    ):
        os.close(terminal)
        with suppress(OSError):  # How a terminal ends.
            while chunk := output.read(4096):
                shown += chunk
        assert ask.wait() == 0, shown
    assert all(word.encode() in shown for word in ANSWER.split()), shown


def test_ask_cites_a_path_with_a_drive_and_is_followed_up(folder, emulator):
    log = on_windows(folder / "logs/old/app.log")
    answer = f'Full: {log}:2 "No space left"'
    with ScriptedServer.cells(f"kept = 42; SUBMIT({answer!r})", "SUBMIT(str(kept))") as model:
        (cited,) = json.loads(run("ask", "Why?", log, "--json", "--no-network", model=model))["citations"]
        assert (cited["host_path"], cited["text"], cited["quote_found"]) == (log, "No space left", True)
        assert run("ask", "And?", "--follow", "last", "--no-network", model=model).strip() == "42"
    assert emulator.sandboxes == []


def test_ask_takes_backslashes_and_writes_utf8_to_a_pipe():
    answer = rf'{ANSWER} old/app.log:1 "started", old\app.log:2 "No space left"'
    with ScriptedServer.cells(f"SUBMIT({answer!r})") as model:
        shown = run("ask", "Why?", r".\logs", model=model)
    assert ANSWER in shown
    assert shown.count("quote found") == 2, shown


def test_files_with_names_that_windows_forbids_are_left_out(folder):
    names = ["plain.txt", "PLAIN.txt", "12:30.csv", "what?.txt", "NUL", "con.txt", "dot.", "aux/a.txt", "C:x"]
    code = f"""
from pathlib import Path
for name in {names!r}:
    file = Path(ARTIFACTS_PATH, name)
    file.parent.mkdir(exist_ok=True)
    file.write_text(name)
SUBMIT("Made.")"""
    with ScriptedServer.cells(code) as model:
        run("ask", "Make them.", "logs", "--out", r"out\new", model=model)
    copies = [path for path in (folder / "out/new").rglob("*") if path.is_file()]
    assert [(path.name.lower(), path.read_text()) for path in copies] == [("plain.txt", copies[0].name)]


def test_the_chat_edits_a_file_and_applies_it(folder, git):
    edit = use_tool("edit_file", path="logs/old/app.log", old="started", new="begun")
    with ScriptedServer([edit, say(ANSWER)]) as model:
        shown = run("chat", ".", model=model, typed=f"Mend {ANSWER}\r\n/apply\r\n")
    assert f"Mend {ANSWER}" in model.requests[0]
    assert ANSWER in shown
    assert (folder / "logs/old/app.log").read_bytes() == b"begun\r\nNo space left\r\n", shown


def test_the_server_serves_the_page_and_a_turn(folder):
    command = [*FLEET_RLM, "serve-api", "--port", "0", "--root", on_windows(folder)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with (
        ScriptedServer([use_tool("run_command", command="echo $((6 * 7))!"), say(ANSWER)]) as model,
        subprocess.Popen(command, env=os.environ | model.environment, errors="backslashreplace", **pipes) as server,
    ):
        try:
            while not (link := re.search(r"http://(\S+)/#token=(\S+)", line := server.stdout.readline())):
                assert line, "The server ended."
                print(line, end="")
            address, token = link.groups()
            assert "text/html" in httpx.get(f"http://{address}/", timeout=60).headers["content-type"]
            with connect(f"ws://{address}/api/v1/ws/chat", subprotocols=["fleet-rlm", f"bearer.{token}"]) as chat:
                chat.send(json.dumps({"type": "message", "content": "Multiply."}))
                events = (json.loads(frame).get("event", {}) for frame in chat)
                last = next(event for event in events if event.get("kind") in ("final", "error"))
            assert last["text"] == ANSWER
            assert "42!" in model.requests[-1]
        finally:
            server.kill()


def test_mcp_runs_python_over_stdio(folder):
    stderr_on_a_pipe = 'exec "$0" "$@" 2> >(cat >&2)'  # Under Wine, Python cannot start with pytest's file there.
    arguments = ["-c", stderr_on_a_pipe, *FLEET_RLM, "serve-mcp", "--root", on_windows(folder)]
    call = {"code": f"print({ANSWER!r}, search_files('space'))", "paths": [on_windows(folder / "logs")]}

    async def call_the_tool():
        async with Client(StdioServerParameters(command="bash", args=arguments, env=dict(os.environ))) as client:
            return await client.call_tool("run_python", call)

    shown = anyio.run(call_the_tool).content[0].text
    assert ANSWER in shown
    assert "No space left" in shown
