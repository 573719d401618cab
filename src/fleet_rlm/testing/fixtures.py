"""A pytest plugin. Enable it with `pytest_plugins = ["fleet_rlm.testing.fixtures"]` in the top `conftest.py`."""

import os
import re
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from fleet_rlm import testing
from fleet_rlm.observability.extras import QUIET_MLFLOW

if TYPE_CHECKING:
    from fleet_rlm.testing.emulator import Emulator

_REAL_SETTINGS = re.compile(
    r"(DAYTONA|DSPY|FLEET_RLM|POSTHOG)_.*|MLFLOW_(ENABLED|TRACKING_.*|EXPERIMENT|AUTO_START)|APP_ENV|DATABASE_URL|.*_API_KEY"
    r"|(HTTPS?|ALL|NO)_PROXY|(OPENAI|ANTHROPIC|(GOOGLE_)?GEMINI|OLLAMA(_CHAT)?)_(API_BASE|BASE_URL)|OLLAMA_HOST",
    re.IGNORECASE,
)
_KEPT_WHEN_LIVE = re.compile(r"DAYTONA_(API_KEY|(V[02]_)?API_URL)|(HTTPS?|ALL|NO)_PROXY", re.IGNORECASE)


def pytest_configure(config: pytest.Config) -> None:
    """Add the marker `live`, and keep LiteLLM and MLflow off the network."""
    config.addinivalue_line("markers", "live: runs on Daytona's cloud, with the DAYTONA_API_KEY of the environment")
    # LiteLLM downloads a price list when it is imported, which can be as early as collection.
    patch = pytest.MonkeyPatch()
    patch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    for name, value in QUIET_MLFLOW.items():
        patch.setenv(name, value)
    config.add_cleanup(patch.undo)


@pytest.fixture(scope="session")
def closed_url() -> Iterator[str]:
    """A loopback address that refuses connections. Its port stays bound, so that nothing else can listen there."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(autouse=True)
def clean_environment(
    request: pytest.FixtureRequest,
    monkeypatch: pytest.MonkeyPatch,
    tmp_path_factory: pytest.TempPathFactory,
    closed_url: str,
) -> None:
    """Hide the developer's keys, settings and data. Tests marked `live` keep what reaches Daytona."""
    live = request.node.get_closest_marker("live") is not None
    if live and not os.environ.get("DAYTONA_API_KEY"):
        pytest.skip("needs DAYTONA_API_KEY")
    for name in list(os.environ):
        if _REAL_SETTINGS.fullmatch(name) and not (live and _KEPT_WHEN_LIVE.fullmatch(name)):
            monkeypatch.delenv(name)
    folder = tmp_path_factory.mktemp("fleet-rlm")
    (folder / "empty.env").touch()
    (folder / "home").mkdir()
    monkeypatch.setenv("FLEET_RLM_ENV_PATH", str(folder / "empty.env"))
    monkeypatch.setenv("FLEET_RLM_HOME", str(folder / "home"))
    if not live:
        for name in "DAYTONA_V2_API_URL", "DAYTONA_V0_API_URL":  # Unset, they mean the cloud.
            monkeypatch.setenv(name, closed_url)


@pytest.fixture
def emulator(clean_environment: None, monkeypatch: pytest.MonkeyPatch) -> Iterator["Emulator"]:
    """A fresh emulator, which a plain `DaytonaInterpreter()` then uses."""
    with testing.Emulator() as running:
        for name, value in running.environment["daytona"].items():
            monkeypatch.setenv(name, value)
        yield running


@pytest.fixture
def emulator_v0(emulator: "Emulator", monkeypatch: pytest.MonkeyPatch) -> "Emulator":
    """The same emulator, through the provider `daytona-v0`."""
    for name, value in emulator.environment["daytona-v0"].items():
        monkeypatch.setenv(name, value)
    return emulator
