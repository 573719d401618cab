"""Options that several commands take."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import fleet_rlm
from fleet_rlm.providers.registry import PROVIDERS, is_provider_name, provider_choices


def _provider_name(name: str) -> str:
    """An enum would need every installed package searched at each start."""
    if not is_provider_name(name):
        raise typer.BadParameter(f"{name!r} is not one of {', '.join(map(repr, provider_choices()))}.")
    return name


_WHERE = f"Where the sandbox runs: auto, {', '.join(PROVIDERS)}, or one that you have installed."
Provider = Annotated[str, typer.Option(help=_WHERE, parser=_provider_name, metavar="NAME")]
Repo = Annotated[str | None, typer.Option(help="A git URL or folder to check out as the workspace.")]
Ref = Annotated[str | None, typer.Option(help="The repo's branch, tag or commit.")]
Uncommitted = Annotated[
    bool, typer.Option("--uncommitted", help="Take the --repo folder as it is now, with your changes.")
]
Context = Annotated[list[Path] | None, typer.Option(help="A file or folder for CONTEXT_PATHS. Repeatable.")]
Volume = Annotated[str | None, typer.Option(help="The volume to have at MEMORY_ROOT.")]
Encoding = Annotated[str | None, typer.Option(help="What the files are in, if not UTF-8: cp1252, shift_jis, ...")]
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
_SANDBOX = {
    "packages": Annotated[
        list[str] | None, typer.Option("--package", help="A pip requirement or local project to add. Repeatable.")
    ],
    "python": Annotated[str | None, typer.Option(help="An existing environment, or its interpreter. Offline only.")],
    "snapshot": Annotated[str | None, typer.Option(help="The snapshot to start from.")],
    "image": Annotated[str | None, typer.Option(help="A registry image to start from. Not offline.")],
    "network": Annotated[
        bool | None,
        typer.Option(help="Open or close it. Offline it is always closed. ask can replay a run only if it was closed."),
    ],
}


def with_budget(command: Callable[..., None]) -> Callable[..., None]:
    """Put an option for each limit of `Budget` in the place of the command's parameter `budget`."""
    return _gather(command, "budget", _LIMITS, _budget)


def with_sandbox_spec(command: Callable[..., None]) -> Callable[..., None]:
    """Put the options that describe the sandbox in the place of the command's parameter `sandbox_spec`."""
    return _gather(command, "sandbox_spec", _SANDBOX, _sandbox_spec)


def _budget(limits: dict[str, Any]) -> object:
    try:
        return fleet_rlm.Budget(**limits)
    except fleet_rlm.ConfigurationError as error:
        raise typer.BadParameter(str(error).removeprefix("Bad Budget: ").replace("max_", "--max-")) from None


def _sandbox_spec(fields: dict[str, Any]) -> object:
    if empty := [name for name, value in fields.items() if value == ""]:  # as from a shell variable that is not set
        raise typer.BadParameter(f"--{empty[0]} is empty.")
    try:
        spec = fleet_rlm.SandboxSpec(**fields) if fields else None
        if spec and spec.python:  # A chat or a server would start its first sandbox only much later.
            from fleet_rlm.providers.offline.environments import environment_at

            environment_at(spec.python)
        return spec
    except fleet_rlm.ConfigurationError as error:
        raise typer.BadParameter(str(error).removeprefix("Bad SandboxSpec: ").replace("Value error, ", "")) from None


def _gather(
    command: Callable[..., None], parameter: str, options: dict[str, Any], make: Callable[[dict[str, Any]], object]
) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: value for name in options if (value := arguments.pop(name)) not in (None, [])}
        command(**arguments, **{parameter: make(given)})

    parameters = []
    for each in inspect.signature(command).parameters.values():
        several = [each.replace(name=name, annotation=option) for name, option in options.items()]
        parameters += several if each.name == parameter else [each]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run
