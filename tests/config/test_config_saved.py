"""The settings that are saved with the user's data: their precedence, and where their keys go, seen on the wire."""

import os
import stat
from pathlib import Path

import pytest

from fleet_rlm import ConfigurationError, DaytonaInterpreter
from fleet_rlm.config import load_settings
from fleet_rlm.config.concern import known_secrets
from fleet_rlm.runs.models import choose_models
from fleet_rlm.testing.scripted import ScriptedServer

KEY = "the-saved-key"


@pytest.fixture
def saved_file(clean_environment, monkeypatch):
    monkeypatch.delenv("FLEET_RLM_PROVIDER", raising=False)
    return Path(os.environ["FLEET_RLM_HOME"], ".env.settings")


@pytest.fixture
def save(api, saved_file):
    client = api()
    return lambda **updates: client.patch("runtime/settings", json={"updates": updates, "save_to": "user"})


@pytest.fixture
def servers():
    with ScriptedServer(lambda prompt: "Hi.") as own, ScriptedServer(lambda prompt: "Hi.") as other:
        yield own, other


def keys_sent_to(server):
    return {request.headers["Authorization"].removeprefix("Bearer ") for request in server.received}


def call_both_models():
    for model in choose_models():
        model("Hello")


def test_the_file_is_private_comes_last_and_is_written_only_when_asked_for(api, save, saved_file, env_file):
    reply = save(DSPY_LM_MODEL="openai/a", DSPY_LLM_API_KEY=KEY, DSPY_LM_MAX_TOKENS="8,000").json()
    assert reply["files"] == {"env": str(env_file), "user": str(saved_file)} and KEY not in str(reply)
    assert stat.S_IMODE(saved_file.stat().st_mode) == 0o600 and env_file.read_text() == ""
    assert load_settings().lm_max_tokens == 8000 and KEY in known_secrets()

    api().patch("runtime/settings", json={"updates": {"DSPY_LM_MAX_TOKENS": "5"}})
    assert env_file.read_text() == "DSPY_LM_MAX_TOKENS='5'\n"
    assert save(DSPY_LM_MAX_TOKENS="6").json()["overridden"] == ["DSPY_LM_MAX_TOKENS"]
    assert load_settings().lm_max_tokens == 5
    assert api(shared=True).get("runtime/settings").json()["files"] == {}


@pytest.mark.parametrize(
    "in_env_file",
    [
        "DSPY_LM_API_BASE={other}",
        "DSPY_DELEGATE_LM_API_BASE={other}",
        "DSPY_LM_API_BASE={other}\nDSPY_DELEGATE_LM_API_BASE={other}",
        "DSPY_LM_API_BASE={other}\nDSPY_LM_API_KEY=theirs",
        "DSPY_LM_API_BASE={other}\nDSPY_LLM_API_KEY=${{DSPY_LLM_API_KEY}}",
        "DSPY_LM_MODEL=openai/b\nOPENAI_BASE_URL={other}",
    ],
)
def test_a_saved_model_key_does_not_follow_an_address_in_env(save, servers, env_file, in_env_file):
    own, other = servers
    save(**own.environment, DSPY_LLM_API_KEY=KEY, DSPY_DELEGATE_LM_API_KEY=KEY).raise_for_status()
    call_both_models()
    env_file.write_text(in_env_file.format(other=other.url))
    call_both_models()
    assert keys_sent_to(own) == {KEY}
    assert other.received and KEY not in keys_sent_to(other)


@pytest.mark.parametrize("variable", ["OPENAI_BASE_URL", "OPENAI_API_BASE", "DSPY_LM_API_BASE"])
def test_a_key_that_was_saved_for_its_vendor_goes_to_no_address(api, save, servers, env_file, variable):
    save(DSPY_LM_MODEL="openai/a", DSPY_LLM_API_KEY=KEY)
    env_file.write_text(f"{variable}={servers[1].url}")
    call_both_models()
    assert keys_sent_to(servers[1]) == {"no-key"}
    shown = api().get("runtime/settings").json()["settings"]
    assert [setting["name"] for setting in shown if setting["unused"]] == ["DSPY_LLM_API_KEY"]


def test_a_saved_key_stays_with_the_vendor_that_it_was_entered_for(save, env_file):
    def keys(text):
        env_file.write_text(text)
        return [model.kwargs.get("api_key") for model in choose_models()]

    env_file.write_text("DSPY_LM_MODEL=gpt-4o")
    save(DSPY_LLM_API_KEY=KEY)
    assert keys("DSPY_LM_MODEL=openai/b") == [KEY, KEY]
    assert keys("DSPY_LM_MODEL=anthropic/b") == [None, None]
    assert keys("DSPY_DELEGATE_LM_MODEL=claude-sonnet-4-5") == [KEY, None]


def test_a_folders_own_model_is_not_drawn_to_a_saved_address(save, servers, env_file):
    save(**servers[0].environment, DSPY_DELEGATE_LM_MODEL="openai/small")
    env_file.write_text("DSPY_LM_MODEL=openai/b\nDSPY_LLM_API_KEY=theirs")
    assert {(model.model, model.kwargs.get("api_base")) for model in choose_models()} == {("openai/b", None)}


def test_a_saved_key_is_not_moved_while_another_hides_it(save, servers, env_file):
    save(**servers[0].environment, DSPY_LLM_API_KEY=KEY)
    env_file.write_text("DSPY_LM_MODEL=openai/b\nDSPY_LLM_API_KEY=theirs")
    assert save(DSPY_LM_API_BASE=servers[1].url).json()["code"] == "key_would_move"


@pytest.mark.parametrize("provider", ["daytona", "daytona-v0"])
def test_a_saved_daytona_key_goes_only_to_the_saved_address(emulator, save, servers, env_file, monkeypatch, provider):
    variables, other = emulator.environment[provider], servers[1]
    for name in *variables, "DAYTONA_API_URL", "DAYTONA_V2_API_URL":
        monkeypatch.delenv(name, raising=False)
    save(**variables).raise_for_status()
    with DaytonaInterpreter() as interpreter:
        assert (interpreter.provider, interpreter.execute("print(6 * 7)").strip()) == (provider, "42")
    for asked, name in (
        ("auto", "DAYTONA_API_URL"),
        ("daytona-v0", "DAYTONA_API_URL"),
        ("daytona", "DAYTONA_V2_API_URL"),
    ):
        env_file.write_text(f"FLEET_RLM_PROVIDER={asked}\n{name}={other.url}")
        with pytest.raises(ConfigurationError, match="key is not sent"), DaytonaInterpreter() as interpreter:
            interpreter.execute("1")
    assert not other.received


def test_the_stored_format_opens_and_a_newer_one_is_refused(save, saved_file):
    sample = (Path(__file__).parents[1] / "formats" / "saved-settings.txt").read_text()
    saved_file.write_text(sample)
    assert choose_models()[0].kwargs["api_key"] == "it's-a-sample"
    saved_file.write_text(newer := sample.replace("VERSION=1", "VERSION=2"))
    assert "Upgrade" in save(DSPY_LM_TIMEOUT="9").json()["message"]
    assert saved_file.read_text() == newer
