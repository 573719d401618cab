"""Snapshots, built from a Dockerfile alone, so that nothing goes to object storage."""

import asyncio
import functools
import itertools
from collections.abc import Callable
from typing import Literal

from daytona_api_client_async import CreateBuildInfo, CreateSnapshot

from fleet_rlm.driver.protocol import Lines
from fleet_rlm.errors import ConfigurationError, ImageError, SandboxError
from fleet_rlm.providers.daytona.retries import Patience
from fleet_rlm.providers.daytona.specs import dockerfile
from fleet_rlm.providers.daytona.v0 import replies
from fleet_rlm.providers.daytona.v0.client import Client
from fleet_rlm.providers.daytona.v0.translation import Refused, ignoring
from fleet_rlm.sandbox.snapshots import SnapshotInfo, SnapshotRecipe

_STATES: dict[str, Literal["ready", "inactive", "failed"]] = {
    "active": "ready",
    "inactive": "inactive",
    "error": "failed",
    "build_failed": "failed",
}
_LAST_LINES_SECONDS = 2


async def list_own(client: Client, patience: Patience) -> list[SnapshotInfo]:
    """The account's, without the platform's."""

    async def read_page(number: int) -> replies.SnapshotPage:
        request = client.snapshots.get_all_snapshots_without_preload_content(page=number, limit=100)
        return await client.fetch(replies.SnapshotPage, request)

    found: list[replies.Snapshot] = []
    for number in itertools.count(1):
        page = await patience.retry(functools.partial(read_page, number))
        found += page.items
        if number >= page.total_pages:
            break
    return [_info(snapshot) for snapshot in found if not snapshot.general and snapshot.state != "removing"]


async def find(client: Client, patience: Patience, name: str) -> SnapshotInfo | None:
    """One that is being removed counts as gone."""
    snapshot = await patience.retry(lambda: _get(client, name))
    return _info(snapshot) if snapshot and snapshot.state != "removing" else None


async def delete(client: Client, patience: Patience, name: str) -> None:
    """Only the account's own can be deleted."""
    snapshot = await patience.retry(lambda: _get(client, name))
    if snapshot is None or snapshot.general or snapshot.state == "removing":
        raise ImageError(f"This account has no snapshot {name!r}.")
    await patience.retry(lambda: _remove(client, snapshot))


async def build(
    client: Client, patience: Patience, recipe: SnapshotRecipe, region: str | None, on_log: Callable[[str], object]
) -> str | None:
    """Build it, or follow a build of that name which is under way. Returns why it failed, if it did."""
    name, content = recipe.name, CreateBuildInfo(dockerfile_content=dockerfile(recipe))
    body = CreateSnapshot(name=name, build_info=content, region_id=region)
    earlier = await patience.retry(lambda: _get(client, name))
    if earlier and earlier.state == "active":
        return None
    if earlier and _info(earlier).state == "failed":  # or one bad build would block the name for good
        await patience.retry(lambda: _remove(client, earlier))

    async def under_way() -> replies.Snapshot | None:
        snapshot = await _get(client, name)
        if snapshot is None:
            with ignoring(409):
                await client.send(client.snapshots.create_snapshot_without_preload_content(body))
        elif snapshot.state == "inactive":
            await client.send(client.snapshots.activate_snapshot_without_preload_content(snapshot.id))
        elif snapshot.state not in ("removing", "pending"):  # a pending build has no log yet
            return snapshot
        return None

    async def finished() -> replies.Snapshot | None:
        if (snapshot := await _get(client, name)) is None:
            raise ImageError(f"The snapshot {name!r} was deleted while it was being built.")
        return snapshot if snapshot.state in _STATES else None

    try:
        started = await patience.until(under_way)
    except Refused as error:
        raise ImageError(f"Daytona cannot build the snapshot {name!r}: {error.said}") from error
    logging = asyncio.create_task(_follow_log(client, patience, started.id, on_log))
    try:
        built = await patience.until(finished)
        await asyncio.wait([logging], timeout=_LAST_LINES_SECONDS)  # the stream can outlast the build
    finally:
        logging.cancel()
    return None if built.state == "active" else built.error_reason or built.state


async def _follow_log(client: Client, patience: Patience, snapshot_id: str, on_log: Callable[[str], object]) -> None:
    """A build goes on without its log."""
    shown = 0
    locate = client.snapshots.get_snapshot_build_logs_url_without_preload_content

    async def read(url: str) -> None:
        nonlocal shown
        lines, seen = Lines(), 0
        async with client.stream(client.http.get(url, params={"follow": "true"})) as content:
            async for chunk in content.iter_any():
                for line in lines.feed(chunk):
                    if (seen := seen + 1) > shown:  # a stream that is opened again starts over
                        shown = seen
                        on_log(line.decode(errors="replace").rstrip())

    try:
        link = await patience.retry(lambda: client.fetch(replies.Link, locate(snapshot_id)))
        await patience.retry(lambda: read(link.url), limited=False)
    except (SandboxError, ConfigurationError) as error:
        on_log(f"The build's log cannot be shown. {error}")


async def _get(client: Client, name: str) -> replies.Snapshot | None:
    with ignoring(404):
        return await client.fetch(replies.Snapshot, client.snapshots.get_snapshot_without_preload_content(name))
    return None


async def _remove(client: Client, snapshot: replies.Snapshot) -> None:
    with ignoring(404):
        await client.send(client.snapshots.remove_snapshot_without_preload_content(snapshot.id))


def _info(snapshot: replies.Snapshot) -> SnapshotInfo:
    return SnapshotInfo(snapshot.name, _STATES.get(snapshot.state, "building"))
