"""Snapshots on the `daytona` provider, from Python and from the command line."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from daytona import AsyncDaytona
from typer.testing import CliRunner

import fleet_rlm
from fleet_rlm import (
    ConfigurationError,
    DaytonaInterpreter,
    DaytonaSandboxRuntime,
    ImageError,
    SandboxSpec,
    SnapshotInfo,
    build_snapshot,
    delete_snapshot,
    get_snapshot,
    list_snapshots,
    resolve_snapshot,
)
from fleet_rlm.cli import app
from fleet_rlm.providers.daytona.provider import _accounts
from fleet_rlm.providers.daytona.specs import dockerfile
from fleet_rlm.sandbox.snapshots import SnapshotRecipe, default_recipe

pytestmark = pytest.mark.usefixtures("emulator")

LOG = ["FROM python:3.12", "Collecting tenacity", "Successfully installed tenacity"]


def builds(emulator):
    return sum((request.method, request.path) == ("POST", "/images") for request in emulator.requests)


def image_of_a_new_sandbox(emulator):
    with DaytonaSandboxRuntime().create_session():
        return emulator.sandboxes[0].image


def test_build_use_and_delete(emulator):
    lines, threads = [], set()

    def on_log(line):
        lines.append(line)
        threads.add(threading.current_thread())

    assert build_snapshot("mine", packages=["tenacity"], on_log=on_log) == SnapshotInfo("mine", "ready")
    assert (lines, threads) == (LOG, {threading.current_thread()})
    build_snapshot("mine", packages=["other"], on_log=on_log)
    assert "already built" in lines[3] and (len(lines), builds(emulator)) == (4, 1)
    with DaytonaInterpreter(sandbox_spec=SandboxSpec(snapshot=resolve_snapshot("mine"))) as interp:
        assert interp.execute("import tenacity; 1") == "1"
        with pytest.raises(ImageError, match="while a sandbox uses it"):
            delete_snapshot("mine")
    emulator.faults.lose_reply("DELETE /images")
    delete_snapshot("mine")
    assert (get_snapshot("mine"), list_snapshots()) == (None, [])
    for name in "mine", "bare":  # The second is the platform's.
        with pytest.raises(ImageError, match=f"no snapshot '{name}'"):
            delete_snapshot(name)


def test_the_list_has_every_page(emulator):
    names = [f"s{number:03}" for number in range(101)]

    async def fill():
        async with AsyncDaytona() as client:
            for name in reversed(names):
                await client.v2.images.pull("python:3.12", name=name, wait=False)

    asyncio.run(fill())
    emulator.faults.fail("/images/search", 502)
    assert list_snapshots() == [SnapshotInfo(name, "ready") for name in names]


def test_a_failed_build_says_why_does_not_resolve_and_can_be_tried_again():
    with pytest.raises(ImageError, match=r"(?s)exit code: 1.*No matching distribution found for no-such-package"):
        build_snapshot("mine", packages=["no-such-package"])
    assert (get_snapshot("mine").state, resolve_snapshot("mine")) == ("failed", None)
    assert build_snapshot("mine", packages=["tenacity"]).state == "ready"


def test_lines_come_during_the_build_and_the_wait_can_end(emulator):
    def stop(line):
        raise KeyError(line)

    with pytest.raises(KeyError, match="FROM python:endless"):
        build_snapshot("slow", base_image="python:endless", on_log=stop)
    with pytest.raises(ImageError, match="not ready in time"):
        build_snapshot("slow", timeout=0.2)
    assert (get_snapshot("slow").state, resolve_snapshot("slow"), builds(emulator)) == ("building", None, 1)


def test_a_lost_reply_and_a_cut_log_change_nothing(emulator):
    lines = []

    def on_log(line):
        lines.append(line)
        emulator.faults.cut_streams()

    emulator.faults.lose_reply("POST /images")
    build_snapshot(packages=["tenacity"], on_log=on_log)
    assert (lines, builds(emulator)) == (LOG, 1)


def test_a_build_outlives_a_log_that_cannot_be_read(emulator):
    lines = []
    emulator.faults.fail("GET /build-logs", 403)
    assert build_snapshot(packages=["tenacity"], on_log=lines.append).state == "ready"
    assert "log cannot be read" in lines[0]


def test_racing_builds_both_succeed(emulator):
    emulator.faults.delay("POST /images", 0.2, times=2)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: build_snapshot(packages=["tenacity"]), range(2))
    assert list_snapshots() == [first] == [second]


def test_the_default_is_used_while_it_exists_and_looked_for_once(emulator):
    name = default_recipe().name
    assert (resolve_snapshot(), image_of_a_new_sandbox(emulator)) == (None, "default")
    assert build_snapshot().name == resolve_snapshot() == image_of_a_new_sandbox(emulator) == name
    _accounts.clear()  # As in a new process.
    before = len(emulator.requests)
    assert [image_of_a_new_sandbox(emulator) for _ in range(2)] == [name, name]
    assert sum("/images" in request.path for request in emulator.requests[before:]) == 1
    delete_snapshot(name)
    assert image_of_a_new_sandbox(emulator) == "default"


def test_a_key_that_may_not_read_images_still_starts_sandboxes(emulator):
    emulator.faults.fail("GET /images", 403, times=None)
    assert [image_of_a_new_sandbox(emulator) for _ in range(2)] == ["default"] * 2
    assert emulator.faults.fired == 1


def test_packages_stay_text():
    packages = ("numpy>=2; python_version > '3'", '$(id) `id` "\\', "a\nRUN id")
    first, second = dockerfile(SnapshotRecipe("x", packages)).splitlines()
    assert (first, json.loads(second.removeprefix("RUN "))[-4:]) == ("FROM python:3.12", ["--", *packages])


@pytest.mark.parametrize(
    "bad",
    [
        {"name": "a b"},
        {"name": "img_1"},
        {"packages": "numpy"},
        {"packages": ["--pre"]},
        {"packages": ["a\nb"]},
        {"base_image": "python\nRUN id"},
        {"timeout": 0},
    ],
    ids=str,
)
def test_bad_input_builds_nothing(bad):
    with pytest.raises(ConfigurationError, match=r"name|package|base_image|timeout"):
        build_snapshot(**bad)
    assert list_snapshots() == []


def test_the_async_twins_and_cancelling_a_build():
    async def main():
        loop, began = asyncio.get_running_loop(), asyncio.Event()
        building = asyncio.create_task(
            fleet_rlm.abuild_snapshot(
                "slow", base_image="python:endless", on_log=lambda _: loop.call_soon_threadsafe(began.set)
            )
        )
        await began.wait()
        building.cancel()
        with pytest.raises(asyncio.CancelledError):
            await building
        assert await fleet_rlm.alist_snapshots() == [await fleet_rlm.aget_snapshot("slow")]
        assert await fleet_rlm.aresolve_snapshot("slow") is None
        await fleet_rlm.adelete_snapshot("slow")

    asyncio.run(main())
    assert list_snapshots() == []


def run(*arguments):
    return CliRunner().invoke(app, ["snapshot", *arguments], catch_exceptions=False)


def test_the_commands(cli):
    name = default_recipe().name
    built = run("build")
    assert (built.stdout, "Collecting pandas\n" in built.stderr) == (f"{name}\n", True)
    assert json.loads(run("build", "--json").stdout) == {"name": name, "state": "ready"}
    failed = cli("snapshot", "build", "bad", "-p", "no-such-package", "--json")
    assert (failed.returncode, failed.stdout, "[91m" in failed.stderr) == (1, "", False)
    assert "\nERROR: No matching distribution found for no-such-package\n" in failed.stderr
    assert json.loads(run("rm", name, "--json").stdout) == {"deleted": [name]}
    assert json.loads(run("list", "--json").stdout) == [{"name": "bad", "state": "failed"}]


def test_control_codes_in_a_log_are_spelled_out(monkeypatch):
    monkeypatch.setattr("fleet_rlm.testing.emulator.builds.install", lambda _: ["\x1b]0;title\x07"])
    assert run("build").stderr.endswith("\\x1b]0;title\\x07\n")
