"""What we assume of Daytona's v2 cloud, and what follows if we are wrong. docs/daytona.md has a summary.

`make test-live` asks the cloud. On the emulator they show only that the tests run, and that it assumes the same.

No source of the v2 server is public. The SDK's source and models give the shapes of bodies, the error codes and their
statuses, which failures pass, listing without search, the meaning of *applied*, token renewal, and the 5 s life of an
idle connection. That a 400 from the proxy may pass is carried over from 0.x, and has no test here.
"""

import asyncio
import base64
import contextlib
import os
import secrets
import time

import pytest
import tenacity
from daytona import AsyncDaytona
from daytona.v2 import ImageBuilder
from daytona.v2 import errors as sdk

import fleet_rlm
from fleet_rlm import DaytonaInterpreter, DaytonaSandboxRuntime, ExecutionCrashed, SandboxSpec
from fleet_rlm.providers.daytona.v2.images import registered_name
from fleet_rlm.providers.daytona.v2.machine import request_deletion
from fleet_rlm.sandbox.labels import owner_labels
from fleet_rlm.sandbox.snapshots import DEFAULT_BASE_IMAGE, default_recipe

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.timeout(1800),
    pytest.mark.usefixtures("provider"),
    pytest.mark.parametrize("provider", ["daytona", pytest.param("live", marks=pytest.mark.live)], indirect=True),
]

eventually = tenacity.retry(wait=tenacity.wait_exponential(0.02, max=2), stop=tenacity.stop_after_delay(60))


@pytest.fixture
async def client(provider):
    async with AsyncDaytona() as daytona:
        yield daytona.v2


@pytest.fixture
async def create(client):
    image = await client.images.pull(DEFAULT_BASE_IMAGE, name=registered_name(DEFAULT_BASE_IMAGE))
    made = set()

    async def create(lease=300, **options):
        lifecycle = {"timeout_seconds": lease, "on_timeout": "delete"}
        sandbox = await client.create(image.id, labels=owner_labels(), lifecycle_policy=lifecycle, **options)
        made.add(sandbox.id)
        return sandbox

    yield create
    for sandbox_id in made:
        await request_deletion(client, sandbox_id)


@pytest.fixture
async def cat(create):
    return await (await create()).process.start(argv=["cat"], stdin="open", keep_logs="until_cleanup")


@pytest.fixture
def snapshot_name(provider):
    name = f"fleet-rlm-test-{secrets.token_hex(20)}"
    yield name
    if fleet_rlm.get_snapshot(name):
        eventually(fleet_rlm.delete_snapshot)(name)


@pytest.fixture
def pass_time(request, provider):
    return time.sleep if provider == "live" else request.getfixturevalue("emulator").advance_clock


async def output_of(process):
    await process.close_stdin()
    await process.wait()
    events = process.stream_logs(encoding="base64")
    return b"".join([base64.b64decode(event.frame.data) async for event in events if event.type == "log"])


async def test_idempotent_create(create):
    """A create that is repeated with its idempotency key gives the same sandbox, even while the first is under way.

    If not: a second sandbox lives for one lease, or the start fails.
    """
    key = secrets.token_hex()
    first, second = await asyncio.gather(create(idempotency_key=key), create(idempotency_key=key))
    assert first.id == second.id


def test_default_machine():
    """There is a default image, or a create gives `DEFAULT_IMAGE_NOT_CONFIGURED`. The default resources hold the
    driver, a worker and its standby.

    If not: set `image`, `cpu`, `memory_mib` and `disk_mib`.
    """
    with DaytonaInterpreter() as interp:
        interp.execute("x = 1")
        with pytest.raises(ExecutionCrashed):
            interp.execute("import os; x = 2; os._exit(1)")
        assert interp.execute("x") == "1"


def test_allow_list(provider):
    """An empty `allow_domains` beside CIDR ranges is accepted, and closes DNS. The emulator cannot run the second
    half.

    If not: such an allow-list is refused, or leaks DNS.
    """
    with DaytonaInterpreter(sandbox_spec=SandboxSpec(network=("192.0.2.0/24",))) as interp:
        interp.execute("import socket")
        if provider == "live":  # The emulator records a policy and enforces none.
            assert "gaierror" in interp.run_cell("socket.gethostbyname('example.com')").error


