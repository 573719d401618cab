"""The emulator, driven through the unmodified SDK."""

import asyncio
import base64
import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc

import httpx
import psutil
import pytest
from daytona import AsyncDaytona, DaytonaConfig
from daytona.v2 import ImageBuilder, Resources, SandboxEventsConfig, VolumeMount
from daytona.v2 import errors as sdk

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.testing import Emulator, MockAsyncDaytona

pytestmark = pytest.mark.anyio

NO_EVENTS = DaytonaConfig(events=SandboxEventsConfig(enabled=False), shared_hub=False)


@pytest.fixture
def emulator(request, monkeypatch, caplog):
    with Emulator(**getattr(request, "param", {})) as running:
        for name, value in running.environment["daytona"].items():
            monkeypatch.setenv(name, value)
        yield running
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"] == []


def emulator_with(**options):
    return pytest.mark.parametrize("emulator", [options], indirect=True, ids=[str(options)])


@pytest.fixture
async def client(emulator):
    async with AsyncDaytona(NO_EVENTS) as daytona:
        yield daytona.v2


@pytest.fixture
async def sandbox(client):
    return await client.create()


@pytest.fixture
async def http(emulator):
    headers = {"Authorization": f"Bearer {emulator.api_key}", "Idempotency-Key": "key"}
    async with httpx.AsyncClient(base_url=emulator.url, headers=headers) as raw:
        yield raw


@pytest.fixture
async def cat(sandbox):
    return await sandbox.process.start(argv=["cat"], stdin="open", name="cat")


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def first_event(process):
    async with contextlib.aclosing(process.stream_logs()) as stream:
        return await anext(stream)


async def python(sandbox, code, **options):
    return await sandbox.process.run(argv=["python3", "-c", code], **options)


# Sandboxes


async def test_a_sandbox_keeps_what_it_was_created_with(emulator, client):
    made = await client.create(
        "bare",
        env={"COLOUR": "red"},
        labels={"team": "a"},
        resources=Resources(cpu=2, memory_mib=2048),
        network_policy={"allow_domains": ["*.example.com"], "allow_cidrs": ["10.0.0.0/8"]},
        region="eu",
    )
    found = await client.get(made.id)
    assert (found.state, found.labels) == ("started", {"team": "a"})
    assert (await found.process.run("echo $COLOUR")).stdout == "red\n"
    (record,) = emulator.sandboxes
    assert (record.id, record.image, record.body["cpu"], record.body["region_id"]) == (made.id, "bare", 2, "eu")


async def test_deleting_ends_processes_and_erases_files(emulator, client, sandbox, cat):
    folder = emulator.sandboxes[0].disk.folder
    await sandbox.delete()
    assert (emulator.sandboxes, emulator.created, folder.exists()) == ([], 1, False)
    assert (await client.get(sandbox.id)).state == "destroyed"
    with pytest.raises(sdk.NotFoundError):
        await cat.write_stdin("x")


async def test_the_default_client_falls_back_from_the_events_socket(emulator):
    async with AsyncDaytona() as daytona:
        await (await daytona.v2.create()).delete()
    assert emulator.sandboxes == []


async def test_an_idempotency_key_makes_one_sandbox_until_that_is_deleted(emulator, client):
    first, again = [await client.create(idempotency_key="k") for _ in range(2)]
    assert (again.id, emulator.created) == (first.id, 1)
    with pytest.raises(sdk.ConflictError, match="other arguments"):
        await client.create("bare", idempotency_key="k")
    await again.delete()
    assert (await client.create(idempotency_key="k")).id != first.id


async def test_search_filters_by_label_and_pages_past_deletions(client):
    ours = [await client.create(labels={"owner": "us", "n": str(n)}) for n in range(5)]
    await client.create(labels={"owner": "them"})
    seen = []
    async for found in client.search_iter(labels={"owner": "us"}, limit=2):
        seen.append(found.id)
        await found.delete()
    assert seen == [sandbox.id for sandbox in ours]


