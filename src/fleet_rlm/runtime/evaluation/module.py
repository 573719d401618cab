"""`ask` as a DSPy module."""

import inspect
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import dspy

from fleet_rlm.runs.models import choose_models
from fleet_rlm.runtime.ask import Ask, ask
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.threads import in_thread


class AskModule(dspy.Module):
    """Takes the keywords of `ask`. One predictor, `planner`, stands for the whole run.

    Its instructions, demos and model are the RLM's. The rules of the REPL are added to them, so no optimiser can
    lose those.
    """

    def __init__(self, *, lm: Any = None, instructions: str | None = None, **options: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        inspect.signature(ask).bind("question", **options)  # DSPy would score a misspelt keyword as a failed run.
        self.planner = dspy.Predict(Ask.with_instructions(instructions) if instructions else Ask)
        self.planner.lm = lm
        self.options = options

    def forward(self, question: str, paths: StrPath | Sequence[StrPath] = ()) -> dspy.Prediction:
        """Ask the question of these files. The prediction has the fields of an `AskResult`."""
        files = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
        lm, sub_lm = uncached_models(self.planner.lm, self.options.get("sub_lm"))
        options: dict[str, Any] = self.options | {"lm": lm, "sub_lm": sub_lm, "instructions": self._instructions()}
        with dspy.context(trace=None):  # Refine fails on a predictor that is not one of the module's.
            result = ask(question, *files, **options)
        if dspy.settings.trace is not None and dspy.settings.max_trace_size:
            shown = dspy.Prediction(answer=result.answer, trajectory=result.trajectory)
            del dspy.settings.trace[: 1 - dspy.settings.max_trace_size or None]
            dspy.settings.trace.append((self.planner, {"question": question, "files": files}, shown))
        return dspy.Prediction(**vars(result))

    async def aforward(self, question: str, paths: StrPath | Sequence[StrPath] = ()) -> dspy.Prediction:
        """`forward`, without blocking the event loop."""
        return await in_thread(lambda: type(self).forward(self, question, paths))

    def _instructions(self) -> str:
        signature: Any = self.planner.signature
        parts = [signature.instructions]
        for demo in self.planner.demos:
            code = "".join(f"\n{step['code']}" for step in demo.get("trajectory") or ())
            parts.append(f"An example, on other files: {demo.get('question')}{code}\nAnswer: {demo.get('answer')}")
        if hint := _hint(signature):
            parts.append(f"A hint from an earlier attempt: {hint}")
        return "\n\n".join(parts)


def uncached_models(lm: Any, sub_lm: Any) -> tuple[Any, Any]:
    """A reply from DSPy's cache is free and instant, so a run that is scored must have none."""
    chosen = choose_models(lm, sub_lm)
    copies = {id(each): each.copy(cache=False) if getattr(each, "cache", False) else each for each in chosen}
    return copies[id(chosen[0])], copies[id(chosen[1])]


class _NotSent(BaseException):
    pass


class _NoModel(dspy.BaseLM):
    def __call__(self, *_: Any, **__: Any) -> Any:
        raise _NotSent


def _hint(signature: Any) -> str | None:
    """Refine gives its advice only through an adapter, which adds it to the inputs of a call with that signature."""
    inputs: dict[str, Any] = {}
    if type(adapter := dspy.settings.adapter).__module__ == dspy.Refine.__module__:
        with suppress(_NotSent), dspy.context(callbacks=[]):
            adapter(_NoModel("none"), {}, signature, [], inputs)
    return None if inputs.get("hint_") == "N/A" else inputs.get("hint_")
