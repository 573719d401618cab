"""`fleet-rlm serve-api`, `web` and `serve-mcp`."""

import logging
import math
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from fleet_rlm.cli import options
from fleet_rlm.cli.console import fail

Roots = Annotated[list[Path] | None, typer.Option("--root", help="A folder that users may name paths in. Repeatable.")]


def http_command(*, opens_browser: bool) -> Callable[..., None]:
    """`web` and `serve-api` differ only in this."""

    @options.with_sandbox_spec
    def command(
        host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
        port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
        roots: Roots = None,
        provider: options.Provider = "auto",
        sandbox_spec: Any = None,
        skills: options.UseSkills = False,
    ) -> None:
        _need("server")
        import webbrowser

        from fleet_rlm.server.config import LOOPBACK, ServerRuntimeConfig
        from fleet_rlm.server.serving import serve

        def started(link: str) -> None:
            print(link, flush=True)
            if host not in LOOPBACK:
                print("Warning: tokens cross the network in the clear, unless a proxy adds HTTPS.", file=sys.stderr)
            if opens_browser:  # Some browsers do not return until they are closed.
                threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()

        _log_problems()
        config = ServerRuntimeConfig(
            host=host, port=port, roots=roots, provider=_checked(provider), sandbox_spec=sandbox_spec, skills=skills
        )
        serve(config, started)

    return command


@options.with_budget
@options.with_sandbox_spec
def serve_mcp(
    roots: Roots = None,
    budget: Any = None,
    max_total_calls: Annotated[
        int | None, typer.Option(min=0, help="Model calls in all.  [default: --max-calls, if given]")
    ] = None,
    max_total_tokens: Annotated[int | None, typer.Option(min=1, help="Tokens in all.  [default: --max-tokens]")] = None,
    max_total_cost: Annotated[float | None, typer.Option(help="US dollars in all.  [default: --max-cost]")] = None,
    provider: options.Provider = "auto",
    sandbox_spec: Any = None,
    skills: options.UseSkills = False,
) -> None:
    """Serve MCP on stdin and stdout. Over HTTP, serve-api has it at /mcp."""
    _need("mcp")
    import asyncio

    from fleet_rlm.runs.budget import Budget
    from fleet_rlm.server import MCPRuntimeConfig
    from fleet_rlm.server.mcp.transports import serve_stdio

    _log_problems()
    if max_total_cost is not None and not 0 < max_total_cost < math.inf:
        raise typer.BadParameter("--max-total-cost must be a number above 0.")
    totals = {"max_calls": max_total_calls, "max_tokens": max_total_tokens, "max_cost": max_total_cost}
    limits = budget.model_dump(include=set(totals), exclude_unset=True)
    limits |= {name: limit for name, limit in totals.items() if limit is not None}
    total = Budget(**{"max_calls": sys.maxsize} | limits) if limits else None
    config = MCPRuntimeConfig(
        roots=roots, provider=_checked(provider), sandbox_spec=sandbox_spec, skills=skills, budget=budget
    )
    asyncio.run(serve_stdio(config, total))


def _need(extra: str) -> None:
    from fleet_rlm.config.extras import is_installed

    if not is_installed(extra):
        fail(f'This needs the extra {extra}. In a clone, run: pip install ".[{extra}]"')


def _checked(provider: str) -> str:
    from fleet_rlm.config.providers import resolve_provider

    resolve_provider(provider)
    return provider


def _log_problems() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("dspy").setLevel(logging.CRITICAL)  # It would log users' prompts.
