"""Building a snapshot: what both of Daytona's APIs have in common."""

import asyncio
import json
import re
from collections.abc import Callable, Coroutine
from queue import SimpleQueue
from typing import Any

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.sandbox.snapshots import DEFAULT_BASE_IMAGE, SnapshotInfo, SnapshotRecipe
from fleet_rlm.threads import cancellable, shared_loop


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def wait_for_build(
    build: Callable[[Callable[[str], object]], Coroutine[Any, Any, SnapshotInfo]], on_log: Callable[[str], object]
) -> SnapshotInfo:
    """Run a build on the shared loop, and `on_log` on this thread: it may block, which nothing on that loop may."""
    lines: SimpleQueue[str | None] = SimpleQueue()
    building = asyncio.run_coroutine_threadsafe(build(lines.put), shared_loop())
    building.add_done_callback(lambda _: lines.put(None))
    try:
        with cancellable(building.cancel):
            while (line := lines.get()) is not None:
                on_log(line)
            return building.result()
    finally:
        building.cancel()


def dockerfile(recipe: SnapshotRecipe) -> str:
    """The recipe as both of Daytona's APIs take it."""
    base_image = recipe.base_image or DEFAULT_BASE_IMAGE
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._:/@-]*", base_image):
        raise ConfigurationError(f"base_image must be a registry reference such as python:3.12, not {base_image!r}.")
    # No shell reads the JSON form, and pip reads nothing after "--" as an option.
    install = ["python3", "-m", "pip", "install", "--no-cache-dir", "--", *recipe.packages]
    return f"FROM {base_image}\n" + (f"RUN {json.dumps(install)}\n" if recipe.packages else "")
