"""`fleet-rlm eval`."""

import re
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

import fleet_rlm
from fleet_rlm.cli import options
from fleet_rlm.cli.console import exit_on_ctrl_c, print_json, print_rows, quiet_libraries


@options.with_budget
def evaluate(
    dataset: Annotated[
        Path | None, typer.Argument(metavar="[DATASET]", help="JSON lines or CSV, with question, paths and answer.")
    ] = None,
    traces: Annotated[bool, typer.Option("--traces", help="Use MLflow's traces that have feedback.")] = False,
    generate: Annotated[
        list[str] | None, typer.Option(metavar="SIZE", help="Use generated tasks of this size, as in 10MB. Repeatable.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the generated tasks.")] = 0,
    compare: Annotated[bool, typer.Option("--compare", help="Also ask with the whole text in the prompt.")] = False,
    context_tokens: Annotated[int | None, typer.Option(min=1, help="The model's window, for --compare.")] = None,
    tolerance: Annotated[float, typer.Option(min=0, help="How far a number may be off; 0.01 is 1%.")] = 0,
    encoding: Annotated[str, typer.Option(help="The dataset's.")] = "utf-8-sig",
    concurrency: Annotated[int, typer.Option(min=1, help="Questions at once.")] = 4,
    journal: Annotated[Path | None, typer.Option(help="A file of finished questions, to resume from.")] = None,
    budget: Any = None,
    max_iters: options.MaxIters = 20,
    provider: options.Provider = "auto",
    as_json: options.Json = False,
) -> None:
    """Score ask on a dataset, with its cost and time. Each limit is for one question."""
    if bool(dataset) + traces + bool(generate) != 1:
        raise typer.BadParameter("give one of DATASET, --traces and --generate.")
    sizes = [_bytes(size) for size in generate or ()]
    from fleet_rlm.runs.models import choose_models
    from fleet_rlm.runtime.evaluation.dataset import read_dataset
    from fleet_rlm.runtime.evaluation.tracking import read_traces

    quiet_libraries()
    with exit_on_ctrl_c(), tempfile.TemporaryDirectory(prefix="fleet-rlm-tasks-") as folder:
        if dataset:
            questions = read_dataset(dataset.expanduser(), encoding)
        elif traces:
            questions = read_traces()
        else:
            choose_models()  # Before large files are written.
            questions = read_dataset(fleet_rlm.generate_tasks(folder, sizes, seed))
            questions.name = f"generated, seed {seed}"
        report = fleet_rlm.evaluate(
            questions,
            compare=compare,
            context_tokens=context_tokens,
            tolerance=tolerance,
            concurrency=concurrency,
            journal=journal,
            budget=budget,
            max_iters=max_iters,
            provider=provider,
        ).to_dict()
    if as_json:
        print_json(report)
    else:
        _show(report)
    if any(total["failed"] for total in report["totals"].values()):
        raise typer.Exit(1)


def _bytes(size: str) -> int:
    from fleet_rlm.runtime.evaluation.tasks import LARGEST, SMALLEST

    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([KMG])B?", size.upper())
    count = round(float(match[1]) * 1000 ** " KMG".index(match[2])) if match else 0
    if not SMALLEST <= count <= LARGEST:
        raise typer.BadParameter(f"--generate takes a size from 1KB to 1GB, such as 100KB or 10MB, not {size!r}.")
    return count


def _show(report: dict[str, Any]) -> None:
    from fleet_rlm.cli.render import brief

    def row(name: str, mode: str, result: dict[str, Any], note: str) -> dict[str, str]:
        cost = result["usage"]["cost"]
        return {
            "id": name,
            "mode": mode,
            "score": f"{result['score']:.2f}",
            "cited": f"{result['citations']:.2f}" if mode == "rlm" else "-",
            "tokens": f"{result['usage']['total_tokens']:,}",
            "cost": "unknown" if cost is None else f"${cost:.4f}",
            "seconds": f"{result['seconds']:.1f}",
            "note": note,
        }

    rows = []
    for each in report["outcomes"]:
        wrong = f"expected {brief(str(each['expected']), 40)}; got {brief(str(each['answer']), 60)}"
        note = "" if each["score"] else wrong
        if each["problem"]:
            note = f"{each['status']}: {brief(each['problem'], 200)}"
        rows.append(row(each["id"], each["mode"], each, note))
    for mode, total in report["totals"].items():
        counts = [f"{total[name]} {name}" for name in ("stopped", "too_long", "failed") if total[name]]
        rows.append(row("(all)", mode, total, ", ".join([f"{total['questions']} asked", *counts])))
    print_rows(rows)
