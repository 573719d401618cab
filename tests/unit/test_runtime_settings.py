"""Changing `.env` through the server."""

import pytest

from fleet_rlm.config import load_settings
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.settings_file import change, show

# Nothing here calls a model or a provider, so these are only text.
OLD, NEW = "https://old.test/v1", "https://new.test/v1"
PLANNER = "DSPY_LM_MODEL=openai/a\nDSPY_LLM_API_KEY=stored\n"
AT_OLD = f"{PLANNER}DSPY_LM_API_BASE={OLD}\n"
DAYTONA = f"DAYTONA_API_KEY=stored\nDAYTONA_API_URL={OLD}\n"


def test_settings_are_shown_masked_with_their_source(env_file, monkeypatch):
    env_file.write_text(
        "DSPY_LM_API_KEY=hunter2\nDSPY_LM_API_BASE=https://me:hunter2@old.test\nFLEET_RLM_TOKEN=hunter2"
    )
    monkeypatch.setenv("DSPY_LM_MAX_TOKENS", "9")
    shown = {setting.name: (setting.value, setting.secret, setting.source) for setting in show()}
    assert shown["DSPY_LLM_API_KEY"] == ("********", True, "file")
    assert shown["DAYTONA_API_KEY"] == (None, True, "default")
    assert shown["DSPY_LM_MAX_TOKENS"] == ("9", False, "environment")
    assert "hunter2" not in str(shown)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_change_keeps_the_other_lines(env_file, newline):
    before = '# Mine\nOTHER="two\nDSPY_LM_MODEL=lines"\n\nexport DSPY_LM_MODEL=openai/a\n'
    before += "DSPY_LM_API_KEY=old\nDSPY_LM_MODEL=openai/c\nZ=1"
    env_file.write_bytes(before.replace("\n", newline).encode())
    env_file.chmod(0o640)
    assert change({"DSPY_LM_MODEL": " openai/b ", "DSPY_LLM_API_KEY": None, "DSPY_LM_MAX_TOKENS": "5"}) == []
    after = (
        "# Mine\nOTHER=\"two\nDSPY_LM_MODEL=lines\"\n\nexport DSPY_LM_MODEL='openai/b'\nZ=1\nDSPY_LM_MAX_TOKENS='5'\n"
    )
    assert env_file.read_bytes().decode() == after.replace("\n", newline)
    assert env_file.stat().st_mode & 0o777 == 0o640
    assert (load_settings().lm_model, load_settings().lm_api_key) == ("openai/b", None)


def test_a_new_file_is_private_and_a_link_stays_one(tmp_path, monkeypatch):
    monkeypatch.delenv("FLEET_RLM_ENV_PATH")
    monkeypatch.chdir(tmp_path)
    change({"DSPY_LLM_API_KEY": (key := r"""a'b"c\d#$e\\""")})
    assert load_settings().lm_api_key.get_secret_value() == key
    assert (tmp_path / ".env").stat().st_mode & 0o777 == 0o600
    (tmp_path / ".env").rename("real")
    (tmp_path / ".env").symlink_to("real")
    change({"DSPY_LLM_API_KEY": ""})
    assert (tmp_path / "real").read_text() == ""


def test_the_environment_overrides(monkeypatch):
    monkeypatch.setenv("DSPY_LM_MODEL", "openai/a")
    monkeypatch.setenv("DSPY_LM_API_KEY", "stored")
    updates = {"DSPY_LM_MODEL": "openai/b", "DSPY_LLM_API_KEY": "typed", "DSPY_LM_MAX_TOKENS": "5"}
    assert change(updates) == ["DSPY_LM_MODEL", "DSPY_LLM_API_KEY"]
    assert load_settings().lm_model == "openai/a"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("FLEET_RLM_ALLOW_UNCONFINED", "1"),
        ("FLEET_RLM_TOKEN", "hunter2"),
        ("OPENAI_BASE_URL", NEW),
        ("DSPY_LM_MODEL", "a\nFLEET_RLM_ALLOW_UNCONFINED=1"),
        ("DSPY_LM_MODEL", "openai/${DAYTONA_API_KEY}"),
        ("DSPY_LM_MODEL", "openai/a DSPY_LLM_API_KEY=hunter2"),
        ("DSPY_LM_MODEL", f"huggingface/{NEW}"),
        ("DSPY_LLM_API_KEY", "********"),
        ("DSPY_LLM_API_KEY", "hunter2 hunter2"),
        ("DSPY_LM_MAX_TOKENS", "many"),
        ("DAYTONA_V2_API_URL", "hunter2"),
        ("FLEET_RLM_PROVIDER", "cloud"),
    ],
)
def test_a_bad_change_names_its_key_and_writes_nothing(env_file, name, value):
    with pytest.raises((ApiError, ConfigurationError), match=name) as raised:
        change({"DAYTONA_TARGET": "eu", name: value})
    assert "hunter2" not in str(raised.value)
    assert env_file.read_text() == ""


def test_a_bad_value_in_the_file_can_be_seen_and_mended(env_file):
    env_file.write_text(f"{AT_OLD}DSPY_LM_MAX_TOKENS=many\n")
    assert next(setting for setting in show() if setting.name == "DSPY_LM_MAX_TOKENS").source == "file"
    change({"DSPY_LM_MAX_TOKENS": "5"})
    assert load_settings().lm_max_tokens == 5


