"""Commands for finding out whether things work."""

import json
import signal
import time
from dataclasses import asdict
from typing import Annotated

import typer

from fleet_rlm.cli import options
from fleet_rlm.cli.console import fail, print_json, printable, quiet_libraries


def daytona_smoke(
    repo: Annotated[str, typer.Option(help="A git URL or folder.")],
    ref: options.Ref = None,
    provider: options.Provider = "auto",
    uncommitted: options.Uncommitted = False,
) -> None:
    """Take a sandbox through its whole life. It needs no model, and prints a JSON report."""
    if not repo.strip():
        raise typer.BadParameter("--repo is empty.")
    from fleet_rlm.interpreter.smoke import run_smoke

    report = run_smoke(repo, ref, provider, uncommitted)
    print_json(asdict(report))
    if report.error_message:
        fail(report.error_message)


def doctor(as_json: options.Json = False, provider: options.Provider = "auto") -> None:
    """Check the set-up. Tries the provider, confinement and model, and shows how to get what is missing."""
    from fleet_rlm.interpreter.diagnostics import diagnose

    quiet_libraries()
    findings = diagnose(provider, call_models=True)
    if as_json:
        print_json([asdict(finding) for finding in findings])
    else:
        for finding in findings:
            print(printable(f"{finding.status:<8} {finding.subject:<16} {finding.detail}"))
            if finding.remedy:
                print(f"{'':<25} {finding.remedy}")
    if any(finding.status == "failed" for finding in findings):
        raise typer.Exit(1)


def emulator(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 0,
    latency_ms: Annotated[float, typer.Option(min=0, help="The round trip to imitate.")] = 0,
) -> None:
    """Serve a stand-in for Daytona on loopback. Prints the environment that selects it."""
    from fleet_rlm.config.providers import OfflineSettings
    from fleet_rlm.testing import Emulator

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    allow_unconfined = OfflineSettings.load().allow_unconfined
    with Emulator(port=port, latency_ms=latency_ms, allow_unconfined=allow_unconfined) as running:
        try:
            print(json.dumps(running.environment), flush=True)
            while True:
                time.sleep(3600)
        except KeyboardInterrupt:
            pass
