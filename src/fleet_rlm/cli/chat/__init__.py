"""`fleet-rlm chat`."""

import signal
import sys
from contextlib import closing
from typing import Annotated, Any, Literal

import typer

import fleet_rlm
from fleet_rlm.cli import options
from fleet_rlm.cli.console import print_rows, quiet_libraries

DEFAULT_VOLUME = "chat"

# The agent's own cannot be imported without DSPy, which would slow the help down.
Mode = Literal["auto", "tools_only", "rlm_only"]
Approvals = Literal["risky", "all", "never"]


@options.with_budget
@options.with_sandbox_spec
def chat(
    paths: Annotated[list[str] | None, typer.Argument(metavar="PATH", help="Files and folders.")] = None,
    repo: options.Repo = None,
    ref: options.Ref = None,
    uncommitted: options.Uncommitted = False,
    encoding: options.Encoding = None,
    mode: Annotated[Mode | None, typer.Option(help="With tools, child RLMs, or both.  [default: auto]")] = None,
    volume: Annotated[
        str | None, typer.Option(help=f'Where lasting notes are kept; "" for nowhere.  [default: {DEFAULT_VOLUME}]')
    ] = None,
    approvals: Annotated[Approvals, typer.Option(help="Which actions you are asked about.")] = "risky",
    evidence_gate: Annotated[
        bool, typer.Option("--evidence-gate", help='Challenge a "done" that follows a failing run.')
    ] = False,
    resume: Annotated[
        str | None, typer.Option(metavar="ID", help="Take up the conversation whose id starts so.")
    ] = None,
    latest: Annotated[bool, typer.Option("--continue", "-c", help="Take up the latest conversation.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="List the saved conversations.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="With --list, print JSON.")] = False,
    budget: Any = None,
    max_iters: options.MaxIters = 20,
    skills: options.UseSkills = False,
    scope: options.Scope = None,
    provider: options.Provider = "auto",
    sandbox_spec: Any = None,
) -> None:
    """Talk with an agent that works in a sandbox. The limits are for each turn."""
    resumes = latest or resume is not None
    if latest + listing + (resume is not None) > 1:
        raise typer.BadParameter("give only one of --resume, --continue and --list.")
    if (ref or uncommitted) and not (repo or resumes):
        raise typer.BadParameter(f"{'--ref' if ref else '--uncommitted'} needs --repo.")
    if as_json and not listing:
        raise typer.BadParameter("--json needs --list.")
    from fleet_rlm.cli.chat import store

    if listing:
        print_rows(store.summaries(), as_json=as_json, if_none="There are no conversations.")
        return
    from fleet_rlm.cli.chat.keyboard import Keyboard
    from fleet_rlm.cli.chat.loop import Chat
    from fleet_rlm.cli.chat.opening import offered_repo, only_folder
    from fleet_rlm.interpreter.runtime import has_volumes

    quiet_libraries(shows_events=True)
    if sys.platform != "win32":  # A closed window must not leave a sandbox.
        signal.signal(signal.SIGHUP, signal.getsignal(signal.SIGTERM))
    with closing(store.Conversation(store.find(resume or "") if resumes else None)) as conversation:
        saved = conversation.saved
        given = store.SandboxOptions.given(provider, encoding, sandbox_spec)
        sandbox = conversation.sandbox = given.over(saved.sandbox) if saved else given
        if volume is None and has_volumes(sandbox.provider):
            volume = saved.volume if saved else DEFAULT_VOLUME
        with fleet_rlm.DaytonaWorkbenchChatAgent(
            budget=budget,
            max_iters=max_iters,
            approvals=approvals,
            approval_seconds=24 * 3600,  # Whoever left the terminal will come back to the question.
            finalize_evidence_gate=evidence_gate,
            provider=sandbox.provider,
            sandbox_spec=fleet_rlm.SandboxSpec(**sandbox.spec),
            volume_name=volume or None,
            encoding=sandbox.encoding,
            skills=fleet_rlm.Skills(scope=scope) if skills or scope else None,
        ) as agent:
            if saved:
                agent.import_state(saved.agent)
            agent.mode = mode or agent.mode
            agent.workspace.drop_missing_context()
            keyboard = Keyboard(agent.tools) if sys.stdin.isatty() else None
            if repo is None and not saved:
                paths = paths or (offered_repo(keyboard) if keyboard else [])
                repo = only_folder(paths)
                uncommitted = bool(repo)
            paths = [*agent.workspace.context_paths, *(paths or ())]
            unapplied = set(agent.changes())
            agent.configure_workspace(repo, ref, paths, uncommitted=uncommitted or None)
            session = Chat(agent, conversation, keyboard)
            if keyboard and unapplied - set(agent.changes()) and not session.confirm("Change the repo all the same?"):
                raise typer.Exit(1)  # Nothing has been saved.
            raise typer.Exit(session.run())
