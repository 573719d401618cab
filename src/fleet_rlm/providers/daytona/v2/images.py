"""What we call a snapshot, v2 calls an image. Sandboxes start only from these, so a registry reference becomes one."""

import asyncio
import contextlib
import hashlib
import re
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from daytona.v2 import Image, ImageBuilder
from daytona.v2 import errors as sdk

from fleet_rlm.errors import ImageError, SandboxError
from fleet_rlm.providers.daytona.builds import dockerfile, without_colours
from fleet_rlm.providers.daytona.retries import Patience
from fleet_rlm.providers.daytona.v2.account import Account
from fleet_rlm.sandbox.snapshots import SnapshotInfo, SnapshotRecipe

if TYPE_CHECKING:
    from daytona import AsyncDaytonaV2Client

_FAILED = ("failed", "error")
_LAST_LINES = 10


def registered_name(reference: str) -> str:
    readable = re.sub(r"[^a-z0-9]+", "-", reference.lower())[-32:].strip("-")
    return f"fleet-rlm-{readable}-{hashlib.sha256(reference.encode()).hexdigest()[:12]}"


class Images:
    def __init__(self, account: Account, region: str | None, patience: Patience) -> None:
        self._account = account
        self._region = region
        self._patience = patience

    async def all(self) -> list[SnapshotInfo]:
        async with self._account.sdk() as client:
            images = await self._account.all_pages(client.images.list, self._patience)
        return [_describe(image) for image in images]

    async def find(self, name: str) -> SnapshotInfo | None:
        async with self._account.sdk() as client:
            image = await self._account.call(lambda: _get(client, name), self._patience)
        return _describe(image) if image else None

    async def prepare(self, name: str, reference: str | None) -> None:
        """Wait until the image of this name is ready. Given a reference, register it if nobody else has."""
        async with self._account.sdk() as client:
            if reference:
                await self._submit(client, name, lambda: ImageBuilder.from_registry(reference))
            image = await self._settled(client, name)
        if image is None:
            raise ImageError(f"Daytona has no snapshot {name!r}. `fleet-rlm snapshot list` lists them.")
        if image.status != "ready":
            raise ImageError(f"Daytona could not prepare {reference or name!r}: {image.error or image.status}")

    async def build(self, recipe: SnapshotRecipe, on_log: Callable[[str], object]) -> SnapshotInfo:
        """Build it, or follow a build of that name which is under way."""
        name, source = recipe.name, dockerfile(recipe)
        last_lines: deque[str] = deque(maxlen=_LAST_LINES)

        def log(line: str) -> None:
            last_lines.append(without_colours(line))
            on_log(line)

        try:
            async with asyncio.timeout(self._patience.remaining), self._account.sdk() as client:
                if not await self._submit(client, name, lambda: ImageBuilder.from_dockerfile(source)):
                    await self._follow_log(client, name, log)
                image = await self._settled(client, name)
        except TimeoutError:
            raise ImageError(f"The snapshot {name!r} was not ready in time. Build it again to wait for it.") from None
        if image and image.status == "ready":
            return _describe(image)
        cause = (image.error or image.status) if image else "it was deleted"
        raise ImageError("\n".join([f"The snapshot {name!r} could not be built: {cause}", *last_lines]))

    async def delete(self, name: str) -> None:
        async with self._account.sdk() as client:
            image = await self._account.call(lambda: _get(client, name), self._patience)
            if image is None or image.platform:
                raise ImageError(f"This account has no snapshot {name!r}.")
            await self._account.call(lambda: _delete(client, image), self._patience)

    async def _submit(self, client: "AsyncDaytonaV2Client", name: str, builder: Callable[[], ImageBuilder]) -> bool:
        """Have the image made, unless somebody else has. True if it was ready before."""
        submitted = False

        async def attempt() -> bool:
            nonlocal submitted
            image = await _get(client, name)
            if image and (submitted or image.status not in _FAILED):
                return image.status == "ready" and not submitted
            if image:  # or one bad day at the registry would block the name for good
                await _delete(client, image)
            submitted = True
            with contextlib.suppress(sdk.ImageNameTakenError):
                await client.images.build(builder(), name=name, region=self._region)
            return False

        return await self._account.call(attempt, self._patience)

    async def _follow_log(self, client: "AsyncDaytonaV2Client", name: str, on_line: Callable[[str], None]) -> None:
        """The SDK resumes a stream that was cut. If it gives up, the build is still good."""
        rest = ""

        def split(text: str) -> None:
            nonlocal rest
            *lines, rest = (rest + text).split("\n")
            for line in lines:
                on_line(line.rstrip("\r"))

        try:
            with self._account.translated():
                await client.images.follow_build_logs(name, on_logs=split, on_event=lambda _: None)
        except SandboxError as error:
            split(("\n" if rest else "") + f"The rest of the log cannot be read: {error}")
        if rest:
            on_line(rest)

    async def _settled(self, client: "AsyncDaytonaV2Client", name: str) -> Image | None:
        while True:
            image = await self._account.call(lambda: _get(client, name), self._patience)
            if image is None or image.status in ("ready", *_FAILED):
                return image
            # This wait hides failures by retrying them, so it is short and the plain read above judges.
            with self._account.translated(), contextlib.suppress(sdk.RequestTimeoutError, sdk.NotFoundError):
                await client.images.get(name, wait="ready", timeout=self._patience.request_seconds)


async def _get(client: "AsyncDaytonaV2Client", name: str) -> Image | None:
    with contextlib.suppress(sdk.NotFoundError):
        return await client.images.get(name)
    return None


async def _delete(client: "AsyncDaytonaV2Client", image: Image) -> None:
    try:
        with contextlib.suppress(sdk.NotFoundError):
            await client.images.delete(image.id)
    except sdk.ConflictError as error:
        raise ImageError(f"The snapshot {image.name!r} cannot be deleted while a sandbox uses it.") from error


def _describe(image: Image) -> SnapshotInfo:
    name = image.name or image.id
    if image.status == "ready":
        return SnapshotInfo(name, "ready")
    return SnapshotInfo(name, "failed" if image.status in _FAILED else "building")
