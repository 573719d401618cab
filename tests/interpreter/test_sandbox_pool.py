import asyncio
import copy
import multiprocessing
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import dspy
import pytest
from support import eventually

from fleet_rlm import AuthenticationError, ConfigurationError, DaytonaInterpreter, QuotaError, SandboxLost, SandboxPool
from fleet_rlm.providers.offline.fork_server import SERVER
from fleet_rlm.testing import ScriptedLM
from fleet_rlm.threads import spawn


def doubler(factory):
    rlm = dspy.RLM("n: int -> twice: int", interpreter_factory=factory)
    rlm.set_lm(ScriptedLM(lambda prompt: {"plan": "p", "code": "SUBMIT(2 * n)"}))
    return rlm


def double_with(factory, n):
    return doubler(factory)(n=n).twice


@pytest.mark.contract
def test_nothing_of_one_run_is_seen_by_the_next(provider):
    with SandboxPool(1) as pool:
        eventually(lambda: pool.ready == 1)
        with pool() as first:
            first.execute("import os\nx = 1; open('left', 'w').close(); os.environ['LEFT'] = '1'")
        with pool() as second:
            assert second.execute("import os\n'x' in globals(), os.listdir(), os.getenv('LEFT')") == "(False, [], None)"
    with pytest.raises(ConfigurationError, match="closed"):
        pool()


def test_dspys_messages_get_the_public_name_of_the_class():
    with SandboxPool(0) as pool, pool() as interpreter:
        assert type(interpreter).__name__ == "DaytonaInterpreter"


def test_a_warm_sandbox_has_the_context_as_it_is_now(tmp_path):
    (note := tmp_path / "note").write_text("old")
    with SandboxPool(1, context_paths=[note]) as pool:
        eventually(lambda: pool.ready)
        note.write_text("newer")
        with pool() as interp:
            assert interp.execute("read_file(CONTEXT_PATHS[0])") == "newer"


def test_the_limit_holds_under_parallel_runs(emulator):
    counts = []
    with SandboxPool(2, max_sandboxes=3, on_event=lambda _: counts.append(len(emulator.sandboxes))) as pool:
        rlm = doubler(pool)
        results = dspy.Parallel(num_threads=6, disable_progress_bar=True)([(rlm, {"n": n}) for n in range(9)])
    assert [result.twice for result in results] == list(range(0, 18, 2))
    assert max(counts) <= 3 and not emulator.sandboxes


def test_nested_runs_at_the_limit_share_their_parents_sandbox(emulator):
    def in_parallel() -> int:
        pairs = [(doubler(pool), {"n": n}) for n in (1, 2)]
        return sum(result.twice for result in dspy.Parallel(disable_progress_bar=True)(pairs))

    outer = "import dspy\nSUBMIT(in_parallel() + dspy.RLM('n -> m: int')(n=5).m)"
    with SandboxPool(0, max_sandboxes=1, timeout=60) as pool, dspy.context(lm=ScriptedLM.cells(outer, "SUBMIT(n)")):
        assert dspy.RLM("q -> total: int", tools=[in_parallel], interpreter_factory=pool)(q="").total == 11
    assert emulator.created == 1


@pytest.mark.slow
def test_a_full_pool_says_so_and_a_forgotten_interpreter_makes_room():
    with SandboxPool(0, max_sandboxes=1, timeout=2) as pool:
        held = pool()
        with pytest.raises(QuotaError, match="All 1 sandboxes"):
            pool()
        del held
        pool().shutdown()


def test_idle_and_dead_sandboxes_are_let_go(emulator):
    with SandboxPool(1, idle_seconds=0.2) as pool:
        eventually(lambda: emulator.created and not emulator.sandboxes)
        with pool() as interp:
            assert interp.execute("1") == "1"
    with SandboxPool(1) as pool:
        eventually(lambda: pool.ready)
        emulator.advance_clock(601)
        eventually(lambda: pool._ready[0].session.driver.connection.error)
        with pool() as interp:
            assert interp.execute("1") == "1"


def test_a_failure_to_warm_up_reaches_the_run(emulator, monkeypatch):
    monkeypatch.setenv("DAYTONA_API_KEY", "wrong")
    with SandboxPool(2, max_sandboxes=2) as pool, pytest.raises(AuthenticationError):
        pool()


