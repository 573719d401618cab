"""Volumes. Ours are buckets: a disk volume shows one sandbox another's writes only after a flush and a pull."""

import contextlib

from daytona.v2 import Volume
from daytona.v2 import errors as sdk

from fleet_rlm.errors import SandboxError
from fleet_rlm.providers.daytona.retries import Patience, Unavailable
from fleet_rlm.providers.daytona.v2.account import Account

_GOING = ("deleting", "deleted")


async def ready_volume(account: Account, name: str, patience: Patience) -> Volume:
    """The volume of this name, which is made if nobody else has made it."""
    async with account.sdk() as client:

        async def get_or_create() -> Volume:
            try:
                volume = await client.volumes.get(name)
            except sdk.NotFoundError:
                try:
                    volume = await client.volumes.create(name=name, type="bucket")
                except sdk.ConflictError as error:
                    raise Unavailable(f"The volume {name!r} is taken but cannot be read: {error.message}") from error
            if volume.status == "error":
                raise SandboxError(f"The volume {name!r} is broken: {volume.error}. Delete it, or use another.")
            if volume.status != "ready":
                raise Unavailable(f"The volume {name!r} is still {volume.raw_status}.")
            return volume

        return await account.call(get_or_create, patience)


async def list_volumes(account: Account, patience: Patience) -> list[str]:
    async with account.sdk() as client:
        volumes = await account.all_pages(client.volumes.list, patience)
    return [volume.name for volume in volumes if volume.status not in _GOING]


async def delete_volume(account: Account, name: str, patience: Patience) -> None:
    async with account.sdk() as client:

        async def find() -> Volume:
            try:
                return await client.volumes.get(name)
            except sdk.NotFoundError:
                raise SandboxError(f"There is no volume {name!r}.") from None

        async def delete() -> None:
            with contextlib.suppress(sdk.NotFoundError):  # an earlier try may have worked
                await client.volumes.delete(volume.id)

        volume = await account.call(find, patience)
        await account.call(delete, patience)