async def test_a_lease_ends_unless_it_is_renewed(emulator, client):
    kept, _ = [await client.create(lifecycle_policy={"timeout_seconds": 100, "on_timeout": "delete"}) for _ in "ab"]
    emulator.advance_clock(90)
    await kept.update_lifecycle_policy(timeout_seconds=100)
    emulator.advance_clock(90)
    assert [sandbox.id for sandbox in emulator.sandboxes] == [kept.id]
    emulator.advance_clock(9.9)
    await until(lambda: not emulator.sandboxes)


@emulator_with(max_sandboxes=1)
async def test_the_quota(client, sandbox):
    with pytest.raises(sdk.LimitExceededError):
        await client.create()
    await sandbox.delete()
    await client.create()


async def test_the_key_and_each_token_open_only_their_own_door(emulator, client, http):
    async with AsyncDaytona(DaytonaConfig(api_key="wrong")) as stranger:
        with pytest.raises(sdk.AuthenticationError):
            await stranger.v2.create()
    mine, other = (await http.post("/sandboxes", json={})).json(), await client.create()
    token = {"Authorization": f"Bearer {mine['access_token']}"}
    assert (await http.get(f"/toolbox/{mine['id']}/processes", headers=token)).status_code == 200
    assert (await http.get(f"/toolbox/{mine['id']}/processes")).status_code == 401
    assert (await http.get(f"/toolbox/{other.id}/processes", headers=token)).status_code == 401
    assert (await http.get(f"/sandboxes/{mine['id']}", headers=token)).status_code == 401


async def test_an_expired_token_is_minted_again(emulator, client):
    sandbox = await client.create(lifecycle_policy={"timeout_seconds": 10_000})
    emulator.advance_clock(4000)
    await sandbox.process.list()
    assert [request.path.split("/")[-1] for request in emulator.requests[1:]] == [
        "processes",
        "access-token",
        "processes",
    ]


async def test_the_toolbox_is_at_the_host_that_the_client_named(emulator, http):
    made = await http.post("/sandboxes", json={}, headers={"Host": "localhost:9"})
    assert made.json()["toolbox_proxy_url"] == "http://localhost:9/toolbox"
    assert (emulator.requests[-1].host, emulator.requests[-1].size, emulator.connections) == ("localhost:9", 2, 1)


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ({"cpus": 1}, 400, "unknown field 'cpus'"),
        ({"memory_mib": "1"}, 400, "memory_mib"),
        ({"lifecycle_policy": {"timeout": 1}}, 400, "unknown field 'timeout'"),
        ({"lifecycle_policy": {"timeout_seconds": 0}}, 400, "timeout_seconds"),
        ({"lifecycle_policy": {"on_timeout": "explode"}}, 400, "unknown value 'explode'"),
        ({"lifecycle_policy": {"on_timeout": "pause"}}, 400, "persistent"),
        ({"env": {"DAYTONA_X": "1"}}, 400, "DAYTONA_X"),
        ({"env": {"A-B": "1"}}, 400, "A-B"),
        ({"network_policy": {"allow_domains": ["a.com"], "block_all": False}}, 400, "block_all"),
        ({"network_policy": {"allow_domains": ["https://a.com"]}}, 400, "host name"),
        ({"network_policy": {"allow_cidrs": ["10.0.0.0/8"]}}, 400, "block_all"),
        ({"network_policy": {"allow_cidrs": ["10.0.0.1/8"], "block_all": True}}, 400, "host bits"),
        ({"image": "python:3.12"}, 404, "not found"),
        ({"volumes": [{"volume": "absent", "mount_path": "/mnt/a"}]}, 404, "volume absent"),
        ({"volumes": [{"volume": "absent", "mount_path": "/usr/a"}]}, 400, "cannot be mounted"),
        ({"persistent": True}, 501, "persistent"),
        ([], 400, "CreateSandboxRequest"),
    ],
)
async def test_a_bad_create_is_refused(emulator, http, body, status, said):
    reply = await http.post("/sandboxes", json=body)
    assert (reply.status_code, emulator.created) == (status, 0)
    assert said in reply.json()["message"]


# Images


