"""Finding and deleting sandboxes."""

import json

from fleet_rlm.providers.daytona.retries import Patience, Unavailable, all_pages
from fleet_rlm.providers.daytona.v0 import replies
from fleet_rlm.providers.daytona.v0.client import Client
from fleet_rlm.providers.daytona.v0.translation import Refused, ignoring
from fleet_rlm.sandbox.labels import OURS, is_ours, require_ours
from fleet_rlm.sandbox.provider import SandboxInfo


async def get(client: Client, id_or_name: str) -> replies.Sandbox:
    """Raises `Refused` with 404 if there is none."""
    return await client.fetch(replies.Sandbox, client.sandboxes.get_sandbox_without_preload_content(id_or_name))


async def list_ours(client: Client, patience: Patience) -> list[SandboxInfo]:
    """Those with our labels that are not being deleted."""

    async def read_page(cursor: str | None) -> replies.SandboxPage:
        search = client.sandboxes.list_sandboxes_without_preload_content
        return await client.fetch(replies.SandboxPage, search(labels=json.dumps(OURS), limit=100, cursor=cursor))

    found: list[replies.Sandbox] = await all_pages(read_page, patience)
    return [SandboxInfo(one.id, one.state, one.labels) for one in found if is_ours(one.labels) and not one.is_deleted]


async def delete_if_ours(client: Client, patience: Patience, sandbox_id: str) -> None:
    """One that is already gone is no error."""
    with ignoring(404):
        require_ours(sandbox_id, (await patience.retry(lambda: get(client, sandbox_id))).labels)
        await delete(client, patience, sandbox_id)


async def delete(client: Client, patience: Patience, id_or_name: str) -> None:
    """Return once Daytona has accepted, which it does not while the sandbox is changing state."""

    async def request() -> None:
        try:
            await client.send(client.sandboxes.delete_sandbox_without_preload_content(id_or_name))
        except Refused as error:
            if error.status != 409:
                raise
            if not (await get(client, id_or_name)).is_deleted:
                raise Unavailable(str(error)) from error

    with ignoring(404):
        await patience.retry(request)
