import json
import os
import traceback

import dspy
import pytest

from fleet_rlm.config import (
    configure_planner_from_env,
    get_delegate_lm_from_env,
    get_planner_lm_from_env,
    load_settings,
)
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.testing.scripted import ScriptedServer

CLEAN = "DAYTONA_API_KEY=dtn_secret\nDAYTONA_TARGET=eu\nDSPY_LM_MAX_TOKENS=512\n"


@pytest.fixture(autouse=True)
def dotenv(tmp_path, monkeypatch, mocker):
    """An empty environment, and an empty `.env` in the working directory."""
    mocker.patch.dict(os.environ, {"HOME": str(tmp_path), "LITELLM_LOCAL_MODEL_COST_MAP": "True"}, clear=True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").touch()
    return tmp_path / ".env"


def test_defaults(tmp_path):
    settings = load_settings()
    assert (settings.provider, settings.allow_unconfined, settings.daytona_api_key) == ("auto", False, None)
    assert settings.home.name == "fleet-rlm"
    assert settings.home.is_relative_to(tmp_path)


def test_an_argument_beats_the_environment_which_beats_the_file(dotenv):
    dotenv.write_text("DAYTONA_TARGET=file")
    assert load_settings().daytona_target == "file"
    os.environ["DAYTONA_TARGET"] = "environment"
    assert load_settings().daytona_target == "environment"
    assert load_settings(daytona_target=None).daytona_target == "environment"
    assert load_settings(daytona_target="argument").daytona_target == "argument"


def test_false_is_an_argument():
    os.environ["FLEET_RLM_ALLOW_UNCONFINED"] = "1"
    assert load_settings().allow_unconfined
    assert not load_settings(allow_unconfined=False).allow_unconfined


def test_an_empty_variable_is_not_set(dotenv):
    dotenv.write_text(CLEAN)
    os.environ.update(DAYTONA_TARGET="", FLEET_RLM_PROVIDER="")
    assert (load_settings().daytona_target, load_settings().provider) == ("eu", "auto")


def test_an_edit_is_seen_at_once_and_the_environment_is_left_alone(dotenv):
    for target in ("eu", "us"):
        dotenv.write_text(f"DAYTONA_TARGET={target}")
        assert load_settings().daytona_target == target
    assert "DAYTONA_TARGET" not in os.environ


def test_the_nearest_file_upward_is_read_unless_one_is_named(dotenv, tmp_path, monkeypatch):
    dotenv.write_text("DAYTONA_TARGET=far\nAPP_ENV=far")
    (tmp_path / "a/b/.env").mkdir(parents=True)  # a virtual environment
    (tmp_path / "a/.env").write_text("DAYTONA_TARGET=near")
    monkeypatch.chdir(tmp_path / "a/b")
    assert (load_settings().daytona_target, load_settings().app_env) == ("near", "local")
    os.environ["FLEET_RLM_ENV_PATH"] = "~/.env"
    assert load_settings().daytona_target == "far"


def test_a_named_file_must_exist():
    os.environ["FLEET_RLM_ENV_PATH"] = "typo.env"
    with pytest.raises(ConfigurationError, match=r"typo\.env.*FLEET_RLM_ENV_PATH"):
        load_settings()


@pytest.mark.parametrize("home", ["~/data", "data"])
def test_home_is_absolute(home, tmp_path):
    os.environ["FLEET_RLM_HOME"] = home
    assert load_settings().home == tmp_path / "data"


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.rstrip(),
        "export DAYTONA_API_KEY='dtn_secret'\nexport DAYTONA_TARGET=\"eu\"\n  DSPY_LM_MAX_TOKENS = 512  \n",
        "# clé\n\n" + CLEAN.replace("eu", "eu # région") + "# FLEET_RLM_PROVIDER=offline\n",
        CLEAN + 'FLEET_RLM_PROVIDER=\nDAYTONA_API_URL=""\nDSPY_LM_MODEL= # later\nFLEET_RLM_HOME\n',
        'PORT=x\nprovider=aws\nhome=/srv\nPEM="a\nb"\nsource other.sh\n' + CLEAN,
        "REGION=eu\n" + CLEAN.replace("=eu", "=${REGION}"),
    ],
    ids=["bom", "crlf", "no-last-newline", "export-quotes-spaces", "comments", "empty", "other-programs", "reference"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(dotenv, saved):
    dotenv.write_text(CLEAN)
    clean = load_settings()
    assert clean.daytona_api_key.get_secret_value() == "dtn_secret"
    dotenv.write_bytes(saved.encode())
    assert load_settings() == clean


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_utf16_is_named(dotenv, encoding):
    dotenv.write_text(CLEAN, encoding=encoding)
    with pytest.raises(ConfigurationError, match=r"\.env is not UTF-8.*UTF-16"):
        load_settings()


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("FLEET_RLM_PROVIDER", "nowhere"),
        ("FLEET_RLM_ALLOW_UNCONFINED", "maybe"),
        ("DSPY_LM_MAX_TOKENS", "16k"),
        ("DSPY_DELEGATE_LM_MAX_TOKENS", "0"),
        ("DSPY_LM_MODEL_TYPE", "text"),
        ("DSPY_LM_CACHE", "maybe"),
        *(("DSPY_LM_TIMEOUT", seconds) for seconds in ("0", "5m", "inf", "nan")),
        ("DAYTONA_API_URL", "localhost:3000"),
        ("DSPY_LM_API_BASE", "http://[::1/v1"),
        ("DSPY_LM_API_KEY", "two words"),
    ],
)
def test_a_bad_value_names_its_key_and_where_it_is(dotenv, variable, value):
    dotenv.write_text(f"{variable}={value}")
    with pytest.raises(ConfigurationError, match=f"{variable} in {dotenv}: "):
        load_settings()
    os.environ[variable] = value
    with pytest.raises(ConfigurationError, match=f"Bad {variable}: "):
        load_settings()


