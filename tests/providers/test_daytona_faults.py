"""The interpreter on Daytona while the network and the service misbehave."""

import asyncio
import gc
import os
import random
import subprocess
import sys

import pytest
from dspy.primitives.code_interpreter import CodeInterpreterError

from fleet_rlm import DaytonaInterpreter, ExecutionTimeout, ImageError, Limits, SandboxLost, SandboxSpec
from fleet_rlm.testing import Emulator
from fleet_rlm.testing.emulator.faults import Stream

WRITE, STREAM = "POST .*/(stdin|input)$", "GET .*/logs"


def while_reopening(fault):
    def inject(faults):
        fault(faults)
        faults.cut_streams()

    return inject


FAULTS = [
    lambda faults: faults.fail(WRITE, 429, retry_after=0),
    lambda faults: faults.fail(WRITE, 502, times=2),
    lambda faults: faults.drop_request(WRITE),
    lambda faults: faults.lose_reply(WRITE),
    lambda faults: faults.delay(WRITE, 0.2),
    lambda faults: faults.hang(WRITE),
    lambda faults: faults.cut_streams(),
    lambda faults: faults.silence_streams(),
    lambda faults: faults.evict_logs(),
    lambda faults: faults.split_output(7),
    while_reopening(lambda faults: faults.fail(STREAM, 503)),
    while_reopening(lambda faults: faults.lose_reply(STREAM)),
    while_reopening(lambda faults: faults.hang(STREAM)),
]


V2_ONLY = pytest.mark.parametrize("api", ["emulator"], indirect=True, ids=["daytona"])


@pytest.fixture(autouse=True, params=["emulator", "emulator_v0"], ids=["daytona", "daytona-v0"])
def api(request):
    emulator = request.getfixturevalue(request.param)
    yield
    assert not emulator.sandboxes


@pytest.mark.parametrize("seed", range(2))
def test_every_cell_and_tool_call_runs_exactly_once(emulator, seed):
    """Each fault strikes once before a cell and once in the middle of one."""
    chance = random.Random(seed)
    before, during = (chance.sample(FAULTS, len(FAULTS)) for _ in range(2))
    calls = []

    def tool(step):
        calls.append(step)
        during[step](emulator.faults)
        return step * 2

    with DaytonaInterpreter(tools={"tool": tool}, limits=Limits(outage_seconds=6)) as interpreter:
        interpreter.execute("runs = []")
        for step, fault in enumerate(before):
            fault(emulator.faults)
            output = interpreter.execute(f"runs.append({step})\nprint('in')\nprint(tool({step}))")
            assert output.split() == ["in", str(step * 2)]
        assert interpreter.execute("SUBMIT(runs=runs)").runs == calls == list(range(len(FAULTS)))
    assert emulator.created == 1
    assert emulator.faults.fired >= len(FAULTS)


def test_large_values_cross_despite_failed_transfers(emulator):
    data = random.Random(0).randbytes(2_000_000)
    for path in "/files/(bulk-)?upload", "/files/download":
        emulator.faults.fail(path, 502)
        emulator.faults.lose_reply(path)
    with DaytonaInterpreter() as interpreter:
        assert interpreter.execute("SUBMIT(data=data[::-1])", {"data": data}).data == data[::-1]
    assert emulator.faults.fired == 4


@V2_ONLY
def test_an_expired_token_is_replaced(emulator):
    with DaytonaInterpreter(sandbox_spec=SandboxSpec(lease_seconds=86400)) as interpreter:
        interpreter.execute("x = 1")
        emulator.advance_clock(7200)
        assert interpreter.execute("SUBMIT(x=x)").x == 1
    assert any(request.path.endswith("/access-token") for request in emulator.requests)


def test_text_split_inside_characters_is_exact(emulator):
    with DaytonaInterpreter() as interpreter:
        interpreter.execute("pass")
        emulator.faults.split_output(7)
        assert interpreter.execute('print("ż🙂" * 9000)').strip() == "ż🙂" * 9000


def slow_down_streams(monkeypatch):
    """To at most 100 frames a second. On daytona-v0 a frame is 1 KiB."""
    send = Stream.send

    async def slowly(stream, events):
        await asyncio.sleep(0.01)
        await send(stream, events)

    monkeypatch.setattr(Stream, "send", slowly)


def test_attaching_outlasts_a_slow_replay(monkeypatch):
    limits = Limits(outage_seconds=3)
    with DaytonaInterpreter(limits=limits) as first:
        first.execute("import os\nx = 1\nprint(os.urandom(200_000).hex())")
        handle = first.detach(60)
    slow_down_streams(monkeypatch)
    with DaytonaInterpreter.attach(handle) as second:
        assert second.execute("x") == "1"


