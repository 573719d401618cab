"""Volumes, which on this API are buckets of an object store."""

from daytona_api_client_async import CreateVolume

from fleet_rlm.errors import SandboxError
from fleet_rlm.providers.daytona.retries import Patience
from fleet_rlm.providers.daytona.v0 import replies
from fleet_rlm.providers.daytona.v0.client import Client
from fleet_rlm.providers.daytona.v0.translation import Refused, ignoring

_LEAVING = ("pending_delete", "deleting", "deleted")


async def prepare(client: Client, patience: Patience, name: str) -> str:
    """The id of a volume that can be mounted. One that is being deleted is waited out, and made anew."""

    async def ready_id() -> str | None:
        volume = await _find(client, name) or await _create(client, name)
        if volume.state == "error":
            raise SandboxError(f"Daytona could not prepare the volume {name!r}: {volume.error_reason}")
        return volume.id if volume.state == "ready" else None

    return await patience.until(ready_id)


async def names(client: Client, patience: Patience) -> list[str]:
    """Of those that are not being deleted."""
    search = client.volumes.list_volumes_without_preload_content
    volumes = await patience.retry(lambda: client.fetch(replies.Volumes, search()))
    return [volume.name for volume in volumes.root if volume.state not in _LEAVING]


async def delete(client: Client, patience: Patience, name: str) -> None:
    """Raises `SandboxError` if there is none of that name."""
    volume = await patience.retry(lambda: _find(client, name))
    if volume is None or volume.state in _LEAVING:
        raise SandboxError(f"There is no volume named {name!r}.")
    try:
        await patience.retry(lambda: client.send(client.volumes.delete_volume_without_preload_content(volume.id)))
    except Refused:  # perhaps because an earlier try did it
        if (left := await patience.retry(lambda: _find(client, name))) and left.state not in _LEAVING:
            raise


async def _find(client: Client, name: str) -> replies.Resource | None:
    with ignoring(404):
        volume = await client.fetch(replies.Resource, client.volumes.get_volume_by_name_without_preload_content(name))
        return None if volume.state == "deleted" else volume
    return None


async def _create(client: Client, name: str) -> replies.Resource:
    try:
        request = client.volumes.create_volume_without_preload_content(CreateVolume(name=name))
        return await client.fetch(replies.Resource, request)
    except Refused:  # losing a race is a plain 400
        if winner := await _find(client, name):
            return winner
        raise
