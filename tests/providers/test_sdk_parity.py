"""Our requests beside those that the SDKs' high-level methods send for the same work, as the emulator receives them.

The emulator shares our beliefs about Daytona. The SDKs do not, so each difference from them needs a reason here.
"""

import asyncio
import email
import json
import re
from collections import defaultdict
from pathlib import Path

import pytest
from daytona import AsyncDaytona
from daytona_api_client_async import SandboxApi, SnapshotsApi, VolumesApi
from daytona_toolbox_api_client_async import FileSystemApi, ProcessApi

from fleet_rlm import DaytonaInterpreter, DaytonaSandboxRuntime, SandboxSpec
from fleet_rlm.providers.daytona import v0
from fleet_rlm.providers.daytona.specs import dockerfile
from fleet_rlm.sandbox.labels import OURS, detached_labels, owner_labels
from fleet_rlm.sandbox.snapshots import SnapshotRecipe
from fleet_rlm.testing.emulator.v0 import snapshots, wire

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

UNTIL_INACTIVE = 15 * 86400
SESSION = "fleet-rlm-00000000"
RECIPE = SnapshotRecipe("mine", ("numpy",))
SPECS = [
    SandboxSpec(snapshot="mine", env={"A": "b"}, network=False),
    SandboxSpec(image="python:3.12", cpu=2, memory_mib=2048, disk_mib=3072, network=("10.0.0.0/8", "192.0.2.0/24")),
]

IDS = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|(?<=img_|vol_|rlm-)[0-9a-f]{8,}")

OURS_ONLY, SDK_ONLY, OTHER_VALUE = "only we send it", "only the SDK sends it", "the values differ"
INTENDED_V0 = [  # A pattern for the route, the field, the difference, and its reason.
    ("", "header user-agent", OTHER_VALUE, "we are not the high-level client"),
    ("", "header x-daytona-source", SDK_ONLY, "it names that client too"),
    ("", "header x-daytona-sdk-version", OTHER_VALUE, "the 0.x SDK gives the version of the 2.x package beside it"),
    ("GET /api/snapshots/{id}$", "path id", OTHER_VALUE, "we follow a build by its name, the SDK by its id"),
    ("POST /api/snapshots$", "body.buildInfo.contextHashes", SDK_ONLY, "optional, and empty without local files"),
    ("POST /api/sandbox$", "body.labels.code-toolbox-language", SDK_ONLY, "for `code_run`, which we do not use"),
    ("/exec", "body.command", OTHER_VALUE, "the caller's own"),
    ("/input", "body.data", OTHER_VALUE, "the caller's own"),
    ("/move", "query source", OTHER_VALUE, "the caller's own"),
    ("/move", "query destination", OTHER_VALUE, "the caller's own"),
    ("/logs", "header accept", OTHER_VALUE, "a WebSocket's handshake has no body to choose"),
    ("/bulk-upload", "header transfer-encoding", OURS_ONLY, "we send in chunks, to tell a slow upload from a stall"),
]
WITHOUT_A_TWIN_V0 = {
    "GET /api/toolbox/{sandbox}/files/download": "from the generated client; `download_file` asks for a multipart form",
}


@pytest.fixture
def record(emulator):
    """Call it with some work, to get the values that each field of each route had."""
    seen = defaultdict(lambda: defaultdict(set))

    async def note(request, handler):
        route = seen[f"{request.method} {request.match_info.route.resource.canonical}"]
        for name, value in await fields_of(request):
            route[name].add(IDS.sub("<id>", repr(value)))
        return await handler(request)

    def record(work):
        seen.clear()
        work()
        return dict(seen)

    emulator.faults._add("", None, note)
    return record


async def fields_of(request):
    fields = [(f"path {name}", value) for name, value in request.match_info.items()]
    fields += [(f"query {name}", value) for name, value in request.query.items()]
    for name, value in request.headers.items():
        if name.lower() not in ("content-length", "sec-websocket-key"):
            fields.append((f"header {name.lower()}", value.partition("; boundary=")[0]))
    if request.content_type == "multipart/form-data":
        request.content.unread_data(body := await request.content.read())
        form = email.message_from_bytes(f"Content-Type: {request.headers['Content-Type']}\n\n".encode() + body)
        parts = [
            (part.get_param("name", header="content-disposition"), part.get_content_type(), bool(part.get_filename()))
            for part in form.get_payload()
        ]
        fields.append(("body parts", parts))
    elif body := await request.read():
        fields += leaves("body", json.loads(body))
    return fields


def leaves(name, value):
    if not (isinstance(value, dict) and value):
        return [(name, value)]
    return [leaf for key, inner in value.items() for leaf in leaves(f"{name}.{key}", inner)]


def differences(ours, theirs):
    for route in ours.keys() & theirs.keys():
        for name in ours[route].keys() | theirs[route].keys():
            mine, other = ours[route].get(name), theirs[route].get(name)
            if mine != other:
                yield route, name, OTHER_VALUE if mine and other else OURS_ONLY if mine else SDK_ONLY, mine, other


def our_tour(emulator):
    account = DaytonaSandboxRuntime().provider
    account.build_snapshot(RECIPE, len, 60)
    emulator.advance_clock(UNTIL_INACTIVE)
    account.build_snapshot(RECIPE, len, 60)
    for spec in SPECS:
        with DaytonaInterpreter(sandbox_spec=spec, volume_name="notes") as first:
            first.execute("SUBMIT(data=data)", {"data": bytes(10**6)})
            handle = first.detach(600)
        with DaytonaInterpreter.attach(handle):
            assert len(account.list_sandboxes()) == 1
    assert account.list_volumes() == ["notes"]
    assert "mine" in [snapshot.name for snapshot in account.list_snapshots()]
    account.delete_volume("notes")
    account.delete_snapshot("mine")


