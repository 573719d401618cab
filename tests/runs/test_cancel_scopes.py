"""Cancelling a scope cancels what it started, and nothing else."""

import asyncio
import threading
from concurrent.futures import CancelledError

import pytest

from fleet_rlm import Budget, DaytonaInterpreter
from fleet_rlm.runs.budget import BudgetExceeded, Meter
from fleet_rlm.runs.run import Run
from fleet_rlm.runs.running import Running
from fleet_rlm.threads import Cancelled, CancelScope, current_scope, in_thread, spawn, wait_on


def new_run(model=str, **budget):
    return Run(Meter(Budget(**budget)), model, model)


def wait(seconds):
    with (changed := threading.Condition()):
        wait_on(changed, seconds)


async def cancel_when(started, work):
    task = asyncio.ensure_future(work)
    assert await asyncio.to_thread(started.wait, 30)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(task, 0)


def test_a_cancel_goes_inwards_only():
    outer = CancelScope()
    middle, sibling = outer.child(), outer.child()
    inner = middle.child()
    middle.cancel()
    assert [scope.cancelled for scope in (outer, sibling, middle, inner)] == [False, False, True, True]
    assert CancelScope(middle).cancelled and not middle.child().cancelled


@pytest.mark.parametrize("hear", [lambda: wait(600), lambda: current_scope().check()])
def test_a_thread_that_has_heard_of_a_cancel_can_wait_to_clean_up(hear):
    def work():
        with pytest.raises(Cancelled):
            hear()
        wait(0)
        with pytest.raises(Cancelled):
            current_scope().check()

    outer = CancelScope()
    inner = outer.child()
    outer.cancel()
    spawn(work, inner).result(30)


def test_background_work_outlives_its_starters_scope():
    scope = CancelScope()
    scope.cancel()
    with scope.current():
        assert spawn(lambda: wait(0) or current_scope().cancelled).result(30) is False


def test_a_run_is_cancelled_with_the_scope_that_started_it():
    with (scope := CancelScope()).current():
        run = new_run()
    running = Running(run, lambda: run.call(lambda: wait(600)), command="ask", request="")
    scope.cancel()
    with pytest.raises(CancelledError):
        running.result()
    assert [event.kind for event in running] == ["cancelled"]


def test_a_time_limit_is_not_reported_as_a_cancel():
    run = new_run(max_seconds=0.2)
    with pytest.raises(BudgetExceeded):
        run.call(lambda: run.call(lambda: wait(600)), grace=None)


@pytest.mark.anyio
async def test_wait_for_gives_up_a_model_call():
    asked, answer = threading.Event(), threading.Event()
    run = new_run(lambda prompt: asked.set() or answer.wait(60))
    await cancel_when(asked, run.planner.acall("Hello"))
    assert run.meter.usage.total_tokens == 0  # The model has not answered.
    answer.set()


@pytest.mark.anyio
async def test_wait_for_stops_a_runs_cell_and_its_async_tool():
    called, stopped = threading.Event(), threading.Event()

    async def hang():
        called.set()
        try:
            await asyncio.sleep(600)
        finally:
            stopped.set()

    async with DaytonaInterpreter(provider="offline", tools={"hang": hang}) as interp:
        code = "x = 1\ntry:\n    hang()\nexcept Exception:\n    x = 2"
        await cancel_when(called, in_thread(lambda: new_run().call(lambda: interp.execute(code))))
        assert await asyncio.to_thread(stopped.wait, 30)
        assert await interp.aexecute("x") == "1"
