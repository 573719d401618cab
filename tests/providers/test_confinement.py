"""What a confined command can and cannot reach. Every target is one that the test itself sets up."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import pytest
from tiers import PLAIN, refusing

from fleet_rlm import DaytonaInterpreter
from fleet_rlm.errors import ConfigurationError, ConfinementError, SandboxError
from fleet_rlm.interpreter.diagnostics import diagnose
from fleet_rlm.interpreter.smoke import run_smoke
from fleet_rlm.providers.offline import exposure, launch
from fleet_rlm.providers.offline.jail import landlock, namespaces
from fleet_rlm.providers.offline.python import host_python, python_in

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tests Landlock and seccomp")

NOBODY = 65534
CLOSED_FAMILIES = ("NETLINK", "PACKET", "VSOCK", "ALG", "TIPC")

ATTEMPTS = """
import ctypes, errno, fcntl, json, os, resource, signal, socket, subprocess, sys, termios
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)

def c(function, *arguments):
    if getattr(libc, function)(*arguments) == -1:
        raise OSError(ctypes.get_errno(), function)

attempts, names = json.loads(sys.argv[1])
globals().update(names)
outcomes = {}
for attempt in attempts:
    try:
        exec(attempt)
        outcomes[attempt] = "ok"
    except OSError as error:
        outcomes[attempt] = errno.errorcode[error.errno]
print(json.dumps(outcomes))
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "sandbox").mkdir()
    return tmp_path / "sandbox"


@pytest.fixture
def run(folder):
    def run(*argv, env=None, namespaces=False, **options):
        jailed = launch.spawn(list(argv), folder=folder, env=env or {}, namespaces=namespaces, **options)
        try:
            stdout, stderr = jailed.process.communicate(timeout=60)
        finally:
            jailed.kill()
        done = subprocess.CompletedProcess(argv, jailed.process.returncode, stdout.decode(), stderr.decode())
        done.isolation = jailed.isolation
        return done

    return run


@pytest.fixture
def expect(run):
    """Checks what each line of Python comes to in a sandbox: "ok", or the name of an errno."""

    def expect(outcomes, names=None, **options):
        done = run("python", "-c", ATTEMPTS, json.dumps([list(outcomes), names or {}], default=str), **options)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout) == outcomes

    return expect


@pytest.fixture(params=[1, 4, None], ids=["abi1", "abi4", "native"])
def kernel(request, pretend):
    if request.param:
        pretend(f"landlock.abi = lambda: {min(request.param, landlock.abi())}")


@pytest.fixture
def secret(tmp_path):
    (tmp_path / "host").mkdir()
    path = tmp_path / "host" / "secret"
    path.write_text("secret")
    return path


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as process:
        yield process
        process.kill()


def fingerprint(path):
    status = path.stat()
    return path.read_text(), status.st_mode, status.st_mtime_ns, status.st_ctime_ns, os.listdir(path.parent)


def test_host_files_are_out_of_reach(kernel, expect, secret):
    before = fingerprint(secret)
    expect(
        {
            "open(secret)": "EACCES",
            "open(secret, 'a')": "EACCES",
            "open(secret + '2', 'w')": "EACCES",
            "os.listdir(os.path.dirname(secret))": "EACCES",
            "os.unlink(secret)": "EACCES",
            "os.rename(secret, 'moved')": "EACCES",
            "os.link(secret, 'hard')": "EXDEV",
            "os.symlink(secret, 'soft'); open('soft')": "EACCES",
            "os.chmod(secret, 0o777)": "EPERM",
            "os.chmod('soft', 0o777)": "EPERM",
            "os.chmod('../host/secret', 0o777)": "EPERM",
            "os.chmod(f'/proc/self/fd/{os.open(secret, os.O_PATH)}', 0o777)": "EPERM",
            "os.utime(secret, (1, 1))": "EPERM",
            "os.chown(secret, -1, os.getgid())": "ok",
            "os.getxattr(secret, 'user.note')": "ENOTSUP",
            "os.setxattr(secret, 'user.note', b'x')": "ENOTSUP",
            "c('inotify_add_watch', libc.inotify_init(), secret.encode(), 2)": "EPERM",
        },
        {"secret": secret},
    )
    assert fingerprint(secret) == before


