"""No test reaches an outside host or a real key. The guard is shown audit events, never a real connection."""

import os
import shlex
import socket
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest


def events(host):
    return [
        ("socket.getaddrinfo", host, 443, 0, 0, 0),
        ("socket.gethostbyname", host),
        ("socket.gethostbyaddr", host),
        ("socket.getnameinfo", (host, 443)),
        *((f"socket.{verb}", None, (host, 443)) for verb in ("connect", "sendto", "sendmsg")),
    ]


@pytest.mark.parametrize("host", ["host.invalid", b"host.invalid", "localhost.invalid", "192.0.2.1", "2001:db8::1"])
def test_the_guard_refuses_outside_hosts(host):
    for event in events(host):
        with pytest.raises(RuntimeError, match="not marked live"):
            sys.audit(*event)


@pytest.mark.parametrize("host", ["localhost", b"localhost", "127.0.0.1", "127.0.0.2", "::1"])
def test_the_guard_allows_loopback(host):
    for event in events(host):
        sys.audit(*event)


def test_daytonas_address_is_a_port_where_nothing_can_listen():
    url = urlsplit(os.environ["DAYTONA_V2_API_URL"])
    assert url.hostname == "127.0.0.1"
    with pytest.raises(OSError, match="in use"), socket.socket() as listener:
        listener.bind((url.hostname, url.port))
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((url.hostname, url.port))


SUITE = """
import os, sys, pytest

def test_plain():
    assert "real" not in os.environ.values()
    assert os.path.getsize(os.environ["FLEET_RLM_ENV_PATH"]) == 0
    assert os.listdir(os.environ["FLEET_RLM_HOME"]) == []
    assert os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] == "True"

@pytest.mark.live
def test_live():
    kept = {name for name, value in os.environ.items() if value == "real"}
    assert kept == {"DAYTONA_API_KEY", "DAYTONA_V2_API_URL", "https_proxy"}
    sys.audit("socket.gethostbyname", "host.invalid")

def test_guarded_again():
    with pytest.raises(RuntimeError):
        sys.audit("socket.gethostbyname", "host.invalid")
"""


@pytest.mark.parametrize(("has_key", "outcomes"), [(True, {"passed": 3}), (False, {"passed": 2, "skipped": 1})])
def test_only_live_tests_see_the_daytona_key(pytester, monkeypatch, has_key, outcomes):
    real = ["DAYTONA_V2_API_URL", "DSPY_LM_MODEL", "FLEET_RLM_PROVIDER", "APP_ENV", "OPENAI_API_KEY", "https_proxy"]
    for name in real + ["DAYTONA_API_KEY"] * has_key:
        monkeypatch.setenv(name, "real")
    pytester.makeconftest((Path(__file__).parents[1] / "conftest.py").read_text())
    pytester.makepyfile(SUITE)
    pytester.makeini(f"[pytest]\npythonpath = {shlex.quote(str(Path(__file__).parents[1] / 'plugins'))}")
    pytester.runpytest_subprocess().assert_outcomes(**outcomes)