def test_a_bad_argument_is_named():
    with pytest.raises(ConfigurationError, match=r"Bad provider: .*'offline'"):
        load_settings(provider="nowhere")
    with pytest.raises(ConfigurationError, match="Unknown setting: provder"):
        load_settings(provder="offline")


@pytest.mark.parametrize("line", ["{}=“hunter2”", '{}="hunter2', "{}: hunter2", "set {}=hunter2"])
def test_a_mistyped_key_is_refused_and_not_shown(dotenv, line):
    dotenv.write_text(line.format("DAYTONA_API_KEY"), encoding="utf-8")
    with pytest.raises(ConfigurationError, match="DAYTONA_API_KEY") as caught:
        load_settings()
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_secrets_are_masked():
    os.environ.update(
        DAYTONA_API_KEY="hunter2",
        DSPY_LM_API_KEY="hunter2",
        DSPY_DELEGATE_LM_API_KEY="hunter2",
        DSPY_LM_API_BASE="https://me:hunter2@gateway.test/v1?key=hunter2",
        FLEET_RLM_HOME="/data",
    )
    settings = load_settings()
    masked = settings.masked()
    assert "hunter2" not in json.dumps(masked) + repr(settings) + str(settings)
    assert masked["DSPY_LM_API_BASE"] == "https://********@gateway.test/v1?********"
    assert (masked["DAYTONA_API_KEY"], masked["DAYTONA_TARGET"]) == ("********", None)
    assert masked["FLEET_RLM_HOME"] == "/data"


def connection(lm):
    return lm.model, lm.kwargs.get("api_key"), lm.kwargs.get("api_base")


def test_no_model():
    assert get_planner_lm_from_env() is None
    assert get_delegate_lm_from_env() is None
    assert configure_planner_from_env() is False


def test_configure_makes_the_planner_the_default(mocker):
    configure = mocker.patch.object(dspy, "configure")
    os.environ.update(DSPY_LM_MODEL="anthropic/big", DSPY_LM_MAX_TOKENS="512")
    assert configure_planner_from_env() is True
    lm = configure.call_args.kwargs["lm"]
    assert (lm.model, lm.kwargs["max_tokens"]) == ("anthropic/big", 512)


def test_the_order_of_keys(dotenv):
    os.environ["DSPY_LM_MODEL"] = "openai/big"
    dotenv.write_text("OPENAI_API_KEY=vendor-file")
    assert get_planner_lm_from_env().kwargs["api_key"] == "vendor-file"
    os.environ["OPENAI_API_KEY"] = "vendor"
    assert get_planner_lm_from_env().kwargs["api_key"] == "vendor"
    dotenv.write_text("DSPY_LLM_API_KEY=file")
    assert get_planner_lm_from_env().kwargs["api_key"] == "file"
    for variable in ("DSPY_LM_API_KEY", "DSPY_LLM_API_KEY"):
        os.environ[variable] = variable
        assert get_planner_lm_from_env().kwargs["api_key"] == variable


