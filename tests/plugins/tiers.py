"""The two tiers of the offline sandbox. The kernel itself refuses the namespaces, as it does in a container."""

import os

import pytest

from fleet_rlm.providers.offline import launch

BEST, PLAIN = "namespaces+landlock+seccomp", "landlock+seccomp"
CALLS = {"x86_64": {"unshare": 272, "mount": 165}, "aarch64": {"unshare": 97, "mount": 40}}


def before_the_warden(patch, line):
    patched = f"from _fleet_rlm_jail import landlock, libc, namespaces, seccomp\n{line}\nwarden.main("
    patch.setattr(launch, "_BOOT", launch._BOOT.replace("warden.main(", patched))
    patch.setattr(launch, "_refusals", {})


def refusing(call):
    number = CALLS[os.uname().machine][call]
    rule = f"seccomp._instruction(seccomp._LOAD, 0, 0, 0) + seccomp._among(({number},), seccomp._REFUSE)"
    return f"libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1); seccomp._load({rule} + seccomp._ALLOW, 0)"


def pytest_addoption(parser):
    parser.addoption("--no-namespaces", action="store_true", help="run every offline sandbox in the plain tier")


@pytest.fixture(scope="session", autouse=True)
def _no_namespaces_if_asked(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("no_namespaces"):
            before_the_warden(patch, refusing("unshare"))
        yield


@pytest.fixture
def pretend(monkeypatch):
    """Runs a line in the warden before it starts, to stand in for another kernel."""
    return lambda line: before_the_warden(monkeypatch, line)


@pytest.fixture(scope="session")
def _why_no_namespaces(tmp_path_factory):
    jailed = launch.spawn(["true"], folder=tmp_path_factory.mktemp("probe"), env={}, namespaces=True)
    jailed.kill()
    return "" if jailed.isolation == BEST else launch.why_no_namespaces()


@pytest.fixture
def best_tier(_why_no_namespaces, unavailable):
    if _why_no_namespaces:
        unavailable(f"this machine gives no namespaces: {_why_no_namespaces}")
    return BEST


@pytest.fixture
def plain_tier(pretend):
    pretend(refusing("unshare"))
    return PLAIN


@pytest.fixture(params=["best_tier", "plain_tier"])
def tier(request):
    """Each tier in turn, as the one that an offline sandbox gets. It is the name that `isolation` gives."""
    return request.getfixturevalue(request.param)
