"""`fleet-rlm ask`."""

import io
import os
import shlex
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

import fleet_rlm
from fleet_rlm.cli import options
from fleet_rlm.cli.console import exit_on_ctrl_c, fail, print_json, printable, quiet_libraries

_INSTRUCTION_CHARACTERS = 100_000


@options.with_budget
@options.with_sandbox_spec
def ask(
    question: Annotated[
        str | None, typer.Argument(metavar="QUESTION", help="What you want to know, in quotes.")
    ] = None,
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="[PATH]...", help="Files and folders. With - or none, stdin.")
    ] = None,
    repo: options.Repo = None,
    ref: options.Ref = None,
    uncommitted: options.Uncommitted = False,
    encoding: options.Encoding = None,
    output: Annotated[str | None, typer.Option(help='Answer in typed JSON: "count: int, worst: list[str]".')] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Copy the files that the run makes here. None is overwritten.")
    ] = None,
    patch: Annotated[
        Path | None,
        typer.Option(metavar="FILE", dir_okay=False, help="Write the run's edits to its copies here, for git apply."),
    ] = None,
    model: Annotated[str | None, typer.Option(help="In place of DSPY_LM_MODEL, as vendor/name.")] = None,
    instructions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A text file, in place of the built-in instructions.")
    ] = None,
    follow: Annotated[
        str | None, typer.Option(metavar="ID", help="Go on from this run, or from last, with its files and variables.")
    ] = None,
    resume: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Finish this run, or last, which was cut short. It takes no question."),
    ] = None,
    record: Annotated[bool, typer.Option(help="Keep what --follow and --resume need.")] = True,
    budget: Any = None,
    max_iters: options.MaxIters = 20,
    skills: options.UseSkills = False,
    scope: options.Scope = None,
    provider: options.Provider = "auto",
    sandbox_spec: Any = None,
    as_json: options.Json = False,
) -> None:
    """Answer a question about files or a repo, with checked citations."""
    goes_on = follow is not None or resume is not None
    if resume is not None and question is not None:
        if question != "-" and not os.path.exists(os.path.expanduser(question)):
            raise typer.BadParameter("--resume finishes a question. For a new one, use --follow.")
        paths = [question, *(paths or ())]
        question = None
    if question is None and resume is None:
        raise typer.BadParameter("Missing argument 'QUESTION'.")
    if (ref or uncommitted) and not (repo or goes_on):
        raise typer.BadParameter(f"{'--ref' if ref else '--uncommitted'} needs --repo.")
    if not (paths or repo or goes_on) and sys.stdin.isatty():
        raise typer.BadParameter("after the question, give files, folders or --repo, or pipe text in.")
    missing = [path for path in paths or () if path != "-" and not os.path.exists(os.path.expanduser(path))]
    if missing and question and (os.path.exists(question) or (len(missing) > 1 and " " not in question)):
        raise typer.BadParameter(f"there is no file {missing[0]!r}. The question comes first, in quotes.")
    if model is not None and not model.strip():
        raise typer.BadParameter("--model is empty.")
    if patch and not os.access(patch if patch.exists() else patch.parent, os.W_OK):
        raise typer.BadParameter(f"--patch cannot write {patch}.")
    told = _read_instructions(instructions) if instructions else None
    from fleet_rlm.cli.render import Renderer, console_on, show_answer, show_citations
    from fleet_rlm.runs.models import choose_models
    from fleet_rlm.runs.record import has_record
    from fleet_rlm.runs.runlog import default_folder
    from fleet_rlm.runtime.answers import is_no_answer

    quiet_libraries(shows_events=True)
    lm, sub_lm = choose_models(planner_name=model)  # Before stdin is used up.
    progress, live = Renderer(console_on(sys.stderr)), sys.stderr.isatty()
    spinner = progress.console.status("Working. Ctrl-C cancels.")

    runs, run_folders = default_folder(), set[Path]()

    def show_how_to_resume() -> None:
        flags = {"--model": model, "--out": out, "--patch": patch}
        kept = [word for flag, value in flags.items() if value for word in (flag, str(value))]
        for run_id in (folder.name for folder in run_folders if has_record(runs, folder.name)):
            command = shlex.join(["fleet-rlm", "ask", "--resume", run_id, *kept])
            print(f"To go on: {printable(command)}", file=sys.stderr)

    def show_files_after(failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            _show_files(
                [path for each in run_folders for path in sorted(each.rglob("*")) if path.is_file()], sys.stderr
            )
            show_how_to_resume()

    def show(event: fleet_rlm.StreamEvent) -> None:
        run_folders.add(runs / event.id.rpartition(".")[0])
        if event.payload.get("code") == "starting":
            threading.Thread(target=_load_model_table, args=[lm], daemon=True).start()
        if event.kind == "warning" or (live and not event.is_terminal):
            progress(event)
        if live and event.kind == "rlm_executing":  # Not earlier, when the upload has its own bar.
            spinner.start()

    names = dict.fromkeys("-" if path == "/dev/stdin" else path for path in paths or ([] if repo or goes_on else ["-"]))

    def warn_of_unread_stdin() -> bool:
        if is_unread := "-" not in names and _stdin_has_more_than(names):
            progress.line("Warning: The text on stdin is not read. To include it, add - to the paths.", "yellow")
        return is_unread

    has_warned = warn_of_unread_stdin()
    with exit_on_ctrl_c(), tempfile.TemporaryDirectory(prefix="fleet-rlm-stdin-") as folder, ExitStack() as stack:
        stack.push(show_files_after)
        stack.callback(spinner.stop)
        result = fleet_rlm.ask(
            question,
            *(_spool_stdin(Path(folder, "stdin")) if name == "-" else name for name in names),
            repo_url=repo,
            repo_ref=ref,
            uncommitted=uncommitted,
            encoding=encoding,
            output=output,
            out=out,
            record=record,
            follow=follow,
            resume=resume,
            lm=lm,
            sub_lm=sub_lm,
            instructions=told,
            budget=budget,
            max_iters=max_iters,
            provider=provider,
            sandbox_spec=sandbox_spec,
            on_event=show,
            skills=fleet_rlm.Skills(scope=scope) if skills or scope else None,
        )
    if not has_warned:  # A slow command may have written only since.
        warn_of_unread_stdin()
    report = result.to_dict()
    if live:
        print(file=sys.stderr)
    if as_json:
        print_json(report)
    elif output is None:
        show_answer(console_on(sys.stdout), result.text, report["citations"])
    else:  # stdout holds nothing but the JSON.
        print_json(report["answer"])
        show_citations(progress.console, [each for each in report["citations"] if live or each["problem"]])
    if not as_json:
        _show_files(list(result.files.values()), sys.stdout if output is None else sys.stderr)
    if patch:
        patch.write_bytes(result.changes.patch())
        progress.line(f"The patch is in {patch}. {result.changes.summary() or 'It is empty: nothing changed.'}")
    elif result.changes:
        progress.line(f"In the sandbox only, {result.changes.summary()}. --patch FILE keeps such edits.", "yellow")
    if not result.text.strip():
        progress.line("Warning: The model's answer is empty.", "yellow")
    if live:
        progress.totals(report)
    if result.stopped_by:
        show_how_to_resume()
    if not result.trajectory or (result.stopped_by and (is_no_answer(result.answer) or not result.text.strip())):
        raise typer.Exit(1)


def _load_model_table(lm: Any) -> None:
    """DSPy fetches and parses its table of models at the first need. The sandbox's start can hide that wait."""
    with suppress(Exception):  # The run asks again, and reports the failure.
        _ = lm.supports_function_calling


def _show_files(paths: list[Path], stream: TextIO) -> None:
    if paths:
        print("\nFiles", *(printable(str(path)) for path in paths), sep="\n  ", file=stream)


def _read_instructions(path: Path) -> str:
    from fleet_rlm.driver.helpers.lines import open_utf8

    try:
        with io.TextIOWrapper(open_utf8(path.expanduser()), "utf-8-sig") as file:
            text = file.read(_INSTRUCTION_CHARACTERS + 1)
    except OSError as error:
        fail(f"--instructions takes a file, and {path} cannot be read: {error.strerror}.")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        fail(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if not text.strip() or len(text) > _INSTRUCTION_CHARACTERS:
        fail(f"{path} must hold instructions, of at most {_INSTRUCTION_CHARACTERS:,} characters.")
    return text.strip()


def _stdin_has_more_than(paths: Iterable[str]) -> bool:
    """Whether a pipe or a file there has bytes waiting. None is taken: the caller's script may want them."""
    if sys.platform == "win32":
        return False
    with suppress(OSError):  # It is closed or a device.
        import fcntl
        import termios

        is_named = any(os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(0)) for path in paths)
        return not is_named and not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    return False


def _spool_stdin(path: Path) -> Path:
    from fleet_rlm.workspace.pipes import with_archive_suffix

    with path.open("wb") as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
        if not file.tell():
            fail("stdin is empty. After the question, give files, folders or --repo, or pipe text in.")
    return with_archive_suffix(path)
