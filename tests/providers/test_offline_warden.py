"""However a confined command or its host ends, no process and no folder is left."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

import psutil
import pytest
from support import eventually

from fleet_rlm.providers.offline import launch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can trace a daemon to its sandbox")

DAEMON = "(setsid sh -c 'trap \"\" TERM HUP; echo up; exec sleep 600' &)"

LITTER = """
import os, sys
os.symlink(sys.argv[1], "link")
os.mkfifo("fifo")
for _ in range(3000):
    os.mkdir("d")
    os.chdir("d")
os.chdir(os.environ["HOME"])
os.mkdir("locked")
open(b"locked/\\xff", "w").close()
for path in ("locked", os.environ["HOME"], os.path.dirname(os.environ["HOME"])):
    os.chmod(path, 0)
"""

HOP = """
import os
print("up", flush=True)
for _ in range(20_000):
    if os.fork():
        os._exit(0)
    os.setsid()
print("outran the warden")
"""

HOST = """
import os, signal, sys, time
import psutil
from fleet_rlm import DaytonaInterpreter

interp = DaytonaInterpreter(provider="offline")
interp.execute("import subprocess; subprocess.getoutput('setsid sleep 600 >/dev/null 2>&1 &')")
time.sleep(0.2)  # for the standby of that cell to be replaced
pids = " ".join(str(child.pid) for child in psutil.Process().children(recursive=True))
signal.signal(signal.SIGINT, lambda *_: None)
if os.fork() == 0:  # holds the host's descriptors until the test ends
    os.read(int(sys.argv[1]), 1)
    os._exit(0)
print(pids.strip(), flush=True)
input()
interp.execute("import os, signal; signal.signal(signal.SIGINT, signal.SIG_IGN)")
print("alive", flush=True)
interp.execute("sum(range(10**13))")
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "sandbox").mkdir()
    return tmp_path / "sandbox"


@pytest.fixture
def spawn(folder):
    started = []

    def spawn(*argv, **options):
        started.append(launch.spawn(list(argv), folder=folder, env={}, **options))
        return started[-1]

    yield spawn
    for jailed in started:
        jailed.kill()


def has_no_writer(pipe):
    """Every process in these tests holds the pipe, so its end proves that all are gone."""
    return bool(select.select([pipe], [], [], 10)[0]) and os.read(pipe.fileno(), 100) == b""


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -TERM $$", 143), ("yes | head -1", 0)])
def test_the_warden_exits_with_the_commands_status(spawn, script, status):
    process = spawn("sh", "-c", script).process
    assert process.communicate()[1] == b""
    assert process.returncode == status


def test_a_missing_command_is_named(spawn):
    process = spawn("no-such-program").process
    assert process.communicate()[1] == b"no-such-program: command not found\n"
    assert process.returncode == 127


def test_a_signal_reaches_the_command(spawn):
    jailed = spawn("sleep", "600")
    jailed.signal(signal.SIGUSR1)
    assert jailed.process.wait(10) == 128 + signal.SIGUSR1
    jailed.signal(signal.SIGUSR1)


def test_daemons_end_with_the_command(spawn, folder):
    process = spawn("sh", "-c", f"{DAEMON}; read line").process
    assert process.stdout.readline() == b"up\n"
    process.stdin.close()
    assert has_no_writer(process.stdout)
    assert folder.exists()


@pytest.mark.parametrize("script", [DAEMON, 'python -c "$0"'], ids=["daemon", "hopping"])
def test_kill_ends_everything(tier, spawn, folder, script):
    reading, writing = os.pipe()
    with open(reading, "rb") as output:
        jailed = spawn("sh", "-c", f"{script}; sleep 600", HOP, stdout=writing, record=folder, namespaces=True)
        os.close(writing)
        assert output.readline() == b"up\n"
        jailed.kill()
        jailed.kill()
        assert has_no_writer(output)
    assert not folder.exists()


@pytest.mark.slow
def test_a_hostile_folder_is_removed(tier, spawn, folder, tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept" / "file").touch()
    process = spawn("python", "-c", LITTER, str(tmp_path / "kept"), record=folder, namespaces=True).process
    assert process.communicate()[1] == b""
    assert not folder.exists()
    assert (tmp_path / "kept" / "file").exists()


def test_it_outlives_the_thread_that_started_it(spawn):
    with ThreadPoolExecutor(1) as pool:
        process = pool.submit(spawn, "cat").result().process
    time.sleep(0.1)
    assert process.communicate(b"alive")[0] == b"alive"


def test_a_sandbox_survives_ctrl_c_but_is_gone_2_s_after_its_host_is_killed(folder):
    with contextlib.ExitStack() as stack:
        held, holding = os.pipe()
        command = [sys.executable, "-c", HOST, str(held)]
        options = {"env": os.environ | {"TMPDIR": str(folder)}, "pass_fds": [held], "start_new_session": True}
        host = stack.enter_context(subprocess.Popen(command, stdin=PIPE, stdout=PIPE, bufsize=0, **options))
        stack.callback(host.kill)
        stack.callback(os.write, holding, b".")
        processes = [psutil.Process(int(pid)) for pid in host.stdout.readline().split()]
        os.killpg(host.pid, signal.SIGINT)
        host.stdin.write(b"\n")
        assert host.stdout.readline() == b"alive\n"

        def left():
            return [process for process in processes if is_alive(process)], os.listdir(folder)

        assert len(left()[0]) >= 4 and left()[1]  # the warden, the supervisor, the worker and the daemon
        host.kill()
        eventually(lambda: left() == ([], []), within=2)
    for descriptor in (held, holding):
        os.close(descriptor)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != "zombie"
