"""A bad value stops only what uses it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fleet_rlm import ConfigurationError, DaytonaInterpreter, ask, get_delegate_lm_from_env, get_planner_lm_from_env
from fleet_rlm.config import VARIABLES, Settings, load_settings
from fleet_rlm.config.concern import known_secrets
from fleet_rlm.config.providers import resolve_provider
from fleet_rlm.interpreter.diagnostics import diagnose
from fleet_rlm.observability.extras import warn_once
from fleet_rlm.server.config import MCPRuntimeConfig, ServerRuntimeConfig
from fleet_rlm.server.settings_file import change
from fleet_rlm.testing import ScriptedLM

SERVICES = "POSTHOG_HOST=eu\nMLFLOW_ENABLED=maybe\n"
MODELS = "DSPY_LM_TIMEOUT=5m\nDSPY_DELEGATE_LM_MODEL=“openai/x”\n"
SERVER = "FLEET_RLM_JWKS_URL=nowhere\nFLEET_RLM_TOKEN: secret\n"
DAYTONA = "DAYTONA_API_URL=localhost:3000\n"


@pytest.fixture
def dotenv():
    warn_once.cache_clear()
    return lambda text: Path(os.environ["FLEET_RLM_ENV_PATH"]).write_text(text, encoding="utf-8")


@pytest.mark.contract
def test_an_interpreter_needs_only_its_providers_settings(dotenv, interp):
    dotenv(SERVICES + MODELS + SERVER)
    assert interp.execute("6 * 7") == "42"


def test_daytonas_settings_stop_all_but_offline_by_name(dotenv):
    dotenv(DAYTONA + "FLEET_RLM_PROVIDER=cloud")
    with DaytonaInterpreter(provider="offline") as interp:
        assert interp.execute("1") == "1"
    dotenv(DAYTONA)
    with pytest.raises(ConfigurationError, match="DAYTONA_API_URL"):
        DaytonaInterpreter().start()


def test_runs_go_on_with_one_warning_for_each_service_and_keys_redacted(dotenv, caplog):
    dotenv(SERVICES + MODELS + SERVER + "POSTHOG_ENABLED=1\nPOSTHOG_API_KEY=“phc-hunter2-hunter2”")
    events = []
    for _ in range(2):
        lm = ScriptedLM.cells("print('seen phc-hunter2-hunter2')", "SUBMIT('a')")
        assert ask("?", lm=lm, on_event=events.append).answer == "a"
    mlflow, posthog = caplog.messages
    assert "MLFLOW_ENABLED" in mlflow
    assert "POSTHOG_HOST" in posthog
    assert "seen" in str(events)
    assert "hunter2" not in str(events)


@pytest.mark.parametrize(
    "line",
    [
        "DAYTONA_API_KEY=hunter2",
        'DAYTONA_API_KEY="hunter2',
        "DAYTONA_API_KEY=“hunter2”",
        "DAYTONA_API_KEY: hunter2",
        '$env:DAYTONA_API_KEY="hunter2"',
        "POSTHOG_HOST=eu DAYTONA_API_KEY=hunter2",
        "DSPY_LM_API_KEY=hunter2-too DAYTONA_API_KEY=hunter2",
        "OTHER=hunter2\nDAYTONA_API_KEY=${OTHER}",
    ],
)
def test_a_key_is_known_however_its_line_is_broken(dotenv, line):
    dotenv(f"{SERVICES}# DSPY_LM_API_KEY=your-key\nPOSTHOG_API_KEY=\n{line}\n")
    assert "hunter2" in known_secrets()
    assert all("hunter2" in secret for secret in known_secrets())


def test_every_secret_setting_is_known_even_if_the_file_cannot_be_read(monkeypatch):
    secret = [name for name, field in Settings.model_fields.items() if "SecretStr" in str(field.annotation)]
    for name in secret:
        monkeypatch.setenv(VARIABLES[name][-1], name)
    monkeypatch.setenv("FLEET_RLM_ENV_PATH", "~nobody-has-this-name/.env")
    assert set(known_secrets()) == set(secret) >= {"token", "lm_api_key"}


@pytest.mark.parametrize(
    "text",
    [
        "POSTHOG_HOST=eu DAYTONA_API_KEY=key",
        'POSTHOG_HOST="eu\nDAYTONA_API_KEY="key"',
        'POSTHOG_HOST="eu\nDAYTONA_API_KEY=key\nOTHER="',
    ],
)
def test_a_key_that_another_line_swallows_does_not_select_offline(dotenv, text):
    dotenv(text)
    with pytest.raises(ConfigurationError, match="Bad DAYTONA_API_KEY"):
        resolve_provider("auto")


def test_the_planner_does_not_need_the_delegate(dotenv):
    dotenv(SERVICES + SERVER + DAYTONA + "DSPY_LM_MODEL=openai/a\nDSPY_DELEGATE_LM_MAX_TOKENS=0")
    assert get_planner_lm_from_env().model == "openai/a"
    with pytest.raises(ConfigurationError, match="DSPY_DELEGATE_LM_MAX_TOKENS"):
        get_delegate_lm_from_env()


def test_a_server_needs_only_its_own_settings_and_mcp_no_login(dotenv):
    dotenv(SERVICES + MODELS + DAYTONA + "FLEET_RLM_JWT_ISSUER=me")
    assert ServerRuntimeConfig().jwt_issuer == "me"
    dotenv(SERVER + "DATABASE_URL=sqlite:///mine.db")
    assert MCPRuntimeConfig().database_url == "sqlite:///mine.db"
    with pytest.raises(ConfigurationError, match=r"FLEET_RLM_TOKEN.*FLEET_RLM_JWKS_URL"):
        ServerRuntimeConfig()


def test_the_page_can_save_beside_a_bad_value(dotenv):
    dotenv(SERVICES + SERVER)
    change({"DSPY_LM_MODEL": "openai/a"})
    assert get_planner_lm_from_env().model == "openai/a"


@pytest.mark.parametrize(("text", "failed"), [(SERVICES + SERVER, []), (MODELS, ["model"]), (DAYTONA, ["settings"])])
def test_doctor_names_each_bad_value_once(dotenv, text, failed):
    dotenv(text := text + "POSTHOG_ENABLED=perhaps")
    findings = diagnose()
    told = " ".join(finding.detail for finding in findings)
    assert {told.count(f"Bad {line.replace(':', '=').partition('=')[0]} in") for line in text.splitlines()} == {1}
    assert [finding.subject for finding in findings if finding.status == "failed"] == failed


def test_odd_values_raise_no_other_kind_of_error():
    with pytest.raises(ConfigurationError, match="Bad home"):
        load_settings(home="~nobody-has-this-name/data")
    shown = load_settings(mlflow_tracking_uri="http://me:hunter2@[::1").masked()
    assert shown["MLFLOW_TRACKING_URI"] == "http://********@[::1"


def test_loading_the_settings_does_not_import_dspy():
    code = "import sys; from fleet_rlm.config import load_settings; load_settings(); print('dspy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
