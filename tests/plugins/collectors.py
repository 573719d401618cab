"""Where runs report to in tests: a PostHog collector on loopback, and one MLflow store for the session."""

import json
import secrets
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Collector(ThreadingHTTPServer):
    """It takes events at once, and answers while `answering` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.key = f"http://127.0.0.1:{self.server_port}", f"project-{secrets.token_hex(8)}"
        self.requests, self.events = [], []
        self.answering = threading.Event()
        self.answering.set()

    def flushed(self):
        """The properties of each event of this process so far."""
        from fleet_rlm.observability.posthog_callback import PostHogCallback

        PostHogCallback().client.flush()
        return [event["properties"] for event in self.events]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        batch = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["batch"]
        self.server.events += batch
        self._answer({"results": {event["uuid"]: {"result": "ok"} for event in batch}})

    def do_GET(self):
        self._answer({}, 503)  # It is no MLflow server.

    def _answer(self, body, status=200):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        self.server.answering.wait()
        with suppress(ConnectionError):  # The client has given up.
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def fresh_warnings():
    from fleet_rlm.observability.extras import warn_once

    warn_once.cache_clear()


@pytest.fixture
def collector(clean_environment, fresh_warnings, monkeypatch):
    """PostHog is on, and sends here."""
    from fleet_rlm.observability import posthog_callback

    clients, make = set(), posthog_callback._client
    monkeypatch.setattr(posthog_callback, "_client", lambda *given: clients.add(made := make(*given)) or made)
    with Collector() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name, value in {"ENABLED": "1", "API_KEY": server.key, "HOST": server.url}.items():
            monkeypatch.setenv(f"POSTHOG_{name}", value)
        yield server
        server.answering.set()
        for client in clients:
            client.shutdown()
        make.cache_clear()
        server.shutdown()


@pytest.fixture(scope="session")
def mlflow_uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def traced(clean_environment, fresh_warnings, monkeypatch, mlflow_uri):
    """MLflow is on, with an experiment of this test's own."""
    from fleet_rlm.observability.mlflow_tracing import flush

    for name, value in {"ENABLED": "1", "TRACKING_URI": mlflow_uri, "EXPERIMENT": secrets.token_hex(8)}.items():
        monkeypatch.setenv(f"MLFLOW_{name}", value)
    yield
    flush()
