"""The chat's own slash commands. Each takes the rest of the line, and its docstring is its help."""

import difflib
from collections.abc import Callable
from pathlib import Path
from typing import cast, get_args

from rich.table import Table
from rich.text import Text

from fleet_rlm.cli.chat import arguments, mentions
from fleet_rlm.cli.chat.session import Failed, Session
from fleet_rlm.cli.chat.view import Trace
from fleet_rlm.cli.console import printable
from fleet_rlm.cli.render import brief, dollars, tokens
from fleet_rlm.config.models import ModelSettings
from fleet_rlm.errors import ConfigurationError, MergeConflict
from fleet_rlm.runs.models import choose_models
from fleet_rlm.runtime.agent.state import Mode
from fleet_rlm.workspace.merging import Side
from fleet_rlm.workspace.repos import without_credentials
from fleet_rlm.workspace.selection import name_roots
from fleet_rlm.workspace.sources import is_url
from fleet_rlm.workspace.trees import tree_at

CHOICES = {"mode": get_args(Mode), "trace": get_args(Trace)}
_ALIASES = {"quit": "exit", "clear": "reset", "": "help"}
_SIDES: dict[str, Side | None] = {"": None, "mine": "user", "agent": "agent"}
_NO_CHANGES = "There are no unapplied changes."
_KEYS = "@path adds a file or folder. Tab completes, Alt-Enter adds a line, Ctrl-C stops a turn, and Ctrl-D leaves."


def _help(chat: Session, name: str) -> None:
    """List the commands. /help NAME explains one, or a tool."""
    tools = chat.agent.tools
    if not name:
        _table(chat, {f"/{name}": summary(run.__doc__) for name, run in COMMANDS.items()})
        chat.view.out.print(f"\nTools run as /name key=value: {', '.join(tools)}.\n\n{_KEYS}", soft_wrap=False)
    elif (name := known(chat, name.removeprefix("/"))) in COMMANDS:
        chat.view.say(summary(COMMANDS[name].__doc__))
    else:
        chat.view.say(f"{arguments.usage(tools[name])}\n{summary(tools[name].desc)}")


def _status(chat: Session, _: str) -> None:
    """Show the conversation, the model, the sandbox and what has been spent."""
    agent, workspace, used = chat.agent, chat.agent.workspace, chat.usage
    spent = [f"{used.calls:,} calls", tokens(used.to_dict()), dollars(used.cost)]
    rows = {
        "conversation": chat.conversation.id,
        "turns": str(len(agent.conversation.turns) + agent.conversation.forgotten_turns),
        "model": chat.models(),
        "mode": agent.mode,
        "sandbox": "running" if workspace.is_started else "starts when it is needed",
        "volume": workspace.volume_name or "none",
        "each turn": ", ".join(f"{name}={limit}" for name, limit in agent.budget if limit is not None),
        "this chat": ", ".join(filter(None, spent)),
    }
    _table(chat, rows)


def _model(chat: Session, name: str) -> None:
    """Show the model. /model NAME changes it until you leave."""
    if name:
        settings = ModelSettings.load()
        # Made as a delegate is, so that the planner's key goes only to the service that it is for.
        own = {"model": name, "api_key": None, "api_base": None, "max_tokens": None, "model_type": None}
        chat.agent.lm = settings.model_copy(update={f"delegate_lm_{k}": v for k, v in own.items()}).delegate_lm()
        chat.agent.sub_lm = settings.delegate_lm() if settings.delegate_lm_model else None
    choose_models(chat.agent.lm, chat.agent.sub_lm)
    chat.view.say(f"The model is {chat.models()}.")


def _mode(chat: Session, mode: str) -> None:
    """Show or set the mode: auto, tools_only (no child RLMs) or rlm_only (one RLM, no tools)."""
    chat.agent.mode = cast(Mode, _one_of("mode", mode or chat.agent.mode))
    chat.view.say(f"The mode is {chat.agent.mode}.")


def _load(chat: Session, source: str) -> None:
    """/load PATH or /load URL gives the agent a file, a folder or a page."""
    if not (source := arguments.unquoted(source).removeprefix("@")):
        raise ConfigurationError("Give a path or a URL: /load notes.md")
    if is_url(source):
        chat.use_tool("load_document", {"source": source})
    else:
        chat.view.say(f"The agent has {mentions.load(chat.agent, source)}.")


def _unload(chat: Session, name: str) -> None:
    """/unload NAME takes away one of the names in /list."""
    workspace, name = chat.agent.workspace, arguments.unquoted(name)
    if path := (context := _context(chat)).get(name):
        workspace.context_paths = [other for other in context.values() if other != path]
        chat.agent.configure_workspace("" if workspace.tree == tree_at(path) else None)
    elif not workspace.documents.pop(name, None):
        raise ConfigurationError(f"No file or page is loaded as {name!r}. /list has the names.")
    chat.view.say(f"The agent no longer has {name}.")