def test_a_readable_file_cannot_be_changed(kernel, run, expect, secret):
    before = fingerprint(secret)
    expect(
        {
            "assert open(secret).read() == 'secret'": "ok",
            "open(secret, 'r+')": "EACCES",
            "os.fchmod(os.open(secret, os.O_RDONLY), 0o777)": "EPERM",
            "os.utime(os.open(secret, os.O_RDONLY))": "EPERM",
            "fcntl.ioctl(open(secret), FS_IOC_SETFLAGS, bytes(8))": "ENOTTY",
            "fcntl.fcntl(open(secret), fcntl.F_SETLEASE, fcntl.F_RDLCK)": "EPERM",
        },
        {"secret": secret, "FS_IOC_SETFLAGS": 0x40086602},
        site_packages=[secret.parent],
    )
    for attempt in ("truncate(path, 0)", "open(path, os.O_TRUNC)", "open(path, os.O_TRUNC | os.O_ACCMODE)"):
        done = run("python", "-c", f"import os; path = {str(secret)!r}; os.{attempt}", site_packages=[secret.parent])
        assert "PermissionError" in done.stderr
    assert fingerprint(secret) == before


def test_its_own_files_take_modes_and_times(kernel, expect, tmp_path):
    (tmp_path / "volume").mkdir()
    expect(
        {
            "Path('a').touch(); os.stat('a')": "ok",
            "os.chmod('a', 0o4751); assert os.stat('a').st_mode & 0o7777 == 0o751": "ok",
            "os.fchmod(os.open('a', os.O_RDONLY), 0o640); assert os.stat('a').st_mode & 0o777 == 0o640": "ok",
            "os.utime('a', (5, 7)); assert os.stat('a').st_mtime == 7": "ok",
            "os.symlink('a', 'b'); os.utime('b', (9, 9), follow_symlinks=False)": "ok",
            "assert (os.lstat('b').st_mtime, os.stat('b').st_mtime) == (9, 7)": "ok",
            "Path(volume, 'c').touch(); os.chmod('c', 0o600, dir_fd=os.open(volume, os.O_RDONLY))": "ok",
            "os.chmod('missing', 0o600)": "ENOENT",
            "c('chmod', ctypes.c_long(-8), 0o600)": "EFAULT",
            "c('chmod', None, 0o600)": "EFAULT",
        },
        {"volume": tmp_path / "volume"},
        writable=[tmp_path / "volume"],
    )


def test_listeners_are_out_of_reach(kernel, expect):
    with (
        tempfile.TemporaryDirectory() as short,
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as unix,
    ):
        udp.bind(("127.0.0.1", 0))
        unix.bind(f"{short}/socket")
        expect(
            {
                "socket.socket().connect(tuple(tcp))": "EPERM",
                "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', tuple(udp))": "EPERM",
                "socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'x', unix)": "EPERM",
                "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', unix)": "EPERM",
                "socket.socketpair()[0].connect(unix)": "EPERM",
                "a, b = socket.socketpair(type=socket.SOCK_SEQPACKET); a.sendto(b'x', unix); b.recv(1)": "ok",
                "a, b = socket.socketpair(); a.send(b'x'); b.recv(1)": "ok",
            },
            {"tcp": tcp.getsockname(), "udp": udp.getsockname(), "unix": unix.getsockname()},
        )
        unix.setblocking(False)
        with pytest.raises(BlockingIOError):
            unix.recv(1)


