"""What we call a snapshot, v2 calls an image. Sandboxes start only from these, so a registry reference becomes one."""

import contextlib
import hashlib
import re
from collections.abc import Callable
from typing import Literal

from daytona.v2 import Image, ImageBuilder
from daytona.v2 import errors as sdk

from fleet_rlm.errors import ImageError, SandboxError
from fleet_rlm.providers.daytona.retries import Patience
from fleet_rlm.providers.daytona.specs import dockerfile
from fleet_rlm.providers.daytona.v2.client import Client
from fleet_rlm.sandbox.snapshots import SnapshotInfo, SnapshotRecipe

_SETTLED: dict[str, Literal["ready", "failed"]] = {"ready": "ready", "failed": "failed", "error": "failed"}


def registered_name(reference: str) -> str:
    """The name of the image that stands for a registry reference."""
    readable = re.sub(r"[^a-z0-9]+", "-", reference.lower())[-32:].strip("-")
    return f"fleet-rlm-{readable}-{hashlib.sha256(reference.encode()).hexdigest()[:12]}"


async def list_all(client: Client, patience: Patience) -> list[SnapshotInfo]:
    """Every image that the account can start from."""
    return [_describe(image) for image in await client.all_pages(client.api.images.list, patience)]


async def find(client: Client, patience: Patience, name: str) -> SnapshotInfo | None:
    """The image of that name, in whatever state."""
    image = await client.call(lambda: _get(client, name), patience)
    return _describe(image) if image else None


async def prepare(client: Client, patience: Patience, name: str, region: str | None, reference: str | None) -> None:
    """Wait until the image of this name is ready. Given a reference, register it if nobody else has."""
    if reference:
        await _submit(client, patience, name, region, lambda: ImageBuilder.from_registry(reference))
    image = await _settled(client, patience, name)
    if image is None:
        raise ImageError(f"Daytona has no snapshot {name!r}. `fleet-rlm snapshot list` lists them.")
    if image.status != "ready":
        raise ImageError(f"Daytona could not prepare {reference or name!r}: {image.error or image.status}")


async def build(
    client: Client, patience: Patience, recipe: SnapshotRecipe, region: str | None, on_log: Callable[[str], object]
) -> str | None:
    """Build it, or follow a build of that name which is under way. Returns why it failed, if it did."""
    source = dockerfile(recipe)
    if not await _submit(client, patience, recipe.name, region, lambda: ImageBuilder.from_dockerfile(source)):
        await _follow_log(client, recipe.name, on_log)
    image = await _settled(client, patience, recipe.name)
    if image is None:
        return "it was deleted"
    return None if image.status == "ready" else image.error or image.status


async def delete(client: Client, patience: Patience, name: str) -> None:
    """Only the account's own can be deleted."""
    image = await client.call(lambda: _get(client, name), patience)
    if image is None or image.platform:
        raise ImageError(f"This account has no snapshot {name!r}.")
    await client.call(lambda: _delete(client, image), patience)


async def _submit(
    client: Client, patience: Patience, name: str, region: str | None, builder: Callable[[], ImageBuilder]
) -> bool:
    """Have the image made, unless somebody else has. True if it was ready before."""
    submitted = False

    async def attempt() -> bool:
        nonlocal submitted
        image = await _get(client, name)
        if image and (submitted or _describe(image).state != "failed"):
            return image.status == "ready" and not submitted
        if image:  # or one bad day at the registry would block the name for good
            await _delete(client, image)
        submitted = True
        with contextlib.suppress(sdk.ImageNameTakenError):
            await client.api.images.build(builder(), name=name, region=region)
        return False

    return await client.call(attempt, patience)


async def _follow_log(client: Client, name: str, on_line: Callable[[str], object]) -> None:
    """The SDK resumes a stream that was cut. If it gives up, the build is still good."""
    rest = ""

    def split(text: str) -> None:
        nonlocal rest
        *lines, rest = (rest + text).split("\n")
        for line in lines:
            on_line(line.rstrip("\r"))

    try:
        with client.translated():
            await client.api.images.follow_build_logs(name, on_logs=split, on_event=lambda _: None)
    except SandboxError as error:
        split(("\n" if rest else "") + f"The rest of the log cannot be read: {error}")
    if rest:
        on_line(rest)


async def _settled(client: Client, patience: Patience, name: str) -> Image | None:
    while True:
        image = await client.call(lambda: _get(client, name), patience)
        if image is None or image.status in _SETTLED:
            return image
        # This wait hides failures by retrying them, so it is short and the plain read above judges.
        with client.translated(), contextlib.suppress(sdk.RequestTimeoutError, sdk.NotFoundError):
            await client.api.images.get(name, wait="ready", timeout=patience.request_seconds)


async def _get(client: Client, name: str) -> Image | None:
    with contextlib.suppress(sdk.NotFoundError):
        return await client.api.images.get(name)
    return None


async def _delete(client: Client, image: Image) -> None:
    try:
        with contextlib.suppress(sdk.NotFoundError):
            await client.api.images.delete(image.id)
    except sdk.ConflictError as error:
        raise ImageError(f"The snapshot {image.name!r} cannot be deleted while a sandbox uses it.") from error


def _describe(image: Image) -> SnapshotInfo:
    return SnapshotInfo(image.name or image.id, _SETTLED.get(image.status, "building"))
