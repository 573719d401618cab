"""`fleet-rlm runs`."""

import sys
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from fleet_rlm.cli import options
from fleet_rlm.cli.console import print_json, print_rows, quiet_libraries

app = typer.Typer(help="Read and remove the saved runs.", no_args_is_help=True)


@app.command("list")
def list_runs(
    limit: Annotated[int, typer.Option(min=1, help="How many, from the newest.")] = 20, as_json: options.Json = False
) -> None:
    """List the runs, newest first."""
    from fleet_rlm.cli.render import brief, dollars
    from fleet_rlm.runs import runlog

    quiet_libraries()
    rows = [run.summary() for run in islice(runlog.saved_runs(runlog.default_folder()), limit)]
    if not as_json:
        rows = [
            {
                "id": row["id"],
                "status": row["stopped_by"] or row["status"],
                "tokens": f"{row['usage']['total_tokens']:,}" if row["usage"] else "-",
                "cost": dollars(row["usage"].get("cost")) or "-",
                "request": brief(row["request"], 50),
            }
            for row in rows
        ]
    print_rows(rows, as_json=as_json, if_none="There are no runs.")


@app.command()
def show(
    run_id: Annotated[str, typer.Argument(metavar="[ID]", help="An id, or its start. By default the newest.")] = "",
    as_json: options.Json = False,
    html: Annotated[bool, typer.Option("--html", help="Write one file to share: ID.html, or into a pipe.")] = False,
) -> None:
    """Show a run's steps and its answer."""
    from fleet_rlm.cli.render import Renderer, console_on
    from fleet_rlm.runs import runlog
    from fleet_rlm.runs.record import has_record

    quiet_libraries()
    run = runlog.find_run(runlog.default_folder(), run_id)
    summary = run.summary()
    if html:
        from fleet_rlm.server.page.export import run_as_html

        page = run_as_html(run, runlog.default_folder() / run.id).encode()
        if sys.stdout.isatty():
            Path(f"{run.id}.html").write_bytes(page)
            print(f"Wrote {run.id}.html")
        else:
            sys.stdout.buffer.write(page)
        return
    if as_json:
        print_json(summary | {"events": [event.model_dump(mode="json") for event in run.events]})
        return
    render = Renderer(console_on(sys.stdout), whole=True)
    render.line(f"{run.id}  {summary['command']}  {summary['model']}", "dim")
    render.line(summary["request"], "bold")
    for event in run.events:
        render(event)
    if summary["status"] == "unfinished":
        render.line("The log ends here: the run is still going, or was cut short.", "yellow")
    is_cut_short = summary["status"] != "done" or summary["stopped_by"]
    if is_cut_short and summary["command"] == "ask" and has_record(runlog.default_folder(), run.id):
        render.line(f"To go on: fleet-rlm ask --resume {run.id}", "dim")


@app.command("rm")
def remove(
    run_ids: Annotated[list[str], typer.Argument(metavar="ID...", help="An id, its start, or last.")],
) -> None:
    """Remove runs, with their files and their records."""
    from fleet_rlm.runs import runlog
    from fleet_rlm.runs.record import remove_run

    if "" in run_ids:  # as from a shell variable that is not set
        raise typer.BadParameter("an ID is empty.")
    quiet_libraries()
    folder = runlog.default_folder()
    for run_id in dict.fromkeys([runlog.find_run(folder, name).id for name in run_ids]):
        remove_run(folder, run_id)
        print(f"Removed {run_id}")
