"""Sandboxes after a process's first are copies of one clean process."""

import os
import subprocess
import sys
import threading

import dspy
import psutil
import pytest
from support import eventually

from fleet_rlm import DaytonaInterpreter, DaytonaSandboxRuntime, SandboxSpec
from fleet_rlm.errors import SandboxError
from fleet_rlm.providers.offline import launch
from fleet_rlm.providers.offline.fork_server import SERVER, Forked
from fleet_rlm.providers.offline.sandbox import OfflineSandbox
from fleet_rlm.testing import ScriptedLM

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


def test_copies_that_run_at_once_share_no_folder_pipe_or_socket(tier):
    code = """
import os, stat, tempfile
ends = []
for descriptor in range(256):
    try:
        status = os.fstat(descriptor)
    except OSError:
        continue
    if not stat.S_ISCHR(status.st_mode):
        ends.append(status)
folders = map(os.stat, [".", os.environ["HOME"], tempfile.gettempdir(), ARTIFACTS_PATH])
{(status.st_dev, status.st_ino) for status in [*ends, *folders]}
"""
    look("first")
    with DaytonaInterpreter() as one, DaytonaInterpreter() as other:
        ones, others = one.run_cell(code).value, other.run_cell(code).value
    assert len(ones) == len(others) >= 8
    assert ones.isdisjoint(others)


def test_a_copy_loads_no_module_for_an_ordinary_cell():
    look("first")
    with DaytonaInterpreter() as interp:
        before = interp.execute("sorted(__import__('sys').modules)")
        interp.run_cell("import os")
        assert interp.execute("sorted(__import__('sys').modules)") == before


def test_an_rlm_answers_before_its_sandbox_is_deleted_and_a_listing_waits_for_that(monkeypatch):
    answered, delete = threading.Event(), OfflineSandbox.delete
    monkeypatch.setattr(OfflineSandbox, "delete", lambda sandbox: (answered.wait(10), delete(sandbox)))
    with dspy.context(lm=ScriptedLM.cells("SUBMIT(answer=ARTIFACTS_PATH)")):
        folder = dspy.RLM("text -> answer", interpreter_factory=DaytonaInterpreter.factory())(text="a").answer
    assert os.path.exists(os.path.dirname(folder))
    answered.set()
    DaytonaSandboxRuntime().list_sandboxes()
    assert not os.path.exists(os.path.dirname(folder))


@pytest.mark.slow
def test_a_host_that_exits_right_after_an_rlm_leaves_nothing(tmp_path):
    program = """
import dspy, fleet_rlm.testing, psutil
rlm = dspy.RLM("text -> answer", interpreter_factory=fleet_rlm.DaytonaInterpreter.factory())
start = "start_background_process('sleep 600')"
for _ in "ab":
    with dspy.context(lm=fleet_rlm.testing.ScriptedLM.cells(start, "SUBMIT(answer='a')")):
        rlm(text="a")
print(*[child.pid for child in psutil.Process().children(recursive=True)])
"""
    pids = subprocess.check_output([sys.executable, "-c", program], env={**os.environ, "TMPDIR": str(tmp_path)}).split()
    assert pids
    assert [pid for pid in pids if psutil.pid_exists(int(pid))] == list(tmp_path.glob("fleet-rlm-*")) == []


@pytest.mark.slow
def test_a_worker_process_that_ends_right_after_an_rlm_leaves_no_checkout(tmp_path, repo):
    program = """
import dspy, fleet_rlm.testing, multiprocessing, sys, threading
def work():
    fleet_rlm.DaytonaSandboxSession.discard = lambda _: threading.Event().wait()  # The process ends first.
    factory = fleet_rlm.DaytonaInterpreter.factory(repo_url=sys.argv[1])
    with dspy.context(lm=fleet_rlm.testing.ScriptedLM.cells("SUBMIT(answer=REPO_PATH)")):
        print(dspy.RLM("text -> answer", interpreter_factory=factory)(text="a").answer)
multiprocessing.get_context("fork").Process(target=work).start()
"""
    (temporary := tmp_path / "temporary").mkdir()
    copy = subprocess.check_output([sys.executable, "-c", program, repo], env={**os.environ, "TMPDIR": str(temporary)})
    assert copy.strip().endswith(b"workspace") and not list(temporary.glob("fleet-rlm-repo-*"))
    eventually(lambda: not os.path.exists(copy.strip()))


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
