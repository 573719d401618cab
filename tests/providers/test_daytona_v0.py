"""What is particular to `daytona-v0`. The contract suite and the fault tests run on it too."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
from aiohttp import web
from daytona_api_client_async import CreateSandbox
from support import eventually
from yarl import URL

from fleet_rlm import (
    AuthenticationError,
    ConfigurationError,
    DaytonaInterpreter,
    DaytonaSandboxRuntime,
    ImageError,
    Limits,
    QuotaError,
    SandboxError,
    SandboxLost,
    SandboxSpec,
)
from fleet_rlm.providers.daytona.v0 import client
from fleet_rlm.providers.daytona.v0.translation import refusal
from fleet_rlm.sandbox.connection import Connection
from fleet_rlm.sandbox.labels import is_orphan
from fleet_rlm.sandbox.snapshots import SnapshotInfo, SnapshotRecipe, default_recipe
from fleet_rlm.testing import Emulator
from fleet_rlm.testing.emulator.faults import Stream, cut
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v0 import sandboxes, snapshots, wire

CREATE = "POST /api/sandbox$"


@pytest.fixture
def emulator(clean_environment, request, monkeypatch):
    with Emulator(**getattr(request, "param", {})) as running:
        for name, value in running.environment["daytona-v0"].items():
            monkeypatch.setenv(name, value)
        yield running
        assert not running.sandboxes


@pytest.fixture
def account(emulator):
    return DaytonaSandboxRuntime().provider


@pytest.fixture
def cloud(emulator, monkeypatch):
    """The emulator stands at the address of Daytona's own service."""
    monkeypatch.setattr(client, "_CLOUD_URL", os.environ["DAYTONA_API_URL"])


