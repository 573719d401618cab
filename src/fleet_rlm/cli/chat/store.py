"""Saved conversations: one JSON file each, which one chat at a time may have open."""

import json
import os
import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, PositiveInt, ValidationError

from fleet_rlm.cli.console import printable
from fleet_rlm.cli.render import brief
from fleet_rlm.config.storage import HomeSettings
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.hosts import absolute
from fleet_rlm.runs.runlog import new_run_id
from fleet_rlm.runtime.agent.state import AgentState
from fleet_rlm.sandbox.spec import SandboxSpec
from fleet_rlm.stored import make_private_folder, refuse_newer, try_lock, write_whole

if TYPE_CHECKING:
    from filelock import BaseFileLock

FORMAT_VERSION = 1
_OF_ONE_PROVIDER = {"python", "snapshot", "image"}
_SOURCES = {"packages", *_OF_ONE_PROVIDER}


class SandboxOptions(BaseModel):
    """The command's options that say what the sandbox is like."""

    provider: str = "auto"
    encoding: str | None = None
    spec: dict[str, Any] = {}
    """The fields of `SandboxSpec` that were given."""

    @classmethod
    def given(cls, provider: str, encoding: str | None, spec: SandboxSpec | None) -> Self:
        """In a form that means the same in any working directory. A spec's packages are so already."""
        fields = spec.model_dump(mode="json", exclude_unset=True) if spec else {}
        if spec and spec.python:
            fields["python"] = absolute(spec.python)
        return cls(provider=provider, encoding=encoding, spec=fields)

    def over(self, saved: "SandboxOptions") -> "SandboxOptions":
        """These, with those of a resumed conversation for what they leave open."""
        provider = saved.provider if self.provider == "auto" else self.provider
        dropped = set() if saved.provider in (provider, "auto") else _OF_ONE_PROVIDER
        if provider not in ("auto", "offline"):
            dropped = dropped | {"python"}
        if self.spec.keys() & _SOURCES:  # Few of them go together.
            dropped = _SOURCES
        spec = {name: value for name, value in saved.spec.items() if name not in dropped} | self.spec
        if "python" in spec and not os.path.exists(spec["python"]):
            print(f"Warning: The environment {printable(spec.pop('python'))} has gone.", file=sys.stderr)
        return SandboxOptions(provider=provider, encoding=self.encoding or saved.encoding, spec=spec)


class Saved(BaseModel):
    """What a conversation's file holds. `agent` is from `export_state`."""

    version: PositiveInt
    title: str
    volume: str | None
    agent: dict[str, Any]
    sandbox: SandboxOptions = SandboxOptions()


def folder() -> Path:
    """Where conversations are saved."""
    return HomeSettings.load().home / "chats"


def find(start: str) -> Path:
    """The conversation whose id starts so; for "", the one that was saved last."""
    found = [path for path in _newest_first() if path.stem.startswith(start)]
    if not found:
        which = f"conversation {start}. `fleet-rlm chat --list` lists them" if start else "conversation to continue"
        raise ConfigurationError(f"There is no {which}.")
    if start and len(found) > 1:
        raise ConfigurationError(f"{len(found)} conversations start with {start}. Give more of the id.")
    return found[0]


def summaries() -> list[dict[str, object]]:
    """A row for each conversation, newest first. One that cannot be read has a row too."""
    rows = []
    for path in _newest_first():
        row: dict[str, object] = {"id": path.stem, "saved": f"{datetime.fromtimestamp(path.stat().st_mtime):%F %R}"}
        try:
            saved = _read(path)
            history = saved.agent["history"]
            rows.append(row | {"turns": len(history["turns"]) + history["forgotten_turns"], "title": saved.title})
        except (ConfigurationError, OSError):
            rows.append(row | {"turns": None, "title": "(cannot be read)"})
    return rows


class Conversation:
    """A saved one, or without `path` a new one, which has no file until it is first saved."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or folder() / f"{new_run_id()}.json"
        self.saved: Saved | None = None
        self.sandbox = SandboxOptions()
        """What is saved from now on."""
        self._lock: BaseFileLock | None = None
        if path:
            self._claim()
            try:
                self.saved = _read(path)
            except BaseException:
                self.close()
                raise

    @property
    def id(self) -> str:
        """What the user resumes it by."""
        return self.path.stem

    def save(self, agent: dict[str, Any], volume: str | None) -> None:
        """Write it whole. Its title is its first message, even once that turn is forgotten."""
        first = "".join(turn["message"] for turn in agent["history"]["turns"][:1])
        title = (self.saved and self.saved.title) or brief(first, 60)
        saved = Saved(version=FORMAT_VERSION, title=title, volume=volume, agent=agent, sandbox=self.sandbox)
        make_private_folder(self.path.parent)
        if not self._lock:
            self._claim()
        write_whole(self.path, json.dumps(saved.model_dump()).encode())  # As ASCII: a file's name need not be UTF-8.
        self.saved = saved

    def close(self) -> None:
        """Let another chat open it."""
        if self._lock:
            self._lock.release()

    def _claim(self) -> None:
        self._lock = try_lock(self.path.with_suffix(".lock"))
        if not self._lock:
            raise ConfigurationError(f"The conversation {self.id} is open in another chat. Leave that first.")


def _newest_first() -> list[Path]:
    return sorted(folder().glob("*.json"), key=lambda path: path.stat().st_mtime_ns, reverse=True)


def _read(path: Path) -> Saved:
    try:
        stored = json.loads(path.read_bytes())
        refuse_newer(stored, FORMAT_VERSION, "It")
        saved = Saved.model_validate(stored)
        AgentState.read(saved.agent)
        return saved
    except ConfigurationError as error:
        problem = str(error)
    except ValidationError:
        problem = "It is damaged: it does not have the fields of a conversation."
    except (ValueError, RecursionError):
        problem = "It is damaged: it is not JSON."
    raise ConfigurationError(f"{path} cannot be resumed, and was left as it is. {problem}")
