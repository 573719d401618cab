"""What was made before the program forked, as its child sees it."""

import asyncio
import gc
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleet_rlm import DaytonaInterpreter, DaytonaSandboxRuntime, SandboxError, SandboxPool
from fleet_rlm.testing.scripted import say

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def in_a_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(30)
    status = child.exitcode
    child.kill()
    assert status == 0, "the child hung" if status is None else "the child failed"


def refused(*uses):
    for use in uses:
        with pytest.raises(SandboxError, match="belongs to the process that started it"):
            use()


@pytest.mark.contract
def test_a_child_is_refused_and_the_parent_goes_on(interp, tmp_path):
    (file := tmp_path / "file").write_text("text")
    interp.execute("x = 1")
    session, copies = interp.session, [interp.fork()]

    def child():
        for each in interp, copies[0]:
            refused(each.start, each.fork, each.detach, lambda each=each: each.execute("x = 2"))
        refused(
            lambda: asyncio.run(interp.aexecute("x = 2")),
            lambda: session.run("touch made"),
            lambda: session.write_file("made", "text"),
            lambda: session.update_context([file]),
            session.detach,
            DaytonaInterpreter(session=session).start,
        )
        del each
        copies.clear()
        gc.collect()
        interp.shutdown()
        session.delete()
        with DaytonaInterpreter() as own:
            assert own.execute("6 * 7") == "42"

    in_a_child(child)
    with copies[0] as copy:
        assert interp.execute("x") == copy.execute("x") == "1"
    assert session.run("ls")["stdout"] == ""


def test_a_child_neither_waits_for_its_parents_cell_nor_stops_it(interp):
    running, forked = threading.Event(), threading.Event()
    interp.tools["wait"] = lambda: running.set() or forked.wait(60)

    def child():
        interp.interrupt()
        refused(lambda: interp.execute("1"))
        interp.shutdown()

    with ThreadPoolExecutor() as threads:
        cell = threads.submit(interp.execute, "wait()")
        assert running.wait(60)
        try:
            in_a_child(child)
        finally:
            forked.set()
        assert cell.result() == "True"


@pytest.mark.contract
def test_what_had_not_started_starts_in_the_child(interp, monkeypatch):
    """Also while another thread of the parent is starting it."""
    starting, forked, create = threading.Event(), threading.Event(), interp._create_session

    def slowly():
        if not starting.is_set():
            starting.set()
            forked.wait(60)
        return create()

    def child():
        with interp:
            assert interp.execute("x = 2; x") == "2"

    monkeypatch.setattr(interp, "_create_session", slowly)
    with ThreadPoolExecutor() as threads:
        threads.submit(interp.start)
        assert starting.wait(60)
        try:
            in_a_child(child)
        finally:
            forked.set()
    assert interp.execute("'x' in globals()") == "False"


@pytest.mark.contract
def test_a_runtime_makes_the_child_its_own_session(provider):
    runtime = DaytonaSandboxRuntime()

    def child():
        with runtime.create_session() as own:
            assert own.run("ls")["stdout"] == ""

    with runtime.create_session() as session:
        session.write_file("mine", "text")
        in_a_child(child)
        assert session.run("ls")["stdout"] == "mine\n"


def test_a_pool_serves_the_child_but_not_with_its_parents_sandboxes(provider):
    with SandboxPool(1, max_sandboxes=2) as pool, pool() as taken:
        taken.execute("x = 1")

        def child():
            refused(lambda: taken.execute("x"))
            taken.shutdown()
            with pool, pool() as own:
                assert own.execute("'x' in globals()") == "False"

        in_a_child(child)
        with pool() as other:
            assert (taken.execute("x"), other.execute("2")) == ("1", "2")


def test_an_agents_sandbox_stays_the_parents(provider, make_agent):
    agent = make_agent()
    agent.workspace.interpreter.execute("x = 1")

    def child():
        refused(lambda: agent.workspace.interpreter.execute("x"), lambda: agent.workspace.session.run("true"))
        agent.shutdown()

    in_a_child(child)
    assert agent.workspace.interpreter.execute("x") == "1"


def test_a_child_shuts_an_agent_down_in_its_parents_turn_and_removes_no_checkout(make_agent, git, tmp_path):
    asked, forked = threading.Event(), threading.Event()
    git(tmp_path, "init")
    git(tmp_path, "commit", "--allow-empty", "-m", "Start")

    def model(*_):
        asked.set()
        forked.wait(60)
        return say("Hi")

    agent = make_agent(model)
    agent.configure_workspace(repo_url=tmp_path)
    agent.workspace.interpreter.start()
    with ThreadPoolExecutor() as threads:
        turn = threads.submit(agent.chat_turn, "Hello")
        assert asked.wait(60)
        try:
            in_a_child(agent.shutdown)
        finally:
            forked.set()
        assert turn.result().reply == "Hi"
    assert agent.workspace._checkout.folder.exists()


CHILD_ENDS_AS_A_PROGRAM_DOES = """
import gc, os, sys
from fleet_rlm import DaytonaInterpreter

with DaytonaInterpreter(timeout=20) as interp:
    interp.execute("x = 42")
    if not os.fork():
        gc.collect()
        sys.exit()
    assert os.wait()[1] == 0
    interp.session.write_file("file", "text")
    print(interp.execute("x"))
"""


@pytest.mark.slow
@pytest.mark.contract
def test_a_child_that_runs_its_exit_handlers_leaves_the_sandbox_alone(provider):
    result = subprocess.run([sys.executable, "-c", CHILD_ENDS_AS_A_PROGRAM_DOES], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "42\n"), result.stderr
    assert "Traceback" not in result.stderr
