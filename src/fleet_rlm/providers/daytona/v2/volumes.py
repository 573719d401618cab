"""Volumes. Ours are buckets: a disk volume shows one sandbox another's writes only after a flush and a pull."""

import contextlib

from daytona.v2 import Volume
from daytona.v2 import errors as sdk

from fleet_rlm.errors import SandboxError
from fleet_rlm.providers.daytona.retries import Patience, Unavailable
from fleet_rlm.providers.daytona.v2.client import Client

_GOING = ("deleting", "deleted")


async def prepare(client: Client, patience: Patience, name: str) -> Volume:
    """The volume of this name, which is made if nobody else has made it."""

    async def get_or_create() -> Volume:
        try:
            volume = await _get(client, name) or await client.api.volumes.create(name=name, type="bucket")
        except sdk.ConflictError as error:
            raise Unavailable(f"The volume {name!r} is taken but cannot be read: {error.message}") from error
        if volume.status == "error":
            raise SandboxError(f"The volume {name!r} is broken: {volume.error}. Delete it, or use another.")
        if volume.status != "ready":
            raise Unavailable(f"The volume {name!r} is still {volume.raw_status}.")
        return volume

    return await client.call(get_or_create, patience)


async def names(client: Client, patience: Patience) -> list[str]:
    """Of those that are not being deleted."""
    volumes = await client.all_pages(client.api.volumes.list, patience)
    return [volume.name for volume in volumes if volume.status not in _GOING]


async def delete(client: Client, patience: Patience, name: str) -> None:
    """Raises `SandboxError` if there is none of that name."""
    volume = await client.call(lambda: _get(client, name), patience)
    if volume is None:
        raise SandboxError(f"There is no volume {name!r}.")

    async def request() -> None:
        with contextlib.suppress(sdk.NotFoundError):  # an earlier try may have worked
            await client.api.volumes.delete(volume.id)

    await client.call(request, patience)


async def _get(client: Client, name: str) -> Volume | None:
    with contextlib.suppress(sdk.NotFoundError):
        return await client.api.volumes.get(name)
    return None
