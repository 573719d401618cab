"""`fleet-rlm snapshot`."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer

import fleet_rlm
from fleet_rlm.cli import options
from fleet_rlm.cli.console import print_json, print_result, print_rows, printable

app = typer.Typer(help="Manage snapshots: ready-made Pythons with packages.", no_args_is_help=True)


@app.command("list")
def list_snapshots(provider: options.Provider = "auto", as_json: options.Json = False) -> None:
    """List the snapshots and their states."""
    rows = [asdict(snapshot) for snapshot in fleet_rlm.list_snapshots(provider=provider)]
    print_rows(rows, as_json=as_json, if_none="There are no snapshots. `fleet-rlm snapshot build` makes the default.")


@app.command()
def build(
    name: Annotated[str | None, typer.Argument(help="Left out, it is named by its content.")] = None,
    package: Annotated[list[str] | None, typer.Option("--package", "-p", help="A pip requirement. Repeatable.")] = None,
    base_image: Annotated[str | None, typer.Option(help="A registry image with Python and pip. Not offline.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait.")] = 1800,
    provider: options.Provider = "auto",
    as_json: options.Json = False,
) -> None:
    """Build a snapshot and print its name. With no arguments: the default, with dspy, numpy, pandas and matplotlib."""

    def show(line: str) -> None:
        print(printable(line), file=sys.stderr, flush=True)

    built = fleet_rlm.build_snapshot(
        name, packages=package or None, base_image=base_image, on_log=show, timeout=timeout, provider=provider
    )
    print_result(asdict(built), printable(built.name), as_json=as_json)


@app.command()
def rm(name: str, provider: options.Provider = "auto", as_json: options.Json = False) -> None:
    """Delete a snapshot."""
    fleet_rlm.delete_snapshot(name, provider=provider)
    if as_json:
        print_json({"deleted": [name]})
