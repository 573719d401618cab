"""No cell ends the session, and no rollback is silently wrong."""

import asyncio
import os
import signal
import threading
import time

import pytest
from dspy.primitives.code_interpreter import CodeExecutionError, CodeInterpreterError
from dspy.utils import DummyLM

from fleet_rlm import (
    DaytonaInterpreter,
    ExecutionCrashed,
    ExecutionInterrupted,
    ExecutionTimeout,
    Limits,
    SandboxLost,
    SandboxSpec,
)

SEGFAULT = "import ctypes; ctypes.string_at(0)"
SWALLOW = "while True:\n try:\n  while True: time.sleep(1)\n except BaseException: pass"


def crash(interp, code=""):
    with pytest.raises(ExecutionCrashed) as caught:
        interp.execute(f"{code}\n{SEGFAULT}")
    return str(caught.value)


@pytest.mark.parametrize(
    ("code", "error", "says", "x"),
    [
        ("while True: pass", ExecutionTimeout, "Variables are kept", 2),
        ("os.system('sleep 60')", ExecutionTimeout, "Variables are kept", 2),
        ("hang()", ExecutionTimeout, "Variables are kept", 2),
        ("with ThreadPoolExecutor() as p: p.submit(hang)", ExecutionTimeout, "Variables are kept", 2),
        ("sum(range(10**12))", ExecutionTimeout, "did not stop.*before this cell", 1),
        (SWALLOW, ExecutionTimeout, "did not stop.*before this cell", 1),
        (
            "t = threading.Thread(target=time.sleep, args=[60]); t.start(); time.sleep(60)",
            ExecutionTimeout,
            "before",
            1,
        ),
        ("os.kill(os.getpid(), signal.SIGSTOP)", ExecutionTimeout, "before this cell", 1),
        (SEGFAULT, ExecutionCrashed, "Segmentation fault.*before this cell", 1),
        ("os._exit(3)", ExecutionCrashed, "exited with code 3.*before this cell", 1),
        ("os.killpg(0, signal.SIGKILL)", ExecutionCrashed, "SIGKILL.*before this cell", 1),
        ("os.closerange(0, 1000)", ExecutionCrashed, "before this cell", 1),
        ("def f(): f()\nf()", CodeExecutionError, "RecursionError", 2),
    ],
)
def test_the_error_says_what_happened_and_the_variables_are_there(interp, code, error, says, x):
    released = threading.Event()
    interp.tools["hang"] = released.wait
    interp.execute("import os, signal, threading, time\nfrom concurrent.futures import ThreadPoolExecutor")
    interp.execute("x = 1; counter = (n for n in range(9)); next(counter)")
    interp.execute_timeout = 0.3 if error is ExecutionTimeout else 60
    with pytest.raises(error, match=f"(?s)^so far\n.*{says}"):
        interp.execute(f"print('so far'); x = 2\n{code}")
    released.set()
    interp.execute_timeout = 60
    assert interp.execute("x, next(counter)") == f"({x}, 1)"


@pytest.mark.contract
def test_crashes_in_a_row_and_between_cells(interp):
    interp.execute("import os, signal\nx = 1", {"log": "a" * 200_000})
    for _ in range(3):
        crash(interp, "x = 0")
    interp.execute("import subprocess\nx += 1\nsubprocess.Popen(f'sleep 0.2; kill -9 {os.getpid()}', shell=True)")
    time.sleep(1)
    text = interp.execute("x, len(log)", {"log": "a" * 200_000})
    assert "between cells" in text and text.endswith("(2, 200000)")


def test_an_input_first_seen_by_a_cell_that_crashes_is_there_for_the_next(interp):
    variables = {"log": "a" * 200_000, "n": 1}
    with pytest.raises(ExecutionCrashed):
        interp.execute(SEGFAULT, variables)
    assert interp.execute("len(log) + n", variables) == "200001"


def test_a_submission_stands_through_a_crash_and_the_next_cell_hears_of_it(interp):
    assert interp.execute(f"try: SUBMIT(n=1)\nfinally: {SEGFAULT}").n == 1
    assert "before the previous cell" in interp.execute("1")


