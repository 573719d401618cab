"""The `fleet-rlm` command. Each command imports what it needs when it runs, so that help is quick."""

import atexit
import gc
import io
import os
import signal
import sys
from typing import Annotated

import typer

from fleet_rlm.cli import (
    ask,
    chat,
    checks,
    evaluation,
    execute,
    runs,
    sandboxes,
    scaffold,
    serve,
    skills,
    snapshots,
    volumes,
)
from fleet_rlm.cli.console import fail

_CLEAN_UP_SECONDS = 30

app = typer.Typer(
    help="Run Python, and DSPy's Recursive Language Models, in Daytona or offline sandboxes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(short_help="Answer a question about files or a repo, with citations.")(ask.ask)
app.command()(chat.chat)
app.add_typer(runs.app, name="runs")
app.add_typer(skills.app, name="skills")
app.command("eval")(evaluation.evaluate)
app.command("daytona-smoke")(checks.daytona_smoke)
app.command("exec")(execute.execute)
app.add_typer(sandboxes.app, name="sandbox")
app.add_typer(snapshots.app, name="snapshot")
app.add_typer(volumes.app, name="volume")
app.command("web", help="Start the server, and open its page in the browser.")(serve.http_command(opens_browser=True))
app.command("serve-api", help="Serve the web page, the API and MCP over HTTP.")(serve.http_command(opens_browser=False))
app.command()(serve.serve_mcp)
app.command()(checks.doctor)
app.command()(checks.emulator)
app.command()(scaffold.init)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("fleet-rlm"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass


def _exit_on_signal(number: int, _: object) -> None:
    """By an exception, so that sandboxes are deleted.

    It comes again until the process has ended: Python drops one that lands in a finalizer, and asyncio can hang on one.
    """
    if sys.platform != "win32":
        signal.signal(signal.SIGALRM, lambda _, frame: _exit_on_signal(number, frame))
        signal.alarm(_CLEAN_UP_SECONDS)
    sys.exit(128 + number)


def main() -> None:
    """Run the command line. An expected failure is one line on stderr, not a traceback."""
    signal.signal(signal.SIGTERM, _exit_on_signal)
    gc.set_threshold(50_000)  # Imports make many objects and little garbage.
    atexit.register(gc.freeze)  # Or Python's exit would search them all, several times.
    if sys.platform == "win32":
        os.environ["NODEFAULTCURRENTDIRECTORYINEXEPATH"] = "1"  # Or a git.exe in the folder asked about would be run.
        for stream in sys.stdin, sys.stdout, sys.stderr:  # A pipe or a file would get the legacy code page, and CRLF.
            if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
                stream.reconfigure(encoding="utf-8", errors=stream.errors, newline=None if stream is sys.stdin else "")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except Exception as error:
        from dspy.primitives.code_interpreter import CodeInterpreterError

        if not isinstance(error, CodeInterpreterError | OSError | ImportError):
            raise
        fail(str(error))


def fleet() -> None:
    """`fleet ...` is `fleet-rlm chat ...`, and `fleet web ...` is `fleet-rlm web ...`."""
    command = [] if sys.argv[1:2] in (["web"], ["--version"]) else ["chat"]
    sys.argv[:1] = ["fleet-rlm", *command]
    main()