@pytest.fixture
def elsewhere():
    """The address of another loopback host, to which nothing may connect."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield f"http://localhost:{listener.getsockname()[1]}"
        with pytest.raises(BlockingIOError):
            listener.accept()[0].close()


def count(emulator, ending):
    return sum(f"{request.method} {request.path}".endswith(ending) for request in emulator.requests)


def rewrite_sandboxes(monkeypatch, change):
    """Make the emulator describe sandboxes as another release of the server would."""

    def reply(model, body):
        for sandbox in body.get("items", [body]):
            change(sandbox)
        return web.json_response(body)

    monkeypatch.setattr(sandboxes, "reply", reply)


def created_with(emulator, **spec):
    with DaytonaInterpreter(sandbox_spec=SandboxSpec(**spec)) as interp:
        assert interp.execute("1 + 1") == "2"
        return emulator.sandboxes[0].body


def test_sizes_become_cores_gib_and_minutes(emulator, monkeypatch):
    monkeypatch.setenv("DAYTONA_TARGET", "eu")
    body = created_with(emulator, cpu=2, memory_mib=4096, disk_mib=5120, lease_seconds=61)
    sizes = [body[key] for key in ("cpu", "memory", "disk", "autoStopInterval", "autoDeleteInterval", "target")]
    assert sizes == [2, 4, 5, 2, 0, "eu"]
    assert body["buildInfo"] == {"dockerfileContent": "FROM python:3.12\n"}


def test_a_size_over_the_accounts_limit(emulator):
    with pytest.raises(QuotaError, match="disk request 11"):
        created_with(emulator, disk_mib=11 * 1024)


@pytest.mark.parametrize(
    ("network", "policy"),
    [
        (None, {}),
        (True, {"networkBlockAll": False}),
        (False, {"networkBlockAll": True}),
        ((), {"networkBlockAll": True}),
        (("192.0.2.7",), {"networkAllowList": "192.0.2.7/32"}),
        (("a.invalid", "b.invalid"), {"domainAllowList": "a.invalid,b.invalid"}),
    ],
)
def test_network_policies(emulator, cloud, network, policy):
    body = created_with(emulator, network=network)
    assert {key: body[key] for key in body if key.startswith(("network", "domain"))} == policy


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"cpu": 0.5}, "cpu must be a multiple of 1"),
        ({"memory_mib": 1500}, "memory_mib must be a multiple of 1024"),
        ({"snapshot": "default", "disk_mib": 1024}, "snapshot fixes its resources"),
        ({"file_size_mib": 1}, "file_size_mib"),
        ({"network": ["2001:db8::/32"]}, "IPv4"),
        ({"network": [f"192.0.2.{n}" for n in range(11)]}, "at most 10"),
        ({"network": ["192.0.2.7", "a.invalid"]}, "not both"),
        ({"network": ["a.invalid"]}, "Self-hosted Daytona .* leaves the network open"),
        ({"image": "python\nRUN true"}, "registry reference"),
    ],
)
def test_what_it_cannot_do_is_refused_before_any_request(emulator, spec, cause):
    with pytest.raises(ConfigurationError, match=cause):
        created_with(emulator, **spec)
    assert not emulator.requests


def test_a_server_that_ignores_the_allow_list_runs_nothing(emulator, cloud, monkeypatch):
    rewrite_sandboxes(monkeypatch, lambda sandbox: sandbox.pop("domainAllowList"))
    with pytest.raises(ConfigurationError, match="did not apply"):
        created_with(emulator, network=["a.invalid"])
    assert (emulator.created, count(emulator, "/exec")) == (1, 0)


def test_a_server_older_than_the_sdk_works(emulator, account, monkeypatch):
    rewrite_sandboxes(monkeypatch, lambda sandbox: [sandbox.pop(key, None) for key in ("kvm", "networkBlockAll")])
    with DaytonaInterpreter() as interp:
        assert interp.execute("1 + 1") == "2"
        assert len(account.list_sandboxes()) == 1


@pytest.mark.parametrize(
    ("spec", "cause"), [({"image": "missing:1"}, "manifest unknown"), ({"snapshot": "absent"}, "absent")]
)
def test_an_unusable_image_is_named(emulator, spec, cause):
    with pytest.raises(ImageError, match=cause):
        created_with(emulator, **spec)


@pytest.mark.parametrize("emulator", [{"default_image": None}, {"default_image": "no-python"}], indirect=True)
def test_an_unusable_default_image_gives_way_to_python(emulator):
    assert "python:3.12" in created_with(emulator)["buildInfo"]["dockerfileContent"]


@pytest.mark.parametrize("emulator", [{"max_sandboxes": 1}], indirect=True)
@pytest.mark.parametrize("pattern", [CREATE, "POST .*/session$", "/exec$", "/files/move", "DELETE /api/sandbox/"])
def test_a_lost_reply_makes_one_sandbox(emulator, pattern, caplog):
    emulator.faults.lose_reply(pattern)
    with DaytonaInterpreter() as interp:
        assert interp.execute("len(data)", {"data": bytes(10**6)}) == "1000000"
        with pytest.raises(QuotaError, match="limit"):
            DaytonaInterpreter().start()
    assert (emulator.faults.fired, emulator.created, caplog.text) == (1, 1, "")


def test_a_sandbox_whose_creation_was_never_confirmed_is_deleted(emulator):
    emulator.faults.lose_reply(CREATE, times=None)
    with pytest.raises(SandboxError, match="connection"):
        DaytonaInterpreter(limits=Limits(outage_seconds=0.3)).start()
    assert emulator.created == 1


def test_a_sandbox_that_fails_to_start_is_deleted_and_the_settings_are_not_blamed(emulator, account):
    account.build_snapshot(SnapshotRecipe("mine", (), "unbootable/python"), len, 30)
    for source in {"snapshot": "mine"}, {"image": "unbootable/python"}:
        with pytest.raises(SandboxError, match="waiting for daemon") as raised:
            created_with(emulator, **source)
        assert type(raised.value) is SandboxError and not emulator.sandboxes
    assert emulator.created == 2


@pytest.mark.parametrize("said", ["No available runners", "Sandbox failed to start: disk quota exceeded"])
def test_a_runners_trouble_is_blamed_on_neither_settings_nor_account(emulator, monkeypatch, said):
    def refuse(body):
        raise Refusal("BAD_REQUEST", said)

    monkeypatch.setattr(sandboxes, "_check_settings", refuse)
    with pytest.raises(SandboxError, match=f"could not start a sandbox: {said}"):
        created_with(emulator)


@pytest.mark.parametrize("status", [307, 400, 401])
def test_the_proxys_refusals_during_a_blip_of_the_api_are_ridden_out(emulator, status):
    routes = "POST .*/session$", "/exec$", "/input$", "/logs$", "/bulk-upload$", "/files/move$", "/files/download$"
    for route in routes:
        emulator.faults.fail(route, status)
    with DaytonaInterpreter() as interp:
        assert interp.execute("SUBMIT(data=data)", {"data": bytes(10**6)}).data == bytes(10**6)
        assert emulator.faults.fired == len(routes)
        for answer in 503, 401:  # what the API says meanwhile
            emulator.faults.fail("GET /api/sandbox/", answer)
        emulator.faults.fail("/toolbox/", status, times=4)
        emulator.faults.cut_streams()
        assert interp.execute("len(data)") == "1000000"
    assert emulator.created == 1


def test_a_proxy_that_keeps_refusing_is_quoted_after_the_outage(emulator):
    with DaytonaInterpreter(limits=Limits(outage_seconds=2)) as interp:
        interp.start()
        emulator.faults.fail("/toolbox/", 401, times=None)
        with pytest.raises(SandboxLost, match=r"proxy.*\(401\)"):
            interp.execute("1")


def test_the_proxys_401_for_a_deleted_sandbox_is_not_blamed_on_the_key(emulator):
    with DaytonaInterpreter() as interp:
        interp.start()
        emulator.faults.silence_streams()
        emulator.advance_clock(601)
        with pytest.raises(SandboxLost, match="stopped or deleted"):
            interp.execute("1")


def test_a_file_that_the_sandbox_cannot_store_is_not_sent_again(emulator):
    with DaytonaInterpreter() as interp:
        interp.start()
        transfer = emulator.sandboxes[0].disk.host_path("/tmp/fleet-rlm/transfer")
        shutil.rmtree(transfer, ignore_errors=True)
        transfer.touch()
        with pytest.raises(SandboxError, match="could not store"):
            interp.execute("len(data)", {"data": bytes(10**6)})
    assert count(emulator, "/bulk-upload") == 1


@pytest.mark.parametrize(
    ("headers", "prefix"),
    [
        ({}, b""),
        ({"X-Daytona-SDK-Version": "0.26.0", "X-Daytona-Split-Output": "true"}, b""),
        ({"X-Daytona-SDK-Version": "0.190.0"}, b"\1\1\1"),
        ({"X-Daytona-Split-Output": "true"}, b"\1\1\1"),
    ],
)
def test_the_emulator_marks_a_logs_streams_only_when_asked(emulator, headers, prefix):
    async def first_frame():
        key = {"Authorization": f"Bearer {emulator.api_key}"}
        async with aiohttp.ClientSession(f"{emulator.url}/api/", headers=key, raise_for_status=True) as http:
            sandbox = (await (await http.post("sandbox", json={"autoDeleteInterval": 0})).json())["id"]
            sessions = f"toolbox/{sandbox}/process/session"
            await http.post(sessions, json={"sessionId": "s"})
            started = await http.post(f"{sessions}/s/exec", json={"command": "echo hi", "runAsync": True})
            log = f"{sessions}/s/command/{(await started.json())['cmdId']}/logs?follow=true"
            async with http.ws_connect(log, headers=headers) as stream:
                frame = await stream.receive_bytes()
            await http.delete(f"sandbox/{sandbox}")
            return frame

    assert asyncio.run(first_frame()) == prefix + b"hi\n"


def test_deletion_waits_out_a_change_of_state(emulator):
    emulator.faults.fail("DELETE /api/sandbox/", 409, times=2)
    created_with(emulator)
    assert (emulator.faults.fired, emulator.sandboxes) == (2, [])


def test_the_lease_is_renewed_without_traffic(emulator):
    with DaytonaInterpreter(sandbox_spec=SandboxSpec(lease_seconds=1)) as interp:
        interp.execute("x = 1")
        for _ in range(2):
            emulator.advance_clock(40)
            before = count(emulator, "/autostop/1")
            eventually(lambda before=before: count(emulator, "/autostop/1") > before + 1)
        assert interp.execute("x") == "1"


def test_a_detached_sandbox_is_no_orphan_and_gets_its_lease_back(emulator, account):
    runtime = DaytonaSandboxRuntime()
    handle = runtime.create_session(SandboxSpec(labels={"team": "a"})).detach(7200)
    [sandbox] = emulator.sandboxes
    assert (sandbox.lease_seconds, sandbox.labels["fleet-rlm-pid"]) == (7200, "detached")
    assert not is_orphan(sandbox.labels) and "127.0.0.1" not in handle
    emulator.advance_clock(7000)
    with runtime.resume_session(handle) as session:
        assert (sandbox.lease_seconds, sandbox.labels["fleet-rlm-pid"]) == (600, str(os.getpid()))
        assert (session.run("echo hi")["stdout"], sandbox.labels["team"]) == ("hi\n", "a")
    with pytest.raises(ConfigurationError, match="not a handle"):
        runtime.resume_session(json.dumps({**json.loads(handle), "address": {}}))


def test_only_our_sandboxes_are_listed_and_deleted(emulator, account, monkeypatch):
    monkeypatch.setattr(sandboxes, "number", lambda request, name, default: int(request.query.get(name, 0)) % 99)
    with contextlib.ExitStack() as stack:  # pages now hold one sandbox
        for _ in range(3):
            stack.enter_context(DaytonaSandboxRuntime().create_session())
        first, foreign, last = emulator.sandboxes
        foreign.labels = {}
        assert [info.id for info in account.list_sandboxes()] == [first.id, last.id]
        with pytest.raises(SandboxError, match="left alone"):
            account.delete_sandbox(foreign.id)
        for sandbox_id in first.id, first.id, "absent":
            account.delete_sandbox(sandbox_id)
        assert emulator.sandboxes == [foreign, last]


def test_large_writes_do_not_interleave(emulator):
    """Torn lines would be sent again, so what shows it is the number of bytes sent."""
    together = threading.Barrier(8)

    def tool(n):
        together.wait()
        time.sleep(n / 2000)
        return str(n) * 50_000

    with DaytonaInterpreter(tools={"tool": tool}) as interp:
        interp.execute("from concurrent.futures import ThreadPoolExecutor")
        before = len(emulator.requests)
        assert interp.execute("sum(map(len, ThreadPoolExecutor(8).map(tool, range(8))))") == "400000"
        assert sum(request.size for request in emulator.requests[before:]) < 440_000


def test_the_replay_of_a_reopened_stream_is_skipped(emulator, mocker):
    fed = mocker.spy(Connection, "feed")
    with DaytonaInterpreter() as interp:
        interp.execute("print('ab' * 5000)")
        before = sum(len(call.args[1]) for call in fed.call_args_list)
        emulator.faults.cut_streams()
        assert interp.execute("1") == "1"
    assert sum(len(call.args[1]) for call in fed.call_args_list) - before < 5000 < before
    assert count(emulator, "/logs") == 2


def test_a_replay_longer_than_the_outage_counts_as_life(emulator, monkeypatch):
    send = Stream.send

    async def slowly(stream, frame):
        await asyncio.sleep(0.01)
        await send(stream, frame)

    with DaytonaInterpreter(limits=Limits(outage_seconds=2)) as interp:
        interp.execute("import os; print(os.urandom(150_000).hex())")
        monkeypatch.setattr(Stream, "send", slowly)
        emulator.faults.cut_streams()
        assert interp.execute("1") == "1"


@pytest.mark.parametrize("cut_short", [False, True])
def test_replays_that_never_bring_news_do_not_hide_a_loss(emulator, monkeypatch, cut_short):
    send = Stream.send

    async def then_cut(stream, frame):
        await send(stream, frame)
        await asyncio.sleep(0.05)
        cut(stream.request)

    with DaytonaInterpreter(limits=Limits(outage_seconds=2)) as interp:
        interp.execute("import os, time; print(os.urandom(5000).hex())")
        if cut_short:
            monkeypatch.setattr(Stream, "send", then_cut)
            emulator.faults.cut_streams()
        with pytest.raises(SandboxLost):
            interp.execute("os.kill(os.getppid(), 19); time.sleep(60)")


def test_the_end_of_the_driver_is_reported_with_its_status(emulator):
    with DaytonaInterpreter() as interp, pytest.raises(SandboxLost, match="exited with status 137"):
        interp.execute("import os, time; os.kill(os.getppid(), 9); time.sleep(60)")


def test_a_wrong_key_or_address_is_named(emulator, monkeypatch):
    monkeypatch.setenv("DAYTONA_API_KEY", "wrong")
    with pytest.raises(AuthenticationError, match="DAYTONA_API_KEY"):
        DaytonaInterpreter().start()
    monkeypatch.setenv("DAYTONA_API_KEY", emulator.api_key)
    monkeypatch.setenv("DAYTONA_API_URL", emulator.url)
    with pytest.raises(ConfigurationError, match="ends with /api"):
        DaytonaInterpreter().start()


def test_an_error_that_quotes_the_key_does_not_show_it(emulator, account, monkeypatch):
    monkeypatch.setattr(sandboxes, "reply", lambda *_: web.Response(status=400, text=f"bad header {emulator.api_key}"))
    with pytest.raises(SandboxError, match="bad header <key>"):
        account.list_sandboxes()


def test_the_wait_header_has_a_suffix():
    assert refusal(429, "", {"Retry-After-sandbox-create": "7"}).retry_after == 7


def test_without_an_address_tests_reach_a_closed_port_and_not_the_cloud(monkeypatch, closed_url):
    monkeypatch.setenv("DAYTONA_API_KEY", "dummy")
    monkeypatch.setattr(client, "_CLOUD_URL", "")
    with pytest.raises(SandboxError, match=f"cannot be reached.*{URL(closed_url).port}"):
        DaytonaInterpreter(provider="daytona-v0", limits=Limits(outage_seconds=0.2)).start()


@pytest.mark.parametrize("bypass", [False, True])
def test_proxy_variables_are_honoured(emulator, monkeypatch, closed_url, bypass):
    monkeypatch.setenv("HTTP_PROXY", closed_url if bypass else emulator.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1" if bypass else "")
    monkeypatch.setenv("DAYTONA_API_URL", f"{emulator.url if bypass else closed_url}/api")
    assert DaytonaSandboxRuntime().list_volumes() == []


def test_a_toolbox_on_another_host_is_not_called(emulator, elsewhere, monkeypatch):
    monkeypatch.setattr(sandboxes, "address", lambda request: elsewhere)
    with pytest.raises(ConfigurationError, match="outside DAYTONA_API_URL"):
        DaytonaInterpreter(limits=Limits(outage_seconds=1)).start()


def test_a_build_log_on_another_host_is_not_read(account, elsewhere, monkeypatch):
    monkeypatch.setattr(snapshots, "address", lambda request: elsewhere)
    lines = []
    assert account.build_snapshot(SnapshotRecipe("mine", ()), lines.append, 30).state == "ready"
    assert "outside DAYTONA_API_URL" in lines[0]


def test_a_redirect_is_not_followed_even_on_the_same_host(emulator, account, elsewhere, monkeypatch):
    target = elsewhere.replace("localhost", "127.0.0.1")
    monkeypatch.setattr(sandboxes, "reply", lambda *_: web.Response(status=307, headers={"Location": target}))
    with pytest.raises(SandboxError, match="redirects"):
        account.list_sandboxes()


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://daytona.invalid:4000", True),
        ("wss://proxy.daytona.invalid", True),
        ("http://proxy.daytona.invalid", False),
        ("https://notdaytona.invalid", False),
        ("https://daytona.invalid.other.invalid", False),
    ],
)
def test_which_addresses_belong_to_a_deployment(url, allowed):
    assert client._belongs_to(URL(url), "https://daytona.invalid/api") is allowed


@pytest.mark.parametrize(
    ("api_url", "proxy", "allowed"),
    [
        ("https://app.daytona.io/api", "https://proxy.app-eu.daytona.io", True),
        ("https://APP.daytona.io:443/api/", "wss://proxy.app-eu.daytona.io", True),
        ("https://app.daytona.io/api", "http://proxy.app-eu.daytona.io", False),
        ("https://app.daytona.io.invalid/api", "https://proxy.app-eu.daytona.io", False),
    ],
)
def test_which_addresses_belong_to_the_cloud(api_url, proxy, allowed):
    assert client._belongs_to(URL(proxy), api_url) is allowed


@pytest.mark.parametrize("ending", ["", "/"])
def test_the_clouds_documented_address_allows_another_regions_proxy(emulator, cloud, monkeypatch, ending):
    region = f"localhost:{URL(emulator.url).port}"
    monkeypatch.setenv("DAYTONA_API_URL", f"{emulator.url}/api{ending}")
    monkeypatch.setattr(sandboxes, "address", lambda request: f"http://{region}/api")
    created_with(emulator)
    assert {request.host for request in emulator.requests if "/toolbox/" in request.path} == {region}


def test_the_sdks_own_settings_send_nothing_elsewhere(emulator, elsewhere, tmp_path):
    settings = {"DAYTONA_OTEL_ENABLED": "true", "DAYTONA_SERVER_URL": elsewhere, "DAYTONA_V0_API_URL": elsewhere}
    for name in ".env", ".env.local":
        (tmp_path / name).write_text(f"DAYTONA_API_URL={elsewhere}\nDAYTONA_OTEL_ENABLED=true\n")
    program = """
