"""Volumes, from the host and the command line."""

import json

import pytest

from fleet_rlm import DaytonaInterpreter, DaytonaSandboxRuntime, ExecutionCrashed


@pytest.mark.contract
def test_browsing_says_when_it_cuts(provider, volume_name):
    with DaytonaSandboxRuntime().create_session(volume_name=volume_name) as session:
        volume = session.volume
        for path in ("memory/a", "memory/deep/b"):
            volume.write_file(path, "12345")
        whole = volume.tree("memory")
        assert [entry.path for entry in whole.entries] == ["memory/a", "memory/deep", "memory/deep/b"]
        assert not whole.truncated and not volume.tree("memory", 2, 3).truncated
        assert volume.tree("memory", max_depth=1).truncated and volume.tree("memory", max_entries=2).truncated
        head = volume.read_head("memory/a", 2)
        assert (head.content, head.size_bytes, head.truncated) == (b"12", 5, True)
        volume.remove("memory/deep", recursive=True)
        assert len(volume.list_files("memory")) == 1


@pytest.mark.contract
def test_a_folder_goes_up_and_comes_back(provider, volume_name, tmp_path, caplog):
    (tmp_path / "in" / "sub").mkdir(parents=True)
    (tmp_path / "in" / "sub" / "é.bin").write_bytes(b"\xff\r\n")
    (tmp_path / "in" / "link").symlink_to("sub")
    with DaytonaSandboxRuntime().create_session(volume_name=volume_name) as session:
        for _ in range(2):
            session.volume.upload(tmp_path / "in", "artifacts/copy")
        session.volume.download("artifacts/copy", tmp_path / "out")
    assert (tmp_path / "out" / "sub" / "é.bin").read_bytes() == b"\xff\r\n"
    assert "link was left out" in caplog.text


def test_a_wrong_argument_is_refused_and_harms_nothing(provider, volume_name):
    with DaytonaSandboxRuntime().create_session(volume_name=volume_name) as session:
        session.volume.write_file("a", "kept")
        with pytest.raises(TypeError, match="str or bytes"):
            session.volume.write_file("a", {"not": "text"})
        with pytest.raises(ValueError, match="max_bytes"):
            session.volume.read_head("a", -1)
        assert session.volume.read_file("a") == "kept"


def test_the_commands(cli, tmp_path):
    (tmp_path / "original").write_bytes(b"one\r\n")
    (source := tmp_path / "my notes.txt").symlink_to("original")
    assert "no volume 'notes'" in cli("volume", "cat", "notes", "x").stderr
    assert cli("volume", "put", "notes", source, "memory/").returncode == 0
    assert cli("volume", "cat", "notes", "memory/my notes.txt").stdout == "one\r\n"
    listed = json.loads(cli("volume", "ls", "notes", "memory", "--json").stdout)
    assert listed == {"entries": [{"path": "memory/my notes.txt", "kind": "file", "size_bytes": 5}], "truncated": False}
    cli("volume", "get", "notes", "memory", tmp_path)
    assert (tmp_path / "memory" / "my notes.txt").read_bytes() == b"one\r\n"
    assert cli("volume", "rm", "notes").returncode == 2
    assert cli("volume", "rm", "notes", "memory").returncode == 1
    assert cli("volume", "rm", "notes", "--all").returncode == 0
    assert DaytonaSandboxRuntime().list_volumes() == []


def test_a_writer_that_is_killed_leaves_the_old_file_and_nothing_else(volume_name):
    code = """
import os, sys
write_whole = sys.modules[save_to_volume.__module__].write_whole
write_whole(f'{MEMORY_ROOT}/memory/a', (b'x' * 99999 if n else os.kill(os.getpid(), 9) for n in (1, 0)))
"""
    with DaytonaInterpreter(provider="offline", volume_name=volume_name) as interp:
        interp.execute("save_to_volume('memory/a', 'old')")
        with pytest.raises(ExecutionCrashed):
            interp.execute(code)
        assert [entry.path for entry in interp.session.volume.tree("memory").entries] == ["memory/a"]
        assert interp.session.volume.read_file("memory/a") == "old"
