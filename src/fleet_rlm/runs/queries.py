"""The host's side of the helpers that call models. `dspy.RLM` brings its own `llm_query` and `llm_query_batched`."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import dspy

from fleet_rlm.runs.budget import Budget, Meter
from fleet_rlm.runs.delegation import concurrently, run_children
from fleet_rlm.runs.models import choose_models
from fleet_rlm.runs.observed import ObservedRLM, Resident
from fleet_rlm.runs.run import Run, current_run


class SubTask(dspy.Signature):
    """Do what the prompt asks, using the context. Submit a complete answer: whoever asked sees nothing else."""

    prompt: str = dspy.InputField()
    context: str = dspy.InputField()
    answer: str = dspy.OutputField()


class ModelQueries:
    """They draw on the budget of the run that calls them. Outside a run, they share one of `max_calls`."""

    NAMES = ("llm_query", "llm_query_batched", "_sub_rlm")

    def __init__(self, lm: Callable[..., Any] | None, max_calls: int) -> None:
        self._lm = lm
        self._meter = Meter(Budget(max_calls=max_calls, max_delegations=max_calls))

    def helper(self, name: str, children: Callable[[], Callable[[], Any]]) -> Callable[..., Any] | None:
        """`children` gives the factory of interpreters in the caller's sandbox."""
        if name == "_sub_rlm":
            return functools.partial(self._sub_rlm, children())
        return getattr(self, name) if name in self.NAMES else None

    def llm_query(self, prompt: str) -> str:
        """The delegate's reply to one prompt."""
        return self.llm_query_batched([prompt])[0]

    def llm_query_batched(self, prompts: list[str]) -> list[str]:
        """Its replies, in the prompts' order. A batch that does not fit the budget is refused whole."""
        _check(prompts)
        with self._run() as run:
            run.meter.check_batch(len(prompts))
            firsts = [reply[0] for reply in concurrently(run.delegate, prompts)]
        return [first["text"] if isinstance(first, dict) else first for first in firsts]

    def _sub_rlm(self, factory: Callable[[], Any], prompts: list[str], files: list[str]) -> list[tuple[bool, str]]:
        """For each prompt, whether it was answered, and the answer or why not."""
        _check(prompts)
        _check(files)
        contexts = [Resident(f"_load_context({file!r})") for file in files]
        tasks = [{"prompt": prompt, "context": context} for prompt, context in zip(prompts, contexts, strict=True)]
        with self._run() as run:
            results = run_children(
                run, lambda task, depth: ObservedRLM(SubTask, run, factory, depth=depth)(**task), tasks
            )
        return [(False, result) if isinstance(result, str) else (True, _answer(result)) for result in results]

    @contextmanager
    def _run(self) -> Iterator[Run]:
        if run := current_run():
            yield run
        else:
            with (run := Run(self._meter, *choose_models(sub_lm=self._lm))).current():
                yield run


def _answer(child: dspy.Prediction) -> str:
    return f"[Unfinished: the child ran out of steps.] {child.answer}" if child.stopped_by else str(child.answer)


def _check(prompts: object) -> None:
    if not isinstance(prompts, list | tuple) or not all(isinstance(prompt, str) and prompt for prompt in prompts):
        raise ValueError("Each prompt must be a string that is not empty; a batch is a list of them.")