async def test_only_the_default_image_has_the_hosts_packages(client, sandbox):
    assert (await python(sandbox, "import tenacity")).exit_code == 0
    assert "No module named 'tenacity'" in (await python(await client.create("bare"), "import json, tenacity")).stderr


async def test_the_awkward_images(client):
    assert (await python(await client.create("noisy"), "print(1)")).stdout == "warming up\n1\n"
    mute = await python(await client.create("mute"), "print(1)", timeout=0.3)
    assert (mute.reason, mute.output) == ("timed_out", "")
    with pytest.raises(sdk.ProcessStartFailedError, match="python3"):
        await python(await client.create("no-python"), "print(1)")


@emulator_with(default_image=None)
async def test_a_new_account_registers_its_own_image(client):
    with pytest.raises(sdk.BadRequestError, match="no default image"):
        await client.create()
    await client.images.pull("docker.io/library/python:3.12-slim", name="py")
    await client.images.pull("alpine", name="small")
    with pytest.raises(sdk.ImageNameTakenError):
        await client.images.pull("python:3.13", name="py")
    assert (await python(await client.create("py"), "print(1)")).stdout == "1\n"
    with pytest.raises(sdk.ProcessStartFailedError):
        await python(await client.create("small"), "print(1)")
    assert [image.name async for image in client.images.iter(limit=1)] == ["py", "small"]
    with pytest.raises(sdk.ConflictError, match="in use"):
        await client.images.delete("py")


async def test_a_pull_can_fail(client):
    with pytest.raises(sdk.BadRequestError, match="invalid image reference"):
        await client.images.pull("Not//valid")
    with pytest.raises(sdk.ImageBuildFailedError, match="manifest unknown"):
        await client.images.pull("python:missing", name="py")
    with pytest.raises(sdk.ImageBuildFailedError):
        await client.create("py")


async def test_a_build_has_only_the_hosts_versions_and_only_pip(client):
    builder = ImageBuilder.from_registry("python:3.12")
    image = await client.images.build(builder.pip_install("tenacity==0.0.1"))
    assert (await client.images.get(image.id, wait="ready")).status == "failed"
    with pytest.raises(sdk.DaytonaError, match="cannot build the step"):
        await client.images.build(builder.run_commands("apt-get update"))


# Volumes


@pytest.mark.parametrize(("kind", "refused"), [("bucket", 8), ("disk", 0)])
async def test_a_bucket_refuses_what_an_object_store_does(client, kind, refused):
    await client.volumes.create(name="data", type=kind)
    sandbox = await client.create(volumes=[VolumeMount(volume_id="data", mount_path="/mnt/data")])
    code = """if True:
        import os, sqlite3
        os.chdir(os.environ["FLEET_RLM_VOLUME"])
        for text in "first", "second":
            open("a", "w").write(text)
        outside = os.environ["HOME"] + "/a"
        open(outside, "a").close()
        for step in (
            'open("a", "a")', 'open("a", "r+")', 'os.link("a", "b")', 'os.symlink("a", "c")', 'os.truncate("a", 6)',
            'os.chmod("a", 0o600)', 'sqlite3.connect("d")', 'os.rename("a", "e")',
        ):
            try:
                eval(step)
            except OSError:
                print("refused")
        os.unlink(os.listdir()[0])
    """
    result = await python(sandbox, code, env={"FLEET_RLM_VOLUME": "/mnt/data"})
    assert (result.stderr, result.stdout.count("refused")) == ("", refused)
    with pytest.raises(sdk.ConflictError, match="in use"):
        await client.volumes.delete("data")


# Processes


async def test_run_gives_both_outputs_and_the_status(sandbox):
    result = await sandbox.process.run("echo out; echo err >&2; exit 3")
    assert (result.stdout, result.stderr, result.exit_code) == ("out\n", "err\n", 3)


async def test_every_byte_goes_in_and_comes_out(cat):
    data = bytes(range(256)) * 4096
    await cat.write_stdin(data)
    await cat.close_stdin()
    *frames, state, eof = [event async for event in cat.stream_logs(encoding="base64")]
    assert b"".join(base64.b64decode(event.frame.data) for event in frames) == data
    assert (state.result.exit_code, eof.type) == (0, "eof")
    with pytest.raises(sdk.ProcessTerminalError):
        await cat.write_stdin("x")


