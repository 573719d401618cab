"""Off unless asked for, and harmless when a service is missing, down or slow."""

import os
import subprocess
import sys

import pytest
from support import eventually

from fleet_rlm.observability import mlflow_tracing
from fleet_rlm.observability.mlflow_feedback import find_trace
from fleet_rlm.observability.mlflow_tracing import flush
from fleet_rlm.testing.scripted import ScriptedServer, say

pytestmark = pytest.mark.slow

ASK_AND_SERVE = """
import sys
from fastapi.testclient import TestClient
from fleet_rlm import RLMReActChatAgent, ask
from fleet_rlm.server import create_app
from fleet_rlm.testing.scripted import ScriptedLM, say

with TestClient(create_app()), RLMReActChatAgent(lm=ScriptedLM([say("b")])) as agent:
    print(ask("?", lm=ScriptedLM.cells("SUBMIT(answer='a')")).answer, agent.chat_turn("?").reply)
print(sorted({"mlflow", "posthog"} & sys.modules.keys()))
"""


def test_with_neither_on_nothing_is_sent_or_imported(collector, monkeypatch):
    monkeypatch.delenv("POSTHOG_ENABLED")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", collector.url)
    monkeypatch.setenv("MLFLOW_AUTO_START", "1")
    assert subprocess.check_output([sys.executable, "-c", ASK_AND_SERVE], text=True) == "a b\n[]\n"
    assert collector.requests == []
    assert "mlflow" not in os.listdir(os.environ["FLEET_RLM_HOME"])


def test_a_command_reports_to_both_and_exits_though_posthog_never_answers(traced, collector, cli, monkeypatch):
    find_trace("none")  # The store is made here, where other tests use it too.
    collector.answering.clear()
    with ScriptedServer.cells("SUBMIT(answer='forty-two')") as model:
        for name, value in model.environment.items():
            monkeypatch.setenv(name, value)
        done = cli("ask", "What?", __file__)
    assert (done.returncode, done.stdout.strip()) == (0, "forty-two"), done.stderr
    (event,) = {event["uuid"]: event for event in collector.events}.values()  # The client may have tried again.
    trace = find_trace(event["properties"]["$ai_trace_id"])
    assert trace.info.token_usage["input_tokens"] == event["properties"]["$ai_input_tokens"] > 0


@pytest.mark.parametrize("extra", ["mlflow", "posthog"])
def test_a_missing_extra_is_one_line(collector, make_agent, monkeypatch, caplog, extra):
    monkeypatch.delenv("POSTHOG_ENABLED")
    monkeypatch.setenv(f"{extra.upper()}_ENABLED", "1")
    monkeypatch.setitem(sys.modules, extra, None)
    agent = make_agent(say("a"), say("b"))
    assert [agent.chat_turn("?").reply for _ in "ab"] == ["a", "b"]
    assert caplog.messages == [f'{extra} is not installed. In a clone, run: pip install ".[{extra}]"']


@pytest.mark.parametrize("uri", ["http://ann:hunter2@{closed}", "nonsense://ann:hunter2@{closed}"])
def test_a_store_that_cannot_be_used_costs_one_warning(traced, make_agent, monkeypatch, caplog, closed_url, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.format(closed=closed_url.removeprefix("http://")))
    agent = make_agent(say("a"), say("b"))
    assert [agent.chat_turn("?").reply for _ in "ab"] == ["a", "b"]
    flush()
    (warning,) = [record.message for record in caplog.records if record.name.startswith("fleet_rlm")]
    assert "MLFLOW_TRACKING_URI" in warning
    assert "hunter2" not in warning


def test_turns_end_while_both_services_hang(traced, collector, make_agent, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", collector.url)
    collector.answering.clear()
    agent = make_agent(say("a"), say("b"))
    assert agent.chat_turn("?").reply == "a"
    eventually(lambda: ("/health", None) in collector.requests)
    assert agent.chat_turn("?").reply == "b"
    flush(seconds=0)
    assert "MLflow has not taken every trace" in caplog.text


FORK_WHILE_A_TRACE_HANGS = """
import os, signal, sys
from fleet_rlm import ask
from fleet_rlm.testing import ScriptedLM

ask("?", lm=ScriptedLM.cells("SUBMIT(answer='a')"))
input()
signal.alarm(20)
if not os.fork():
    os._exit(0)
print(os.wait()[1], "mlflow" in sys.modules, flush=True)
signal.alarm(0)
"""


def test_a_fork_neither_waits_for_a_trace_nor_inherits_mlflow(traced, collector, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", collector.url)
    collector.answering.clear()
    command = [sys.executable, "-c", FORK_WHILE_A_TRACE_HANGS]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:
        try:
            eventually(lambda: ("/health", None) in collector.requests)
            print(file=program.stdin, flush=True)
            assert program.stdout.readline() == "0 False\n"
        finally:
            collector.answering.set()


def test_a_writer_that_was_killed_is_replaced(traced, make_agent):
    agent = make_agent(say("a"), say("b"))
    agent.chat_turn("?")
    flush()
    mlflow_tracing._writers[os.getpid()].stop()
    (running := agent.start_turn("?")).result()
    assert find_trace(running.id).info.response_preview == "b"
