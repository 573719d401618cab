"""The emulator as a test sees it: a server with a thread and an event loop of its own."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Self

from aiohttp import web
from aiohttp.typedefs import Handler

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.testing.emulator import v2
from fleet_rlm.testing.emulator.cloud import Cloud, Sandbox
from fleet_rlm.testing.emulator.faults import Faults, cut
from fleet_rlm.testing.emulator.images import Images
from fleet_rlm.testing.emulator.network import Network
from fleet_rlm.testing.emulator.wire import CLOUD, FAULTS

_REQUESTS_KEPT = 20_000
_MAX_JSON_BYTES = 16 * 2**20


@dataclass(slots=True)
class RecordedRequest:
    """An entry of `Emulator.requests`."""

    method: str
    path: str
    size: int
    """Of the body, in bytes."""
    host: str


class Emulator:
    """Daytona's APIs on a loopback port. It runs once: inside `with`, or from `start()` to `stop()`.

    `port` 0 takes any free one. `latency_ms` is a round trip. `default_image` is what a sandbox boots from unless it
    names another. Past `max_sandboxes`, a create is refused. `log_bytes` of each process's output are kept. With
    `allow_unconfined`, processes run even where they cannot be confined.

    No image is downloaded; its name chooses its behaviour. `default` has the host's Python and packages, and `bare` and
    `python:*` no packages. `noisy` prints before each command, and `mute` never answers. A reference with `missing` in
    it fails to pull, and one with `unbootable` fails to start on 0.x. `no-python` and other references have no Python.

    For `faults`, paths into a sandbox begin with `/toolbox/<id>`, and all 0.x paths with `/api`.
    """

    url: str

    def __init__(
        self,
        *,
        port: int = 0,
        latency_ms: float = 0,
        default_image: str | None = "default",
        max_sandboxes: int | None = None,
        log_bytes: int = 8 * 2**20,
        allow_unconfined: bool = False,
    ) -> None:
        images = Images(default_image)
        names = [image.name for image in images.all]
        if default_image not in [*names, None]:
            raise ConfigurationError(f"default_image must be None or one of {names}, not {default_image!r}")
        if latency_ms < 0:
            raise ConfigurationError(f"latency_ms cannot be negative: {latency_ms}")
        self._cloud = Cloud(images, max_sandboxes=max_sandboxes, log_bytes=log_bytes, allow_unconfined=allow_unconfined)
        self.api_key = self._cloud.api_key
        self.faults = Faults(self._cloud, self._call)
        self._port = port
        self._network = Network(latency_ms / 1000)
        self._requests: deque[RecordedRequest] = deque(maxlen=_REQUESTS_KEPT)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stopping = asyncio.Event()
        self._listening: Future[int] = Future()
        self._thread = threading.Thread(target=self._run, name="fleet-rlm-emulator", daemon=True)

    @property
    def environment(self) -> dict[str, dict[str, str]]:
        """For each provider, the environment that selects this emulator."""
        addresses = {"daytona": {"DAYTONA_V2_API_URL": self.url}, "daytona-v0": {"DAYTONA_API_URL": f"{self.url}/api"}}
        return {
            provider: {"FLEET_RLM_PROVIDER": provider, "DAYTONA_API_KEY": self.api_key, **address}
            for provider, address in addresses.items()
        }

    @property
    def sandboxes(self) -> list[Sandbox]:
        """Those that are running, oldest first."""
        return list(self._cloud.running)

    @property
    def created(self) -> int:
        """How many sandboxes there have ever been."""
        return len(self._cloud.sandboxes)

    @property
    def requests(self) -> list[RecordedRequest]:
        """A copy of the latest, oldest first."""
        return list(self._requests)

    @property
    def connections(self) -> int:
        """How many have been accepted."""
        return self._network.connections

    def advance_clock(self, seconds: float) -> None:
        """Age leases and tokens. Sandboxes whose lease ends are gone when this returns."""
        self._wait_for(self._cloud.advance_clock(seconds))

    def start(self) -> Self:
        """Listen, and set `url`."""
        self._thread.start()
        try:
            self.url = f"http://127.0.0.1:{self._listening.result()}"
        except (OSError, OverflowError) as error:
            self._thread.join()
            raise ConfigurationError(f"The emulator cannot listen on port {self._port}: {error}") from error
        return self

    def stop(self) -> None:
        """Delete every sandbox and close every connection. Safe to call twice."""
        loop, self._loop = self._loop, None
        if loop:
            loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _wait_for(self, coroutine: Coroutine[Any, Any, object]) -> None:
        if self._loop is None:
            coroutine.close()
            raise RuntimeError("The emulator is not running.")
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _call(self, function: Callable[[], object]) -> None:
        async def call() -> None:
            function()

        self._wait_for(call())

    def _run(self) -> None:
        executor = ThreadPoolExecutor(thread_name_prefix=self._thread.name)
        # Not `asyncio.run`, which starts a thread as it ends: Python can refuse that at exit.
        with contextlib.closing(asyncio.new_event_loop()) as loop, executor:
            loop.set_default_executor(executor)
            try:
                loop.run_until_complete(self._serve())
            except Exception as error:
                if self._listening.done():
                    raise
                self._listening.set_exception(error)

    async def _serve(self) -> None:
        app = web.Application(middlewares=[self._receive], client_max_size=_MAX_JSON_BYTES)
        app[CLOUD], app[FAULTS] = self._cloud, self.faults
        app.on_response_prepare.append(self.faults.before_reply)
        if find_spec("daytona_sdk"):  # The extra `v0` has the models that check that API's bodies.
            from fleet_rlm.testing.emulator import v0

            v0.install(app)
        v2.install(app)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        assert runner.server
        listener = await self._network.listen(self._port, runner.server)
        self._loop = asyncio.get_running_loop()
        self._listening.set_result(listener.sockets[0].getsockname()[1])
        await self._stopping.wait()
        # asyncio leaks a connection that it has accepted but not yet set up when the listener closes.
        asyncio.get_running_loop().remove_reader(listener.sockets[0])
        await asyncio.sleep(0.001)
        listener.close()
        await self._cloud.close()
        while True:
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(asyncio.sleep(0), *tasks, return_exceptions=True)
            if not tasks:
                break
        await runner.cleanup()

    @web.middleware
    async def _receive(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        record = RecordedRequest(request.method, request.path, request.content_length or 0, request.host)
        self._requests.append(record)

        async def answer() -> web.StreamResponse:
            try:
                if request.content_type == "application/json":
                    await request.read()  # While the client is still there to read it from.
                return await self.faults.apply(request, handler)
            except ConnectionError:
                cut(request)
                return web.Response()
            finally:
                record.size = record.size or request.content.total_bytes

        # A real server finishes a change whose client has gone, and that is how sandboxes leak.
        return await (answer() if request.method == "GET" else asyncio.shield(answer()))