async def test_a_name_belongs_to_a_live_process(sandbox, cat):
    assert [found.id for found in (await sandbox.process.list(name="cat")).items] == [cat.id]
    with pytest.raises(sdk.NameConflictError):
        await sandbox.process.start(argv=["cat"], name="cat")
    await cat.kill()
    assert (await cat.wait()).signal == "TERM"
    assert not (await sandbox.process.list(name="cat")).items


async def test_a_stubborn_process_is_killed(sandbox):
    assert (await sandbox.process.run("sleep 60", execution_timeout=0.05)).reason == "timed_out"
    process = await sandbox.process.start("trap '' TERM; echo ready; sleep 60")
    with pytest.raises(sdk.StdinClosedError):
        await process.write_stdin("x")
    await first_event(process)
    await process.kill(escalate_after=0.05)
    assert (await process.wait()).signal == "KILL"


@emulator_with(log_bytes=100_000)
async def test_the_log_is_bounded(cat):
    await cat.write_stdin("first")
    first = await first_event(cat)
    await cat.write_stdin("x" * 500_000)
    await cat.close_stdin()
    await cat.wait()
    page = await cat.logs()
    assert page.truncated_head and 0 < sum(len(frame.data) for frame in page.items) <= 100_000
    with pytest.raises(sdk.CursorExpiredError) as expired:
        await cat.logs(cursor=first.cursor)
    assert (await cat.logs(cursor=expired.value.first_available_cursor)).items == page.items
    with pytest.raises(sdk.InvalidCursorError):
        await cat.logs(cursor="1")


async def test_a_stream_is_cut_when_its_sandbox_goes(emulator, cat):
    await cat.write_stdin("x")
    with pytest.raises(sdk.ConnectionError):
        async for _ in cat.stream_logs():
            emulator.advance_clock(301)


async def test_a_process_is_confined(sandbox, tmp_path):
    (tmp_path / "secret").write_text("x")
    assert "PermissionError" in (await python(sandbox, f"open({str(tmp_path / 'secret')!r})")).stderr


# Files


async def test_files_are_where_our_settings_say(sandbox):
    await sandbox.fs.write_bytes("/tmp/fleet-rlm/transfer/żółw 1", b'{"a":  1}')
    copy = 'cd "$FLEET_RLM_ROOT" && cp transfer/* back'
    await sandbox.process.run(copy, env={"FLEET_RLM_ROOT": "/tmp/fleet-rlm"})
    assert await sandbox.fs.read_bytes("/tmp/fleet-rlm/back") == b'{"a":  1}'
    await sandbox.fs.remove("/tmp/fleet-rlm/back")
    with pytest.raises(sdk.FileNotFoundError):
        await sandbox.fs.read_bytes("/tmp/fleet-rlm/back")
    with pytest.raises(sdk.BadRequestError):
        await sandbox.fs.remove("/tmp/fleet-rlm")
    await sandbox.fs.remove("/tmp/fleet-rlm", recursive=True)
    assert (await sandbox.process.run("ls tmp")).stdout == ""


async def test_a_large_file_is_never_whole_in_memory(sandbox, tmp_path):
    data = os.urandom(32 * 2**20)
    (tmp_path / "up").write_bytes(data)
    tracemalloc.start()
    try:
        await sandbox.fs.upload_file(tmp_path / "up", "/big", atomic=True)
        await sandbox.fs.download_file("/big", tmp_path / "down")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (tmp_path / "down").read_bytes() == data
    assert peak < len(data) / 2