@pytest.mark.parametrize(
    ("model", "variable"),
    [
        ("anthropic/big", "ANTHROPIC_API_KEY"),
        ("gpt-4o", "OPENAI_API_KEY"),
        ("gemini/big", "GOOGLE_API_KEY"),
        ("together_ai/big", "TOGETHER_API_KEY"),
        ("mistral/big", "MISTRAL_API_KEY"),
    ],
)
def test_a_vendors_own_key_is_found_in_the_file(dotenv, model, variable):
    dotenv.write_text(f"DSPY_LM_MODEL={model}\nGROQ_API_KEY=other\n{variable}=mine")
    assert connection(get_planner_lm_from_env()) == (model, "mine", None)


def test_a_vendors_key_goes_to_the_address_beside_it(dotenv):
    dotenv.write_text("DSPY_LM_MODEL=openai/big\nOPENAI_API_KEY=k\nOPENAI_BASE_URL=http://gateway.test/v1")
    assert connection(get_planner_lm_from_env()) == ("openai/big", "k", "http://gateway.test/v1")


@pytest.mark.parametrize("model", ["openai/local", "llama3:8b", "openai/Qwen/Qwen3-8B", "hosted_vllm/local"])
def test_a_local_server_needs_no_key(model):
    with ScriptedServer(["pong"]) as server:
        os.environ.update(DSPY_LM_MODEL=model, DSPY_LM_API_BASE=server.url + "/")
        lm = get_planner_lm_from_env()
        assert lm("ping", cache=False) == ["pong"]
        lm.close()


@pytest.mark.parametrize(("model", "max_tokens"), [("openai/", "99"), ("openai/gpt-5", "99")])
def test_what_dspy_refuses_names_the_keys(model, max_tokens):
    os.environ.update(DSPY_LM_MODEL=model, DSPY_LM_MAX_TOKENS=max_tokens)
    with pytest.raises(ConfigurationError, match="DSPY_LM_MODEL or DSPY_LM_MAX_TOKENS"):
        get_planner_lm_from_env()


@pytest.mark.parametrize(
    ("delegate", "expected"),
    [
        ({}, ("openai/big", "planner", "http://a.test")),
        ({"MODEL": "openai/small"}, ("openai/small", "planner", "http://a.test")),
        ({"API_KEY": "own"}, ("openai/big", "own", "http://a.test")),
        ({"MODEL": "anthropic/small"}, ("anthropic/small", "vendor", None)),
        ({"MODEL": "anthropic/small", "API_BASE": "http://a.test"}, ("anthropic/small", "planner", "http://a.test")),
        ({"API_BASE": "http://b.test"}, ("openai/big", "no-key", "http://b.test")),
    ],
)
def test_the_delegate_falls_back_to_the_planner_but_keeps_its_key_from_other_services(delegate, expected):
    os.environ.update(DSPY_LM_MODEL="openai/big", DSPY_LM_API_KEY="planner", DSPY_LM_API_BASE="http://a.test")
    os.environ.update(DSPY_LM_MAX_TOKENS="512", ANTHROPIC_API_KEY="vendor")
    os.environ.update({f"DSPY_DELEGATE_LM_{name}": value for name, value in delegate.items()})
    lm = get_delegate_lm_from_env()
    assert connection(lm) == expected
    assert lm.kwargs["max_tokens"] == 512


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("export DSPY_LM_MODEL=openai/x DSPY_LLM_API_KEY=sk-secret", "a line of its own"),
        ("DSPY_LM_MODEL=“openai/x”", "straight quotes"),
        ("FLEET_RLM_HOME=$HOME/data", r"as \${NAME}"),
        ("DAYTONA_API_KEY=$(secret)", "commands are not run"),
        ('$env:DAYTONA_API_KEY="sk-secret"', "write DAYTONA_API_KEY=value"),
        ("\ufeffDAYTONA_API_KEY=sk-secret", "write DAYTONA_API_KEY=value"),
    ],
)
def test_a_line_from_a_shell_or_a_web_page_is_not_misread(dotenv, line, remedy):
    others = 'ARGS="-e APP_ENV=test"\nBIN=$HOME/bin\nDAYTONA_TARGET=eu # or DAYTONA_TARGET=us\n'
    dotenv.write_text(others)
    assert load_settings().daytona_target == "eu"
    dotenv.write_text(others + line, encoding="utf-8")
    with pytest.raises(ConfigurationError, match=remedy) as refusal:
        load_settings()
    assert "secret" not in str(refusal.value)
