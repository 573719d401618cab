"""The chat's loop: read a line, run it as a turn or a command, and save."""

import difflib
import re
import sys
from typing import Any

from dspy.primitives.code_interpreter import CodeInterpreterError

from fleet_rlm.cli.chat import arguments, mentions
from fleet_rlm.cli.chat.commands import COMMANDS
from fleet_rlm.cli.chat.keyboard import Keyboard
from fleet_rlm.cli.chat.store import Conversation
from fleet_rlm.cli.chat.view import View
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.runs import runlog
from fleet_rlm.runs.budget import Usage
from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.runs.models import choose_models
from fleet_rlm.runs.running import Running
from fleet_rlm.runtime.agent.chat_agent import DaytonaWorkbenchChatAgent

_COMMAND = re.compile(r"/([\w-]*)(?:\s+(.*))?", re.DOTALL)
"""A message may start with a path, such as /var/log."""
_ALIASES = {"quit": "exit", "clear": "reset", "": "help"}


class _Failed(Exception):
    """A run ended in an error, which this has the text of."""


class Chat:
    def __init__(self, agent: DaytonaWorkbenchChatAgent, conversation: Conversation, keyboard: Keyboard | None) -> None:
        """Without a keyboard, lines come from stdin and nobody can be asked."""
        self.agent, self.conversation, self.view = agent, conversation, View()
        self.usage = Usage()
        self.last_turn: list[StreamEvent] = []
        self._keyboard = keyboard
        self._saved_state = conversation.saved.agent if conversation.saved else agent.export_state()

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
            if self._keyboard and self.conversation.saved:
                self.view.note(f"To go on: fleet --resume {self.conversation.id}")
            return int(failed and not self._keyboard)
        finally:
            self.conversation.close()

    def handle(self, line: str) -> bool:
        """Whether it went well. `EOFError` is the wish to leave."""
        try:
            if command := _COMMAND.fullmatch(line := line.strip()):
                self._command(self.known(command[1]), command[2] or "")
            elif line:
                self._turn(line)
            return True
        except KeyboardInterrupt:
            self.agent.cancel()
            self.view.note("Cancelled.", "yellow")
            raise
        except (EOFError, BrokenPipeError):
            raise
        except Exception as error:
            expected = isinstance(error, _Failed | CodeInterpreterError | OSError)
            self.view.note(f"Error: {error}" if expected else f"Error: {type(error).__name__}: {error}", "red")
            return False
        finally:
            self._save()

    def known(self, name: str) -> str:
        """The command or tool that is meant."""
        name, names = _ALIASES.get(name, name.replace("-", "_")), [*COMMANDS, *self.agent.tools]
        if name not in names:
            close = " or ".join(f"/{each}" for each in difflib.get_close_matches(name[:100], names, 2, 0.7))
            hint = f"Did you mean {close}?" if close else "/help lists them."
            raise ConfigurationError(f"There is no command /{name[:100]}. {hint}")
        return name

    def models(self) -> str:
        try:
            planner, delegate = choose_models(self.agent.lm, self.agent.sub_lm)
        except ConfigurationError:
            return "not set"
        return str(planner.model) + (f", with {delegate.model} as its delegate" if delegate is not planner else "")

    def use_tool(self, name: str, args: dict[str, Any]) -> None:
        self.view.result(self._follow(self.agent.start_command(name, args), is_command=True).payload["result"])

    def start_over(self) -> None:
        self.agent.reset()
        if self.conversation.saved:  # Saved at once, so that --continue takes the new one.
            self.view.say(f"The last conversation is kept as {self.conversation.id}.")
            self._saved_state = {}
        self.conversation.close()
        self.conversation, self.last_turn = Conversation(), []
        self.view.say("This is a new conversation.")

    def _greet(self) -> None:
        view = self.view
        view.note(f"The model is {self.models()}.\n/help lists the commands, and Ctrl-D leaves.")
        for turn in self.agent.conversation.turns[-1:]:
            view.note(f"Resumed {self.conversation.id}, in a new sandbox. The last turn was:")
            view.note(f"> {turn.message}", "bold")
            view.reply(turn.reply, [])
        try:
            choose_models(self.agent.lm, self.agent.sub_lm)
        except ConfigurationError as error:
            view.note(f"{error}\nUntil then, tools work as commands.", "yellow")

    def _command(self, name: str, text: str) -> None:
        if name in COMMANDS:
            COMMANDS[name](self, text)
        else:
            self.use_tool(name, arguments.parse(self.agent.tools[name], text))

    def _turn(self, message: str) -> None:
        def name_of(path: str) -> str:
            self.view.note(f"The agent has {(name := mentions.load(self.agent, path))}.")
            return name

        def on_missing(path: str) -> None:
            self.view.note(f"There is no file or folder {path}, so @{path} is sent as text.", "yellow")

        choose_models(self.agent.lm, self.agent.sub_lm)  # Before a mention is sent to a sandbox.
        message = mentions.replace_mentions(message, name_of, on_missing)
        final = self._follow(self.agent.start_turn(message, watched=bool(self._keyboard)), is_command=False)
        self.view.reply(final.text, final.payload["citations"])
        self.view.totals(final.payload)

    def _follow(self, running: Running[Any], *, is_command: bool) -> StreamEvent:
        """Show a run and answer its requests. Returns its `final` event."""
        try:
            with running, self.view.working():
                for event in running:
                    if event.kind == "hitl_request":
                        with self.view.paused():
                            self._answer(running, event)
                    elif is_command and event.kind == "cell_output":
                        self.view.preview(event.text)
                    elif not (event.is_terminal or (is_command and event.kind in ("tool_call", "tool_result"))):
                        self.view.progress(event)
        finally:
            self._account(running, is_command)
        if event.kind != "final":
            raise _Failed(event.text)
        return event

    def _account(self, running: Running[Any], is_command: bool) -> None:
        events = list(running)
        used = events[-1].payload["usage"]
        self.usage += Usage(used["calls"], used["input_tokens"], used["output_tokens"], used["cost"])
        self.last_turn = self.last_turn if is_command else events
        if any(event.payload.get("code") == "artifact" for event in events):
            self.view.note(f"The files that it made are in {runlog.default_folder() / running.id}")

    def _answer(self, running: Running[Any], request: StreamEvent) -> None:
        self.view.request(request)
        is_approval = request.payload["type"] == "approval"
        if not (self._keyboard and request.payload["timeout_seconds"]):
            self.view.note("Nobody can be asked, so it is not run. See --approvals." if is_approval else "No answer.")
            return
        try:
            answer = self._keyboard.answer("Allow it? [y/N, or say why not] " if is_approval else "Your answer: ")
        except EOFError:
            answer = ""
        approved = answer.lower() in ("y", "yes") if is_approval else bool(answer)
        if not running.resolve(request.id, approved, answer):
            self.view.note("The turn had stopped waiting, and took that as a no.", "yellow")

    def _save(self) -> None:
        state, saved, volume = self.agent.export_state(), self.conversation.saved, self.agent.workspace.volume_name
        if state != self._saved_state or (saved and saved.volume != volume):
            try:
                self.conversation.save(state, volume)
                self._saved_state = state
            except OSError as error:
                self.view.note(f"Warning: The conversation goes on, but could not be saved: {error}", "yellow")


def _piped_line() -> str:
    if not (line := sys.stdin.buffer.readline()):
        raise EOFError
    return line.decode("utf-8-sig", "replace")
