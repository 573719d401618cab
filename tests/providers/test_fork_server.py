"""Sandboxes after a process's first are copies of one clean process."""

import os
import subprocess
import sys

import psutil
import pytest
from support import eventually

from fleet_rlm import DaytonaInterpreter, SandboxSpec
from fleet_rlm.errors import SandboxError
from fleet_rlm.providers.offline import launch
from fleet_rlm.providers.offline.fork_server import SERVER, Forked

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the fork server")

LOOK = """
import os, random
seen = random.random(), os.environ["WHO"], os.listdir(), len(os.listdir("/proc/self/fd")), hasattr(os, "mark")
open("mark", "w").close()
os.mark = 1
seen
"""


def look(who):
    with DaytonaInterpreter(sandbox_spec=SandboxSpec(env={"WHO": who})) as interp:
        return interp.run_cell(LOOK).value


def test_copies_share_nothing_and_have_no_more_descriptors(tier):
    SERVER._leave_to_parent()
    numbers, names, files, descriptors, marks = zip(*map(look, "abc"), strict=True)
    assert SERVER._running
    assert (len(set(numbers)), names, files, len(set(descriptors)), any(marks)) == (3, (*"abc",), ([],) * 3, 1, False)


def test_a_killed_server_costs_no_sandbox():
    look("first")
    with DaytonaInterpreter() as running:
        SERVER._running[0].kill()
        SERVER._running[0].wait()
        assert [look(who)[1] for who in "ab"] == ["a", "b"]
        assert running.execute("print(42)").strip() == "42"


def test_a_copy_that_comes_too_late_is_ended_and_reaped(tmp_path):
    look("first"), look("second")
    server, before = psutil.Process(SERVER._running[0].pid), set(psutil.Process().children())
    server.suspend()
    try:
        with open(os.devnull, "r+") as null, pytest.raises(SandboxError, match="did not start"):
            launch.spawn(None, folder=tmp_path, env={}, timeout=0.01, stdin=null, stdout=null, stderr=null)
    finally:
        server.resume()
    look("after the late one")
    eventually(lambda: set(psutil.Process().children()) <= before)


def test_a_copy_that_the_program_has_reaped_gets_no_signal(monkeypatch):
    with subprocess.Popen(["true"]) as reaped:
        pass
    signalled = []
    monkeypatch.setattr(os, "kill", lambda *arguments: signalled.append(arguments))
    Forked(reaped.pid).terminate()
    assert signalled == []


@pytest.mark.slow
def test_the_server_and_its_copies_end_with_a_killed_host():
    program = "import fleet_rlm; kept = [fleet_rlm.DaytonaInterpreter().__enter__() for _ in 'abc']; print(); input()"
    with subprocess.Popen([sys.executable, "-uc", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        host.stdout.readline()
        children = psutil.Process(host.pid).children()
        host.kill()
    assert len(children) == 4
    eventually(lambda: all(child.status() == "zombie" for child in psutil.wait_procs(children, 0.1)[1]))
