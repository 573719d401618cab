"""Sandboxes start from registered images only, so a registry reference is registered on first use."""

import contextlib
import hashlib
import re

from daytona.v2 import Image
from daytona.v2 import errors as sdk

from fleet_rlm.errors import ImageError
from fleet_rlm.integrations.providers.daytona.retries import Patience
from fleet_rlm.integrations.providers.daytona.v2.account import Account

_FAILED = ("failed", "error")


def registered_name(reference: str) -> str:
    readable = re.sub(r"[^a-z0-9]+", "-", reference.lower())[-32:].strip("-")
    return f"fleet-rlm-{readable}-{hashlib.sha256(reference.encode()).hexdigest()[:12]}"


async def prepare_image(
    account: Account, name: str, reference: str | None, region: str | None, patience: Patience
) -> None:
    """Wait until the image of this name is ready. Given a reference, register it if nobody else has."""
    async with account.sdk() as client:

        async def find() -> Image | None:
            with contextlib.suppress(sdk.NotFoundError):
                return await client.images.get(name)
            return None

        async def register(reference: str) -> None:
            image = await find()
            if image and image.status not in _FAILED:
                return
            if image:  # or one bad day at the registry would block the name for good
                with contextlib.suppress(sdk.NotFoundError):
                    await client.images.delete(image.id)
            with contextlib.suppress(sdk.ImageNameTakenError):
                await client.images.pull(reference, name=name, region=region, wait=False)

        if reference:
            await account.call(lambda: register(reference), patience)
        while (image := await account.call(find, patience)) and image.status not in ("ready", *_FAILED):
            # This wait hides failures by retrying them, so it is short and the plain read above judges.
            with account.translated(), contextlib.suppress(sdk.RequestTimeoutError, sdk.NotFoundError):
                await client.images.get(name, wait="ready", timeout=patience.request_seconds)
    if image is None:
        raise ImageError(f"Daytona has no image or snapshot {reference or name!r}.")
    if image.status != "ready":
        raise ImageError(f"Daytona could not prepare the image {reference or name!r}: {image.error or image.status}")
