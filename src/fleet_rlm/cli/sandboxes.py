"""`fleet-rlm sandbox`."""

from typing import Annotated

import typer

from fleet_rlm.cli import options
from fleet_rlm.cli.console import print_result, print_rows

app = typer.Typer(help="See and remove the sandboxes that fleet-rlm made.", no_args_is_help=True)


@app.command("list")
def list_sandboxes(provider: options.Provider = "auto", as_json: options.Json = False) -> None:
    """List our sandboxes and their owners."""
    from fleet_rlm.interpreter.runtime import choose_provider
    from fleet_rlm.sandbox.labels import is_orphan, owner

    rows = [
        {"id": item.id, "state": item.state, "owner": owner(item.labels), "orphan": is_orphan(item.labels)}
        for item in choose_provider(provider).list_sandboxes()
    ]
    print_rows(rows, as_json=as_json, if_none="There are no sandboxes.")


@app.command()
def prune(
    everything: Annotated[bool, typer.Option("--all", help="Also those in use, detached or owned elsewhere.")] = False,
    provider: options.Provider = "auto",
    as_json: options.Json = False,
) -> None:
    """Delete our sandboxes whose owner was a process on this machine that has ended."""
    from fleet_rlm.interpreter.runtime import choose_provider
    from fleet_rlm.sandbox.labels import is_orphan

    chosen = choose_provider(provider)
    found = chosen.list_sandboxes()
    doomed = [item.id for item in found if everything or is_orphan(item.labels)]
    for sandbox_id in doomed:
        chosen.delete_sandbox(sandbox_id)
    kept = len(found) - len(doomed)
    advice = f" Kept {kept} that may be in use; --all deletes those too." if kept else ""
    print_result({"deleted": doomed}, f"Deleted {len(doomed)}.{advice}", as_json=as_json)
