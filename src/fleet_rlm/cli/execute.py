"""`fleet-rlm exec`."""

import dataclasses
import json
import os
import re
import sys
from importlib.util import decode_source
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import fleet_rlm
from fleet_rlm.cli import options
from fleet_rlm.cli.console import fail, print_json, quiet_libraries, write

if TYPE_CHECKING:
    from fleet_rlm.sandbox.results import CellEvent

_CALLER = re.compile(r'  File "<cell \d+>".*\n    _run_script.*\n(?: +[~^]+\n)?')
_CUT = re.compile(r"^\[\.\.\. [\d,]+ bytes of output cut \.\.\.\]$", re.MULTILINE)


@options.with_sandbox_spec
def execute(
    source: Annotated[str, typer.Argument(metavar="[CODE|FILE|-]", help="Python code, a file, or - for stdin.")] = "-",
    provider: options.Provider = "auto",
    sandbox_spec: Any = None,
    repo: options.Repo = None,
    ref: options.Ref = None,
    uncommitted: options.Uncommitted = False,
    context: options.Context = None,
    volume: options.Volume = None,
    timeout: Annotated[float, typer.Option(help="Seconds that the code may run.")] = 900,
    output_bytes: Annotated[
        int | None, typer.Option(min=1, help="Past this, the middle of the output is cut. 2 MiB by default.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Run Python in a new sandbox. Its output shows as it is printed."""
    code = _read_code(source)
    quiet_libraries()
    with fleet_rlm.DaytonaInterpreter(
        provider=provider,
        sandbox_spec=sandbox_spec,
        repo_url=repo,
        repo_ref=ref,
        uncommitted=uncommitted,
        context_paths=context,
        volume_name=volume,
        execute_timeout=timeout,
        limits=fleet_rlm.Limits(output_bytes=output_bytes) if output_bytes else None,
        on_event=None if as_json else _show_output,
    ) as interpreter:
        if os.path.isfile(source):
            result = interpreter.run_cell("_run_script(*_script)", {"_script": [code, os.path.basename(source)]})
            result = dataclasses.replace(result, error=result.error and _CALLER.sub("", result.error, count=1))
        else:
            result = interpreter.run_cell(code)
    if _CUT.search(result.stdout):
        write("Warning: the middle of the output was cut. Raise --output-bytes to see it all.\n", sys.stderr)
    status, complaint = _ending(result.error)
    if as_json:
        print_json({name: _plain(value) for name, value in vars(result).items()})
    elif result.submitted is not None:
        print_json(_plain(result.submitted))
    elif complaint:
        write(f"{complaint}\n", sys.stderr)
    elif result.value_text:
        write(f"{result.value_text}\n", sys.stdout)
    if result.submitted is None:
        raise typer.Exit(status)


def _ending(error: str | None) -> tuple[int, str | None]:
    """The exit code and message that Python would give. `unittest.main()` exits with a bool."""
    if not (exited := re.search(r"\nSystemExit(?:: (.*))?\Z", error or "")):
        return int(bool(error)), error
    code = {None: "0", "False": "0", "True": "1"}.get(exited[1], exited[1])
    return (int(code) & 255, None) if re.fullmatch(r"-?\d+", code) else (1, code)


def _plain(value: object) -> object:
    """As JSON can hold it."""
    from pydantic_core import to_json

    return json.loads(to_json(value, bytes_mode="base64", inf_nan_mode="strings", fallback=repr))


def _read_code(source: str) -> str:
    if source == "-":
        if sys.stdin.isatty():
            raise typer.BadParameter("give code or a file, or pipe code in.")
        name, data = "stdin", sys.stdin.buffer.read()
    elif os.path.isdir(source):
        fail(f"{source} is a folder. Give a file or code, and the folder as --context or --repo.")
    elif os.path.exists(source):
        name, data = source, Path(source).read_bytes()
    elif source.endswith(".py") and not set(source) & set("\n=(;#"):
        fail(f"There is no file {source}.")
    else:
        return source
    try:
        code = decode_source(data)
    except (SyntaxError, UnicodeDecodeError):
        code = None
    if code is None or "\0" in code:
        fail(f"{name} is not UTF-8 (PowerShell's > writes UTF-16). Save it as UTF-8.")
    return code


def _show_output(event: "CellEvent") -> None:
    if event.kind == "cell_output":
        try:
            write(event.text, sys.stderr if event.payload["stream"] == "stderr" else sys.stdout)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            # A broken pipe is `| head`: nobody reads any more.
            sys.exit(1 if isinstance(error, BrokenPipeError) else f"Error: the output cannot be written: {error}")
