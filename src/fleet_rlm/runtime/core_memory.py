"""The few notes that are in every prompt."""

from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

Block = Literal["persona", "human", "scratchpad"]

BLOCKS: tuple[Block, ...] = get_args(Block)
BLOCK_CHARACTERS = 2000


class CoreMemory(BaseModel):
    """Notes on the assistant's manner, on the user, and on the task. The model can rewrite each."""

    model_config = ConfigDict(extra="forbid")

    persona: str = Field(
        "I find things out by running code, and I say what I did not check.", max_length=BLOCK_CHARACTERS
    )
    human: str = Field("", max_length=BLOCK_CHARACTERS)
    scratchpad: str = Field("", max_length=BLOCK_CHARACTERS)

    def write(self, block: Block, text: str) -> None:
        """Replace a block. Text that does not fit is refused, not cut."""
        if block not in BLOCKS:
            raise ValueError(f"The blocks are {', '.join(BLOCKS)}, not {block!r}.")
        if len(text) > BLOCK_CHARACTERS:
            raise ValueError(
                f"{block} would have {len(text):,} characters, and holds {BLOCK_CHARACTERS:,}. Nothing was changed. "
                "Replace it with a shorter text."
            )
        setattr(self, block, text.encode(errors="replace").decode())  # A lone surrogate could not be read back.

    def __str__(self) -> str:
        return "\n".join(f"[{block}] {text or '(empty)'}" for block, text in self)
