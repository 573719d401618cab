"""`llm_query` and `llm_query_batched`, for use without `dspy.RLM`, which brings its own."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dspy

from fleet_rlm.config import get_delegate_lm_from_env

_CONCURRENCY = 8


class ModelQueries:
    """Both tools, drawing on one budget that the host counts."""

    def __init__(self, lm: Callable[..., Any] | None, max_calls: int) -> None:
        self._lm = lm
        self._max_calls = max_calls
        self._calls = 0
        self._lock = threading.Lock()

    def llm_query(self, prompt: str) -> str:
        return self.llm_query_batched([prompt])[0]

    def llm_query_batched(self, prompts: list[str]) -> list[str]:
        if not isinstance(prompts, list | tuple) or not all(isinstance(p, str) and p for p in prompts):
            raise ValueError("Each prompt must be a string that is not empty; a batch is a list of them.")
        lm: Any = self._lm or dspy.settings.lm or get_delegate_lm_from_env()
        if lm is None:
            raise RuntimeError(
                "No model is configured: pass sub_lm=, call dspy.configure(lm=...) or set DSPY_LM_MODEL."
            )
        self._spend(len(prompts))
        with ThreadPoolExecutor(_CONCURRENCY) as threads:
            replies = [threads.submit(contextvars.copy_context().run, lm, prompt) for prompt in prompts]
        firsts: list[Any] = [reply.result()[0] for reply in replies]
        return [first["text"] if isinstance(first, dict) else first for first in firsts]

    def _spend(self, calls: int) -> None:
        with self._lock:
            if self._calls + calls > self._max_calls:
                raise RuntimeError(
                    f"LLM call limit exceeded: {self._calls} of {self._max_calls} are used, and this needs {calls} "
                    "(max_llm_calls). Work with the results that you have."
                )
            self._calls += calls
