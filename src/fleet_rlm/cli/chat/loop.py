"""The chat's loop: read a line, run it as a turn or a command, and save."""

import re
import sys
from contextlib import suppress

from dspy.primitives.code_interpreter import CodeInterpreterError

from fleet_rlm.cli.chat import arguments
from fleet_rlm.cli.chat.commands import COMMANDS, known
from fleet_rlm.cli.chat.keyboard import Keyboard
from fleet_rlm.cli.chat.opening import loaded
from fleet_rlm.cli.chat.session import Failed, Session
from fleet_rlm.cli.chat.store import Conversation
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.runs.models import choose_models
from fleet_rlm.runtime.agent.chat_agent import DaytonaWorkbenchChatAgent

_COMMAND = re.compile(r"/([\w-]*)(?:\s+(.*))?", re.DOTALL)
"""A message may start with a path, such as /var/log."""


class Chat(Session):
    """Without a keyboard, lines come from stdin and nobody can be asked."""

    def __init__(self, agent: DaytonaWorkbenchChatAgent, conversation: Conversation, keyboard: Keyboard | None) -> None:
        super().__init__(agent, conversation, keyboard.answer if keyboard else None)
        self._keyboard = keyboard

    def run(self) -> int:
        """The exit code. Piped lines have all gone well if it is 0."""
        failed = False
        try:
            if self._keyboard:
                self._greet()
            while True:
                try:
                    failed |= not self.handle(self._keyboard.read() if self._keyboard else _piped_line())
                except KeyboardInterrupt:
                    if not self._keyboard:
                        return 130
                except EOFError:
                    if self.is_saved or self.may_leave_changes("They could not be saved. Lose them?"):
                        return int(failed and not self._keyboard)
        finally:
            with suppress(OSError):  # The terminal may have been closed.
                self._say_goodbye()
            self.conversation.close()

    def handle(self, line: str) -> bool:
        """Whether it went well. `EOFError` is the wish to leave."""
        try:
            line = line.strip()
            if command := _COMMAND.fullmatch(line):
                self._command(known(self, command[1]), command[2] or "")
            elif line:
                self.turn(line)
            return True
        except KeyboardInterrupt:
            self.agent.cancel()
            self.view.note("Cancelled.", "yellow")
            raise
        except (EOFError, BrokenPipeError):
            raise
        except Exception as error:
            expected = isinstance(error, Failed | CodeInterpreterError | OSError)
            self.view.note(f"Error: {error}" if expected else f"Error: {type(error).__name__}: {error}", "red")
            return False
        finally:
            self.save()

    def _greet(self) -> None:
        view = self.view
        view.note(f"The model is {self.models()}.\n/help lists the commands, and Ctrl-D leaves.")
        view.note(loaded(self.agent.workspace))
        for turn in self.agent.conversation.turns[-1:]:
            view.note(f"Resumed {self.conversation.id}, in a new sandbox. The last turn was:")
            view.note(f"> {turn.message}", "bold")
            view.reply(turn.reply, [])
        self.note_changes()
        try:
            choose_models(self.agent.lm, self.agent.sub_lm)
        except ConfigurationError as error:
            view.note(f"{error}\nUntil then, tools work as commands.", "yellow")

    def _say_goodbye(self) -> None:
        kept = f"They are kept in {self.conversation.path}. Resume, and /apply or /save them."
        has_changes = self.note_changes(kept if self.is_saved else "They could not be saved.")
        if self.conversation.saved and (self._keyboard or has_changes):
            self.view.note(f"To go on: fleet --resume {self.conversation.id}")

    def _command(self, name: str, text: str) -> None:
        if name in COMMANDS:
            COMMANDS[name](self, text)
        else:
            self.use_tool(name, arguments.parse(self.agent.tools[name], text))


def _piped_line() -> str:
    if not (line := sys.stdin.buffer.readline()):
        raise EOFError
    return line.decode("utf-8-sig", "replace")
