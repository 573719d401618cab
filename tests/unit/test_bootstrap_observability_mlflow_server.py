"""The MLflow server that ours starts in local mode."""

import os
import socket
import subprocess
import sys

import httpx
import psutil
import pytest
from fastapi.testclient import TestClient
from support import eventually

from fleet_rlm.config import load_settings
from fleet_rlm.observability.mlflow_feedback import feedback_rows
from fleet_rlm.observability.mlflow_server import local_server
from fleet_rlm.observability.mlflow_store import trace_id
from fleet_rlm.observability.mlflow_tracing import flush, writing
from fleet_rlm.server import ServerRuntimeConfig, create_app
from fleet_rlm.testing.scripted import say

pytestmark = pytest.mark.slow

OWNER = """
from fleet_rlm.config import load_settings
from fleet_rlm.observability.mlflow_server import local_server

with local_server(load_settings()) as process:
    print(process.pid, flush=True)
    input()
"""


@pytest.fixture(autouse=True)
def url(traced, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{free.getsockname()[1]}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
    monkeypatch.setenv("MLFLOW_AUTO_START", "1")
    return url


def servers():
    children = filter(is_alive, psutil.Process().children())
    return [child for child in children if "mlflow_child" in " ".join(child.cmdline())]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.timeout(300)
def test_it_takes_a_turn_made_while_it_starts_and_stops_with_its_children(url, make_agent, monkeypatch):
    monkeypatch.setenv("DSPY_LM_API_KEY", "the-model's-key")
    app = create_app(ServerRuntimeConfig(token="token"))
    with TestClient(app, "http://localhost", headers={"Authorization": "Bearer token"}) as client:
        (running := make_agent(say("Hi")).start_turn("Hello")).result()
        flush(seconds=240)
        given = client.post("/api/v1/traces/feedback", json={"run_id": running.id, "good": True})
        assert given.json() == {"trace_id": trace_id(running.id)}
        assert client.post("/api/v1/traces/feedback", json={"run_id": "none", "good": True}).status_code == 404
        assert [(row["question"], row["expected"]) for row in feedback_rows()] == [("Hello", "Hi")]
        saved = httpx.get(f"{url}/api/3.0/mlflow/traces/{trace_id(running.id)}").json()
        assert saved["trace"]["trace_info"]["state"] == "OK"
        (leader,) = servers()
        family = [leader, *leader.children(recursive=True)]
        listening = {c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"}
        assert (len(family) > 1, listening) == (True, {"127.0.0.1"})
        assert "DSPY_LM_API_KEY" not in leader.environ()
    eventually(lambda: not any(map(is_alive, family)))


def test_it_ends_when_its_owner_is_killed():
    with subprocess.Popen([sys.executable, "-c", OWNER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        server = psutil.Process(int(owner.stdout.readline()))
        owner.kill()
    eventually(lambda: not is_alive(server))


def test_a_server_that_runs_already_is_left_alone(collector, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", collector.url)
    with local_server(load_settings()) as process:
        assert process is None
    assert httpx.get(collector.url).json() == {}


def test_one_that_dies_names_its_log_and_holds_up_no_trace(caplog):
    with local_server(load_settings()) as process:
        process.kill()
        eventually(lambda: not writing.locked())
    assert os.path.exists(caplog.messages[0].removeprefix("The MLflow server did not come up. Its log is ")[:-1])


@pytest.mark.parametrize("uri", ["", "http://127.0.0.1", "https://127.0.0.1:1", "http://127.0.0.1:x", "sqlite:///x"])
def test_it_needs_a_loopback_port(monkeypatch, caplog, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with TestClient(create_app()):
        assert not servers()
    assert "MLFLOW_AUTO_START needs a MLFLOW_TRACKING_URI" in caplog.text


def test_a_shared_server_starts_none(chat_server, caplog):
    chat_server()
    assert not servers()
    assert "local mode only" in caplog.text
