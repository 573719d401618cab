"""Where a document may come from. Every server here is on loopback, and only 127.0.0.1 passes for public."""

import gzip
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

import pytest
from support import http_server

from fleet_rlm import ConfigurationError
from fleet_rlm.runtime.agent.chat_agent import RLMReActChatAgent
from fleet_rlm.runtime.agent.tools.base import traits_of
from fleet_rlm.workspace import web


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / ".git").mkdir()
    for path in "root/a.txt", "root/.env.local", "root/.git/config", "secret", "root-sibling":
        (tmp_path / path).write_text(path)
    (root / "out").symlink_to(tmp_path / "secret")
    (root / "innocent").symlink_to(".env.local")
    return root


@pytest.fixture
def agent(root):
    with RLMReActChatAgent(provider="offline", roots=[root]) as agent:
        yield agent


def load(agent, source, alias=""):
    return agent.execute_command("load_document", {"source": str(source), "alias": alias})


@pytest.mark.parametrize(
    "source", ["../secret", "../missing", "../root-sibling", "out", ".env.local", "innocent", ".git", ".git/config"]
)
def test_private_and_outside_files_are_refused(agent, root, source):
    with pytest.raises(PermissionError):
        load(agent, root / source, "alias")
    assert not agent.workspace.documents and not agent.workspace.is_started


def test_a_folder_leaves_its_private_files_behind(agent, root):
    load(agent, root)
    assert agent.execute_command("list_files", {"path": "root", "glob": "*"})["paths"] == ["root/a.txt"]


def test_imported_state_gives_no_access_outside_the_roots(agent, root):
    agent.workspace.documents = {"secret": str(root.parent / "secret"), "../up": str(root / "a.txt")}
    assert agent.execute_command("list_documents") == []
    assert agent.workspace.session.context_paths == []


def test_context_paths_are_roots_too(root):
    with RLMReActChatAgent(provider="offline") as agent:
        with pytest.raises(PermissionError):
            load(agent, root / "a.txt")
        agent.workspace.configure(None, None, [root])
        assert load(agent, root / "a.txt")["alias"] == "a.txt"


def test_bad_arguments(agent, root):
    for alias in "..", "a/b", "a\nb", "x" * 300:
        with pytest.raises(ValueError, match="alias"):
            load(agent, "a.txt", alias)
    with pytest.raises(FileNotFoundError):
        load(agent, "b.txt")
    with pytest.raises(ConfigurationError, match="roots"):
        RLMReActChatAgent(roots=str(root))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.headers["Host"], self.path))
        status, headers, pieces = self.server.pages.get(self.path, (404, {}, []))
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.writelines(pieces)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http_server(Handler) as server:
        server.requests, server.pages = [], {"/a.txt": (200, {}, [b"hello"])}
        yield server


@pytest.fixture
def site(server, monkeypatch):
    """The server's URL, by a name that only our resolver knows."""
    server.lookups = []

    async def resolve(host):
        server.lookups.append(host)
        return {"public.test": ["127.0.0.1"], "inner.test": ["::1"], "both.test": ["127.0.0.1", "::1"]}[host]

    monkeypatch.setattr(web, "resolve", resolve)
    monkeypatch.setattr(web, "is_public", lambda address: address == "127.0.0.1")
    return f"http://public.test:{server.server_port}"


def test_only_public_addresses_count_as_such():
    private = "127.0.0.1 0.0.0.0 10.0.0.1 192.168.0.1 169.254.0.1 100.64.0.1 224.0.0.1 ::1 :: fe80::1 fc00::1 ff0e::1"
    disguised = "::ffff:127.0.0.1 ::127.0.0.1 64:ff9b::7f00:1 2002:7f00:1::"
    assert not list(filter(web.is_public, f"{private} {disguised}".split()))
    assert web.is_public("93.184.216.34") and web.is_public("2606:2800::1")


def test_this_machine_is_refused(agent, server):
    for host in "127.0.0.1", "localhost":
        with pytest.raises(PermissionError, match="not a public address"):
            load(agent, f"http://{host}:{server.server_port}/a.txt")
    assert not server.requests


def test_it_connects_to_the_address_that_it_checked(server, site, monkeypatch, closed_url):
    monkeypatch.setenv("HTTP_PROXY", closed_url)
    server.pages["/old"] = 302, {"Location": "a.txt"}, []
    assert web.fetch(f"{site}/old").content == b"hello"
    assert server.requests == [(site.removeprefix("http://"), path) for path in ("/old", "/a.txt")]
    assert server.lookups == ["public.test"] * 2


@pytest.mark.parametrize(
    "start", ["http://inner.test", "http://both.test", "ftp://public.test", "http://a:b@public.test"]
)
def test_each_redirect_is_checked(server, site, start):
    server.pages["/go"] = 307, {"Location": f"{start}:{server.server_port}/a.txt"}, []
    with pytest.raises(PermissionError):
        web.fetch(f"{site}/go")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("page", "message"),
    [
        ((200, {}, [bytes(1001)]), "larger than 1,000"),
        ((200, {"Content-Encoding": "gzip"}, [gzip.compress(bytes(500_000))]), "larger than 1,000"),
        ((200, {"Content-Encoding": "gzip"}, [gzip.compress(b"whole")[:-5]]), "ended before"),
        ((200, {"Content-Encoding": "br"}, [b"?"]), "encoding"),
        ((200, {"Content-Length": "9"}, [b"half"]), "complete"),
        ((302, {"Location": "/page?key=hunter2"}, []), "redirects more than"),
        ((403, {}, []), "answered 403"),
    ],
)
def test_a_bad_reply_is_an_error(server, site, monkeypatch, page, message):
    monkeypatch.setattr(web, "MAX_BYTES", 1000)
    server.pages["/page?key=hunter2"] = page
    with pytest.raises(OSError, match=message) as caught:
        web.fetch(f"{site}/page?key=hunter2")
    assert "hunter2" not in str(caught.value)


def test_the_time_limit_is_for_the_whole_fetch(server, site, monkeypatch):
    monkeypatch.setattr(web, "MAX_SECONDS", 0.3)
    server.pages["/drip"] = 200, {}, (time.sleep(0.05) or b"x" for _ in range(200))
    with pytest.raises(TimeoutError, match=r"0\.3 s"):
        web.fetch(f"{site}/drip")


@pytest.mark.slow
def test_a_page_is_read_as_text_and_fetched_again_for_a_new_sandbox(agent, server, site):
    headers = {"Content-Type": "text/html; charset=utf-8", "Content-Encoding": "gzip"}
    server.pages["/docs/guide"] = 200, headers, [gzip.compress(b"<html><h1>Guide</h1><p>Step one</p></html>")]
    assert load(agent, f"{site}/docs/guide")["alias"] == "guide"
    load(agent, f"{site}/a.txt")
    assert len(server.requests) == 2
    with pytest.raises(OSError, match="404"):
        load(agent, f"{site}/missing", "guide")
    agent.workspace.release()
    del server.pages["/a.txt"]
    assert agent.execute_command("read_file", {"path": "guide"})["text"] == "1: # Guide\n2: \n3: Step one"
    assert agent.workspace.documents == {"guide": f"{site}/docs/guide"}


def test_only_a_fetch_needs_approval(agent, closed_url):
    traits = traits_of(agent.tools["load_document"])
    assert traits.is_risky({"source": closed_url}) and not traits.is_risky({"source": "a.txt"})
