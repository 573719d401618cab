"""Where skills are kept. Their state is the replay of a log, so that processes can share a folder without locks."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from fleet_rlm.config.storage import HomeSettings
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.runtime.skills.layout import Layout
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.stored import append_row, read_rows, refuse_newer

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
EVENTS, TASKS, PLAYBOOK = "skill_events.jsonl", "tasks.jsonl", "playbook.jsonl"
_NOTES = 3

Status = Literal["probation", "trusted", "quarantined", "deprecated"]
_STATUS_AFTER: dict[str, Status] = {
    "promote": "trusted",
    "demote": "probation",
    "invalidate": "probation",
    "quarantine": "quarantined",
    "deprecate": "deprecated",
}


def digest(*parts: object) -> str:
    """A short id for JSON data, the same in any process."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:12]


class Cell(BaseModel):
    """One step of a recipe."""

    code: str
    failed: bool = False
    """It raised when it was learnt. It is run all the same, for what it set before that."""


class Recipe(BaseModel):
    """The code that answered a question, and the input that it was written for."""

    question: str
    cells: list[Cell]
    layout: Layout
    input_digest: str
    answer_digest: str
    parts: dict[str, "Recipe"] = {}
    """The skills that it calls, by id, as they were when it was learnt."""

    @property
    def revision(self) -> str:
        """Tells this recipe from others that were learnt for the same skill."""
        return digest([cell.code for cell in self.cells], self.input_digest)

    def builds_on(self, skill_id: str) -> bool:
        """Whether it calls that skill, itself or through another."""
        return skill_id in self.parts or any(part.builds_on(skill_id) for part in self.parts.values())


@dataclass
class Skill:
    """The recipe for one question in one scope, and how far it is trusted."""

    scope: str
    task_sig: str
    recipe: Recipe
    status: Status = "probation"
    failures: int = 0
    """Since it was last promoted."""

    @property
    def id(self) -> str:
        """It stays the same when the recipe is learnt again."""
        return digest(self.scope, self.task_sig)


class Store:
    """The three logs in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def rows(self, name: str) -> Iterator[dict[str, Any]]:
        """The rows of one log. A damaged one is skipped, with a warning."""
        path = self.folder / name
        if not path.exists():
            return
        for row in read_rows(path):
            refuse_newer(row, FORMAT_VERSION, str(path))
            if isinstance(row.get("scope"), str) and isinstance(row.get("task_sig"), str):
                yield row
            else:
                logger.warning("A row of %s has no scope or task_sig, and was skipped.", path)

    def append(self, name: str, scope: str, task_sig: str, **fields: Any) -> None:
        """Add a row to one log."""
        row = {"version": FORMAT_VERSION, "timestamp": datetime.now(UTC).isoformat(), "scope": scope}
        append_row(self.folder / name, row | {"task_sig": task_sig} | fields)

    def record(self, kind: str, skill: Skill, **fields: Any) -> None:
        """Log an event of a skill, such as `promote`."""
        self.append(EVENTS, skill.scope, skill.task_sig, kind=kind, revision=skill.recipe.revision, **fields)

    def skills(self) -> list[Skill]:
        """Each skill of each scope, as its events have left it."""
        found: dict[tuple[str, str], Skill] = {}
        for row in self.rows(EVENTS):
            kind, key = str(row.get("kind")), (row["scope"], row["task_sig"])
            if "recipe" in row:
                try:
                    found[key] = Skill(*key, Recipe.model_validate(row["recipe"]))
                except ValidationError:
                    found.pop(key, None)
                    logger.warning("The skill %s is damaged, and will be learnt again.", digest(*key))
            # A verdict on cells that another process has replaced meanwhile says nothing of the new ones.
            elif (skill := found.get(key)) and row.get("revision") in (None, skill.recipe.revision):
                if skill.status != "deprecated":
                    skill.status = _STATUS_AFTER.get(kind, skill.status)
                if kind == "promote" and isinstance(found_too := row.get("anchors"), list):
                    skill.recipe.layout.anchors = list(map(str, found_too))
                skill.failures = 0 if kind == "promote" else skill.failures + (kind == "failure")
        return list(found.values())

    def find(self, start: str) -> Skill:
        """The one skill whose id starts like this."""
        matches = [skill for skill in self.skills() if start and skill.id.startswith(start)]
        if len(matches) != 1:
            raise ConfigurationError(
                f"{len(matches) or 'No'} skills in {self.folder} have an id that starts {start!r}."
            )
        return matches[0]

    def deprecate(self, skill: Skill) -> list[Skill]:
        """Never use it again. Returns the skills that were built on it, which must now prove themselves again."""
        dependents = [s for s in self.skills() if s.recipe.builds_on(skill.id) and s.status == "trusted"]
        self.record("deprecate", skill)
        for dependent in dependents:
            self.record("invalidate", dependent, because=skill.id)
        return dependents

    def playbook(self, scope: str) -> dict[str, str]:
        """The scope's latest notes, by the task that each is from, without those of skills that went wrong."""
        notes = {row["task_sig"]: str(row.get("note")) for row in self.rows(PLAYBOOK) if row["scope"] == scope}
        for skill in self.skills():
            if skill.scope == scope and skill.status in ("quarantined", "deprecated"):
                notes.pop(skill.task_sig, None)
        return dict(list(notes.items())[-_NOTES:])


class Skills:
    """Turns skills on for `ask` or an agent. Give each user a folder of their own."""

    def __init__(self, folder: StrPath | None = None, scope: str | None = None) -> None:
        self.store = Store(Path(folder).expanduser() if folder else HomeSettings.load().home / "skills")
        self.scope = scope or os.getcwd()

    def trusted(self) -> list[Skill]:
        """The skills of this scope that are replayed with no model."""
        with suppress(OSError, ConfigurationError):  # The run that would use them says so.
            return [skill for skill in self.store.skills() if (skill.scope, skill.status) == (self.scope, "trusted")]
        return []
