"""The commands and the server work on a provider that can only run a command."""

import os
import subprocess
import sys

import pytest

from fleet_rlm.testing import ScriptedLM, ScriptedServer, say, use_tool

pytestmark = pytest.mark.slow
REPLIES = [use_tool("run_python", code="print(1234 * 2)"), say("Done.")]


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (info := tmp_path / "plain-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plain\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fleet_rlm.providers]\nplain = plain_provider:Plain")
    (tmp_path / "plain_provider.py").write_text(
        "import fleet_rlm, sys\nclass Plain(fleet_rlm.CommandProvider):\n name = 'plain'\n"
        " def command(self, argv, spec): return [sys.executable, *argv[1:]]"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def run(name, environment):
    command = [sys.executable, "-m", "fleet_rlm", name, "--provider", "plain"]
    return subprocess.check_output(command, env=os.environ | environment, input="Go.\n", text=True)


def test_the_chat_takes_a_turn():
    with ScriptedServer(REPLIES) as server:
        assert "Done." in run("chat", server.environment) and "2468" in server.requests[1]


def test_doctor_checks_the_provider_that_is_named():
    assert "A sandbox on plain ran Python" in run("doctor", {})


def test_the_server_takes_a_turn_and_refuses_only_the_volume(api):
    client = api(provider="plain", lm=(lm := ScriptedLM(REPLIES)))
    with client.websocket_connect("ws://localhost/api/v1/ws/chat") as socket:
        socket.send_json({"type": "message", "content": "Go."})
        assert socket.receive_json()["type"] == "started"
        while (event := socket.receive_json()["event"])["kind"] not in ("final", "error"):
            pass
    assert event["text"] == "Done." and "2468" in lm.requests[1]
    refusal = client.get("runtime/volume/tree")
    assert refusal.is_error and "no volume" in refusal.text, refusal.text
