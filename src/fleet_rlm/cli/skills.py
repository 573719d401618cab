"""`fleet-rlm skills`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fleet_rlm
from fleet_rlm.cli import options
from fleet_rlm.cli.console import print_result, print_rows

if TYPE_CHECKING:
    from fleet_rlm.runtime.skills.store import Skill

app = typer.Typer(help="See what --skills has learnt, and whether it helps.", no_args_is_help=True)

Folder = Annotated[Path | None, typer.Option("--dir", exists=True, file_okay=False, help="Where the skills are kept.")]
Id = Annotated[str, typer.Argument(metavar="ID", help="A skill's id, or its start.")]


@app.command("list")
def list_skills(folder: Folder = None, as_json: options.Json = False) -> None:
    """List the skills of every scope."""
    print_rows(
        list(map(_summary, fleet_rlm.Skills(folder).store.skills())), as_json=as_json, if_none="There are no skills."
    )


@app.command()
def show(skill_id: Id, folder: Folder = None, as_json: options.Json = False) -> None:
    """Show a skill's state and cells."""
    skill = fleet_rlm.Skills(folder).store.find(skill_id)
    facts = _summary(skill) | {"task_sig": skill.task_sig}
    lines = [f"{name}: {value}" for name, value in facts.items()]
    lines.append(f"builds on: {', '.join(skill.recipe.parts) or 'nothing'}")
    lines += [f"\n# Cell {number}\n{cell.code}" for number, cell in enumerate(skill.recipe.cells, 1)]
    print_result(facts | skill.recipe.model_dump(), "\n".join(lines), as_json=as_json)


@app.command()
def deprecate(skill_id: Id, folder: Folder = None) -> None:
    """Never replay a skill again. Those built on it go back to probation."""
    store = fleet_rlm.Skills(folder).store
    skill = store.find(skill_id)
    dependents = store.deprecate(skill)
    print(f"{skill.id} is deprecated.", *(f"{other.id} is back on probation." for other in dependents), sep="\n")


@app.command()
def report(folder: Folder = None, as_json: options.Json = False) -> None:
    """Say whether skills and playbooks help."""
    from fleet_rlm.runtime.skills.report import report

    findings = report(fleet_rlm.Skills(folder).store)
    print_result(findings, "\n".join(findings) or "There are too few runs to say anything.", as_json=as_json)


def _summary(skill: "Skill") -> dict[str, str]:
    return {"id": skill.id, "status": skill.status, "scope": skill.scope, "question": skill.recipe.question}
