import io
import os
import subprocess
import sys

import pytest

from fleet_rlm.sandbox.archives import tar_stream, unpack_safely
from fleet_rlm.stored import replacing, write_whole

KILLED_WRITER = """
import os, pathlib, sys
from fleet_rlm.stored import replacing
with replacing(pathlib.Path(sys.argv[1]), 0o600) as file:
    file.write(b"half")
    os._exit(1)
"""


@pytest.mark.slow
def test_a_killed_writer_loses_nothing_and_a_later_one_clears_its_draft(tmp_path):
    (folder := tmp_path / "kept").mkdir()
    path = folder / "file"
    write_whole(path, b"old")
    subprocess.run([sys.executable, "-c", KILLED_WRITER, path], check=False)
    [draft] = set(folder.iterdir()) - {path}
    assert path.read_bytes() == b"old"
    os.utime(draft, (0, 0))
    write_whole(path, b"new")
    assert (list(folder.iterdir()), path.read_bytes()) == ([path], b"new")


def test_a_download_clears_an_abandoned_draft_and_no_other_old_file(tmp_path):
    (source := tmp_path / "source").write_text("new")
    (folder := tmp_path / "target").mkdir()
    for name in ".0123.fleet-rlm-draft", ".notes.draft":
        (folder / name).touch()
        os.utime(folder / name, (0, 0))
    unpack_safely(io.BytesIO(b"".join(tar_stream([(source, "file")]))), folder)
    assert sorted(os.listdir(folder)) == [".notes.draft", "file"]


def test_writers_of_one_file_leave_each_other_alone(tmp_path):
    path = tmp_path / "file"
    with replacing(path, 0o600) as slow:
        slow.write(b"first ")
        write_whole(path, b"second")
        assert path.read_bytes() == b"second"
        slow.write(b"to start")
    assert path.read_bytes() == b"first to start"
