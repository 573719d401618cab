"""What a server starts with, and what it refuses to start with."""

import secrets

import pytest

from fleet_rlm.config import load_settings
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.server import MCPRuntimeConfig, ServerRuntimeConfig

STRONG = secrets.token_hex(32)


def test_it_is_closed_by_default():
    config = ServerRuntimeConfig()
    assert (config.host, config.roots, config.allowed_origins, config.is_shared) == ("127.0.0.1", (), (), False)
    assert config.token != ServerRuntimeConfig().token


def test_one_settings_object_feeds_both_and_an_argument_beats_it(env_file, tmp_path):
    url = "postgresql://me:hunter2@localhost/db"
    env_file.write_text(f"DATABASE_URL={url}\nFLEET_RLM_JWT_SECRET=hunter2\nFLEET_RLM_ALLOWED_HOSTS=a.test, b.test")
    settings = load_settings(home=tmp_path)
    server, mcp = ServerRuntimeConfig(settings), MCPRuntimeConfig(settings)
    assert (server.home, server.database_url) == (mcp.home, mcp.database_url) == (tmp_path, url)
    assert (server.is_shared, mcp.is_shared, server.allowed_hosts) == (True, False, ("a.test", "b.test"))
    assert ServerRuntimeConfig(allowed_hosts=["c.test"]).allowed_hosts == ("c.test",)
    assert "hunter2" not in f"{server!r} {mcp!r} {settings!r} {settings.masked()}"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"jwt_secret": "hunter2"}, "FLEET_RLM_JWT_SECRET"),
        ({"jwt_secret": "hunter2" * 9}, "FLEET_RLM_JWT_SECRET"),
        ({"token": "hunter2"}, "FLEET_RLM_TOKEN"),
        ({"jwt_secret": STRONG, "allowed_origins": "https://a.test,*"}, "FLEET_RLM_ALLOWED_ORIGINS"),
    ],
)
def test_production_refuses(monkeypatch, options, named):
    ServerRuntimeConfig(**options)
    monkeypatch.setenv("APP_ENV", "Production")
    ServerRuntimeConfig(jwt_secret=STRONG)
    with pytest.raises(ConfigurationError, match=named) as raised:
        ServerRuntimeConfig(**options)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jwks_url": "https://login.test", "jwt_issuer": "i"}, "FLEET_RLM_JWT_AUDIENCE"),
        ({"jwks_url": "http://login.test", "jwt_issuer": "i", "jwt_audience": "a"}, "https://"),
        ({"jwks_url": "https://login.test", "jwt_secret": STRONG}, "not both"),
        ({"roots": ["no such folder"]}, "is not a folder"),
        ({"host": ""}, "host"),
        ({"prot": 1}, "prot"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ConfigurationError, match=message):
        ServerRuntimeConfig(**options)


def test_a_shared_server_offers_neither_its_data_nor_its_settings(tmp_path, env_file):
    (users := tmp_path / "users").mkdir()
    for root in tmp_path, users, env_file.parent:
        ServerRuntimeConfig(home=tmp_path, roots=[root])
        with pytest.raises(ConfigurationError, match="overlaps"):
            ServerRuntimeConfig(home=tmp_path, roots=[root], jwt_secret=STRONG)


def test_a_shared_server_offers_neither_its_database_nor_the_temporary_folder(tmp_path, monkeypatch):
    (root := tmp_path / "root").mkdir()
    ServerRuntimeConfig(roots=[root], jwt_secret=STRONG)
    with pytest.raises(ConfigurationError, match="overlaps"):
        ServerRuntimeConfig(roots=[root], jwt_secret=STRONG, database_url=f"sqlite:///{root}/chats.db")
    monkeypatch.setattr("tempfile.tempdir", str(root))
    with pytest.raises(ConfigurationError, match="overlaps"):
        ServerRuntimeConfig(roots=[root], jwt_secret=STRONG)


def test_a_token_that_a_browser_cannot_send_is_refused():
    with pytest.raises(ConfigurationError, match="only letters"):
        ServerRuntimeConfig(token="bm90/a3JlYWw=")