def test_other_processes_are_out_of_reach(kernel, expect, bystander):
    expect(
        {
            "os.kill(pid, signal.SIGKILL)": "EPERM",
            "os.killpg(pid, signal.SIGKILL)": "EPERM",
            "os.kill(os.getppid(), signal.SIGKILL)": "EPERM",
            "os.setpgid(0, os.getppid())": "EPERM",
            "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)": "EPERM",
            "c('ptrace', PTRACE_SEIZE, pid, None, None)": "EPERM",
            "resource.prlimit(pid, resource.RLIMIT_NOFILE, (1, 1))": "EPERM",
            "os.setpriority(os.PRIO_PROCESS, pid, 19)": "EPERM",
            "os.setpriority(os.PRIO_PGRP, pid, 19)": "EPERM",
            "os.sched_setaffinity(pid, os.sched_getaffinity(0))": "EPERM",
            "open(f'/proc/{pid}/environ')": "EACCES",
            "open(f'/proc/{pid}/cmdline')": "EACCES",
            "os.readlink(f'/proc/{pid}/cwd')": "EACCES",
        },
        {"pid": bystander.pid, "PTRACE_SEIZE": 0x4206},
    )
    assert bystander.poll() is None


def test_its_own_processes_are_within_reach(kernel, expect):
    expect(
        {
            "child = subprocess.Popen(['sleep', '60'], start_new_session=True)": "ok",
            "os.setpriority(os.PRIO_PROCESS, child.pid, 19); os.nice(1)": "ok",
            "resource.prlimit(child.pid, resource.RLIMIT_NOFILE, (9, 9))": "ok",
            "os.killpg(child.pid, signal.SIGTERM); assert child.wait() == -signal.SIGTERM": "ok",
            "os.kill(child.pid, 0)": "ESRCH",
            "os.killpg(child.pid, 0)": "ESRCH",
            "os.kill(int(subprocess.getoutput('setsid sleep 60 >/dev/null 2>&1 & echo $!')), signal.SIGKILL)": "ok",
            "signal.raise_signal(signal.SIGCONT); os.kill(0, signal.SIGCONT)": "ok",
            "os.listdir('/proc/self/fd'); open('/proc/meminfo')": "ok",
        }
    )


def test_kernel_wide_facilities_are_refused(expect):
    # The arguments are invalid, so that without the filter each call would fail in another way.
    keyctl, clone = {"x86_64": (250, 56), "aarch64": (219, 220)}[os.uname().machine]
    terminal, its_other_end = os.openpty()
    with open(terminal), open(its_other_end):
        expect(
            {
                "c('shmat', -1, None, 0)": "EPERM",
                "c('semget', 0, -1, 0)": "EPERM",
                "c('msgctl', -1, 0, None)": "EPERM",
                "c('syscall', keyctl, -1)": "EPERM",
                "c('unshare', -1)": "EPERM",
                "c('syscall', clone, NEWUSER_AND_FS, 0, 0, 0, 0)": "EPERM",
                "c('syscall', io_uring_setup, 0, None)": "ENOSYS",
                "c('syscall', clone3, None, 0)": "ENOSYS",
                "fcntl.ioctl(0, termios.TIOCSTI, b'x')": "ENOTTY",
                "os.mknod('device', 0o20600, os.makedev(1, 3))": "EACCES",
                "os.setuid(os.getuid() + 1)": "EPERM",
                "os.listdir('/dev/shm')": "EACCES",
            },
            {"keyctl": keyctl, "clone": clone, "NEWUSER_AND_FS": 0x10000200, "io_uring_setup": 425, "clone3": 435},
            stdin=its_other_end,
        )


def test_the_environment_is_clean_and_env_wins(run, folder, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "hunter2")
    printed = run("env", env={"GIVEN": "ż", "MPLBACKEND": "svg"}).stdout
    assert "hunter2" not in printed
    assert {"GIVEN=ż", "MPLBACKEND=svg", f"HOME={folder}/home"} <= set(printed.splitlines())
    with pytest.raises(ConfigurationError, match="A=B"):
        run("env", env={"A=B": "c"})