def _list(chat: Session, _: str) -> None:
    """List the repo, files and pages that the agent has."""
    workspace = chat.agent.workspace
    rows = _context(chat) | workspace.documents
    if workspace.repo_url and workspace.tree not in [tree_at(path) for path in workspace.context_paths]:
        rows = {"(repo)": workspace.repo_url + (f" at {workspace.repo_ref}" if workspace.repo_ref else "")} | rows
    if rows:
        _table(chat, {name: without_credentials(source) for name, source in rows.items()})
    else:
        chat.view.say("Nothing is loaded. Use /load PATH, or @path in a message.")


def _trace(chat: Session, level: str) -> None:
    """Show the last turn's steps in full. /trace off, brief or full sets what is shown while it works."""
    if level:
        chat.view.trace = cast(Trace, _one_of("trace", level))
        chat.view.say(f"The trace is {level}.")
    elif chat.last_turn:
        chat.view.replay(chat.last_turn)
    else:
        chat.view.say("There has been no turn in this chat yet.")


def _diff(chat: Session, _: str) -> None:
    """Show the agent's changes that you have not applied."""
    if changes := chat.agent.changes():
        chat.view.diff(changes.diff())
    chat.view.say(changes.summary() or _NO_CHANGES)


def _apply(chat: Session, rest: str) -> None:
    """Write the agent's changes to your files, merged with your own. A conflict needs /apply mine or /apply agent."""
    if rest not in _SIDES:
        raise ConfigurationError("/apply takes all the changes. To settle conflicts, add mine or agent.")
    try:
        applied = chat.agent.apply_changes(_SIDES[rest])
    except MergeConflict as error:
        raise Failed(
            f"{error}\nThe changes are kept: /diff shows them, and /save FILE writes the patch.\n"
            "Where you both changed the same thing, /apply mine keeps yours, and /apply agent overwrites it."
        ) from None
    done = "Applied to your files" + ", except where they conflict with yours" * (rest == "mine")
    chat.view.say(f"{done}. {applied.summary()}" if applied else _NO_CHANGES)


def _undo(chat: Session, rest: str) -> None:
    """Take back the last turn's edits, in the sandbox."""
    if rest:  # Whoever names a file must not get all of them.
        raise ConfigurationError("/undo takes no argument: it acts on all the files at once.")
    undone = chat.agent.undo_changes()
    chat.view.say(f"Undone in the sandbox: {', '.join(undone.paths)}" if undone else "There is nothing to undo.")
    chat.note_changes()


def _save(chat: Session, name: str) -> None:
    """/save FILE writes the changes that you have not applied as a patch, for git apply."""
    if not (name := arguments.unquoted(name)):
        raise ConfigurationError("Give a file: /save fix.patch")
    if not (changes := chat.agent.changes()):
        raise ConfigurationError(_NO_CHANGES)
    path = Path(name).expanduser()
    if path.is_file() and not chat.confirm(f"{name} exists. Replace it?"):
        raise ConfigurationError(f"{name} exists, and was left as it is.")
    path.write_bytes(changes.patch())
    chat.view.say(f"The patch is in {name}. {changes.summary()}")


def _reset(chat: Session, _: str) -> None:
    """Start a new conversation in a new sandbox, with the same repo and files."""
    if chat.may_leave_changes("Start over without them? They stay with this conversation."):
        chat.start_over()


def _exit(chat: Session, _: str) -> None:
    """Leave, as Ctrl-D does."""
    raise EOFError


COMMANDS: dict[str, Callable[[Session, str], None]] = {
    run.__name__.lstrip("_"): run
    for run in (
        _help,
        _status,
        _model,
        _mode,
        _load,
        _unload,
        _list,
        _trace,
        _diff,
        _apply,
        _undo,
        _save,
        _reset,
        _exit,
    )
}


def known(chat: Session, name: str) -> str:
    """The command or tool that is meant."""
    name, names = _ALIASES.get(name, name.replace("-", "_")), [*COMMANDS, *chat.agent.tools]
    if name not in names:
        close = " or ".join(f"/{each}" for each in difflib.get_close_matches(name[:100], names, 2, 0.7))
        hint = f"Did you mean {close}?" if close else "/help lists them."
        raise ConfigurationError(f"There is no command /{name[:100]}. {hint}")
    return name


def summary(documentation: str | None) -> str:
    """A docstring as one line of help."""
    return brief(documentation or "", 400)


def _context(chat: Session) -> dict[str, str]:
    workspace = chat.agent.workspace
    workspace.drop_missing_context()
    paths = workspace.context_paths
    return {name: path for path, (_, name) in zip(paths, name_roots(paths), strict=True)}


def _one_of(command: str, choice: str) -> str:
    if choice not in CHOICES[command]:
        raise ConfigurationError(f"The {command} is one of {', '.join(CHOICES[command])}, not {choice!r}.")
    return choice


def _table(chat: Session, rows: dict[str, str]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", overflow="fold")
    table.add_column(overflow="fold")
    for row in rows.items():
        table.add_row(*(Text(printable(cell)) for cell in row))
    chat.view.out.print(table, soft_wrap=False)