def test_running_out_of_memory():
    with DaytonaInterpreter(provider="offline", sandbox_spec=SandboxSpec(memory_mib=200)) as interp:
        with pytest.raises(CodeExecutionError, match="MemoryError"):
            interp.execute("x = 1\nbytearray(10**9)")
        with pytest.raises(ExecutionCrashed, match=r"ran out of memory.*before this cell"):
            interp.execute("hoard = []\nwhile True: hoard.append([0] * 1000)")
        assert interp.execute("x, len(bytearray(10**8))") == "(1, 100000000)"


@pytest.mark.contract
def test_without_a_standby_the_error_is_final_and_says_so(provider):
    with DaytonaInterpreter(checkpoints=False) as interp:
        for code in (SEGFAULT, "1"):
            with pytest.raises(SandboxLost, match=r"Segmentation fault.*No standby"):
                interp.execute(code)


def test_files_keep_their_place_and_appends_are_not_doubled(interp):
    interp.execute(
        "open('in', 'w').write('abcdef')\nf = open('in', 'rb', 0); f.read(2)\nout = open('out', 'a'); out.write('1')"
    )
    assert "changed on disk" in crash(interp, "f.read(); out.write('2'); out.flush()")
    assert interp.execute("out.close(); f.read(2), open('out').read()") == "(b'cd', '12')"


def test_random_goes_on_where_it_was(interp):
    interp.execute("import random; random.seed(5)")
    crash(interp, "random.random()")
    assert interp.execute("random.random() == random.Random(5).random()") == "True"


def test_a_lost_child_is_named_and_does_not_report_success(interp):
    interp.execute("import subprocess\nchild = subprocess.Popen('sleep 0.1; exit 3', shell=True)")
    assert "exit 3" in crash(interp)
    assert interp.execute("child.wait()") == "-9"


def test_the_standby_does_not_hold_a_pipe_open(interp):
    interp.execute("from subprocess import *\ncat = Popen('cat', stdin=PIPE, stdout=PIPE)")
    assert interp.execute("cat.communicate(b'x', timeout=20)[0]") == "b'x'"


def test_pools_work_or_fail_loudly_but_do_not_hang(interp):
    interp.execute("""
import multiprocessing, time
from concurrent.futures import ThreadPoolExecutor
processes = multiprocessing.get_context("fork").Pool(1)
threads = ThreadPoolExecutor(1, "mine")
slow = threads.submit(time.sleep, 60)
""")
    assert "mine_0" in crash(interp)
    assert interp.execute("threads.submit(abs, -1).result(20)") == "1"
    for code, cause in [("slow.result(20)", "was lost"), ("processes.map(abs, [1])", "not running")]:
        with pytest.raises(CodeExecutionError, match=cause):
            interp.execute(code)


def test_a_late_tool_reply_is_not_taken_for_a_later_call(interp):
    entered, released, returned = threading.Event(), threading.Event(), threading.Event()
    interp.on_event = lambda event: event.kind == "tool_result" and event.text == "late" and returned.set()
    interp.tools.update(
        late=lambda: (entered.set(), released.wait(), "late")[2],
        entered=entered.wait,
        fresh=lambda: (released.set(), returned.wait(), time.sleep(0.1), "fresh")[3],
    )
    crash(interp, "import threading; threading.Thread(target=late).start(); entered()")
    assert interp.execute("fresh()") == "fresh"


@pytest.mark.contract
def test_a_background_process_outlives_a_rollback(interp):
    interp.execute("job = start_background_process('while [ ! -e go ]; do sleep 0.02; done; touch alive')")
    crash(interp)
    assert interp.execute("run('touch go; while [ ! -e alive ]; do sleep 0.02; done', timeout=20)['ok']") == "True"


