"""Counting a prompt's tokens, and those that a vendor would have kept from earlier prompts."""

import threading
from itertools import accumulate

from fleet_rlm.testing.replies import Answer, tokens
from fleet_rlm.testing.vendors.shape import Api, Prompt, Usage

_LOOK_BACK = 20
"""How many blocks Anthropic tries from each mark."""


class PromptCache:
    """The prefixes that one server has seen."""

    def __init__(self) -> None:
        self._prefixes: set[int] = set()
        self._lock = threading.Lock()

    def usage(self, api: Api, prompt: Prompt, answer: Answer) -> Usage:
        """Count a request's tokens, and remember its prefixes."""
        # Entry n of each list is about the first n blocks.
        sizes = list(accumulate((len(tokens(block.text)) for block in prompt.blocks), initial=0))
        keys = list(accumulate(prompt.blocks, lambda *pair: hash(pair), initial=hash((api.path, prompt.model))))
        marks = [n for n, block in enumerate(prompt.blocks, 1) if block.marked or not api.caches_only_marks]
        tried = {n for mark in marks for n in range(mark, max(mark - _LOOK_BACK, 0), -1)}
        with self._lock:
            read = max((sizes[n] for n in tried if keys[n] in self._prefixes), default=0)
            self._prefixes.update(keys[n] for n in marks)
        return Usage(sizes[-1], answer.size, read, sizes[max(marks, default=0)] - read)
