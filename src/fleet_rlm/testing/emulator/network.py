"""The wire between a client and the emulator, as long as it is asked to be."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

_CHUNK_BYTES = 2**18
_CHUNKS_IN_FLIGHT = 256


class Network:
    """Accepts connections on loopback and hands them to a server."""

    def __init__(self, round_trip: float) -> None:
        self.connections = 0
        self._round_trip = round_trip
        self._relays: set[asyncio.Task[None]] = set()

    async def listen(self, port: int, server: Callable[[], asyncio.Protocol]) -> asyncio.Server:
        """Listen on the port. With a round trip, each connection goes through a relay that delays it."""

        def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            task = asyncio.create_task(self._relay(reader, writer, server))
            self._relays.add(task)
            task.add_done_callback(self._relays.discard)
            task.add_done_callback(lambda _: writer.transport.abort())

        def accept() -> asyncio.Protocol:
            self.connections += 1
            if not self._round_trip:
                return server()
            return asyncio.StreamReaderProtocol(asyncio.StreamReader(_CHUNK_BYTES), relay)

        return await asyncio.get_running_loop().create_server(accept, "127.0.0.1", port, backlog=1024)

    async def _relay(
        self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter, server: Callable[[], asyncio.Protocol]
    ) -> None:
        await asyncio.sleep(self._round_trip)  # The handshake.
        near, far = socket.socketpair()
        with near, contextlib.ExitStack() as unclaimed:
            unclaimed.enter_context(far)
            await asyncio.get_running_loop().connect_accepted_socket(server, far)
            unclaimed.pop_all()
            from_server, to_server = await asyncio.open_connection(sock=near, limit=_CHUNK_BYTES)
            try:
                async with asyncio.TaskGroup() as group:
                    for reader, writer in (from_client, to_server), (from_server, to_client):
                        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_CHUNKS_IN_FLIGHT)
                        group.create_task(self._depart(reader, in_flight))
                        group.create_task(self._arrive(in_flight, writer))
            finally:
                to_server.transport.abort()

    async def _depart(self, reader: asyncio.StreamReader, in_flight: asyncio.Queue[tuple[float, bytes]]) -> None:
        """Stamp each chunk with the time of its arrival, so that none waits for the one before it."""
        while True:
            try:
                chunk = await reader.read(_CHUNK_BYTES)
            except OSError:
                chunk = b""
            await in_flight.put((asyncio.get_running_loop().time() + self._round_trip / 2, chunk))
            if not chunk:
                return

    async def _arrive(self, in_flight: asyncio.Queue[tuple[float, bytes]], writer: asyncio.StreamWriter) -> None:
        while True:
            due, chunk = await in_flight.get()
            await asyncio.sleep(due - asyncio.get_running_loop().time())
            with contextlib.suppress(OSError):
                if not chunk:
                    writer.close()
                    await writer.wait_closed()
                elif not writer.is_closing():
                    writer.write(chunk)
                    await writer.drain()
            if not chunk:
                return
