"""`fleet-rlm init`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from fleet_rlm.cli import options
from fleet_rlm.cli.console import print_rows

GUIDES = Path(__file__).with_name("guides")


def init(
    target: Annotated[Path, typer.Option(help="Where your coding agent looks for skills.")] = Path(".agents/skills"),
    only_list: Annotated[bool, typer.Option("--list", help="List the guides, and write nothing.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace guides that are there already.")] = False,
    as_json: options.Json = False,
) -> None:
    """Copy guides to fleet-rlm for coding agents."""
    rows = []
    for guide in sorted(GUIDES.glob("*/SKILL.md")):
        name, text = guide.parent.name, guide.read_text("utf-8")
        if only_list:
            rows.append({"guide": name, "description": re.findall("(?m)^description: (.*)", text)[0]})
            continue
        copy = target.expanduser() / name / guide.name
        if not (kept := (copy.exists() or copy.is_symlink()) and not force):
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.unlink(missing_ok=True)  # Writing through a link would change another file.
            copy.write_text(text, "utf-8")
        rows.append({"guide": name, "path": str(copy), "result": "kept" if kept else "written"})
    print_rows(rows, as_json=as_json, if_none="This installation has no guides.")
