import gc
import ipaddress
import os
import shutil
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = [
    "fleet_rlm.testing.fixtures",
    "pytester",
    "api_client",
    "chat_server",
    "browsing",
    "collectors",
    "common_fixtures",
    "docker_engine",
    "terminals",
    "tiers",
]

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

# A run started in the background inherits Ctrl-C ignored, and would hand that to the programs that it tests.
signal.signal(signal.SIGINT, signal.default_int_handler)

live_test_is_running = False


def is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        return host in (None, "", "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def refuse_outside_hosts(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    elif event == "socket.getnameinfo":
        host = arguments[0][0]
    elif event in ("socket.connect", "socket.sendto", "socket.sendmsg") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if not (live_test_is_running or is_loopback(host)):
        # Not an OSError, which clients would take for a passing outage and retry.
        raise RuntimeError(f"A test that is not marked live tried to reach {host!r}")


sys.addaudithook(refuse_outside_hosts)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    global live_test_is_running
    live_test_is_running = item.get_closest_marker("live") is not None
    try:
        return (yield)
    finally:
        live_test_is_running = False


EMULATORS = {"daytona": "emulator", "daytona-v0": "emulator_v0"}
EMULATED = [pytest.param(name, marks=pytest.mark.matrix) for name in EMULATORS]
LIVE = [pytest.param(name, marks=pytest.mark.live) for name in ("live", "live-v0")]
SLOW_FIXTURES = {"browser", "cli", "docker_engine", "mlflow_uri", "pytester"}


def pytest_addoption(parser):
    parser.addoption("--matrix", action="store_true", help="repeat more than the contract on Docker and the emulator")


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers(config):
    """One more than the cores, as tests often wait. Starting workers takes longer than a few named files do."""
    cores = yield
    on_the_cloud = config.getoption("markexpr") == "live"  # An account has room for only so many sandboxes.
    return 0 if on_the_cloud or all(".py" in argument for argument in config.args) else cores + 1


def pytest_collection_modifyitems(config, items):
    """Each behaviour runs once, on `offline`. Only the contract runs on every provider."""

    def is_left_out(item):
        marks = {mark.name for mark in item.iter_markers()}
        if "matrix" not in marks:
            return False
        if "full_image" in marks and item.callspec.params.get("provider") == "docker":
            return True
        return "contract" not in marks and not config.getoption("matrix")

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


def pytest_itemcollected(item):
    """`make test-fast` leaves out what starts the emulator, a container, a browser, MLflow or the command line."""
    chosen = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = [one for one in chosen if isinstance(one, str)]
    on_daytona = "emulator" in item.fixturenames or any(one in [*EMULATORS, *EMULATORS.values()] for one in names)
    if on_daytona:
        item.add_marker("daytona")
    if on_daytona or "docker" in names or SLOW_FIXTURES & set(item.fixturenames):
        item.add_marker("slow")


def pytest_collection_finish():
    """Walking all that was imported makes each full collection a pause that tests with deadlines notice."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["offline", pytest.param("docker", marks=pytest.mark.matrix), *EMULATED, *LIVE])
def provider(request, clean_environment, monkeypatch):
    """Each provider in turn, as the one that a plain `DaytonaInterpreter()` uses."""
    monkeypatch.setenv("FLEET_RLM_PROVIDER", request.param.replace("live", "daytona"))
    emulator = request.getfixturevalue(EMULATORS[request.param]) if request.param in EMULATORS else None
    if request.param == "docker":
        request.getfixturevalue("docker_engine")
    yield request.param
    assert not (emulator and emulator.sandboxes), "a sandbox was left behind"


@pytest.fixture(scope="session")
def unavailable():
    """Call it, with the reason, to skip a test whose program is missing. In CI that is a failure."""
    return pytest.fail if os.environ.get("FLEET_RLM_TEST_NO_SKIPS") == "1" else pytest.skip


@pytest.fixture(scope="session")
def needs(unavailable):
    """Call it with the name of a program that the test cannot do without."""

    def needs(program):
        if not shutil.which(program):
            unavailable(f"needs {program} on PATH")

    return needs
