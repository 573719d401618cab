"""Reading what the user types: history, completion, and answers to the agent's questions."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import dspy
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from fleet_rlm.cli.chat import store
from fleet_rlm.cli.chat.commands import CHOICES, COMMANDS, summary
from fleet_rlm.hosts import is_legible
from fleet_rlm.stored import open_private


class Keyboard:
    """The chat's prompts, at a terminal."""

    def __init__(self, tools: Mapping[str, dspy.Tool]) -> None:
        keys, output = KeyBindings(), create_output(always_prefer_tty=True)
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        history = _History(store.folder() / "history")
        self._messages = PromptSession[str](history=history, completer=Words(tools), key_bindings=keys, output=output)
        self._answers = PromptSession[str](output=output)

    def read(self) -> str:
        """The next message or command."""
        return self._messages.prompt([("bold ansicyan", "> ")], prompt_continuation="  ")

    def answer(self, prompt: str) -> str:
        """What was typed before the question came is no answer to it."""
        with (keys := self._answers.input).raw_mode():
            while keys.read_keys() and not keys.closed:
                pass
        clear_typeahead(keys)
        return self._answers.prompt([("bold ansiyellow", prompt)]).strip()


class _History(FileHistory):
    """Private, and never a reason for the prompt to fail."""

    def load_history_strings(self) -> Iterable[str]:
        with suppress(OSError):
            return super().load_history_strings()
        return ()

    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):
            open_private(store.folder() / "history", "ab").close()
            super().store_string(string)


class Words(Completer):
    """Completes commands, tools, their arguments, and paths."""

    def __init__(self, tools: Mapping[str, dspy.Tool]) -> None:
        self._tools = tools

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        """What the word before the cursor may become."""
        text = document.text_before_cursor
        if path := re.search(r'(?:\A/load +|(?<!\S)@)("[^"]*|[^"\s]*)\Z', text):
            yield from _paths(path[1])
        elif typed := re.fullmatch(r"/(?:(\w+) (?:.* )?)?(\w*)", text):
            for word, about in self._after(typed[1]).items():
                if word.startswith(typed[2]):
                    yield Completion(word, -len(typed[2]), display_meta=about)

    def _after(self, command: str | None) -> dict[str, str]:
        if command in (None, "help"):
            tools = {name: summary(tool.desc) for name, tool in self._tools.items()}
            return {name: summary(run.__doc__) for name, run in COMMANDS.items()} | tools
        if command in self._tools:
            return {f"{key}=": "" for key in self._tools[command].args or ()}
        return dict.fromkeys(CHOICES.get(command, ()), "")


def _paths(typed: str) -> Iterator[Completion]:
    folder, start = os.path.split(typed.removeprefix('"'))
    with suppress(OSError, ValueError):
        for name in sorted(os.listdir(os.path.expanduser(folder) or ".")):
            if name.startswith(start) and is_legible(name) and (start or not name.startswith(".")):
                path = os.path.join(folder, name)
                slash = "/" if os.path.isdir(os.path.expanduser(path)) else ""
                word = f'"{path}"' if " " in path else path + slash
                yield Completion(word, -len(typed), display=name + slash)
