"""Real servers on loopback with a scripted model, clients for them, and a database of each kind."""

import json
import os
import secrets
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager

import httpx
import jwt
import pytest
import sqlalchemy as sa
import uvicorn
from support import eventually
from websockets.sync.client import connect

# Read now, as each test's environment is cleaned.
POSTGRESQL = os.environ.get("FLEET_RLM_TEST_DATABASE_URL")

SECRET = secrets.token_hex(32)
PATIENCE = 60
SERVER = """
import json, socket, sys, uvicorn
from fleet_rlm.server.app import create_app
from fleet_rlm.server.config import ServerRuntimeConfig
from fleet_rlm.testing import ScriptedLM
options, replies, listener = json.loads(sys.argv[1])
app = create_app(ServerRuntimeConfig(lm=ScriptedLM(replies), **options))
uvicorn.Server(uvicorn.Config(app)).run([socket.socket(fileno=listener)])
"""


class Chat:
    """One user's socket and HTTP client, and the conversation that they are in."""

    def __init__(self, websocket, http, session_id):
        self.socket, self.http, self.session_id = websocket, http, session_id
        self.turn_id = None
        self._passed = []

    def send(self, type, **fields):
        self.socket.send(json.dumps({"type": type, "session_id": self.session_id, **fields}))

    def receive(self, *types):
        """The first frame of one of these types. The others wait for a later call."""
        while not (found := [frame for frame in self._passed if frame["type"] in types]):
            self._passed.append(json.loads(self.socket.recv(PATIENCE)))
        self._passed.remove(found[0])
        return found[0]

    def ask(self, type, **fields):
        self.send(type, **fields)
        return self.receive("started", "command_result", "error")

    def command(self, name, /, **args):
        return self.ask("command", command=name, args=args)

    def start(self, content="Hello", **fields):
        started = self.ask("message", content=content, **fields)
        assert started["type"] == "started", started
        self.session_id, self.turn_id = started["session_id"], started["turn_id"]

    def events(self, until=None):
        """Up to the turn's end, or an event of this kind."""
        events = []
        while not events or events[-1]["kind"] not in (until, "final", "error", "cancelled"):
            frame = self.receive("event", "error")
            assert frame["type"] == "event", frame
            events.append(frame["event"])
        return events

    def turn(self, content="Hello", until=None, **fields):
        self.start(content, **fields)
        return self.events(until)

    def park(self, content="Hello"):
        """Start a turn whose model asks for an approval or an answer, and give that `hitl_request`."""
        request = self.turn(content, until="hitl_request")[-1]
        assert request["kind"] == "hitl_request", request
        return request

    def reply(self, request, approved=True, **more):
        return self.command("resolve_hitl", request_id=request["id"], approved=approved, **more)

    def create(self):
        self.session_id = self.http.post("/sessions").json()["id"]
        return self

    def request(self, method, path="", **options):
        return self.http.request(method, f"/sessions/{self.session_id}{path}", **options)

    def read(self):
        return self.request("GET").raise_for_status().json()


class Address:
    def __init__(self, port, clients):
        self.port, self.url, self._clients = port, f"ws://127.0.0.1:{port}/api/v1/ws/chat", clients

    def token(self, user="ann", tenant="acme"):
        return jwt.encode({"sub": user, "tid": tenant, "exp": time.time() + 3600}, SECRET)

    def chat(self, session_id=None, *, user="ann", tenant="acme", **options):
        headers = {"Authorization": f"Bearer {self.token(user, tenant)}"}
        websocket = connect(self.url, additional_headers=headers, max_size=None, close_timeout=0.1, **options)
        base = f"http://127.0.0.1:{self.port}/api/v1"
        http = httpx.Client(base_url=base, headers=headers, timeout=PATIENCE, verify=False)  # No TLS to set up.
        return Chat(self._clients.enter_context(websocket), self._clients.enter_context(http), session_id)


@contextmanager
def serving(config, port=0):
    from fleet_rlm.server.app import create_app  # Slow, and most tests need no server.
    from fleet_rlm.server.serving import listen

    app = create_app(config)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with listen("127.0.0.1", port) as listener, ExitStack() as clients:
        thread = threading.Thread(target=server.run, args=[[listener]])

        def stop():
            server.should_exit = True
            thread.join()

        address = Address(listener.getsockname()[1], clients)
        if not config.is_shared:
            address.token = lambda *_: config.token.get_secret_value()
        address.app, address.config, address.lm, address.stop = app, config, config.lm, stop
        clients.callback(stop)
        thread.start()
        eventually(lambda: server.started or not thread.is_alive())
        assert server.started
        yield address


@contextmanager
def killable(replies, **options):
    """A shared server in a process of its own, which `kill()` ends with no warning."""
    from fleet_rlm.server.serving import listen

    with listen("127.0.0.1", 0) as listener, ExitStack() as stack:
        arguments = json.dumps([options | {"jwt_secret": SECRET}, replies, listener.fileno()])
        process = subprocess.Popen([sys.executable, "-c", SERVER, arguments], pass_fds=[listener.fileno()])
        stack.enter_context(process)
        stack.callback(process.kill)
        address = Address(listener.getsockname()[1], stack)
        address.kill = process.kill
        yield address


@pytest.fixture
def chat_server():
    """Starts servers in shared mode whose model gives these replies. They have one data folder."""
    from fleet_rlm.server.config import ServerRuntimeConfig
    from fleet_rlm.testing import ScriptedLM

    with ExitStack() as servers:

        def start(*replies, **options):
            options.setdefault("lm", ScriptedLM(replies[0] if replies and callable(replies[0]) else replies))
            options.setdefault("provider", "offline")
            config = ServerRuntimeConfig(jwt_secret=SECRET, **options)
            return servers.enter_context(serving(config))

        yield start


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path, unavailable):
    """An empty database. Name it before `chat_server`, so that it outlasts the servers."""
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path}/test.db"
        return
    if not POSTGRESQL:
        unavailable("needs a PostgreSQL server in FLEET_RLM_TEST_DATABASE_URL")
    url, schema = sa.make_url(POSTGRESQL).set(drivername="postgresql+psycopg"), f"test_{secrets.token_hex(6)}"
    _execute(url, f"CREATE SCHEMA {schema}")
    yield url.update_query_dict({"options": f"-csearch_path={schema}"}).render_as_string(hide_password=False)
    _execute(url, f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture
def sql(database_url):
    """Runs a statement behind the server's back, and gives its rows."""
    return lambda statement, **values: _execute(database_url, statement, **values)


def _execute(url, statement, **values):
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as db:
        result = db.execute(sa.text(statement), values)
        return result.all() if result.returns_rows else None
