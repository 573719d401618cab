"""Handing work to child RLMs. A context goes to its child as a file, and never leaves the sandbox."""

from __future__ import annotations

import builtins
import os

from ..cells import clip
from ..folders import folder
from ..values import Packed, pack
from .text import add_buffer, clear_buffer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

_MAX_DEPTH = 200
_BUFFER = "sub_rlm"
_ANSWERS_CHARACTERS = 6000


def sub_rlm(prompt: str, context: Any = "") -> str:
    """Have a child RLM, with a REPL of its own, answer a prompt about a context that is too large for llm_query.

    The child has your files and working directory, so the prompt can name paths. It has none of your variables.
    """
    [(answered, text)] = _delegate([prompt], [context])
    if not answered:
        raise RuntimeError(f"The child RLM gave no answer: {text}")
    return text


def sub_rlm_batched(prompts: Sequence[str] | str, context: Any = "", *, contexts: Any = None) -> list[str]:
    """Run sub_rlm concurrently: each prompt on the same context, or each (or a single one) on its own of `contexts`."""
    if contexts is None:
        if isinstance(prompts, str):
            raise TypeError("prompts must be a list. For one prompt on several contexts, pass contexts=[...].")
        prompts = list(prompts)
        contexts = [context] * len(prompts)
    elif isinstance(contexts, (str, bytes, dict)):
        raise TypeError("contexts must be a list, with one context for each child.")
    contexts = list(contexts)
    prompts = [prompts] * len(contexts) if isinstance(prompts, str) else list(prompts)
    if len(prompts) != len(contexts):
        raise ValueError(f"There are {len(prompts)} prompts for {len(contexts)} contexts.")
    results = _delegate(prompts, contexts)
    if failed := [position for position, (answered, _) in enumerate(results) if not answered]:
        clear_buffer(_BUFFER)
        for answered, text in results:
            add_buffer(_BUFFER, text if answered else None)
        # At the end of a budget no further cell runs, and the answer is made from this message.
        room = _ANSWERS_CHARACTERS // max(1, len(results) - len(failed))
        answers = "".join(f"\n{at}: {clip(text, room)}" for at, (answered, text) in enumerate(results) if answered)
        raise RuntimeError(
            f"Only {len(results) - len(failed)} of {len(results)} children answered. get_buffer({_BUFFER!r}) has "
            f"the answers, with None at {failed}. Say so in your answer. The first failure: {results[failed[0]][1]}"
            + answers
        )
    return [text for _, text in results]


def _delegate(prompts: Sequence[str], contexts: list[Any]) -> list[tuple[bool, str]]:
    from tempfile import TemporaryDirectory

    with TemporaryDirectory(dir=folder("delegated")) as place:
        distinct = {id(context): context for context in contexts}
        saved = {key: _save_context(context, place) for key, context in distinct.items()}
        files = [saved[id(context)] for context in contexts]
        return vars(builtins)["_sub_rlm"](prompts, files)  # type: ignore[no-any-return]


def _save_context(context: Any, place: str) -> str:
    """The file is named after what it holds, the same in any sandbox, so that a resumed run knows the call again."""
    from hashlib import sha256

    root, digest = os.fsencode(os.path.dirname(folder("delegated"))), sha256()
    with open(f"{place}/draft", "wb") as file:
        for position, chunk in enumerate(pack([os.getcwd(), context], 2**63, _MAX_DEPTH).to_chunks()):
            file.write(chunk)
            if position % 2:  # The others are lengths.
                digest.update(chunk.replace(root, b"") + b"\0")
    os.replace(file.name, path := f"{place}/{digest.hexdigest()}")
    return path


def _load_context(path: str) -> Any:
    """In the child, which also takes over its parent's working directory, so that paths mean the same."""
    with open(path, "rb") as file:
        directory, context = Packed.from_file(file, 2**63).unpack(_MAX_DEPTH)
    os.chdir(directory)
    return context