def test_only_site_packages_of_the_hosts_path_are_readable(expect, run, tmp_path, monkeypatch):
    # As when an application lives in /usr/share, or in /usr/local/lib.
    system = tmp_path / "system"
    files = {name: system / name / "file" for name in ("library", "cwd", "pythonpath", "site-packages")}
    for file in files.values():
        file.parent.mkdir(parents=True)
        file.touch()
    monkeypatch.setattr(exposure, "_SYSTEM", (*exposure._SYSTEM, str(system)))
    monkeypatch.chdir(system / "cwd")
    monkeypatch.syspath_prepend(system / "pythonpath")
    monkeypatch.syspath_prepend(system / "site-packages")
    expect(
        {
            "open(files['library'])": "ok",
            "open(files['site-packages'])": "ok",
            "open(files['cwd'])": "EACCES",
            "open(files['pythonpath'])": "EACCES",
            "open(this_test)": "EACCES",
        },
        {"files": files, "this_test": __file__},
    )
    expect(
        {"open(files['site-packages'])": "EACCES", "open(pytest)": "EACCES"},
        {"files": files, "pytest": pytest.__file__},
        site_packages=[],
    )


def test_of_other_sandboxes_and_the_data_folder_only_its_own_volume_is_in_reach(tier, tmp_path, monkeypatch):
    home = tmp_path / "share" / "fleet-rlm"
    home.mkdir(parents=True)
    (home / "settings").touch()
    monkeypatch.setenv("FLEET_RLM_HOME", str(home))
    monkeypatch.setattr(exposure, "_SYSTEM", (*exposure._SYSTEM, str(home.parent)))
    with DaytonaInterpreter(volume_name="one") as one, DaytonaInterpreter(volume_name="other") as other:
        saved = one.run_cell("open('f', 'w').close(); save_to_volume('f', '')").value
        in_workspace = Path(tempfile.gettempdir(), one.session.sandbox_id, "root/workspace/f")
        assert in_workspace.exists()
        for attempt in (
            *(f"open({str(path)!r})" for path in (in_workspace, saved, home / "settings")),
            "import os; os.rename(MEMORY_ROOT, MEMORY_ROOT + '2')",
        ):
            assert re.search("Permission|No such file|busy", str(other.run_cell(attempt).error))
        other.run_cell("open(MEMORY_ROOT + '/../new', 'w')")
        assert sorted(os.listdir(home / "volumes")) == ["one", "other"]


def test_a_link_left_by_one_command_grants_nothing_to_the_next(expect, folder, secret):
    for name in ("home", "volume"):
        (folder / name).symlink_to(secret.parent)
    expect({"open('home/secret')": "EACCES", "open('volume/secret')": "EACCES"}, writable=[folder / "volume"])


def test_memory_and_file_size_are_limited(run, expect):
    assert "MemoryError" in run("python", "-c", "bytearray(200 * 2**20)", memory_mib=100).stderr
    expect(
        {"Path('small').write_bytes(bytes(2**20))": "ok", "Path('big').write_bytes(bytes(2**21))": "EFBIG"},
        file_size_mib=1,
    )


@pytest.fixture
def expect_apart(best_tier, kernel, expect):
    """As `expect`, for a sandbox with namespaces."""
    return lambda outcomes, names=None, **options: expect(
        {"assert os.getpid() == 2": "ok", **outcomes}, names, namespaces=True, **options
    )