def test_a_slow_cell_times_out_with_its_output_and_variables():
    with DaytonaInterpreter(execute_timeout=1) as interpreter:
        with pytest.raises(ExecutionTimeout, match="so far"):
            interpreter.execute("import time\nx = 1\nprint('so' + ' far')\ntime.sleep(600)")
        interpreter.execute_timeout = 60
        assert interpreter.execute("SUBMIT(x=x)").x == 1


def test_a_service_that_never_answers_is_given_up(emulator):
    emulator.faults.hang("", times=None)
    with pytest.raises(CodeInterpreterError, match="did not answer"):
        DaytonaInterpreter(limits=Limits(outage_seconds=0.5)).start()


def test_lasting_502s_say_that_the_sandbox_is_gone_and_nothing_runs_again(emulator):
    calls = []

    def tool():
        calls.append(1)
        emulator.faults.fail("/toolbox/", 502, times=None)
        emulator.faults.cut_streams()

    with DaytonaInterpreter(tools={"tool": tool}, limits=Limits(outage_seconds=2)) as interpreter:
        with pytest.raises(SandboxLost, match="sandbox is gone"):
            interpreter.execute("tool()")
        emulator.faults.clear()
        with pytest.raises(SandboxLost):
            interpreter.execute("tool()")
    assert (calls, emulator.created) == ([1], 1)


def test_an_expired_sandbox_says_so(emulator):
    with DaytonaInterpreter() as interpreter:
        interpreter.execute("x = 1")
        emulator.advance_clock(601)
        with pytest.raises(SandboxLost, match="lease"):
            interpreter.execute("x")


@V2_ONLY
def test_a_cell_longer_than_the_lease_is_not_cut_off():
    with DaytonaInterpreter(sandbox_spec=SandboxSpec(lease_seconds=2)) as interpreter:
        assert interpreter.execute("import time\ntime.sleep(3)\nSUBMIT(done=True)").done


def test_the_lease_deletes_the_sandbox_of_a_killed_host(emulator):
    script = "import fleet_rlm; held = fleet_rlm.DaytonaInterpreter(); held.start(); print('up', flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        assert host.stdout.readline() == b"up\n"
        host.kill()
    emulator.advance_clock(500)
    assert len(emulator.sandboxes) == 1
    emulator.advance_clock(101)


def test_a_host_that_forgets_to_shut_down_leaves_nothing(emulator):
    script = "import fleet_rlm; held = fleet_rlm.DaytonaInterpreter(); held.execute('x = 1')"
    result = subprocess.run([sys.executable, "-W", "error::ResourceWarning", "-c", script], capture_output=True)
    assert (result.returncode, result.stderr, emulator.created) == (0, b"", 1)


def test_stray_lines_from_the_image_are_ignored():
    with DaytonaInterpreter(sandbox_spec=SandboxSpec(snapshot="noisy")) as interpreter:
        assert interpreter.execute("print(6 * 7)").strip() == "42"


@pytest.mark.parametrize(("image", "cause"), [("no-python", "it has no python3"), ("mute", "it never answered in 1 s")])
def test_an_image_that_cannot_run_the_driver_says_why(emulator, image, cause):
    with pytest.raises(ImageError, match=cause):
        DaytonaInterpreter(sandbox_spec=SandboxSpec(snapshot=image), limits=Limits(outage_seconds=1)).start()
    assert emulator.created == 1


def test_one_silent_start_does_not_replace_the_default_image(monkeypatch):
    with Emulator(default_image="mute") as cloud:
        for name, value in cloud.environment[os.environ["FLEET_RLM_PROVIDER"]].items():
            monkeypatch.setenv(name, value)
        with pytest.raises(ImageError, match="never answered"):
            DaytonaInterpreter(limits=Limits(outage_seconds=1)).start()
        assert (cloud.created, cloud.sandboxes) == (1, [])


def test_a_deletion_that_hangs_is_tried_again(emulator, monkeypatch):
    monkeypatch.setattr("fleet_rlm.providers.daytona.sandbox.DELETE_SECONDS", 3)
    with DaytonaInterpreter():
        emulator.faults.hang("DELETE /sandbox")
    assert emulator.sandboxes == []


def test_opening_and_closing_leaks_no_connection(emulator):
    for _ in range(30):
        interpreter = DaytonaInterpreter()
        interpreter.start()
        interpreter.shutdown()
        interpreter.shutdown()
    gc.collect()  # a ResourceWarning is an error here
    assert emulator.connections < 30 + 10  # each sandbox's stream ends its own; the others are reused
