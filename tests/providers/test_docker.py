"""What is particular to Docker. The `docker` command is the witness of what the engine was asked for."""

import gc
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from support import eventually

from fleet_rlm import (
    ConfigurationError,
    ConfinementError,
    DaytonaInterpreter,
    DaytonaSandboxRuntime,
    ExecutionCrashed,
    ImageError,
    SandboxError,
    SandboxSpec,
)
from fleet_rlm.interpreter import runtime
from fleet_rlm.interpreter.equipment import is_sealed
from fleet_rlm.providers import automatic
from fleet_rlm.providers.docker.images import DEFAULT_IMAGE
from fleet_rlm.providers.docker.provider import DockerProvider
from fleet_rlm.providers.offline import launch
from fleet_rlm.sandbox.snapshots import SnapshotRecipe

slow = pytest.mark.slow
sdk_drops_a_socket = pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning")  # when it cannot connect


@pytest.fixture(autouse=True)
def own_docker_config(monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))


@pytest.fixture
def unused_socket(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/s")
        yield Path(folder, "s")
    gc.collect()


@pytest.fixture
def cannot_confine(monkeypatch):
    def refuse():
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", "win32")
            require_supported_system()

    require_supported_system = launch.require_supported_system
    monkeypatch.setattr(launch, "require_supported_system", refuse)
    monkeypatch.setattr(automatic, "_offline_starts", automatic._offline_starts.__wrapped__)
    monkeypatch.setattr(runtime, "_announced", threading.Lock())
    monkeypatch.delenv("FLEET_RLM_PROVIDER", raising=False)


def docker(*arguments, **options):
    return subprocess.run(["docker", *arguments], check=True, stdout=subprocess.PIPE, **options).stdout.decode()


def on_docker(volume_name=None, **spec):
    return DaytonaInterpreter(provider="docker", sandbox_spec=SandboxSpec(**spec), volume_name=volume_name)


def exists(name):
    return name in docker("ps", "--all", "--format", "{{.Names}}")


@slow
def test_a_container_is_safe_by_default_and_has_what_the_spec_asks(docker_engine):
    with on_docker(cpu=0.5, memory_mib=300, env={"TOKEN": "hush"}) as interp:
        status = interp.execute("print(open('/proc/self/status').read())")
        assert (
            interp.execute("import os, socket; print(os.environ['TOKEN'], socket.if_nameindex()[0])").strip()
            == "hush (1, 'lo')"
        )
        assert is_sealed(interp.session)
        inspected = docker("inspect", interp.session.sandbox_id)
    assert all(line in status for line in ("Uid:\t65534", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1"))
    (container,) = json.loads(inspected)
    wanted = {"NetworkMode": "none", "PidsLimit": 1024, "NanoCpus": 5 * 10**8, "Memory": 300 * 2**20}
    assert wanted.items() <= container["HostConfig"].items()
    assert (container["Mounts"], container["LogPath"]) == ([], "")
    assert "hush" not in inspected


@pytest.mark.parametrize("spec", [{"network": ["pypi.org"]}, {"disk_mib": 9}, {"file_size_mib": 9}])
def test_what_it_cannot_honour_is_refused(spec):
    with pytest.raises(ConfigurationError, match=f"SandboxSpec.{next(iter(spec))}"), on_docker(**spec) as interp:
        interp.execute("1")


@slow
def test_no_container_outlives_a_killed_host_even_if_its_fork_lives_on(docker_engine):
    program = """
import os, sys
from fleet_rlm import DaytonaInterpreter
interp = DaytonaInterpreter(provider="docker")
interp.execute("1")
name = interp.session.sandbox_id
if not os.fork():
    print(name, flush=True)
    sys.stdin.read()
    os._exit(0)
interp.execute("while True: pass")
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        try:
            name = host.stdout.readline().decode().strip()
            assert name in [sandbox.id for sandbox in DockerProvider().list_sandboxes()]
        finally:
            os.kill(host.pid, signal.SIGKILL)
        eventually(lambda: not exists(name))


@slow
def test_orphans_do_not_use_up_its_processes(docker_engine):
    with on_docker() as interp:
        pid = interp.execute("import os; print(os.popen('sleep 0.1 & echo $!').read())").strip()
        eventually(lambda: interp.execute(f"os.path.exists('/proc/{pid}')") == "False", within=10)


@slow
def test_running_out_of_memory_says_so(docker_engine):
    with on_docker(memory_mib=100) as interp:
        interp.execute("kept = 1")
        with pytest.raises(ExecutionCrashed, match="memory"):
            interp.execute("hog = b'x' * 2**29")
        assert interp.execute("kept") == "1"
    with pytest.raises(SandboxError, match=r"12 MiB of memory\. Raise"), on_docker(memory_mib=12) as interp:
        interp.execute("1")


@slow
def test_a_volume_outlasts_its_container(docker_engine):
    name, sandboxes = secrets.token_hex(4), DaytonaSandboxRuntime(provider="docker")
    with on_docker(name) as interp:
        interp.execute("open('/volume/note', 'w').write('kept')")
    with on_docker(name) as interp:
        assert interp.execute("print(open('/volume/note').read())").strip() == "kept"
    sandboxes.delete_volume(name)
    assert name not in sandboxes.list_volumes()


@slow
def test_a_snapshot_is_an_image_and_a_failed_build_leaves_none(docker_engine):
    provider, name = DockerProvider(), secrets.token_hex(4)
    with pytest.raises(ImageError, match="No module named pip"):
        provider.build_snapshot(SnapshotRecipe(name, ("six",)), print, 60)
    with pytest.raises(ImageError, match="snapshot build"), on_docker(snapshot=name) as interp:
        interp.execute("1")
    provider.build_snapshot(SnapshotRecipe(name, ()), print, 60)
    with on_docker(snapshot=name) as interp:
        interp.execute("1")
        image = docker("inspect", "--format", "{{.Config.Image}}", interp.session.sandbox_id)
    assert image == f"fleet-rlm-snapshot:{name}\n"
    provider.delete_snapshot(name)
    assert provider.find_snapshot(name) is None


@slow
def test_an_image_that_is_missing_or_has_no_python_says_so(docker_engine, closed_url):
    missing = closed_url.removeprefix("http://") + "/missing"
    with pytest.raises(ImageError, match="could not be pulled"), on_docker(image=missing) as interp:
        interp.execute("1")
    empty = docker("import", "-", input=bytes(1024)).strip()
    with pytest.raises(ImageError, match="as `python3` on its PATH"), on_docker(image=empty) as interp:
        interp.execute("1")
    docker("rmi", empty)


def test_a_container_of_another_program_is_left_alone(docker_engine):
    other = docker("create", "--network", "none", DEFAULT_IMAGE, "python3").strip()
    with pytest.raises(SandboxError, match="left alone"):
        DockerProvider().delete_sandbox(other)
    docker("rm", other)


def test_it_follows_the_current_context(docker_engine, monkeypatch):
    docker("context", "create", "mine", "--docker", f"host={docker_engine}")
    Path(os.environ["DOCKER_CONFIG"], "config.json").write_text('{"currentContext": "mine"}')
    monkeypatch.delenv("DOCKER_HOST")
    provider = DockerProvider()
    assert provider._engine.address == docker_engine
    assert docker_engine in provider.check()
    monkeypatch.setenv("DOCKER_CONTEXT", "gone")
    with pytest.raises(ConfigurationError, match="context does not exist"):
        DockerProvider()


@sdk_drops_a_socket
def test_no_engine_and_a_stopped_engine_say_what_to_do(unused_socket):
    with pytest.raises(SandboxError, match=r"There is no Docker engine at unix://.*Install or start"):
        DockerProvider().check()
    with socket.socket(socket.AF_UNIX) as stopped:
        stopped.bind(str(unused_socket))
    with pytest.raises(SandboxError, match=r"is not running\. Start it"):
        DockerProvider().check()


@sdk_drops_a_socket
def test_no_permission_says_what_to_do(unused_socket):
    with socket.socket(socket.AF_UNIX) as engine:
        engine.bind(str(unused_socket))
    unused_socket.chmod(0)
    provider, user = DockerProvider(), os.geteuid()
    with pytest.raises(SandboxError):
        provider.check()  # loads what the SDK imports late, which another user may not be able to read
    os.seteuid(user or 65534)  # Root may use any socket.
    try:
        with pytest.raises(SandboxError, match="Join the group `docker`"):
            provider.check()
    finally:
        os.seteuid(user)


def test_auto_prefers_offline_where_that_can_confine(docker_engine, monkeypatch):
    monkeypatch.delenv("FLEET_RLM_PROVIDER", raising=False)
    assert runtime.choose_provider("auto").name == "offline"


def test_auto_gives_docker_elsewhere_and_says_so_once(docker_engine, cannot_confine, capsys):
    assert [runtime.choose_provider("auto").name for _ in range(2)] == ["docker", "docker"]
    assert capsys.readouterr().err.count("it runs in Docker") == 1


@sdk_drops_a_socket
def test_auto_names_all_the_ways_when_no_engine_answers(unused_socket, cannot_confine, capsys):
    with pytest.raises(ConfinementError, match=r"DAYTONA_API_KEY.*start Docker.*\.\[docker\].*WSL 2"):
        runtime.choose_provider("auto")
    assert capsys.readouterr().err == ""