async def test_applied_policy(create):
    """The key may read the network policy, and one given at creation shows as applied once the sandbox has started.

    If not: a start with `network=False` or an allow-list is slower, or fails.
    """
    policy = await (await create(network_policy={"block_all": True})).get_network_policy()
    assert (policy.desired.block_all, policy.applied.block_all, policy.error) == (True, True, None)


async def test_lease(client, create, pass_time):
    """A lease can be renewed again and again, and expiry deletes.

    If not: long runs end, or dead hosts leave sandboxes.
    """
    sandbox = await create(lease=30)
    for _ in range(3):
        pass_time(20)
        await sandbox.update_lifecycle_policy(timeout_seconds=30)
    pass_time(31)

    @eventually
    async def gone():
        with contextlib.suppress(sdk.NotFoundError):
            assert (await client.get(sandbox.id)).state == "destroyed"

    await gone()


async def test_deleted_sandbox(create):
    """A deleted sandbox answers 404, 410 or `SANDBOX_NOT_RUNNING`.

    If not: the loss is reported only after `outage_seconds`.
    """
    sandbox = await create()
    await sandbox.delete()
    with pytest.raises((sdk.NotFoundError, sdk.GoneError, sdk.SandboxNotRunningError)):
        await sandbox.process.list()


def test_labels_and_detaching(pass_time):
    """A lease can be set to a day; labels can be replaced, and search finds them soon; a process, its stdin and its
    cursors outlast their client.

    If not: detaching fails, or the list of sandboxes is stale.
    """
    runtime = DaytonaSandboxRuntime()

    @eventually
    def listed_with(pid):
        assert {item.id: item.labels["fleet-rlm-pid"] for item in runtime.list_sandboxes()}[sandbox_id] == pid

    with DaytonaInterpreter(sandbox_spec=SandboxSpec(lease_seconds=60)) as interp:
        interp.execute("x = 1")
        sandbox_id, handle = interp.session.sandbox_id, interp.detach(keep_seconds=86400)
    try:
        listed_with("detached")
        pass_time(90)
    finally:
        again = DaytonaInterpreter.attach(handle)
    with again:
        assert again.execute("x") == "1"
        listed_with(str(os.getpid()))


async def test_missing_python(client, snapshot_name):
    """A missing `python3` gives `PROCESS_START_FAILED`. If not: the error quotes an exit status instead."""
    await client.images.pull("alpine:3", name=snapshot_name)
    sandbox = await client.create(snapshot_name, labels=owner_labels())
    try:
        with pytest.raises(sdk.ProcessStartFailedError):
            await sandbox.process.start(argv=["python3"])
    finally:
        await sandbox.delete()


async def test_process_names(create):
    """A process name is unique among live processes. If not: a lost reply may leave an idle second Python."""
    processes = (await create()).process
    first = await processes.start(argv=["cat"], stdin="open", name="cat")
    with pytest.raises(sdk.NameConflictError):
        await processes.start(argv=["cat"], stdin="open", name="cat")
    assert [found.id for found in (await processes.list(name="cat")).items] == [first.id]


async def test_large_and_overlapping_writes(create):
    """A stdin write may hold 1 MiB, and overlapping writes are not interleaved.

    If not: `SandboxLost`, quoting a 413; or torn lines are sent again, which is slower.
    """
    count = "import sys; print(sorted((len(line), len(set(line))) for line in sys.stdin.read().split()))"
    process = await (await create()).process.start(argv=["python3", "-c", count], stdin="open")
    sizes = [2**18] * 7 + [2**20]
    await asyncio.gather(*(process.write_stdin(b"%d" % n * size + b"\n") for n, size in enumerate(sizes)))
    assert await output_of(process) == f"{[(size, 1) for size in sizes]}\n".encode()


async def test_log_size(cat):
    """The log keeps more than 256 KiB. If not: lost output may never be recovered."""
    await cat.write_stdin(data := os.urandom(300 * 2**10))
    assert await output_of(cat) == data


async def test_eviction(create):
    """The log announces an eviction. If not: lost output is noticed only by the heartbeat."""
    size = 32 * 2**20
    flood = f"echo first; read _; head -c {size} /dev/zero"
    process = await (await create()).process.start(flood, stdin="open", keep_logs="until_cleanup")
    async with contextlib.aclosing(process.stream_logs()) as stream:
        cursor = await anext(event.cursor async for event in stream if event.type == "log")
    await process.write_stdin("\n")
    await process.wait()
    received = 0
    with contextlib.suppress(sdk.CursorExpiredError):
        async with contextlib.aclosing(process.stream_logs(cursor=cursor, encoding="base64")) as stream:
            async for event in stream:
                if event.type == "warning":
                    return
                received += len(base64.b64decode(event.frame.data)) if event.type == "log" else 0
        assert received == size


