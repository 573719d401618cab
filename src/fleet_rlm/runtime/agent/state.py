"""What lasts of a conversation when its sandbox and its process are gone."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, ValidationError, field_validator

from fleet_rlm.driver.cells import clip
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.runtime.core_memory import BLOCKS, CoreMemory
from fleet_rlm.runtime.pending import StoredChanges
from fleet_rlm.stored import refuse_newer

Mode = Literal["auto", "tools_only", "rlm_only"]

FORMAT_VERSION = 2
_TEXT_CHARACTERS = 12_000
_HISTORY_CHARACTERS = 60_000


class Exchange(BaseModel):
    """What the user said in a turn, and the reply."""

    message: str
    reply: str


class History(BaseModel):
    """The latest turns, and how many came before them."""

    turns: list[Exchange]
    forgotten_turns: NonNegativeInt

    def adding(self, message: str, reply: str, max_turns: int) -> "History":
        """A copy with one more turn, and without the oldest ones that no longer fit."""
        turns = [*self.turns, Exchange(message=clip(message, _TEXT_CHARACTERS), reply=clip(reply, _TEXT_CHARACTERS))]
        while len(turns) > max_turns or sum(len(turn.message + turn.reply) for turn in turns) > _HISTORY_CHARACTERS:
            del turns[0]
        return History(turns=turns, forgotten_turns=self.forgotten_turns + len(self.turns) + 1 - len(turns))


class AgentState(BaseModel):
    """What `export_state` gives and `import_state` takes."""

    model_config = ConfigDict(extra="forbid")

    version: PositiveInt
    history: History
    core_memory: CoreMemory
    mode: Mode
    documents: dict[str, str]
    repo_url: str | None
    repo_ref: str | None
    uncommitted: bool = False
    context_paths: list[str]
    changes: StoredChanges | None = None

    def to_stored(self) -> dict[str, Any]:
        """In the first format if it needs no more, so that earlier releases can open it too."""
        if self.uncommitted or self.changes:
            return self.model_dump(mode="json", exclude={"changes"}) | {"changes": self.changes and dict(self.changes)}
        return self.model_dump(mode="json", exclude={"uncommitted", "changes"}) | {"version": 1}

    @field_validator("core_memory", mode="before")
    @classmethod
    def _has_every_block(cls, memory: object) -> object:
        """A block's default would hide its loss."""
        if isinstance(memory, Mapping) and not memory.keys() >= set(BLOCKS):
            raise ValueError("a block is missing")
        return memory

    @classmethod
    def read(cls, stored: object) -> Self:
        """State that is damaged, or from a newer release, raises `ConfigurationError`."""
        refuse_newer(stored, FORMAT_VERSION, "This conversation")
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            first: Any = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "the whole"
            raise ConfigurationError(f"The conversation's state is damaged ({where}: {first['msg']}).") from None
