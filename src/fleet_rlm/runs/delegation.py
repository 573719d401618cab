"""Child RLMs: each works in a fresh worker of the same sandbox, on the budget of the run."""

import contextvars
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import dspy
from dspy import AdapterParseError, CodeInterpreterError

from fleet_rlm.runs.budget import BudgetExceeded
from fleet_rlm.runs.models import explain
from fleet_rlm.runs.nodes import current_node
from fleet_rlm.runs.replay import as_child, place_in
from fleet_rlm.runs.run import Run

T = TypeVar("T")
R = TypeVar("R")

CONCURRENCY = 8


def concurrently(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """The results in order. Each call has a copy of this context, and so is a part of this run."""
    with ThreadPoolExecutor(CONCURRENCY) as threads:
        results = [threads.submit(contextvars.copy_context().run, function, item) for item in items]
    return [result.result() for result in results]


def run_children(
    run: Run, solve: Callable[[T, int], dspy.Prediction], tasks: Sequence[T]
) -> list[dspy.Prediction | str]:
    """Have `solve` run a child on each task, at the depth given. Where one fails, the reason stands in its place."""
    node = current_node.get()
    depth = node.depth + 1 if node else 1
    if not ((place := place_in(run)) and place.is_closed):  # Children that are only replayed were counted then.
        run.meter.count_delegations(len(tasks), depth)

    def child(position: int) -> dspy.Prediction | str:
        try:
            with as_child(run, position):
                run.check()
                return solve(tasks[position], depth)
        except (BudgetExceeded, CodeInterpreterError) as error:
            return str(error)
        except (dspy.LMError, AdapterParseError) as error:
            return str(explain(error))

    return concurrently(child, range(len(tasks)))