async def sdk_tour_v0(sdk, emulator, folder):
    (folder / "Dockerfile").write_text(dockerfile(RECIPE))
    url = emulator.environment["daytona-v0"]["DAYTONA_API_URL"]
    config = sdk.DaytonaConfig(api_key=emulator.api_key, api_url=url, target="eu", use_deprecated_polling=True)
    async with sdk.AsyncDaytona(config) as daytona:
        volume = await daytona.volume.get("notes", create=True)
        image = sdk.Image.from_dockerfile(folder / "Dockerfile")
        snapshot = await daytona.snapshot.create(sdk.CreateSnapshotParams(name="mine", image=image), on_logs=len)
        emulator.advance_clock(UNTIL_INACTIVE)
        await daytona.snapshot.activate(await daytona.snapshot.get("mine"))
        while (await daytona.volume.get("notes")).state != "ready":  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        shared = {
            "public": False,
            "ephemeral": True,
            "auto_stop_interval": 10,
            "volumes": [sdk.VolumeMount(volume_id=volume.id, mount_path="/mnt/fleet-rlm")],
        }
        from_snapshot = sdk.CreateSandboxFromSnapshotParams(
            snapshot="mine", env_vars={"A": "b"}, network_block_all=True, **shared
        )
        resources = sdk.Resources(cpu=2, memory=2, disk=3)
        from_image = sdk.CreateSandboxFromImageParams(
            image="python:3.12", resources=resources, network_allow_list="10.0.0.0/8,192.0.2.0/24", **shared
        )
        for number, params in enumerate([from_snapshot, from_image]):
            params.name, params.labels = f"fleet-rlm-{number:032}", owner_labels()
            sandbox = await daytona.get((await daytona.create(params)).id)
            await use_toolbox(sdk, sandbox)
            for labels in detached_labels(), owner_labels():
                await sandbox.set_labels({**owner_labels(), **labels})
            await sandbox.refresh_activity()
            await sandbox.set_autostop_interval(10)
            assert [one async for one in daytona.list(sdk.ListSandboxesQuery(labels=OURS, limit=100))]
            await sandbox.delete()
        await daytona.volume.list()
        await daytona.snapshot.list(page=1, limit=100)
        await daytona.volume.delete(volume)
        await daytona.snapshot.delete(snapshot)


async def use_toolbox(sdk, sandbox):
    process, spoke = sandbox.process, asyncio.Event()
    await process.create_session(SESSION)
    await process.list_sessions()
    command = sdk.SessionExecuteRequest(command="echo up; cat", run_async=True, suppress_input_echo=True)
    command_id = (await process.execute_session_command(SESSION, command)).cmd_id
    log = asyncio.create_task(process.get_session_command_logs_async(SESSION, command_id, lambda _: spoke.set(), len))
    await spoke.wait()
    await process.send_session_command_input(SESSION, command_id, "line\n")
    log.cancel()
    await asyncio.wait([log])
    await sandbox.fs.upload_file(b"data", "/tmp/draft")
    await sandbox.fs.move_files("/tmp/draft", "/tmp/file")


def already_building(model, body, status=200):
    """The SDK asks for a build's log only if it sees the build under way."""
    return wire.reply(model, {**body, "state": "building"} if body.get("state") == "pending" else body, status)


def test_v0_sends_what_its_sdk_sends(emulator_v0, record, tmp_path, monkeypatch, mocker):
    import daytona_sdk  # it warns as it is imported

    monkeypatch.chdir(tmp_path)  # the SDK reads the .env files here
    monkeypatch.setenv("DAYTONA_TARGET", "eu")
    monkeypatch.setattr(snapshots, "reply", already_building)
    source = "".join(path.read_text() for path in Path(v0.__file__).parent.glob("*.py"))
    spies = {
        name: mocker.spy(api, name)
        for api in (SandboxApi, SnapshotsApi, VolumesApi, ProcessApi, FileSystemApi)
        for name in set(re.findall(r"\w+_without_preload_content", source)) & set(vars(api))
    }
    ours = record(lambda: our_tour(emulator_v0))
    assert [name for name, spy in spies.items() if not spy.called] == [], "the tour must make every request"
    theirs = record(lambda: asyncio.run(sdk_tour_v0(daytona_sdk, emulator_v0, tmp_path)))

    assert ours.keys() - theirs.keys() == WITHOUT_A_TWIN_V0.keys()
    found = list(differences(ours, theirs))
    for pattern, name, how, reason in INTENDED_V0:
        explained = [one for one in found if re.search(pattern, one[0]) and one[1:3] == (name, how)]
        assert explained, f"{name} no longer differs ({reason})"
        found = [one for one in found if one not in explained]
    assert found == []


def test_v2_sends_every_request_through_its_sdk(emulator, record):
    """Only a deletion uses a method against its grain: with a wait too short to begin."""

    async def sdk_tour():
        async with AsyncDaytona() as daytona:
            await daytona.v2.delete((await daytona.v2.create()).id)

    ours, theirs = record(lambda: our_tour(emulator)), record(lambda: asyncio.run(sdk_tour()))
    deletion = "DELETE /sandboxes/{id}"
    assert ours[deletion] == theirs[deletion]
    for name in "header user-agent", "header x-daytona-source", "header x-daytona-sdk-version":
        assert [route for route, fields in ours.items() if fields[name] != theirs[deletion][name]] == []