async def test_the_file_api_stays_in_the_sandbox(emulator, sandbox, tmp_path):
    (tmp_path / "secret").write_text("secret")
    folder = emulator.sandboxes[0].disk.folder
    (folder / "folder").symlink_to(tmp_path)
    (folder / "file").symlink_to(tmp_path / "secret")
    os.mkfifo(folder / "pipe")
    for path in "/folder/secret", "/file", "/pipe":
        for request in sandbox.fs.read_bytes(path), sandbox.fs.write_bytes(path, b"x"):
            with pytest.raises((sdk.FileAccessDeniedError, sdk.InvalidFilePathError)):
                await request
    await sandbox.fs.write_bytes(f"/../../..{tmp_path}/secret", b"x")
    await sandbox.fs.remove("/folder", recursive=True)
    assert (tmp_path / "secret").read_text() == "secret"


# Faults


async def test_fail_fires_as_often_as_asked(emulator, client, sandbox):
    emulator.faults.fail("GET /sandboxes/", 429, times=2, retry_after=7)
    emulator.faults.fail("never matches", 500)
    for _ in range(2):
        with pytest.raises(sdk.RateLimitError) as raised:
            await client.get(sandbox.id)
    await client.get(sandbox.id)
    assert (raised.value.retry_after_seconds, emulator.faults.fired) == (7, 2)
    emulator.faults.fail("GET", 502, times=None)
    for _ in range(3):
        with pytest.raises(sdk.DaytonaError, match="Bad Gateway"):
            await client.get(sandbox.id)
    emulator.faults.clear()
    await client.get(sandbox.id)


@pytest.mark.parametrize("emulator", [{}, {"latency_ms": 10}], indirect=True)
@pytest.mark.parametrize(("fault", "created"), [("drop_request", 0), ("lose_reply", 1)])
async def test_a_connection_is_cut_before_or_after_acting(emulator, client, fault, created):
    getattr(emulator.faults, fault)("POST /sandboxes$")
    with pytest.raises(sdk.ConnectionError):
        await client.create()
    assert emulator.created == created


async def test_the_reply_that_opens_a_stream_can_be_lost(emulator, cat):
    emulator.faults.lose_reply("/logs")
    with pytest.raises(sdk.ConnectionError):
        await anext(cat.stream_logs())


async def test_a_delayed_request_is_acted_on_after_its_client_left_and_a_hung_one_never(emulator, http):
    emulator.faults.hang("POST")
    emulator.faults.delay("POST", 0.3)
    for key in "hung", "delayed":
        with pytest.raises(httpx.ReadTimeout):
            await http.post("/sandboxes", json={"name": key}, headers={"Idempotency-Key": key}, timeout=0.1)
    await until(lambda: emulator.sandboxes)
    assert [sandbox.body["name"] for sandbox in emulator.sandboxes] == ["delayed"]


@pytest.mark.parametrize("emulator", [{}, {"latency_ms": 10}], indirect=True)
async def test_a_cut_stream_resumes_at_its_cursor(emulator, cat):
    await cat.write_stdin("one")
    with pytest.raises(sdk.ConnectionError):
        async for last in cat.stream_logs():  # noqa: B007
            emulator.faults.cut_streams()
    await cat.write_stdin("two")
    await cat.close_stdin()
    assert [event.frame.data async for event in cat.stream_logs(cursor=last.cursor) if event.type == "log"] == ["two"]


async def test_a_silenced_stream_stays_open_while_a_new_one_speaks(emulator, cat):
    await cat.write_stdin("one")
    stream = cat.stream_logs()
    last = await anext(stream)
    emulator.faults.silence_streams()
    await cat.write_stdin("two")
    await cat.close_stdin()
    assert [event.type async for event in cat.stream_logs(cursor=last.cursor)] == ["log", "state", "eof"]
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(stream), 0.1)


async def test_eviction_loses_output_that_was_not_delivered(emulator, cat):
    await cat.write_stdin("one")
    stream = cat.stream_logs()
    last = await anext(stream)
    emulator.faults.evict_logs()
    await cat.write_stdin("lost")
    assert (await anext(stream)).type == "warning"
    await cat.write_stdin("two")
    assert (await anext(stream)).frame.data == "two"
    await stream.aclose()
    with pytest.raises(sdk.CursorExpiredError):
        await cat.logs(cursor=last.cursor)


