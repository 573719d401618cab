"""No path leaves its root: on a volume, or when a sandbox's archive is unpacked."""

import io
import os
import tarfile
from pathlib import Path

import pytest
from dspy.primitives.code_interpreter import CodeExecutionError

from fleet_rlm import DaytonaInterpreter, SandboxError
from fleet_rlm.sandbox.archives import everything_in, unpack_safely


def test_neither_dots_nor_links_lead_out_of_a_volume(tmp_path):
    with DaytonaInterpreter(volume_name="notes") as interp:
        interp.execute("import os; open('kept', 'w').write('1'); os.symlink(os.getcwd(), MEMORY_ROOT + '/door')")
        volume = interp.session.volume
        for path in ("../kept", "memory/../../kept", "door/kept", f"{interp.session.workspace_path}/kept"):
            for code in (f"save_to_volume({path!r}, '2')", f"load_from_volume({path!r})"):
                with pytest.raises(CodeExecutionError, match="leads out"):
                    interp.execute(code)
            for use in (
                volume.read_file,
                volume.tree,
                volume.remove,
                lambda path: volume.download(path, tmp_path / "x"),
            ):
                with pytest.raises(PermissionError, match="leads out"):
                    use(path)
        with pytest.raises(PermissionError, match="root"):
            volume.remove("memory/..", recursive=True)
        assert "door/kept" not in [entry.path for entry in volume.tree().entries]
        volume.remove("door", recursive=True)
        assert interp.execute("open('kept').read()") == "1"


def archive(*members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for name, kind, link in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = kind, link, 0o4777
            tar.addfile(member)
    return io.BytesIO(data.getvalue())


@pytest.mark.parametrize("name", ["../outside/x", "a/../../outside/x", "{outside}/x", "users-link/x"])
def test_an_archive_cannot_write_outside_its_target(tmp_path, name):
    (outside := tmp_path / "outside").mkdir()
    (target := tmp_path / "target").mkdir()
    (target / "users-link").symlink_to(outside)
    with pytest.raises(SandboxError, match="outside"):
        unpack_safely(archive((name.format(outside=outside), tarfile.REGTYPE, "")), target)
    assert list(outside.iterdir()) == []


def test_an_archive_gives_only_plain_files_and_folders(tmp_path):
    members = [("s", tarfile.SYMTYPE, ".."), ("h", tarfile.LNKTYPE, "../x"), ("f", tarfile.FIFOTYPE, "")]
    files = [("s/x", tarfile.REGTYPE, ""), (".GIT/config", tarfile.REGTYPE, "")]
    unpack_safely(archive(*members, *files), target := tmp_path / "target")
    assert sorted(path.name for path in target.rglob("*")) == ["s", "x"]
    assert not (target / "s").is_symlink() and not (target / "s" / "x").stat().st_mode & 0o4000
    with pytest.raises(SandboxError, match="damaged"):
        unpack_safely(io.BytesIO(b"nonsense"), target)


@pytest.mark.parametrize(("kind", "size"), [(tarfile.GNUTYPE_LONGNAME, 2**17), (tarfile.REGTYPE, -512)])
def test_an_archives_headers_cannot_fill_the_memory_or_loop(tmp_path, kind, size):
    first, member = tarfile.TarInfo("first"), tarfile.TarInfo("x")
    member.type, member.size = kind, size
    data = first.tobuf() + member.tobuf(tarfile.GNU_FORMAT) + b"x".ljust(2**17, b"\0") + first.tobuf()
    with pytest.raises(SandboxError, match="damaged"):
        unpack_safely(io.BytesIO(data), tmp_path)


def test_a_download_replaces_only_a_file_and_keeps_its_mode(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (private := tmp_path / "private").touch(0o600)
    with pytest.raises(FileExistsError, match="not a regular file"):
        unpack_safely(archive((".", tarfile.REGTYPE, "")), pipe)
    unpack_safely(archive((".", tarfile.REGTYPE, "")), private)
    assert pipe.is_fifo() and private.stat().st_mode & 0o777 == 0o600


def test_a_folder_that_cannot_be_read_is_not_taken_for_empty(tmp_path, mocker):
    mocker.patch.object(Path, "iterdir", side_effect=PermissionError)  # Modes do not stop root.
    with pytest.raises(PermissionError):
        list(everything_in(tmp_path))
