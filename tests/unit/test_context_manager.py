import asyncio
import os
import subprocess
import sys
import threading

import pytest
from dspy.primitives.code_interpreter import CodeInterpreterError
from support import eventually

from fleet_rlm import DaytonaInterpreter


def assert_closed(interp):
    for use in (interp.start, lambda: interp.execute("1")):
        with pytest.raises(CodeInterpreterError, match="shut down"):
            use()


@pytest.mark.contract
def test_with_shuts_down_and_lets_the_exception_through(provider):
    with pytest.raises(ZeroDivisionError), DaytonaInterpreter() as interp:
        interp.start()
        assert interp.execute("1") == "1"
        raise ZeroDivisionError
    interp.shutdown()
    assert_closed(interp)


def test_async_with_does_the_same(provider):
    interp = DaytonaInterpreter()

    async def main():
        async with interp:
            assert (await interp.arun_cell("1")).value == 1
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        asyncio.run(main())
    assert_closed(interp)


def test_shutdown_without_start_makes_no_sandbox(emulator):
    interp = DaytonaInterpreter()
    interp.shutdown()
    assert_closed(interp)
    assert emulator.created == 0


def test_threads_that_start_at_once_share_one_sandbox(emulator):
    interp = DaytonaInterpreter()
    threads = [threading.Thread(target=interp.execute, args=(f"x{n} = {n}",)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    with interp:
        assert interp.execute("x0 + x1 + x2 + x3") == "6"
    assert emulator.created == 1


@pytest.mark.slow
def test_opening_and_closing_thirty_times_leaks_nothing():
    def use():
        with DaytonaInterpreter(tools={"size": len}) as interp:
            return interp.execute("size('ab'); REPO_PATH or __import__('os').getcwd()")

    def held():
        return len(os.listdir("/dev/fd")), threading.active_count()

    use()
    descriptors, threads = held()
    folders = [use() for _ in range(30)]
    eventually(lambda: held()[1] <= threads, within=10)
    assert held()[0] <= descriptors
    assert not any(map(os.path.exists, folders))


def test_a_program_that_forgets_to_shut_down_leaves_no_sandbox(emulator):
    program = "from fleet_rlm import DaytonaInterpreter as D; kept = D(); print(kept.execute('1'))"
    done = subprocess.run(
        [sys.executable, "-W", "error::ResourceWarning", "-c", program], capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("1\n", "")
    assert (emulator.created, list(emulator.sandboxes)) == (1, [])


@pytest.mark.parametrize("delay", [0, 0.002, 0.01, 0.03, 0.06, 0.1, 0.15, 0.25, 0.4])
@pytest.mark.contract
def test_cancelling_at_any_moment_leaves_no_sandbox(provider, repo, delay, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()

    async def life():
        async with DaytonaInterpreter(repo_url=repo) as interp:
            await interp.aexecute("1")

    async def main():
        task = asyncio.create_task(life())
        await asyncio.sleep(delay)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.exception() is None

    asyncio.run(main())
    # The `provider` fixture checks Daytona's side. An emulator may still be starting a command that was given up.
    emulators = () if provider == "offline" else ("emulator", "canary")
    assert [path for path in scratch.iterdir() if not any(word in path.name for word in emulators)] == []


@pytest.mark.parametrize("uncommitted", [False, True])
def test_a_checkout_is_removed_though_a_stopped_gits_child_still_writes(repo, uncommitted, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    rmdir, late = os.rmdir, ["tmp_idx", "pack.keep"]

    def after_a_late_write(path, *, dir_fd=None):
        if path == "pack" and late:
            os.close(os.open(f"pack/{late.pop()}", os.O_CREAT, dir_fd=dir_fd))
        rmdir(path, dir_fd=dir_fd)

    monkeypatch.setattr(os, "rmdir", after_a_late_write)
    with DaytonaInterpreter(provider="offline", repo_url=repo, uncommitted=uncommitted) as interp:
        interp.execute("1")
    assert not late
    assert not list(scratch.glob("fleet-rlm-repo-*"))