@pytest.mark.parametrize(
    ("stored", "updates"),
    [
        (PLANNER, {"DSPY_LM_API_BASE": NEW}),
        (AT_OLD, {"DSPY_LM_API_BASE": NEW}),
        (AT_OLD, {"DSPY_LM_API_BASE": None}),
        (PLANNER, {"DSPY_LM_MODEL": "anthropic/a"}),
        ("DSPY_LM_MODEL=gpt-5\nDSPY_LM_API_KEY=stored", {"DSPY_LM_MODEL": "claude-3"}),
        ("DSPY_LM_MODEL=anthropic/a\nANTHROPIC_API_KEY=stored", {"DSPY_LM_API_BASE": "http://new.test"}),
        ("DSPY_LM_MODEL=gpt-5\nDSPY_LM_API_KEY=stored", {"DSPY_DELEGATE_LM_MODEL": "claude-3"}),
        ("DSPY_LLM_API_KEY=stored", {"DSPY_LM_MODEL": "openai/a", "DSPY_LM_API_BASE": NEW}),
        (PLANNER, {"DSPY_LM_MODEL": None, "DSPY_DELEGATE_LM_MODEL": "anthropic/a"}),
        (f"{PLANNER}DSPY_DELEGATE_LM_API_KEY=other", {"DSPY_DELEGATE_LM_API_BASE": NEW}),
        (f"{PLANNER}DSPY_DELEGATE_LM_API_KEY=other", {"DSPY_LM_API_BASE": NEW, "DSPY_LLM_API_KEY": "typed"}),
        ("OPENAI_API_KEY=stored", {"DSPY_LM_MODEL": "openai/a", "DSPY_LM_API_BASE": NEW}),
        (f"{PLANNER}OPENAI_API_KEY=own", {"DSPY_LM_API_BASE": NEW, "DSPY_LLM_API_KEY": None}),
        (
            f"{PLANNER}ANTHROPIC_API_KEY=own",
            {"DSPY_DELEGATE_LM_MODEL": "anthropic/a", "DSPY_DELEGATE_LM_API_BASE": NEW},
        ),
        (f"{PLANNER}DAYTONA_API_URL={OLD}\nOPENAI_BASE_URL=${{DAYTONA_API_URL}}", {"DAYTONA_API_URL": NEW}),
        ("", {"DSPY_LM_MODEL": "azure/a", "DSPY_LM_API_BASE": NEW}),
        ("", {"DSPY_LM_MODEL": "vertex_ai/a", "DSPY_LM_API_BASE": NEW, "DSPY_LLM_API_KEY": "typed"}),
        ("OPENAI_API_KEY=stored", {"DSPY_LM_MODEL": "aiohttp_openai/a"}),
        ("DAYTONA_API_KEY=stored", {"DAYTONA_API_URL": NEW}),
        (DAYTONA, {"DAYTONA_API_URL": None}),
        (DAYTONA, {"FLEET_RLM_PROVIDER": "offline", "DAYTONA_API_URL": NEW}),
        (DAYTONA, {"FLEET_RLM_PROVIDER": "daytona"}),
        ("DAYTONA_API_KEY=stored", {"FLEET_RLM_PROVIDER": "daytona-v0"}),
        (f"{AT_OLD}DSPY_LM_MAX_TOKENS=many", {"DSPY_LM_MAX_TOKENS": "5", "DSPY_LM_API_BASE": NEW}),
    ],
)
def test_a_stored_key_never_goes_to_a_new_address(env_file, stored, updates):
    env_file.write_text(stored)
    with pytest.raises(ApiError) as raised:
        change(updates)
    assert raised.value.code == "key_would_move"
    assert env_file.read_text() == stored


@pytest.mark.parametrize(
    ("environment", "updates"),
    [
        ({"DSPY_LM_API_KEY": "exported"}, {"DSPY_LM_API_BASE": NEW, "DSPY_LLM_API_KEY": "typed"}),
        ({"OPENAI_API_KEY": "exported"}, {"DSPY_LM_API_BASE": NEW, "DSPY_LLM_API_KEY": None}),
        ({"DSPY_LM_API_BASE": OLD}, {"DSPY_LM_API_BASE": NEW}),
        ({"DAYTONA_API_KEY": "exported"}, {"DAYTONA_V2_API_URL": NEW}),
    ],
)
def test_nor_does_the_environments_now_or_after_a_restart(env_file, monkeypatch, environment, updates):
    env_file.write_text(AT_OLD)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ApiError, match="new address"):
        change(updates)


@pytest.mark.parametrize(
    ("stored", "updates"),
    [
        (AT_OLD, {"DSPY_LM_MODEL": "openai/b", "DSPY_DELEGATE_LM_MODEL": "openai/c"}),
        (AT_OLD, {"DSPY_LM_API_BASE": NEW, "DSPY_LLM_API_KEY": "typed"}),
        (AT_OLD, {"DSPY_LM_API_BASE": NEW, "DSPY_LLM_API_KEY": "stored"}),
        (AT_OLD, {"DSPY_LM_API_BASE": NEW, "DSPY_LLM_API_KEY": None}),
        (AT_OLD, {"DSPY_DELEGATE_LM_API_BASE": NEW}),
        ("ANTHROPIC_API_KEY=own", {"DSPY_LM_MODEL": "anthropic/a"}),
        ("", {"DSPY_LM_MODEL": "ollama_chat/a", "DSPY_LM_API_BASE": NEW}),
        ("DSPY_LM_MODEL=bedrock/a", {"DSPY_LM_MODEL": "bedrock/b"}),
        (DAYTONA, {"FLEET_RLM_PROVIDER": "offline"}),
        (f"{DAYTONA}FLEET_RLM_PROVIDER=offline", {"FLEET_RLM_PROVIDER": "daytona-v0"}),
        (DAYTONA, {"DAYTONA_API_URL": NEW, "DAYTONA_API_KEY": "typed"}),
    ],
)
def test_changes_that_move_no_stored_key(env_file, stored, updates):
    env_file.write_text(stored)
    change(updates)
    assert all(f"{name}='{value}'" in env_file.read_text() for name, value in updates.items() if value)