@pytest.fixture
def beside_a_library(tmp_path_factory):
    """A folder outside /tmp. A sandbox with namespaces has its `library` in sight, and so all that lies beside that."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        (Path(folder) / "library").mkdir()
        yield Path(folder)


def test_with_namespaces_host_files_are_out_of_reach(expect_apart, secret, beside_a_library):
    hidden, shown, guest = beside_a_library / "secret", beside_a_library / "library/file", secret.with_name("guest")
    for file in hidden, shown, guest:
        file.write_text("secret")
    before = [fingerprint(file) for file in (secret, hidden, shown, guest)]
    expect_apart(
        {
            "open(secret)": "ENOENT",
            "open(hidden)": "EACCES",
            "os.listdir(os.path.dirname(hidden))": "EACCES",
            "os.chmod(hidden, 0o777)": "EPERM",
            "assert open(shown).read() == open(guest).read() == 'secret'": "ok",
            "open(shown, 'a')": "EROFS",
            "open(guest, 'a')": "EROFS",
            "os.chmod(guest, 0o777)": "EROFS",
            "os.utime(shown, (1, 1))": "EPERM",
            "os.chmod('/proc/self/exe', os.stat('/proc/self/exe').st_mode)": "EPERM",
            "os.chmod('/dev/null', 0o666)": "EPERM",
            "os.listdir('/proc/1/root')": "EACCES",
            "open('/new', 'w')": "EACCES",
            "assert 'root:' not in open('/etc/passwd').read()": "ok",
        },
        {"secret": secret, "hidden": hidden, "shown": shown, "guest": guest},
        site_packages=[shown.parent, guest],
    )
    assert [fingerprint(file) for file in (secret, hidden, shown, guest)] == before


def test_with_namespaces_only_its_own_listeners_answer(expect_apart, beside_a_library):
    with contextlib.ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        places = {"abstract": f"\0{beside_a_library}", "hidden": f"{beside_a_library}/socket"}
        places["shown"] = f"{beside_a_library}/library/socket"
        for place in places.values():
            stack.enter_context(socket.create_server(place, family=socket.AF_UNIX))
        (datagrams := stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))).bind(places["shown"] + "2")
        expect_apart(
            {
                "socket.socket().connect(tuple(tcp))": "ECONNREFUSED",
                "assert [line.split(':')[0].strip() for line in open('/proc/net/dev')][2] == 'lo'": "ok",
                "assert not open('/proc/net/route').readlines()[1:]": "ok",
                **{f"socket.socket(socket.AF_UNIX).connect({name})": "ECONNREFUSED" for name in places},
                "socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'x', shown + '2')": "ECONNREFUSED",
                **{f"socket.socket(socket.AF_{name}, socket.SOCK_DGRAM)": "EPERM" for name in CLOSED_FAMILIES},
                "socket.socket(type=socket.SOCK_RAW, proto=1)": "EPERM",
                "socket.socket(proto=socket.IPPROTO_SCTP)": "EPERM",
                "own = socket.create_server(('localhost', 0)); socket.create_connection(own.getsockname())": "ok",
                "own = socket.create_server('/tmp/s', family=1); socket.socket(1).connect('/tmp/s')": "ok",
            },
            {"tcp": tcp.getsockname(), **places},
            site_packages=[beside_a_library / "library"],
        )
        datagrams.setblocking(False)
        with pytest.raises(BlockingIOError):
            datagrams.recv(1)


def test_with_namespaces_the_hosts_processes_and_kernel_are_out_of_reach(expect_apart, bystander):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as hosts:
        expect_apart(
            {
                "assert {name for name in os.listdir('/proc') if name.isdigit()} == {'1', '2'}": "ok",
                "os.kill(pid, signal.SIGKILL)": "ESRCH",
                "os.kill(1, signal.SIGTERM)": "EPERM",
                "open('/proc/1/mem')": "EACCES",
                "assert open('/proc/cmdline').read() == '' and os.listdir('/proc/sys') == []": "ok",
                "open('/proc/self/oom_score_adj', 'w')": "EACCES",
                "assert os.listdir('/dev/shm') == []; Path(shared).write_text('mine')": "ok",
                "c('unshare', 0x10000000)": "EPERM",
                "c('mount', b'tmpfs', b'/tmp', b'tmpfs', 0, None)": "EPERM",
                "c('shmat', -1, None, 0)": "EPERM",
                "assert 'CapEff:\\t0000000000000000' in open('/proc/self/status').read()": "ok",
                "terminal = os.openpty()[1]; termios.tcsetattr(terminal, 0, termios.tcgetattr(terminal))": "ok",
                "fcntl.ioctl(terminal, termios.TIOCSTI, b'x')": "ENOTTY",
                "child = subprocess.Popen(['sleep', '60']); os.setpriority(0, child.pid, 19); child.kill()": "ok",
                "Path('/tmp/a').touch(); os.chmod('/tmp/a', 0o4751); assert os.stat('/tmp/a')[0] == 0o100751": "ok",
            },
            {"pid": bystander.pid, "shared": hosts.name},
        )
        assert (bystander.poll(), hosts.read()) == (None, b"")


def test_with_namespaces_processes_and_shared_memory_are_bounded(best_tier, run, monkeypatch, unavailable):
    if not namespaces.bounds_processes(os.getuid() == 0):
        unavailable("this kernel cannot bound this user's processes")
    monkeypatch.setattr(launch, "MAX_PROCESSES", 20)
    threads = "import _thread, time\nfor n in range(400): _thread.start_new_thread(time.sleep, (60,))"
    assert "can't start new thread" in run("python", "-c", threads, namespaces=True).stderr
    assert (
        "No space left" in run("sh", "-c", "head -c 60M /dev/zero >/dev/shm/a", namespaces=True, memory_mib=50).stderr
    )


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        (refusing("unshare"), "not permitted"),
        (refusing("mount"), "cannot mount"),  # as Ubuntu's AppArmor does
        ("namespaces._NEW_NETWORK = 0; namespaces._SET_INTERFACE_FLAGS = 0x8913", "socket .* within reach"),
        ("namespaces.furnish = lambda plan: __import__('os').abort()", "crashed"),
    ],
    ids=["refused", "no mounts", "the host's network", "crash"],
)
def test_where_namespaces_fail_or_half_work_the_plain_tier_is_chosen(best_tier, pretend, fault, why):
    pretend(fault)
    with DaytonaInterpreter() as interp:
        assert (interp.session.isolation, interp.execute("print(6 * 7)").strip()) == (PLAIN, "42")
    [found] = (finding for finding in diagnose("offline") if finding.subject == "confinement")
    assert found.status == "ok" and found.detail.startswith(PLAIN)
    assert re.search(why, found.detail) and "apparmor" in found.remedy


NO_LANDLOCK = "landlock.abi = lambda: 0"
NO_SECCOMP = "seccomp.AUDIT_ARCH = None"


@pytest.mark.parametrize(
    ("fault", "cause", "isolation"),
    [
        (NO_LANDLOCK, "no Landlock", "seccomp"),
        (NO_SECCOMP, "no filter", "landlock"),
        (f"{NO_LANDLOCK}; {NO_SECCOMP}", "no Landlock", "none"),
        ("landlock.restrict = lambda *_: None", "canary", "seccomp"),
        ("seccomp.install = lambda _, **__: None", "socket can be opened", "landlock"),
    ],
)
def test_it_fails_closed_unless_allowed(run, pretend, folder, fault, cause, isolation):
    pretend(fault)
    with pytest.raises(ConfinementError, match=f"{cause}.*allow_unconfined.*FLEET_RLM_ALLOW_UNCONFINED=1"):
        run("mkdir", "ran")
    assert not (folder / "ran").exists()
    assert run("mkdir", "ran", allow_unconfined=True).isolation == isolation
    assert (folder / "ran").exists()


def test_where_nothing_confines_only_the_smoke_check_runs_unasked(pretend, repo, monkeypatch):
    pretend(f"{NO_LANDLOCK}; {NO_SECCOMP}")
    with pytest.raises(ConfinementError, match="allow_unconfined"):
        DaytonaInterpreter().start()
    report = run_smoke(str(repo))
    assert (report.termination_phase, report.isolation) == ("completed", "none")
    monkeypatch.setenv("FLEET_RLM_ALLOW_UNCONFINED", "1")
    with DaytonaInterpreter() as interp:
        assert interp.session.isolation == "none"


@pytest.mark.skipif(sys.platform == "linux" and landlock.abi() < 6, reason="older kernels need the warden for signals")
def test_modes_are_ignored_where_the_warden_cannot_be_asked(pretend, expect, secret):
    # Like a container that has taken the one listener that a process may have.
    pretend("libc.drop_privileges(); seccomp._load(seccomp._ALLOW, seccomp._NEW_LISTENER)")
    before = fingerprint(secret)
    expect(
        {"os.chmod(secret, 0o777); os.utime(secret, (1, 1))": "ok", "Path('a').touch(); os.stat('a')": "ok"},
        {"secret": secret},
    )
    assert fingerprint(secret) == before


def test_windows_is_refused(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ConfinementError, match="WSL"):
        patch.setattr(sys, "platform", "win32")
        run("true")


@pytest.mark.skipif(os.getuid() != 0, reason="these tests are running as an ordinary user already")
@pytest.mark.slow
def test_all_this_holds_for_an_ordinary_user():
    as_nobody = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "capture_output": True, "text": True}
    packages = [*host_python().site_packages, str(Path(exposure.DRIVER).parents[1])]
    as_nobody["env"] = {"PYTHONPATH": os.pathsep.join(packages), "PATH": os.defpath}
    system_python = shutil.which(f"python3.{sys.version_info.minor}", path=f"/usr/local/bin:{os.defpath}")
    for python in filter(None, (sys.executable, system_python)):
        with contextlib.suppress(PermissionError):
            check = f"import pytest, fleet_rlm; open({__file__!r})"
            if subprocess.run([python, "-c", check], **as_nobody).returncode == 0:
                break
    else:
        pytest.skip("the user nobody cannot read this Python or this checkout")
    with tempfile.TemporaryDirectory() as temporary:
        os.chown(temporary, NOBODY, NOBODY)
        as_nobody["env"] |= {"TMPDIR": temporary, "HOME": temporary}
        as_nobody["env"]["FLEET_RLM_TEST_NO_SKIPS"] = os.environ.get("FLEET_RLM_TEST_NO_SKIPS", "")
        tests = [__file__, Path(__file__).with_name("test_offline_warden.py")]
        done = subprocess.run(
            [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests], cwd=temporary, **as_nobody
        )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("top", ["/tmp", "/var/tmp", "/dev/shm"])
def test_with_namespaces_an_environment_behind_a_link_keeps_its_packages(best_tier, run, top):
    with tempfile.TemporaryDirectory(" a", dir=top) as place:
        venv.create(f"{place}/real/venv", symlinks=True)
        Path(place, "link").symlink_to("real")
        prefix = f"{place}/link/venv"
        python = python_in(Path(prefix))._replace(executable=f"{prefix}/bin/python", prefix=prefix)
        Path(python.site_packages[0], "installed.py").touch()
        done = run("python", "-c", "import installed", python=python, namespaces=True)
    assert (done.stderr, done.isolation) == ("", f"namespaces+{PLAIN}")


def test_a_temporary_folder_with_more_bytes_than_letters_gets_namespaces(best_tier, run, monkeypatch):
    with tempfile.TemporaryDirectory("語" * 25, dir="/tmp") as place:
        monkeypatch.setattr(tempfile, "tempdir", place)
        assert run("true", namespaces=True).isolation == f"namespaces+{PLAIN}"


def test_a_set_up_that_hangs_ends_at_the_time_limit_and_leaves_nothing(tier, pretend, run, folder, monkeypatch):
    pretend("landlock.abi = __import__('signal').pause")
    monkeypatch.setattr(tempfile, "tempdir", str(folder.parent))
    with pytest.raises(SandboxError, match="did not start"):
        run("true", namespaces=True, record=folder, timeout=1)
    assert not folder.exists() and not list(folder.parent.glob("*canary*"))
