"""Options that several commands take."""

import functools
import inspect
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import fleet_rlm
from fleet_rlm.providers.registry import provider_choices

if TYPE_CHECKING:  # which cannot follow members that are computed

    class ProviderChoice(StrEnum):
        auto = "auto"

else:
    ProviderChoice = StrEnum("ProviderChoice", {name: name for name in provider_choices()})


AUTO = ProviderChoice.auto
Provider = Annotated[ProviderChoice, typer.Option(help="Where the sandbox runs.")]
Repo = Annotated[str | None, typer.Option(help="A git URL or folder to check out as the workspace.")]
Ref = Annotated[str | None, typer.Option(help="The repo's branch, tag or commit.")]
Context = Annotated[list[Path] | None, typer.Option(help="A file or folder for CONTEXT_PATHS. Repeatable.")]
Volume = Annotated[str | None, typer.Option(help="The volume to have at MEMORY_ROOT.")]
MaxIters = Annotated[int, typer.Option(min=1, help="Steps before the model must answer.")]
UseSkills = Annotated[bool, typer.Option("--skills", help="Learn from this run, and replay what has proven itself.")]
Scope = Annotated[
    str | None, typer.Option(help="Which skills apply. Implies --skills.  [default: the working directory]")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


_LIMITS = {
    "max_calls": Annotated[int | None, typer.Option(help="Model calls, at all depths.  [default: 100]")],
    "max_tokens": Annotated[int | None, typer.Option(help="Tokens read and written.")],
    "max_cost": Annotated[float | None, typer.Option(help="US dollars.")],
    "max_seconds": Annotated[float | None, typer.Option(help="Seconds from start to answer.")],
    "max_depth": Annotated[int | None, typer.Option(help="Levels of child RLMs.  [default: 2]")],
    "max_delegations": Annotated[int | None, typer.Option(help="Child RLMs in all.  [default: 8]")],
}


def with_budget(command: Callable[..., None]) -> Callable[..., None]:
    """Put an option for each limit of `Budget` in the place of the command's parameter `budget`."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        limits = {name: arguments.pop(name) for name in _LIMITS}
        try:
            budget = fleet_rlm.Budget(**{name: limit for name, limit in limits.items() if limit is not None})
        except fleet_rlm.ConfigurationError as error:
            raise typer.BadParameter(str(error).removeprefix("Bad Budget: ").replace("max_", "--max-")) from None
        command(**arguments, budget=budget)

    parameters = []
    for each in inspect.signature(command).parameters.values():
        limits = [each.replace(name=name, annotation=option) for name, option in _LIMITS.items()]
        parameters += limits if each.name == "budget" else [each]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run