@pytest.mark.contract
def test_interrupt_stops_the_cell_and_does_nothing_between_cells(interp):
    interp.tools["stop"] = interp.interrupt
    with pytest.raises(ExecutionInterrupted, match="Variables are kept"):
        interp.execute("x = 1; stop()\nwhile True: pass")
    interp.interrupt()
    assert interp.execute("x") == "1"


def test_ctrl_c_stops_the_cell_and_is_raised(interp):
    interp.tools["press"] = lambda: os.kill(os.getpid(), signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        interp.execute("x = 1; press()\nwhile True: pass")
    assert interp.execute("x") == "1"


def test_cancelling_stops_the_running_cell_and_skips_a_queued_one(interp):
    async def main():
        running = asyncio.Event()

        async def began():
            running.set()

        interp.tools["began"] = began
        first = asyncio.create_task(interp.aexecute("x = 1; began()\nwhile True: pass"))
        await running.wait()
        queued = asyncio.create_task(interp.aexecute("x = 2"))
        await asyncio.sleep(0.05)
        for task in (queued, first):
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        assert await interp.aexecute("x") == "1"

    asyncio.run(main())


def test_one_stop_interrupts_once_so_clean_up_code_can_finish(interp):
    interp.tools["stop"] = interp.interrupt
    interp.execute("import time\ncleaned = 0")
    for _ in range(10):
        with pytest.raises(ExecutionInterrupted):
            interp.execute("try: stop(); time.sleep(60)\nfinally: time.sleep(0.02); cleaned += 1")
    assert interp.execute("cleaned") == "10"


@pytest.mark.slow
@pytest.mark.full_image
def test_a_rollback_after_a_plot(interp):
    interp.execute("import matplotlib.pyplot as plt\nplt.title('t'); plt.savefig('t.png'); x = 1")
    crash(interp)
    assert interp.execute("plt.savefig('t.png'); x") == "1"


def test_a_folder_listing_keeps_its_place(interp):
    interp.execute(
        "import os\nos.mkdir('d')\nfor n in range(3000): open(f'd/{n:030}', 'w').close()\n"
        "listing = os.scandir('d'); next(listing)"
    )
    crash(interp, "list(listing)")
    assert interp.execute("len(list(listing))") == "2999"


def test_shared_memory_is_named_and_an_event_loop_fails_loudly(interp):
    interp.execute("import asyncio, mmap\nloop = asyncio.new_event_loop(); shared = mmap.mmap(-1, 10)")
    assert "an mmap of 10 bytes" in crash(interp)
    with pytest.raises(CodeExecutionError, match="Event loop is closed"):
        interp.execute("loop.run_until_complete(asyncio.to_thread(int))")


def test_when_no_new_standby_can_be_made_the_older_one_is_named(interp):
    interp.execute("import os, subprocess\nx = 1", {"n": 1})
    interp.execute("x = 2; os.fork = None", {"n": 2})
    interp.execute("x = 3", {"n": 2})
    assert "before the previous 2 cells" in crash(interp)
    assert interp.execute("x, n", {"n": 2}) == "(1, 2)"
    interp.execute("x = 2; os.fork = None; subprocess.Popen(f'sleep 0.1; kill -9 {os.getpid()}', shell=True)", {"n": 3})
    time.sleep(1)
    with pytest.raises(ExecutionCrashed, match=r"before the previous cell.*not run"):
        interp.execute("x = 9", {"n": 3})
    assert interp.execute("x, n", {"n": 3}).endswith("(1, 3)")


def test_running_out_of_descriptors(interp):
    with pytest.raises(CodeExecutionError, match="Too many open files"):
        interp.execute(
            "import os, resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))\n"
            "held = []\nwhile True: held.append(open(os.devnull))"
        )
    assert interp.execute("held.clear(); 1") == "1"


def test_a_thread_from_an_earlier_cell_cannot_submit_for_a_later_one(interp):
    interp.execute("import threading\ngo = threading.Event()")
    interp.execute("late = threading.Thread(target=lambda: (go.wait(), SUBMIT(n='stale'))); late.start()")
    assert interp.execute("go.set(); late.join(); SUBMIT(n='fresh')").n == "fresh"


def test_a_forked_child_ends_as_a_script_does(interp):
    interp.execute("import os")
    for code, status in [("pass", 0), ("exit(3)", 3), ("1 / 0", 1)]:
        text = interp.execute(f"if not os.fork():\n {code}\nelse: print(os.waitstatus_to_exitcode(os.wait()[1]))")
        assert text.startswith(f"{status}\n") and ("ZeroDivisionError" in text) == (status == 1)


def test_a_command_does_not_outlive_a_crash(interp):
    crash(
        interp,
        "import os, threading\nthreading.Thread(target=run, args=['echo $$ >p; mv p pid; sleep 60']).start()\n"
        "while not os.path.exists('pid'): pass",
    )
    assert interp.execute("run('while kill -0 $(cat pid); do sleep 0.02; done', timeout=20)['ok']") == "True"


def test_a_stopped_cells_tools_stop_spending_and_give_up_their_slots(provider):
    released, cancelled, unwound = threading.Event(), threading.Event(), threading.Event()
    lm = DummyLM([{"a": "1"}])

    def spend():
        try:
            interp.interrupt()
            released.wait()
            lm("too late")
        finally:
            unwound.set()

    async def dawdle():
        try:
            interp.interrupt()
            await asyncio.sleep(60)
        finally:
            cancelled.set()

    tools = {"spend": spend, "dawdle": dawdle, "one": lambda: 1}
    with DaytonaInterpreter(tools=tools, limits=Limits(tool_calls=1)) as interp:
        for code in ("spend()", "dawdle()"):
            with pytest.raises(ExecutionInterrupted):
                interp.execute(code)
        assert cancelled.wait(20) and interp.execute("one()") == "1"
        released.set()
        assert unwound.wait(20) and not lm.history and interp.execute("one()") == "1"


def test_calls_that_would_deadlock_are_refused(interp):
    refusals = []

    def observe(event):
        try:
            interp.execute("1")
        except CodeInterpreterError as error:
            refusals.append(str(error))

    async def main():
        async def wait():
            called.set()
            await done.wait()

        called, done = asyncio.Event(), asyncio.Event()
        interp.tools["wait"] = wait
        cell = asyncio.create_task(interp.aexecute("wait()"))
        await called.wait()
        with pytest.raises(CodeInterpreterError, match="Use aexecute"):
            interp.execute("1")
        done.set()
        await cell

    asyncio.run(main())
    interp.on_event = observe
    interp.execute("print(1, end='')")
    assert len(refusals) == 3 and all("waiting for it" in refusal for refusal in refusals)


@pytest.mark.parametrize(("name", "action"), [("SIGALRM", "raise TimeoutError('late')"), ("SIGTERM", "exit('late')")])
def test_a_handler_that_raises_between_cells_is_reported_and_ends_nothing(interp, name, action):
    pid = interp.execute(f"""
import os, signal, subprocess
def handler(*_):
    open('handled', 'w').close(); {action}
signal.signal(signal.{name}, handler)
os.getpid()""")
    interp.session.run(f"kill -{name[3:]} {pid}; while [ ! -e handled ]; do sleep 0.02; done", timeout=20)
    text = interp.execute(f"os.getpid(), signal.getsignal(signal.{name}) is handler")
    assert "between cells" in text and "late" in text and "driver" not in text and text.endswith(f"({pid}, True)")


def test_an_alarm_still_ends_a_wait_in_a_cell_and_a_rollback_names_it(interp):
    released = threading.Event()
    interp.tools["hang"] = released.wait
    interp.execute("import signal, time\nsignal.signal(signal.SIGALRM, lambda *_: 1 / 0)")
    for wait in ("time.sleep(60)", "hang()"):
        with pytest.raises(CodeExecutionError, match="ZeroDivisionError"):
            interp.execute(f"signal.setitimer(signal.ITIMER_REAL, 0.1); {wait}")
    released.set()
    interp.execute("signal.alarm(600)")
    assert "Timers stopped: signal.alarm" in crash(interp)
