"""Trying the model and the sandbox."""

import dspy
import pytest

from fleet_rlm.errors import ConfigurationError, ModelError
from fleet_rlm.interpreter.diagnostics import diagnose, try_models, try_sandbox
from fleet_rlm.testing import ScriptedLM, ScriptedServer


def test_a_model_is_really_called_each_time(monkeypatch):
    with ScriptedServer(["ready", "ready"]) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        assert try_models() == try_models() == f"{server.environment['DSPY_LM_MODEL']} answered."
        assert len(server.requests) == 2
    with pytest.raises(ModelError, match="cannot be reached"):
        try_models()


def test_the_delegate_is_tried_too_and_its_key_is_not_quoted():
    refusal = ValueError("hunter2-hunter2 is wrong")
    refusal.status = 401
    with (
        ScriptedServer([refusal]) as server,
        pytest.raises(ModelError, match=r"openai/small: .* refused the key") as raised,
    ):
        try_models(
            ScriptedLM(["ready"]), dspy.LM("openai/small", "chat", api_key="hunter2-hunter2", api_base=server.url)
        )
    assert "hunter2" not in str(raised.value)


def test_no_model_says_what_to_set():
    with pytest.raises(ConfigurationError, match="DSPY_LM_MODEL"):
        try_models()


@pytest.mark.contract
def test_a_sandbox_runs_a_cell(provider):
    assert try_sandbox().startswith(f"A sandbox on {provider.replace('live', 'daytona')} ran Python 3.")


def test_a_given_provider_and_model_beat_the_settings(monkeypatch):
    monkeypatch.setenv("FLEET_RLM_PROVIDER", "daytona")
    assert [(finding.subject, finding.status) for finding in diagnose()] == [("settings", "failed")]
    found = {finding.subject: finding.status for finding in diagnose("offline", ScriptedLM([]))}
    assert found["provider"] == found["model"] == "ok"
