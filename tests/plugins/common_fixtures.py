import os
import pickle
import secrets
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import fleet_rlm
from fleet_rlm import DaytonaInterpreter, DaytonaSandboxRuntime
from fleet_rlm.testing import ScriptedLM


@pytest.fixture
def interp(provider):
    """An interpreter on each provider, which starts with its first cell."""
    interpreter = DaytonaInterpreter(timeout=60)
    yield interpreter
    interpreter.shutdown()


@pytest.fixture
def git():
    def run(folder, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()

    return run


@pytest.fixture
def repo(tmp_path, git):
    """Two commits on `main`. The first has the tag `v1` and the branch `old`."""
    folder = tmp_path / "a répo"
    folder.mkdir()
    git(folder, "init", "-q", "-b", "main")
    (folder / "version.txt").write_text("one")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "first")
    git(folder, "tag", "-am", "v1", "v1")
    git(folder, "branch", "old")
    (folder / "version.txt").write_text("two")
    (folder / "run.sh").write_text("#!/bin/sh\necho ran\n")
    (folder / "run.sh").chmod(0o755)
    (folder / "link").symlink_to("version.txt")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "second")
    return folder


@pytest.fixture(scope="session")
def warm_pythons():
    """Those that are idle."""
    yield (idle := [])
    for python in idle:
        python.communicate()


@pytest.fixture
def cli(warm_pythons, tmp_path_factory):
    """Runs `fleet-rlm` in a process of its own. Output is text; `stdin` is a few bytes."""

    def start_python():
        command = [sys.executable, "-P", Path(__file__).with_name("warm_python.py")]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)

    def run(*arguments, stdin=b""):
        folder = tmp_path_factory.mktemp("cli")
        arguments, outputs = list(map(str, arguments)), [folder / "stdout", folder / "stderr"]
        python = warm_pythons.pop() if warm_pythons else start_python()
        try:
            pickle.dump((arguments, dict(os.environ), os.getcwd(), stdin, outputs), python.stdin)
            python.stdin.flush()
            status = int(python.stdout.readline())
        except BaseException:  # The test's time is up, or Ctrl-C.
            os.killpg(python.pid, signal.SIGKILL)
            python.communicate()
            raise
        warm_pythons.append(python)
        done = subprocess.CompletedProcess(arguments, status, *(path.read_bytes().decode() for path in outputs))
        assert "fleet_rlm/" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture
def volume_name(provider):
    """The name of a volume that does not exist yet, and is deleted afterwards."""
    name = f"fleet-rlm-test-{secrets.token_hex(4)}"
    yield name
    if name in (runtime := DaytonaSandboxRuntime()).list_volumes():
        runtime.delete_volume(name)


@pytest.fixture
def make_agent():
    """Makes chat agents on a scripted model, which is `agent.lm`, and shuts them down afterwards."""
    with ExitStack() as agents:

        def make(*replies, **options):
            options.setdefault("lm", ScriptedLM(replies[0] if replies and callable(replies[0]) else replies))
            return agents.enter_context(fleet_rlm.DaytonaWorkbenchChatAgent(**options))

        yield make


@pytest.fixture
def tool(agent):
    """Calls a tool of the test module's `agent`, as its model would."""
    return lambda name, /, **args: agent.execute_command(name, args)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def no_certificates(request, monkeypatch):
    """Loading them is most of the cost of a new client, and servers on loopback speak plain HTTP."""
    if not request.node.get_closest_marker("live"):
        monkeypatch.delenv("SSL_CERT_FILE", raising=False)
        monkeypatch.setenv("SSL_CERT_DIR", os.devnull)
