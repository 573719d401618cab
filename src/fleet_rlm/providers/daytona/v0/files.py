"""Files to and from a sandbox, in chunks."""

import secrets
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import aiohttp
from daytona_toolbox_api_client_async import FileSystemApi

from fleet_rlm.errors import SandboxError
from fleet_rlm.providers.daytona.v0.client import Client
from fleet_rlm.providers.daytona.v0.translation import ignoring

_CHUNK_BYTES = 2**18


class Files:
    def __init__(self, client: Client, toolbox_url: str) -> None:
        self._client = client
        self._toolbox_url = toolbox_url
        self._api = FileSystemApi(client.at(toolbox_url))

    async def upload(self, source: Path, path: str, on_progress: Callable[[int], None]) -> None:
        """Uploads write in place, and one that was given up may still be writing. So each try has its own draft."""
        draft = f"{path}.{secrets.token_hex(4)}"
        with source.open("rb") as file:

            async def chunks() -> AsyncIterator[bytes]:
                while chunk := file.read(_CHUNK_BYTES):
                    yield chunk
                    on_progress(file.tell())

            form = aiohttp.FormData({"files[0].path": draft})
            form.add_field("files[0].file", chunks(), filename="file")
            await self._client.send(self._client.http.post(f"{self._toolbox_url}/files/bulk-upload", data=form))
        with ignoring(409):  # an earlier try got this far
            await self._client.send(self._api.move_file_without_preload_content(draft, path))

    async def download(self, path: str, target: Path, max_bytes: int, on_progress: Callable[[], None]) -> None:
        async with self._client.stream(self._api.download_file_without_preload_content(path)) as content:
            with target.open("wb") as file:
                async for chunk in content.iter_any():
                    if file.tell() + len(chunk) > max_bytes:
                        raise SandboxError(f"The sandbox sent a file of more than {max_bytes:,} bytes.")
                    file.write(chunk)
                    on_progress()