async def test_split_output_keeps_characters_whole(emulator, sandbox):
    emulator.faults.split_output(7)
    result = await python(sandbox, "print('ż🙂' * 2000)")
    assert result.stdout == "ż🙂" * 2000 + "\n"
    assert len(result.logs) >= 12_001 / 7


@emulator_with(latency_ms=100)
async def test_latency_is_a_round_trip_and_a_new_connection_costs_one_more(http):
    clock = asyncio.get_running_loop().time
    for least in 0.2, 0.1:  # Lower bounds only, which hold on the slowest machine.
        start = clock()
        await http.get("/images/bare")
        assert clock() - start >= least


# The emulator's own life


def holdings():
    return {*threading.enumerate()}, len(os.listdir("/dev/fd")), len(psutil.Process().children())


@pytest.mark.parametrize("latency_ms", [0, 10])
async def test_stopping_in_the_middle_of_everything_leaves_nothing(latency_ms, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    threads, descriptors, children = holdings()
    with Emulator(latency_ms=latency_ms) as emulator:
        monkeypatch.setenv("DAYTONA_V2_API_URL", emulator.url)
        daytona = AsyncDaytona(DaytonaConfig(api_key=emulator.api_key, shared_hub=False))
        await daytona.v2.volumes.create(name="data")
        sandbox = await daytona.v2.create()
        process = await sandbox.process.start("sleep 60 & echo $!; wait", stdin="open")
        await process.write_stdin(bytes(2**20))
        stream = process.stream_logs()
        sleeper = int((await anext(stream)).frame.data)
        emulator.faults.hang("POST /sandboxes")
        pending = asyncio.gather(daytona.v2.create(), sandbox.process.start("sleep 60"), return_exceptions=True)
        await until(lambda: emulator.faults.fired)
    emulator.stop()
    await pending
    await stream.aclose()
    await daytona.close()
    await until(lambda: holdings()[1] <= descriptors)
    assert not [thread for thread in holdings()[0] - threads if "emulator" in thread.name]
    assert (holdings()[2], os.listdir(tmp_path)) == (children, [])
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    with pytest.raises(ProcessLookupError):
        os.kill(sleeper, signal.SIGCONT)


def test_bad_options_are_named(emulator):
    with pytest.raises(ConfigurationError, match="default_image"):
        Emulator(default_image="ubuntu")
    with pytest.raises(ConfigurationError, match="cannot listen on port"):
        Emulator(port=httpx.URL(emulator.url).port).start()


async def test_the_mock_is_the_real_client_and_leaves_the_environment_alone():
    before = dict(os.environ)
    async with MockAsyncDaytona(DaytonaConfig(api_key="dummy")) as daytona:
        sandbox = await daytona.v2.create()
        assert (await python(sandbox, "print(6 * 7)")).stdout == "42\n"
        assert sandbox.id in [made.id for made in MockAsyncDaytona.emulator().sandboxes]
        await sandbox.delete()
    assert dict(os.environ) == before


@pytest.mark.slow
def test_the_mocks_sandboxes_are_gone_at_exit(tmp_path):
    script = """if True:
        import asyncio
        from fleet_rlm.testing import MockAsyncDaytona

        async def leave_a_sandbox():
            async with MockAsyncDaytona() as daytona:
                await (await daytona.v2.create()).process.start("sleep 60")

        asyncio.run(leave_a_sandbox())
    """
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-W", "error::ResourceWarning", "-c", script], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr, list(tmp_path.glob("fleet-rlm*"))) == (0, "", [])


def test_a_missing_aiohttp_names_the_extra():
    script = "import sys; sys.modules['aiohttp'] = None; from fleet_rlm.testing import Emulator"
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert 'pip install ".[testing]"' in said.splitlines()[-1]


def test_a_connection_that_arrives_as_it_stops_is_closed():
    with Emulator() as stopping:
        stopping._loop.call_soon_threadsafe(time.sleep, 0.1)  # so that both come in one turn of its loop
        time.sleep(0.02)
        client = socket.create_connection(("127.0.0.1", int(stopping.url.rpartition(":")[2])))
    client.close()
    gc.collect()  # a ResourceWarning is an error here
