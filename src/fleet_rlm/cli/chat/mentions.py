"""The paths that the user names in a chat, which is what lets the model have them."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from fleet_rlm.runtime.agent.chat_agent import DaytonaWorkbenchChatAgent
from fleet_rlm.workspace.selection import name_roots, select

_MENTION = re.compile(r'(?<![^\s(])@(?:"([^"\n]+)"|(\S+))')


def load(agent: DaytonaWorkbenchChatAgent, typed: str) -> str:
    """Add a path to the context, unless that has it. Returns the name by which the model knows it."""
    agent.workspace.drop_missing_context()
    path, context = Path(os.path.realpath(os.path.expanduser(typed))), agent.workspace.context_paths
    for root, start in name_roots(context):
        if path.is_relative_to(root):
            for selected, name in select(root, start):
                if selected == path:
                    return name
    agent.configure_workspace(context_paths=[*context, typed])
    return name_roots(agent.workspace.context_paths)[-1][1]


def replace_mentions(message: str, name_of: Callable[[str], str], on_missing: Callable[[str], None]) -> str:
    """Put a name in place of each `@path` that exists. A decorator or a handle stays as it is."""

    def replace(mention: re.Match[str]) -> str:
        typed = mention[1] or mention[2]
        bare = re.sub(r"(?::\d+(?:-\d+)?)?[.,;:!?)]*\Z", "", typed)
        for path in (typed, bare) if bare else ():  # "@." may just end a sentence.
            if os.path.exists(os.path.expanduser(path)):
                return name_of(path) + typed.removeprefix(path)
        if "\n" not in message and re.search(r"[./]", bare):
            on_missing(bare)
        return mention[0]

    return _MENTION.sub(replace, message)
