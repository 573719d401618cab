import os

import pytest

from fleet_rlm.config import load_settings
from fleet_rlm.errors import ConfigurationError

KEY = {"DAYTONA_API_KEY": "dtn_secret"}
SELF_HOSTED = {"DAYTONA_API_URL": "http://daytona.test/api"}
V2_URL = {"DAYTONA_V2_API_URL": "http://v2.test"}


@pytest.fixture(autouse=True)
def empty_environment(mocker):
    mocker.patch.dict(os.environ, {"FLEET_RLM_ENV_PATH": os.devnull}, clear=True)


@pytest.mark.parametrize(
    ("environment", "asked", "chosen"),
    [
        ({}, None, "offline"),
        ({"DAYTONA_API_KEY": ""}, None, "offline"),
        (SELF_HOSTED, None, "offline"),
        (KEY, None, "daytona"),
        (KEY | V2_URL, None, "daytona"),
        (KEY | SELF_HOSTED, None, "daytona-v0"),
        (KEY, "daytona-v0", "daytona-v0"),
        (KEY, "offline", "offline"),
        (KEY | SELF_HOSTED | V2_URL, "daytona", "daytona"),
        (KEY | {"FLEET_RLM_PROVIDER": "offline"}, None, "offline"),
        (KEY | {"FLEET_RLM_PROVIDER": "offline"}, "auto", "daytona"),
        (KEY | {"APP_ENV": "production"}, None, "daytona"),
        ({"APP_ENV": "production"}, "offline", "offline"),
    ],
)
def test_which_provider_is_chosen(environment, asked, chosen):
    os.environ.update(environment)
    assert load_settings(provider=asked).resolve_provider() == chosen


@pytest.mark.parametrize("app_env", ["production", "Production"])
def test_production_never_falls_back_to_offline(app_env):
    os.environ["APP_ENV"] = app_env
    with pytest.raises(ConfigurationError, match=r"DAYTONA_API_KEY.*FLEET_RLM_PROVIDER=offline"):
        load_settings().resolve_provider()


@pytest.mark.parametrize("name", ["daytona", "daytona-v0"])
def test_daytona_needs_a_key(name):
    with pytest.raises(ConfigurationError, match=f"{name} needs DAYTONA_API_KEY"):
        load_settings(provider=name).resolve_provider()


def test_a_key_for_a_self_hosted_daytona_is_not_sent_to_the_cloud():
    os.environ.update(KEY | SELF_HOSTED)
    with pytest.raises(ConfigurationError, match=r"DAYTONA_API_URL.*daytona-v0"):
        load_settings(provider="daytona").resolve_provider()


def test_daytona_settings_come_from_the_file(tmp_path):
    file = tmp_path / "daytona.env"
    file.write_text("DAYTONA_API_KEY=dtn_secret\nDAYTONA_V2_API_URL=http://v2.test/\nDAYTONA_TARGET=eu\n")
    os.environ["FLEET_RLM_ENV_PATH"] = str(file)
    settings = load_settings()
    assert settings.daytona_api_key.get_secret_value() == "dtn_secret"
    assert (settings.daytona_v2_api_url, settings.daytona_target) == ("http://v2.test", "eu")
    assert settings.resolve_provider() == "daytona"
