"""A private repo behind git's own HTTP server."""

import base64
import logging
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler
from urllib.parse import quote

import pytest
from chat_server import serving
from support import eventually, http_server

from fleet_rlm.server import ServerRuntimeConfig
from fleet_rlm.testing import ScriptedLM, say, use_tool

pytestmark = pytest.mark.slow

PASSWORD = "opensesame@1"
LOGIN = base64.b64encode(f"ann:{PASSWORD}".encode()).decode()
READ = use_tool("run_command", command="cat version.txt")


@pytest.fixture
def remote(repo, tmp_path, monkeypatch):
    """`url` has no login, and `private` has it. While `answering` is clear, requests wait."""
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)  # A credential helper would remember the password.
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_ASKPASS", "")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.set()
            server.answering.wait()
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.headers["Authorization"] != f"Basic {LOGIN}":
                self.wfile.write(b'HTTP/1.0 401 Unauthorized\r\nWWW-Authenticate: Basic realm="git"\r\n\r\n')
                return
            path, _, query = self.path.removeprefix("/shop.git").partition("?")
            cgi = {
                "GIT_PROJECT_ROOT": str(repo / ".git"),
                "GIT_HTTP_EXPORT_ALL": "1",
                "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
                "REQUEST_METHOD": self.command,
                "PATH_INFO": path,
                "QUERY_STRING": query,
                "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            }
            answer = subprocess.check_output(["git", "http-backend"], input=body, env=os.environ | cgi)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + answer)

        do_POST = do_GET

    with http_server(Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/shop.git"
        server.private = server.url.replace("//", f"//ann:{quote(PASSWORD)}@")
        server.asked, server.answering = threading.Event(), threading.Event()
        server.answering.set()
        yield server
        server.answering.set()


def local(*replies, **options):
    """A shared server would refuse loopback."""
    return serving(ServerRuntimeConfig(lm=ScriptedLM(replies), **options))


def version(events):
    assert events[-1]["kind"] == "final", events[-1]["text"]
    (result,) = [event["payload"]["result"] for event in events if event["kind"] == "tool_result"]
    return result["stdout"]


def contents(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_the_password_goes_only_to_the_repo(remote, emulator, caplog):
    caplog.set_level(logging.DEBUG, "fleet_rlm")
    look = use_tool("run_command", command="env; git config --list; git remote -v; git log --oneline")
    with local(look, say("It is two: version.txt:1")) as server:
        chat = server.chat()
        wrong = chat.turn(repo_url=remote.private.replace("%401", "%402"))
        events = chat.turn(repo_url=remote.private)
        assert "Authentication failed" in wrong[-1]["text"]
        assert events[-1]["payload"]["citations"][0]["verified"]
        assert chat.read()["repo_url"] == remote.url
        (sandbox,) = emulator.sandboxes
        places = {
            "second": f"{wrong}{events}{chat.read()}".encode(),
            "version.txt": contents(server.config.home),
            "echo ran": contents(sandbox.disk.folder) + str(sandbox.body).encode(),
            "shop.git": f"{server.lm.requests}{caplog.text}".encode(),
        }
    for witness, content in places.items():
        assert witness.encode() in content
        assert b"opensesame" not in content and LOGIN.encode() not in content, witness


def test_the_password_serves_another_branch_and_the_next_sandbox(remote):
    """The page knows the address only as the server gives it back."""
    with local(*[READ, say("Read")] * 3, idle_seconds=0.2) as server:
        chat = server.chat()
        assert version(chat.turn(repo_url=remote.private)) == "two"
        assert version(chat.turn(repo_url=chat.read()["repo_url"], repo_ref="old")) == "one"
        eventually(lambda: not server.app.state.services.conversations._live)
        assert chat.request("POST", "/repo/refresh").status_code == 200
        assert version(chat.turn()) == "one"


def test_after_a_restart_the_password_is_asked_for_and_the_edits_are_kept(remote):
    with local(use_tool("edit_file", path="version.txt", old="two", new="three"), say("Edited")) as server:
        chat = server.chat()
        chat.turn(repo_url=remote.private)
    with local(READ, say("Read")) as server:
        chat = server.chat(chat.session_id)
        assert "Give its address with your password" in chat.turn()[-1]["text"]
        assert version(chat.turn(repo_url=remote.private)) == "three"


def test_stop_ends_a_fetch_that_hangs(remote):
    remote.answering.clear()
    with local(say("Hello")) as server:
        chat = server.chat()
        chat.start(repo_url=remote.private)
        assert remote.asked.wait(30)
        chat.ask("cancel")
        assert chat.events()[-1]["kind"] == "cancelled"
        assert chat.turn()[-1]["text"] == "Hello"


def test_an_ssh_address_is_saved_with_its_user(make_agent):
    agent = make_agent()
    for given, saved in [("git@", "git@"), ("git:secret@", ""), ("git@secret@", "")]:
        agent.import_state(agent.export_state() | {"repo_url": f"ssh://{given}localhost/shop.git"})
        assert agent.export_state()["repo_url"] == f"ssh://{saved}localhost/shop.git"