def test_factories_work_in_evaluate_and_in_worker_processes():
    examples = [dspy.Example(n=n, twice=2 * n).with_inputs("n") for n in range(3)]
    evaluate = dspy.Evaluate(devset=examples, metric=lambda gold, got: gold.twice == got.twice, num_threads=3)
    assert evaluate(doubler(DaytonaInterpreter.factory())).score == 100
    with SandboxPool(1) as pool:
        saved = pickle.dumps(pool)
        assert copy.deepcopy(pool) is pickle.loads(saved) is pool
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as workers:
            assert list(workers.map(double_with, [pool, DaytonaInterpreter.factory()], [3, 4])) == [6, 8]
        assert double_with(pool, 5) == 10
    with pickle.loads(saved) as successor:
        assert double_with(successor, 2) == 4


def test_a_worker_process_has_one_pool_for_all_its_tasks_and_closes_it(emulator):
    with SandboxPool(1, max_sandboxes=2) as pool:
        eventually(lambda: pool.ready)
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as workers:
            assert list(workers.map(double_with, [pool] * 4, range(4))) == [0, 2, 4, 6]
            assert len(emulator.sandboxes) <= 1 + 2
        assert len(emulator.sandboxes) == 1


FORK_WHILE_WARMING = """
import faulthandler, os, sys, threading, time
from fleet_rlm import SandboxPool

def tell(event, arguments):
    if event == "exec" and threading.current_thread() is not threading.main_thread():
        file = arguments[0].co_filename
        if file.endswith(".py") and "/encodings/" not in file:  # Only a document knows which codec it needs.
            print("imported in the background:", file, flush=True)
sys.addaudithook(tell)

with SandboxPool(1, context_paths=sys.argv[1:]) as pool:
    if os.fork():
        while not pool.ready:
            time.sleep(0.01)
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    faulthandler.dump_traceback_later(30, exit=True)
    with pool() as interp:
        print(interp.execute("6 * 7"), flush=True)
"""


@pytest.mark.slow
@pytest.mark.contract
def test_a_process_that_forks_while_its_pool_warms_up_leaves_no_lock_held(provider, tmp_path):
    (page := tmp_path / "page.html").write_text("<p>Text</p>")
    result = subprocess.run([sys.executable, "-c", FORK_WHILE_WARMING, page], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "42\n"), result.stderr


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_forked_while_a_pool_refills_do_not_keep_it_from_closing(monkeypatch):
    fork_exec, starting = subprocess._fork_exec, threading.Event()

    def slowly(*arguments):
        starting.set()
        time.sleep(0.2)
        return fork_exec(*arguments)

    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as workers:
        pool = SandboxPool(1)
        eventually(lambda: pool.ready)
        monkeypatch.setattr(subprocess, "_fork_exec", slowly)
        SERVER.stop()  # so that the refill starts a process
        pool().shutdown()
        assert starting.wait(30) and workers.submit(abs, -1).result() == 1
        spawn(pool.close).result(30)


def test_async_runs_past_the_limit_fail_instead_of_freezing_their_loop():
    async def run():
        with pool() as interp:
            return await interp.aexecute("1")

    async def main():
        return await asyncio.gather(run(), run(), return_exceptions=True)

    with SandboxPool(1, max_sandboxes=1, timeout=30) as pool:
        result, error = asyncio.run(main())
    assert result == "1" and isinstance(error, QuotaError) and "arun_batch" in str(error)


def test_a_nested_run_whose_parent_has_lost_its_sandbox_gets_the_error():
    errors, ended = [], threading.Event()

    def nested():
        parent.session.delete()
        try:
            pool()
        except SandboxLost as error:
            errors.append(error)
        ended.set()

    with SandboxPool(0, max_sandboxes=1, tools={"nested": nested}) as pool, pool() as parent:
        with pytest.raises(SandboxLost):
            parent.execute("nested()")
        assert ended.wait(10) and errors


@pytest.mark.parametrize("keywords", [{"size": "2"}, {"size": -1}, {"max_sandboxes": 1.5}, {"idle_seconds": None}])
def test_a_bad_number_is_named(keywords):
    with pytest.raises(ConfigurationError, match=next(iter(keywords))):
        SandboxPool(**keywords)
