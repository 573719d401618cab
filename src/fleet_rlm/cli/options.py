"""Options that several commands take."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from fleet_rlm.rlm.budget import Budget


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
MaxCalls = Annotated[int | None, typer.Option(help="Model calls, at all depths.  [default: 100]")]
MaxTokens = Annotated[int | None, typer.Option(help="Tokens read and written.")]
MaxCost = Annotated[float | None, typer.Option(help="US dollars.")]
MaxSeconds = Annotated[float | None, typer.Option(help="Seconds from start to answer.")]
MaxDepth = Annotated[int | None, typer.Option(help="Levels of child RLMs.  [default: 2]")]
MaxDelegations = Annotated[int | None, typer.Option(help="Child RLMs in all.  [default: 8]")]
UseSkills = Annotated[bool, typer.Option("--skills", help="Learn from this run, and replay what has proven itself.")]
Scope = Annotated[
    str | None, typer.Option(help="Which skills apply. Implies --skills.  [default: the working directory]")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def budget(**limits: Any) -> "Budget":
    """The budget of the `Max...` options, each by its name in `Budget`. One that is `None` keeps its default."""
    from fleet_rlm.errors import ConfigurationError
    from fleet_rlm.rlm.budget import Budget

    try:
        return Budget(**{name: limit for name, limit in limits.items() if limit is not None})
    except ConfigurationError as error:
        raise typer.BadParameter(str(error).removeprefix("Bad Budget: ").replace("max_", "--max-")) from None
