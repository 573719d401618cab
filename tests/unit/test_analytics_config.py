import pytest

from fleet_rlm import ConfigurationError
from fleet_rlm.config import load_settings
from fleet_rlm.testing.scripted import say

SWITCHES = ["MLFLOW_ENABLED", "MLFLOW_AUTO_START", "POSTHOG_ENABLED", "POSTHOG_CAPTURE_CONTENT"]


def test_all_is_off_and_there_is_no_built_in_key():
    shown = load_settings().masked()
    assert [shown[name] for name in [*SWITCHES, "POSTHOG_API_KEY"]] == [False, False, False, False, None]


@pytest.mark.parametrize("name", [*SWITCHES, "POSTHOG_API_KEY", "POSTHOG_HOST"])
def test_a_bad_value_names_its_key_and_not_itself(monkeypatch, name):
    monkeypatch.setenv(name, "not right")
    with pytest.raises(ConfigurationError, match=name) as caught:
        load_settings()
    assert "not right" not in str(caught.value)


def test_keys_are_masked(monkeypatch):
    monkeypatch.setenv("POSTHOG_API_KEY", "hunter2")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://ann:hunter2@localhost/mlflow")
    assert "hunter2" not in f"{load_settings()!r} {load_settings().masked()}"


def test_without_a_key_nothing_is_sent(collector, make_agent, monkeypatch, caplog):
    monkeypatch.delenv("POSTHOG_API_KEY")
    assert make_agent(say("Hi")).chat_turn("Hello").reply == "Hi"
    assert caplog.messages == ["PostHog needs POSTHOG_API_KEY, the key of your project."]
    assert collector.requests == []


def test_the_env_file_is_enough(collector, make_agent, monkeypatch, tmp_path):
    for name in "ENABLED", "API_KEY":
        monkeypatch.delenv(f"POSTHOG_{name}")
    (tmp_path / ".env").write_text(f"POSTHOG_ENABLED=true\nPOSTHOG_API_KEY={collector.key}\n")
    monkeypatch.setenv("FLEET_RLM_ENV_PATH", str(tmp_path / ".env"))
    make_agent(say("Hi")).chat_turn("Hello")
    assert len(collector.flushed()) == 1