import fleet_rlm
from fleet_rlm.sandbox.snapshots import SnapshotRecipe
fleet_rlm.DaytonaSandboxRuntime().provider.build_snapshot(SnapshotRecipe("mine", ("numpy",)), len, 30)
with fleet_rlm.DaytonaInterpreter(volume_name="notes") as interp:
    print(len(interp.execute("SUBMIT(data=data)", {"data": bytes(10**6)}).data))
"""
    env = {**os.environ, **settings, "OTEL_EXPORTER_OTLP_ENDPOINT": elsewhere}
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1000000\n", "")


def test_a_volume_is_an_object_store_that_racing_starts_share(emulator, account):
    emulator.faults.delay("POST /api/volumes", 0.2, times=2)

    def write(name):
        with DaytonaInterpreter(volume_name="notes") as interp:
            interp.execute(f"open(MEMORY_ROOT + '/{name}', 'w').write('x')")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, "ab"))
    with DaytonaInterpreter(volume_name="notes") as interp:
        kind_and_files = "import os; os.environ['FLEET_RLM_VOLUME_KIND'], {'a', 'b'} <= set(os.listdir(MEMORY_ROOT))"
        assert interp.execute(kind_and_files) == "('objects', True)"
        with pytest.raises(SandboxError, match="in use"):
            account.delete_volume("notes")
    assert (count(emulator, "POST /api/volumes"), account.list_volumes()) == (2, ["notes"])
    emulator.faults.lose_reply("DELETE /api/volumes/")
    account.delete_volume("notes")
    with pytest.raises(SandboxError, match="no volume"):
        account.delete_volume("notes")


def test_a_snapshot_is_built_once_with_its_log(emulator, account):
    emulator.faults.lose_reply("POST /api/snapshots$")
    recipe, lines = SnapshotRecipe("team/mine:1", ("numpy", "pandas")), []

    def on_log(line):
        lines.append(line)
        if len(lines) == 2:
            emulator.faults.cut_streams()

    for _ in range(2):
        assert account.build_snapshot(recipe, on_log, 30) == SnapshotInfo(recipe.name, "ready")
    assert lines == ["FROM python:3.12", "Collecting numpy", "Collecting pandas", "Successfully installed numpy pandas"]
    assert account.list_snapshots() == [account.find_snapshot(recipe.name)]
    account.delete_snapshot(recipe.name)
    assert account.find_snapshot(recipe.name) is None
    with pytest.raises(ImageError, match="no snapshot"):
        account.delete_snapshot(recipe.name)


def test_a_failed_build_says_why_and_frees_its_name(account):
    lines = []
    with pytest.raises(ImageError, match=r"(?s)did not complete.*No matching distribution"):
        account.build_snapshot(SnapshotRecipe("mine", ("no-such-package",)), lines.append, 30)
    assert "No matching distribution" in lines[-1] and account.find_snapshot("mine").state == "failed"
    assert account.build_snapshot(SnapshotRecipe("mine", ()), lines.append, 30).state == "ready"


def test_a_build_that_never_ends_times_out(account):
    with pytest.raises(ImageError, match="not ready in time"):
        account.build_snapshot(SnapshotRecipe("mine", (), "endless/python"), len, 0.5)


def test_our_default_snapshot_is_used_while_it_is_active(emulator, account):
    recipe = default_recipe()
    account.build_snapshot(recipe, len, 30)
    assert created_with(emulator)["snapshot"] == recipe.name
    emulator.advance_clock(15 * 86400)
    assert "snapshot" not in created_with(emulator)
    with pytest.raises(ImageError, match="inactive"):
        created_with(emulator, snapshot=recipe.name)
    assert account.build_snapshot(recipe, len, 30).state == "ready"
    assert count(emulator, "POST /api/snapshots") == 1


def test_the_emulator_checks_bodies_against_the_sdks_models():
    wire.check(CreateSandbox, {"autoStopInterval": 1})
    for body in {"auto_stop_interval": 1}, {"cpu": 0.5}, {"volumes": [{"volumeId": "a", "mountPath": "/a", "ro": 1}]}:
        with pytest.raises(ValueError):
            wire.check(CreateSandbox, body)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_sdks_own_client_meets_the_session_traps(emulator, tmp_path, monkeypatch):
    import daytona_sdk as sdk

    monkeypatch.chdir(tmp_path)  # it reads the .env files here
    url = emulator.environment["daytona-v0"]["DAYTONA_API_URL"]
    config = sdk.DaytonaConfig(api_key=emulator.api_key, api_url=url, use_deprecated_polling=True)

    async def scenario():
        async with sdk.AsyncDaytona(config) as daytona:
            volume = await daytona.volume.get("notes", create=True)
            assert volume.state == "pending_create"
            sandbox = await daytona.create(sdk.CreateSandboxFromSnapshotParams(ephemeral=True))
            assert [found.id async for found in daytona.list()] == [sandbox.id]
            await sandbox.fs.upload_file(b"data", "/tmp/a")
            process = sandbox.process
            await process.create_session("s")

            async def start(command):
                request = sdk.SessionExecuteRequest(command=command, run_async=True)
                return (await process.execute_session_command("s", request)).cmd_id

            first, queued = await start("read -r line; printf 'got %s' $line; echo oops >&2"), await start("true")
            with pytest.raises(sdk.DaytonaError) as early:
                await process.send_session_command_input("s", queued, "x")
            while True:
                with contextlib.suppress(sdk.DaytonaError):
                    await process.send_session_command_input("s", first, "hi")
                    break
            out, again, err = [], [], []
            await asyncio.gather(
                *(process.get_session_command_logs_async("s", first, to.append, err.append) for to in (out, again))
            )
            assert ("".join(out), "".join(again), "".join(err)) == ("hi\ngot hi\n", "hi\ngot hi\n", "oops\noops\n")
            assert (await process.get_session_command("s", first)).exit_code == 0
            with pytest.raises(sdk.DaytonaError) as late:
                await process.send_session_command_input("s", first, "x")
            assert (early.value.status_code, late.value.status_code) == (500, 410)
            await process.delete_session("s")
            await sandbox.delete()

    asyncio.run(scenario())
