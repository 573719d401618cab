"""Options that several commands take."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class ProviderChoice(StrEnum):
    auto = "auto"
    daytona = "daytona"
    daytona_v0 = "daytona-v0"
    offline = "offline"


Provider = Annotated[ProviderChoice, typer.Option(help="Where the sandbox runs.")]
Repo = Annotated[str | None, typer.Option(help="A git URL or folder to check out as the workspace.")]
Ref = Annotated[str | None, typer.Option(help="The repo's branch, tag or commit.")]
Context = Annotated[list[Path] | None, typer.Option(help="A file or folder for CONTEXT_PATHS. Repeatable.")]
Volume = Annotated[str | None, typer.Option(help="The volume to have at MEMORY_ROOT.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
