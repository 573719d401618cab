"""What can be told on Linux about Windows and macOS as hosts."""

import io
import os
import subprocess
import sys
import tarfile

import pytest

from fleet_rlm import hosts
from fleet_rlm.errors import MergeConflict
from fleet_rlm.runs.files import RunFiles
from fleet_rlm.sandbox.archives import everything_in, tar_stream, unpack_safely
from fleet_rlm.sandbox.copies import plain_name
from fleet_rlm.workspace.applying import apply
from fleet_rlm.workspace.changes import Change, Changes, Tree, Version
from fleet_rlm.workspace.repos import without_credentials
from fleet_rlm.workspace.sources import permitted

# Other packages are loaded first, since they ask sys.platform, not what the standard library has.
IMPORT_WITHOUT_POSIX = """
import importlib, os, pathlib, re, signal, sys, time
import fleet_rlm

root = pathlib.Path(fleet_rlm.__file__).parent
files = (path.relative_to(root).with_suffix("").as_posix() for path in root.rglob("*.py"))
not_on_the_host = re.compile("driver/|.*offline/|testing/|.*(__main__|bootstrap|relay|migrations|_builder|_child)")
names = [f"fleet_rlm/{file}".removesuffix("/__init__") for file in files if not not_on_the_host.match(file)]

def import_all():
    for name in names:
        importlib.import_module(name.replace("/", "."))

import_all()
for name in [name for name in sys.modules if name.partition(".")[0] == "fleet_rlm"]:
    del sys.modules[name]
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp", "pty", "tty"]))
for module, lacking in {
    os: "register_at_fork fork uname getuid geteuid killpg sysconf pread O_NOFOLLOW O_NONBLOCK O_DIRECTORY",
    signal: "SIGKILL SIGHUP SIGPIPE SIGCHLD SIGALRM SIGUSR1 SIGURG",
    time: "clock_gettime",
}.items():
    for name in lacking.split():
        vars(module).pop(name, None)
sys.platform = "win32"
import_all()
print(len(names), flush=True)
os._exit(0)
"""


@pytest.mark.slow
def test_every_module_of_the_host_imports_without_what_windows_lacks():
    result = subprocess.run([sys.executable, "-c", IMPORT_WITHOUT_POSIX], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 200


FORBIDDEN = ["C:x", "a.txt:stream", "NUL", "d/con.txt", "aux .c", "COM1/x", "dot.", ".git /config", "..\\up", "why?"]
ALLOWED = ["console.txt", "d/null", "COM10", ".hidden", "a b/é.txt", "icon"]


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(hosts, "IS_WINDOWS", True)


def archive_of(names):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = len(name.encode())
            tar.addfile(member, io.BytesIO(name.encode()))
    return io.BytesIO(archive.getvalue())


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_a_download_leaves_out_and_names_what_windows_forbids(windows, tmp_path, caplog):
    unpack_safely(archive_of(FORBIDDEN + ALLOWED), tmp_path)
    assert files_in(tmp_path) == sorted(ALLOWED)
    assert caplog.text.count("Windows forbids its name") == len(FORBIDDEN)


def test_so_do_artifacts(windows, tmp_path):
    RunFiles(tmp_path / "run", lambda *_, **__: None).keep(dict.fromkeys(FORBIDDEN + ALLOWED, b"x"))
    assert files_in(tmp_path / "run") == sorted(ALLOWED)


def test_a_file_output_gets_a_name_that_windows_allows(windows):
    assert [plain_name(path) for path in ("/out/12:30.png", "/out/nul.txt")] == ["12_30.png", "_.txt"]


@pytest.mark.parametrize("name", FORBIDDEN)
def test_a_change_to_a_forbidden_name_is_refused(windows, tmp_path, name):
    with pytest.raises(MergeConflict, match="cannot have such a name"):
        apply(Changes([Change(Tree("t", tmp_path.resolve()), name, None, Version("file", b"x"))]))


@pytest.mark.parametrize("names", [("Makefile", "makefile"), ("\u00e9", "e\u0301")])
def test_two_names_for_one_file_do_not_overwrite_each_other(tmp_path, names):
    first, second = (tmp_path / name for name in names)
    new_files = hosts.NewFiles()
    assert new_files.why_not(tmp_path, first.name) is None
    first.touch()
    if not second.exists():  # This system tells them apart.
        assert new_files.why_not(tmp_path, second.name) is None
        os.link(first, second)
    assert "another file" in new_files.why_not(tmp_path, second.name)


def test_a_batch_file_is_neither_sent_nor_read_as_executable(windows, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "make.bat").touch(0o777)
    with tarfile.open(fileobj=io.BytesIO(b"".join(tar_stream(everything_in(tmp_path))))) as tar:
        assert {member.name: member.mode for member in tar} == {"folder": 0o755, "make.bat": 0o644}
    assert Version.read(tmp_path / "make.bat").mode == "file"


@pytest.mark.parametrize("share", [r"\\a.invalid\s", "//a.invalid/s", r"/\?\UNC\a.invalid\s", r"\??\UNC\a.invalid\s"])
def test_a_share_is_refused_before_it_is_resolved(windows, monkeypatch, tmp_path, share):
    resolved = []
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "realpath", lambda path, **_: resolved.append(str(path)) or str(path))
        with pytest.raises(PermissionError, match="outside the folders"):
            permitted(share, [tmp_path])
        with pytest.raises(PermissionError):
            hosts.real_path_in(tmp_path, share)
    assert resolved == [str(tmp_path)]


def test_a_share_that_is_offered_is_not_foreign(windows):
    paths = ["//NAS.invalid/s/docs/a", r"C:\a", "a", "//nas.invalid/s/docs/../a", "//nas.invalid/other"]
    foreign = [hosts.is_foreign_share(path, [r"\\nas.invalid\s\docs"]) for path in paths]
    assert foreign == [False, False, False, True, True]


def test_a_drive_letter_is_not_taken_for_a_login():
    assert without_credentials(r"C:\Users\me@work\repo") == r"C:\Users\me@work\repo"


def test_a_folder_with_read_only_files_is_removed(tmp_path):
    (folder := tmp_path / "objects").mkdir()
    (folder / "pack").touch(0o444)
    hosts.remove_folder(folder)
    assert not folder.exists()


def test_a_process_has_ended_only_once_it_has():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        assert not hosts.has_ended(process.pid)
        process.communicate(b"\n")
    assert hosts.has_ended(process.pid)
