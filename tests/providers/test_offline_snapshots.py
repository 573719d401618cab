"""Offline snapshots, built from a wheel that the test makes, so that no index is reached."""

import json
import os
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleet_rlm import DaytonaInterpreter, SandboxSpec
from fleet_rlm.errors import ConfigurationError, ImageError
from fleet_rlm.providers.offline.provider import OfflineProvider
from fleet_rlm.sandbox.snapshots import SnapshotInfo, SnapshotRecipe, default_recipe

WHEEL = "./tiny-1.0-py3-none-any.whl"
FILES = {
    "tiny.py": "def main(): print('tiny ran')",
    "tiny-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n",
    "tiny-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "tiny-1.0.dist-info/entry_points.txt": "[console_scripts]\ntiny = tiny:main\n",
    "tiny-1.0.dist-info/RECORD": "",
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEET_RLM_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def offline(home):
    return OfflineProvider(home=home, allow_unconfined=False)


@pytest.fixture
def build(offline, tmp_path, monkeypatch):
    for name in ("UV_OFFLINE", "UV_NO_CACHE", "PIP_NO_INDEX", "PIP_NO_CACHE_DIR"):
        monkeypatch.setenv(name, "1")
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile(WHEEL, "w") as wheel:
        for name, text in FILES.items():
            wheel.writestr(name, text)

    def build(name="small", packages=(WHEEL,), on_log=len, timeout=100, base_image=None):
        return offline.build_snapshot(SnapshotRecipe(name, packages, base_image), on_log, timeout)

    return build


@pytest.mark.parametrize("installer", ["uv", "pip"])
@pytest.mark.slow
def test_a_sandbox_sees_the_snapshots_packages_and_not_the_hosts(build, offline, monkeypatch, needs, installer):
    if installer == "pip":
        monkeypatch.setenv("PATH", "")
    else:
        needs("uv")
    log = []
    assert build(on_log=log.append) == SnapshotInfo("small", "ready")
    assert any("tiny" in line for line in log)
    with DaytonaInterpreter(sandbox_spec=SandboxSpec(snapshot="small")) as interp:
        assert interp.run_cell("import os, subprocess, tiny; os.path.exists(tiny.__spec__.cached)").value is True
        assert interp.execute("subprocess.getoutput('tiny; python -c \"import tiny\"')") == "tiny ran"
        assert "ModuleNotFoundError" in str(interp.run_cell("import pytest").error)
        for attempt in (f"open({pytest.__file__!r})", "open(tiny.__file__, 'a')"):
            assert re.search("PermissionError|Read-only|FileNotFoundError", str(interp.run_cell(attempt).error))

    offline.delete_snapshot("small")
    assert (offline.list_snapshots(), offline.find_snapshot("small")) == ([], None)
    with pytest.raises(ImageError, match="no snapshot"):
        offline.delete_snapshot("small")
    with pytest.raises(ImageError, match="fleet-rlm snapshot build"):
        DaytonaInterpreter(sandbox_spec=SandboxSpec(snapshot="small")).start()


def test_the_default_snapshot_is_used_once_it_is_built(build):
    for name, found in (("other", False), (default_recipe().name, True)):
        build(name)
        with DaytonaInterpreter() as interp:
            assert (interp.run_cell("import tiny").error is None) == found


def test_two_builds_at_once_install_once_and_neither_shows_early(build, offline):
    states = []

    def watch(line):
        states.append((line.startswith("Making"), *(info.state for info in offline.list_snapshots())))

    with ThreadPoolExecutor() as threads:
        assert {info.state for info in threads.map(lambda _: build(on_log=watch), range(2))} == {"ready"}
    assert states[0] == (True,)
    assert set(states[1:]) == {(False, "building")}


@pytest.mark.parametrize("metadata", ["", "[]", json.dumps({"version": 99})])
def test_what_a_killed_build_or_another_version_left_is_built_again(build, offline, home, metadata):
    (folder := home / "snapshots" / "small").mkdir(parents=True)
    (folder / "snapshot.json").write_text(metadata)
    (folder / "litter").touch()
    assert offline.list_snapshots() == [SnapshotInfo("small", "failed")]
    build(packages=())
    assert offline.find_snapshot("small").state == "ready"
    assert not (folder / "litter").exists()


def test_a_failed_build_quotes_the_installer_and_leaves_nothing(build, offline):
    with pytest.raises(ImageError, match=r"(?s)failed.*missing-1\.0"):
        build(packages=("./missing-1.0-py3-none-any.whl",))
    assert offline.list_snapshots() == []


def test_a_build_that_hangs_is_stopped(build, offline, tmp_path, monkeypatch):
    (uv := tmp_path / "uv").write_text("#!/bin/sh\nsleep 600 & wait\n")
    uv.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    with pytest.raises(ImageError, match="ran out of time"):
        build(timeout=0.5)
    assert offline.list_snapshots() == []


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        ({"base_image": "python:3.12"}, "base_image: its snapshots"),
        ({"packages": (" --target=elsewhere",)}, "never an option"),
        ({"name": "../outside"}, "a name is"),
    ],
)
def test_a_bad_recipe_is_refused(build, home, recipe, reason):
    with pytest.raises(ConfigurationError, match=reason):
        build(**recipe)
    assert not home.exists()