async def test_prompt_events(cat):
    """The proxy passes on events without buffering them, and 100 writes in a row stay within the rate limits.

    If not: cells are slow or time out.
    """
    async with asyncio.timeout(120), contextlib.aclosing(cat.stream_logs()) as stream:
        for _ in range(100):
            await cat.write_stdin("x")
            while (event := await anext(stream)).type != "log":
                pass
            assert event.frame.data == "x"


def test_large_values():
    """Atomic uploads of 20 MiB work under `/tmp`. If not: large values fail."""
    data = os.urandom(20 * 2**20)
    with DaytonaInterpreter() as interp:
        assert interp.execute("SUBMIT(back=data)", {"data": data}).back == data


async def test_volume_names(client, volume_name):
    """A managed bucket volume can be made, is ready at once, and a second of its name gives 409.

    If not: `volume_name` fails, or one of two racing starts does.
    """
    assert (await client.volumes.create(name=volume_name, type="bucket")).status == "ready"
    with pytest.raises(sdk.ConflictError):
        await client.volumes.create(name=volume_name, type="bucket")


def test_volume_sharing(volume_name):
    """A bucket is writable at `/mnt/fleet-rlm`, allows overwriting, and shows a closed file to other sandboxes at
    once.

    If not: saving fails, or another sandbox reads old content.
    """
    with DaytonaInterpreter(volume_name=volume_name) as writer, DaytonaInterpreter(volume_name=volume_name) as reader:
        for text in "a long first version", "short":
            writer.execute("save_to_volume('memory/a/note', text)", {"text": text})
            assert reader.execute("load_from_volume('memory/a/note')") == text


def test_volume_deletion(volume_name):
    """A volume with files in it can be deleted once its sandbox's deletion is accepted, and its name used again.

    If not: `volume rm --all` fails, or must be repeated later.
    """
    runtime = DaytonaSandboxRuntime()
    for _ in range(2):
        with runtime.create_session(volume_name=volume_name) as session:
            assert not session.volume.list_files("memory")
            session.volume.write_file("memory/note", "x")
        runtime.delete_volume(volume_name)


async def test_image_states(client, snapshot_name):
    """A create names a missing, unfinished or failed image with `IMAGE_NOT_FOUND`, `IMAGE_NOT_READY` or
    `IMAGE_BUILD_FAILED`.

    If not: first use of an image fails.
    """

    async def refusal():
        with pytest.raises(sdk.DaytonaError) as raised:
            await client.create(snapshot_name)
        return raised.value.code

    assert await refusal() == "IMAGE_NOT_FOUND"
    failing = f"FROM {DEFAULT_BASE_IMAGE}\nRUN pip install numpy==0.0.0"
    await client.images.build(ImageBuilder.from_dockerfile(failing), name=snapshot_name)
    assert await refusal() in ("IMAGE_NOT_READY", "IMAGE_BUILD_FAILED")
    await client.images.get(snapshot_name, wait="ready", timeout=600)
    assert await refusal() == "IMAGE_BUILD_FAILED"


async def test_image_names(client, snapshot_name):
    """Names of 55 lower-case letters, digits and hyphens are valid, and a second registration gives
    `IMAGE_NAME_TAKEN`.

    If not: first use of an image fails, or one of two racing starts does.
    """
    assert len(snapshot_name) == 55
    await client.images.pull(DEFAULT_BASE_IMAGE, name=snapshot_name)
    with pytest.raises(sdk.ImageNameTakenError):
        await client.images.pull("alpine:3", name=snapshot_name)


def test_default_packages(snapshot_name):
    """A build reaches PyPI and streams its log, and the default packages fit the default resources.

    If not: `snapshot build` fails or is silent, or its sandboxes need `disk_mib`.
    """
    lines = []
    fleet_rlm.build_snapshot(snapshot_name, packages=default_recipe().packages, on_log=lines.append)
    assert any("pandas" in line for line in lines)
    with DaytonaInterpreter(sandbox_spec=SandboxSpec(snapshot=snapshot_name)) as interp:
        assert interp.execute("import pandas; len(pandas.Series([1, 2]))") == "2"
