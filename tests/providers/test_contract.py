"""The contract holds for our providers and for the guide's, and fails for broken ones."""

import copy
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import dspy
import pytest
from support import eventually, step

from fleet_rlm import (
    RLM,
    CommandProvider,
    ConfigurationError,
    DaytonaInterpreter,
    SandboxError,
    SandboxInfo,
    SandboxPool,
    SandboxSpec,
    ask,
    evaluate,
    list_snapshots,
)
from fleet_rlm.providers import shipping
from fleet_rlm.providers.command import sandbox as command_sandbox
from fleet_rlm.testing import ProviderContract, ScriptedLM

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/ssh_provider"


@pytest.mark.contract
class TestOurs(ProviderContract):
    @pytest.fixture
    def provider(self, provider):
        return "auto"  # The outer fixture has set FLEET_RLM_PROVIDER.


class Here(CommandProvider):
    name = "here"

    def __init__(self, script='exec "$@"'):
        self.script = script

    def command(self, argv, spec):
        return ["sh", "-c", self.script, "sh", sys.executable, *argv[1:]]


@pytest.mark.slow
def test_the_example_installs_and_passes(tmp_path):
    guide = (ROOT / "docs/guides/add-a-provider.md").read_text()
    assert (EXAMPLE / "src/fleet_rlm_ssh/__init__.py").read_text().split("\n", 2)[2] in guide
    assert (EXAMPLE / "pyproject.toml").read_text() in guide
    assert (EXAMPLE / "test_contract.py").read_text() in guide
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    install = ["uv", "pip", "install", "--offline", "--no-index", "--no-cache", "--python", sys.executable]
    subprocess.run([*install, "--target", site, source], check=True)
    (tmp_path / "ssh").write_text('#!/bin/sh\necho Welcome\nshift 5\nexec sh -c "$1"\n')  # what sshd does
    (tmp_path / "ssh").chmod(0o700)
    env = os.environ | {"PYTHONPATH": str(site), "PATH": f"{tmp_path}:{os.environ['PATH']}", "SANDBOX_SSH_HOST": "box"}
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=source, env=env, check=True)
    command = [sys.executable, "-m", "fleet_rlm", "exec", "--provider", "ssh", "6 * 7"]
    assert subprocess.check_output(command, env=env, text=True).strip() == "42"


class Forgetful(Here):
    def create(self, request):
        request.spec.env.clear()
        return super().create(request)


class Truncating(Here):
    def create(self, request):
        sandbox = super().create(request)
        put = sandbox.put
        sandbox.put = lambda name, chunks, timeout, **_: put(name, [b"".join(chunks)[:-9]], timeout)
        return sandbox


class Leaking(Here):
    def create(self, request):
        self.made = super().create(request)
        return self.made

    def list_sandboxes(self):
        return [SandboxInfo(self.made.id, "started", {})]


def test_broken_providers_fail():
    contract = ProviderContract()
    with pytest.raises(AssertionError):
        contract.test_a_deleted_sandbox_is_not_listed(Leaking())
    with DaytonaInterpreter(provider=Truncating()) as interp, pytest.raises(dspy.CodeInterpreterError):
        contract.test_large_values_travel_both_ways(lambda: interp)
    with ExitStack() as started, pytest.raises(AssertionError):
        contract.test_the_environment_is_set(
            lambda **keywords: started.enter_context(DaytonaInterpreter(provider=Forgetful(), **keywords))
        )


def test_an_instance_goes_where_a_name_does(tmp_path):
    factory = pickle.loads(pickle.dumps(DaytonaInterpreter.factory(provider=Here())))
    with factory() as interp:
        assert (interp.execute("6 * 7"), interp.provider) == ("42", "here")
    here = Here()
    here.lock = threading.Lock()
    with SandboxPool(1, provider=here) as pool, dspy.context(lm=ScriptedLM([step("SUBMIT(a='yes')")])):
        assert copy.deepcopy(RLM("q -> a", interpreter_factory=pool))(q="?").a == "yes"
    (tmp_path / "note.txt").write_text("yes")
    lm = ScriptedLM([step("SUBMIT(answer='yes', citations=[])")] * 3)
    assert ask("Well?", tmp_path / "note.txt", provider=here, lm=lm).answer == "yes"


@pytest.mark.slow
def test_an_instance_serves_the_agent_and_an_evaluation(make_agent, tmp_path):
    agent = make_agent(provider=Here())
    assert agent.workspace.interpreter.execute("6 * 7") == "42"
    (tmp_path / "note.txt").write_text("yes")
    (tmp_path / "set.csv").write_text("question,paths,answer\nWell?,note.txt,yes\n")
    lm = ScriptedLM(lambda _: {"plan": "Read.", "code": "SUBMIT(open(files[0]).read())"})
    assert [each.score for each in evaluate(tmp_path / "set.csv", lm=lm, provider=Here()).outcomes] == [1]
    with pytest.raises(ConfigurationError, match=r"here.*snapshots"):
        list_snapshots(provider=Here())


@pytest.mark.slow
def test_the_relay_ends_with_its_host_though_the_driver_does_not_read(monkeypatch):
    deaf = shipping.pack({"__init__.py": "", "supervisor.py": "import time\ndef main(): time.sleep(60)"})
    monkeypatch.setattr(command_sandbox, "packed_driver", lambda: deaf)
    sandbox = Here().create(SimpleNamespace(spec=SandboxSpec(), receiver=None))
    try:
        sandbox.send(bytes(2**20))
        sandbox._stop()
        assert sandbox._process.wait(30) == 128 + signal.SIGKILL
    finally:
        sandbox.delete()


@pytest.mark.parametrize(
    ("provider", "spec", "message"),
    [
        (Here("echo no such host >&2; exit 255"), {}, "status 255.\nno such host"),
        (Here("echo fleet-rlm relay ready; exec yes"), {}, "not what the relay writes"),
        (Here(), {"network": False}, "cannot apply network"),
        (Here, {}, "an instance of Provider"),
    ],
)
def test_failures_are_explained(provider, spec, message):
    with pytest.raises((SandboxError, ConfigurationError), match=message):
        DaytonaInterpreter(provider=provider, sandbox_spec=SandboxSpec(**spec)).execute("1")


@pytest.mark.slow
def test_a_killed_host_leaves_nothing(tmp_path):
    host = (
        "import os, fleet_rlm\n"
        "class Here(fleet_rlm.CommandProvider):\n name = 'here'\n def command(self, argv, spec): return argv\n"
        "interp = fleet_rlm.DaytonaInterpreter(provider=Here())\n"
        "print(interp.execute('import os; print(os.getcwd())'), flush=True); os._exit(0)"
    )
    workspace = Path(subprocess.check_output([sys.executable, "-c", host], text=True).strip())
    assert workspace.name == "workspace"
    eventually(lambda: not workspace.parent.exists())


def test_a_broken_plug_in_stops_only_its_own_users(tmp_path, monkeypatch):
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[fleet_rlm.providers]\nbroken = absent:It\noffline = absent:It\nodd = os:sep"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name, message in ("broken", "could not be loaded.*absent"), ("odd", "must be a subclass of Provider"):
        with pytest.raises(ConfigurationError, match=message):
            DaytonaInterpreter(provider=name).execute("1")
    with DaytonaInterpreter(provider="offline") as interp:
        assert interp.execute("1") == "1"
