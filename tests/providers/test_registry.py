"""A provider is one line in the registry, and needs only what all can do."""

import sys
import types

import pytest

from fleet_rlm import ConfigurationError, DaytonaInterpreter, DaytonaSandboxRuntime, SandboxSpec, list_snapshots
from fleet_rlm.config import load_settings
from fleet_rlm.providers.offline.provider import OfflineProvider
from fleet_rlm.providers.registry import PROVIDERS, provider_class
from fleet_rlm.providers.sizing import sized
from fleet_rlm.sandbox.provider import Provider


class Plain(Provider):
    name = "plain"

    def __init__(self):
        self._offline = OfflineProvider.from_settings(allow_unconfined=False)

    def create(self, request):
        return self._offline.create(request)

    def list_sandboxes(self):
        return self._offline.list_sandboxes()

    def delete_sandbox(self, sandbox_id):
        self._offline.delete_sandbox(sandbox_id)


@pytest.fixture
def plain(monkeypatch):
    monkeypatch.setitem(sys.modules, "plain_provider", types.SimpleNamespace(Plain=Plain))
    monkeypatch.setitem(PROVIDERS, "plain", "plain_provider:Plain")


@pytest.mark.parametrize("name", PROVIDERS)
def test_each_is_listed_under_its_own_name(name):
    assert provider_class(name).name == name


def test_one_line_is_enough_to_run_code(plain, monkeypatch):
    monkeypatch.setenv("FLEET_RLM_PROVIDER", "plain")
    assert load_settings().resolve_provider() == "plain"
    assert sized(SandboxSpec(), provider_class("plain"), 2**32) == SandboxSpec()
    with DaytonaInterpreter(provider="plain") as interp:
        assert (interp.execute("6 * 7"), interp.provider) == ("42", "plain")
        with pytest.raises(ConfigurationError, match=r"plain provider .* cannot be detached"):
            interp.detach()


@pytest.mark.parametrize(
    ("ability", "use"),
    [
        ("volumes", lambda runtime: runtime.list_volumes()),
        ("volumes", lambda runtime: runtime.delete_volume("notes")),
        ("volumes", lambda runtime: runtime.create_session(volume_name="notes")),
        ("snapshots", lambda runtime: runtime.create_session(SandboxSpec(snapshot="mine"))),
        ("snapshots", lambda runtime: list_snapshots(provider="plain")),
    ],
)
def test_what_it_lacks_is_refused(plain, ability, use):
    with pytest.raises(ConfigurationError, match=f"The plain provider has no {ability}"):
        use(DaytonaSandboxRuntime(provider="plain"))
