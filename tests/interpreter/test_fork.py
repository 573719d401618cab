import asyncio

import pytest

from fleet_rlm import DaytonaInterpreter, ExecutionCrashed, SandboxError


@pytest.mark.contract
def test_a_fork_has_a_copy_of_the_variables_and_the_tools(interp):
    interp.tools["double"] = lambda n: 2 * n
    interp.execute("items = [1]; counter = iter(range(9)); open('f', 'w').write('abc'); f = open('f', 'rb', 0)")
    with interp.fork() as copy:
        assert copy.session is interp.session
        assert copy.execute("items.append(double(2)); items, next(counter), f.read(2)") == "([1, 4], 0, b'ab')"
        assert interp.execute("items, next(counter), f.read(2)") == "([1], 0, b'ab')"


@pytest.mark.contract
def test_each_can_crash_or_shut_down_without_the_other(interp):
    interp.execute("import os\nx = 1")
    copy = interp.fork()
    for one, other in [(interp, copy), (copy, interp)]:
        with pytest.raises(ExecutionCrashed):
            one.execute("x = 2; os.killpg(0, 9)")
        assert other.execute("x") == one.execute("x") == "1"
    interp.shutdown()
    with copy, copy.fork() as grandchild:
        assert copy.execute("x") == grandchild.execute("x") == "1"


def test_a_fork_that_is_slow_to_start_outlives_a_crash_of_the_original(interp):
    interp.execute("import os, time\nx = 1\nos.register_at_fork(after_in_child=lambda: time.sleep(0.3))")
    with interp.fork() as copy:
        with pytest.raises(ExecutionCrashed):
            interp.execute("os.killpg(0, 9)")
        assert copy.execute("x") == "1"


def test_a_fork_that_dies_as_it_starts_is_an_error(interp):
    interp.execute("""
import os
forks = []
def end_grandchildren():
    forks.append(1)
    if len(forks) == 2:
        os._exit(1)
os.register_at_fork(after_in_child=end_grandchildren)
""")
    with pytest.raises(SandboxError, match="could not be forked"):
        interp.fork()
    assert interp.execute("forks") == "[]"


def test_forks_run_at_the_same_time(interp):
    async def main():
        meeting = asyncio.Barrier(2)
        interp.tools["meet"] = meeting.wait
        async with await interp.afork() as copy:
            return await asyncio.gather(*(each.aexecute("meet()") for each in (interp, copy)))

    assert sorted(asyncio.run(main())) == ["0", "1"]


def test_a_fork_sends_no_input_again(emulator):
    inputs = {"log": bytes(range(256)) * 1000}
    with DaytonaInterpreter() as interp:
        interp.execute("1", inputs)
        before = len(emulator.requests)
        with interp.fork() as copy:
            assert copy.execute("len(log)", inputs) == "256000"
        assert not [request for request in emulator.requests[before:] if "file" in request.path]
        assert any("file" in request.path for request in emulator.requests[:before])
