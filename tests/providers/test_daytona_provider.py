"""The provider through the real SDK, with a driver that only echoes."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web
from daytona import AsyncDaytona
from support import eventually

from fleet_rlm.errors import (
    AuthenticationError,
    ConfigurationError,
    ImageError,
    QuotaError,
    SandboxError,
    SandboxLost,
)
from fleet_rlm.providers import shipping
from fleet_rlm.providers.daytona import channel, clients
from fleet_rlm.providers.daytona import sandbox as sandbox_module
from fleet_rlm.providers.daytona.v2.images import registered_name
from fleet_rlm.providers.daytona.v2.provider import DaytonaProvider
from fleet_rlm.sandbox.labels import is_orphan, owner_labels
from fleet_rlm.sandbox.provider import SandboxRequest
from fleet_rlm.sandbox.spec import SandboxSpec
from fleet_rlm.testing import Emulator

CREATE, LAUNCH, WRITE, STREAM = "POST /sandboxes$", "POST .*/processes$", "POST .*/stdin", "GET .*/logs"
RENEW, DELETE, LOOKUP = "PATCH .*/lifecycle-policy", "DELETE /sandboxes", "GET .*/processes$"
CLOSED = {"version": 2, "block_all": True, "allow_cidrs": []}

ECHO = """
import os, sys
def main():
    os.makedirs(os.environ["FLEET_RLM_ROOT"] + "/transfer", exist_ok=True)
    for line in sys.stdin:
        if line.startswith("!"):
            exec(line[1:])
        elif line.strip():
            print(line, end="")
        sys.stdout.flush()
"""
ECHO_DRIVER = shipping.pack({"__init__.py": "", "supervisor.py": ECHO})


class Inbox:
    def __init__(self):
        self.data, self.resyncs, self.errors = b"", 0, []

    def feed(self, data):
        self.data += data

    def resync(self):
        self.resyncs += 1

    def end(self, error):
        self.errors.append(error)


def provider_for(emulator, **changes):
    options = {"client_class": AsyncDaytona, "api_key": emulator.api_key, "api_url": emulator.url, "region": None}
    return DaytonaProvider(**options | changes)


def count(emulator, method, ending):
    return sum(request.method == method and request.path.endswith(ending) for request in emulator.requests)


def answer(emulator, pattern, status, body, headers=None, times=1):
    async def fault(request, handler):
        return web.json_response({"source": "DAYTONA_API", **body}, status=status, headers=headers)

    emulator.faults._add(pattern, times, fault)


def amend(emulator, pattern, times=1, **changes):
    async def fault(request, handler):
        return web.json_response(json.loads((await handler(request)).body) | changes)

    emulator.faults._add(pattern, times, fault)


def page_of_one(request, name, default):
    return 1 if name == "limit" else int(request.query.get(name, default))


@pytest.fixture
def inbox():
    return Inbox()


@pytest.fixture
def create(emulator, inbox, monkeypatch):
    monkeypatch.setattr(sandbox_module, "packed_driver", lambda: ECHO_DRIVER)
    made = []

    def create(provider=None, *, timeout=60, outage=30, volume=None, **spec):
        provider = provider or provider_for(emulator)
        made.append(provider.create(SandboxRequest(SandboxSpec(**spec), inbox, timeout, outage, volume)))
        return made[-1]

    yield create
    emulator.faults.clear()
    for sandbox in made:
        sandbox.delete()
    assert not emulator.sandboxes


def echo(sandbox, inbox, line=b"hello\n"):
    sandbox.send(line)
    eventually(lambda: line in inbox.data)


class TestBootstrap:
    def run(self, tmp_path, stdin, supervisor, before=""):
        driver = shipping.pack({"__init__.py": "", "supervisor.py": supervisor})
        return subprocess.run(
            [sys.executable, "-c", before + driver.argv[2], *driver.argv[3:]],
            input=stdin(driver.stdin),
            env={"FLEET_RLM_ROOT": str(tmp_path)},
            capture_output=True,
        )

    def test_skips_stray_and_torn_lines_and_leaves_later_ones(self, tmp_path):
        def stdin(source):
            return b"stray\n" + source[:50] + b"\n" + b"A" * (3 * len(source)) + b"\n" + source + b"next\n"

        result = self.run(tmp_path, stdin, "import sys\ndef main(): print(sys.stdin.read().split())")
        assert result.stdout.endswith(b"['next']\n")

    def test_leaves_no_trace_in_path_or_arguments(self, tmp_path):
        result = self.run(tmp_path, bytes, "import sys\ndef main(): print(sys.argv, __name__, sys.path)")
        assert b"['-c'] _fleet_rlm.supervisor" in result.stdout
        assert b"''" not in result.stdout
        assert bytes(tmp_path) not in result.stdout

    def test_says_that_python_is_too_old(self, tmp_path):
        result = self.run(tmp_path, bytes, "", "import sys; sys.version_info = (3, 9); sys.version = '3.9.1 (x)'\n")
        assert (result.stdout, result.stderr) == (b"", b"python3 is version 3.9.1, which is too old\n")


class TestCreate:
    def test_needs_few_requests(self, create, emulator):
        create().delete()
        look_up, *requests = emulator.requests
        assert look_up.path.startswith("/images/")
        steps = [request.path.rpartition("/")[2] for request in requests]
        assert sorted(steps[:-1]) == ["logs", "processes", "processes", "sandboxes", "stdin"]
        assert emulator.requests[-1].method == "DELETE"

    def test_sends_the_spec(self, create, emulator):
        labels = {"team": "a", "fleet-rlm": "no"}
        provider = provider_for(emulator, region="earth")
        create(provider, cpu=2, memory_mib=2048, disk_mib=4096, env={"A": "b"}, labels=labels, lease_seconds=90)
        assert emulator.sandboxes[0].body == {
            "cpu": 2,
            "memory_mib": 2048,
            "memory_max_mib": 2048,
            "disk_mib": 4096,
            "disk_max_mib": 4096,
            "env": {"A": "b"},
            "labels": {"team": "a", **owner_labels()},
            "region_id": "earth",
            "lifecycle_policy": {"timeout_seconds": 90, "on_timeout": "delete", "idle_expiry_seconds": -1},
            "wait_seconds": 1,
        }

    @pytest.mark.parametrize(
        ("network", "policy"),
        [
            (False, {"block_all": True}),
            (True, {"block_all": False}),
            ((), {"block_all": True, "allow_cidrs": [], "allow_domains": []}),
            (
                ("*.example.org", "192.0.2.0/24", "198.51.100.7"),
                {
                    "block_all": True,
                    "allow_cidrs": ["192.0.2.0/24", "198.51.100.7/32"],
                    "allow_domains": ["*.example.org"],
                },
            ),
        ],
    )
    def test_network_policy(self, create, emulator, network, policy):
        create(network=network)
        assert emulator.sandboxes[0].body["network_policy"] == policy

    @pytest.mark.parametrize(
        ("spec", "cause"), [({"file_size_mib": 1}, "disk_mib"), ({"env": {"DAYTONA_X": "1"}}, "DAYTONA_")]
    )
    def test_refuses_what_daytona_cannot_do(self, create, emulator, spec, cause):
        with pytest.raises(ConfigurationError, match=cause):
            create(**spec)
        assert emulator.created == 0

    @pytest.mark.parametrize(
        ("policy", "error", "cause"),
        [
            ({}, ConfigurationError, "it was ignored"),
            ({"desired": CLOSED, "error": "no firewall"}, ConfigurationError, "no firewall"),
            ({"desired": CLOSED, "status": "pending"}, SandboxError, "has not applied .* pending"),
        ],
    )
    def test_nothing_runs_under_a_network_policy_that_is_not_applied(self, create, emulator, policy, error, cause):
        answer(emulator, "/network-policy", 200, {"desired_revision": 1, **policy}, {"ETag": "1"}, times=None)
        with pytest.raises(error, match=cause):
            create(network=False, outage=1)
        assert (count(emulator, "POST", "/processes"), emulator.sandboxes) == (0, [])

    def test_a_network_policy_that_comes_late_is_waited_for(self, create, emulator):
        answer(emulator, "/network-policy", 200, {"desired_revision": 1, "desired": CLOSED}, {"ETag": "1"})
        create(network=("example.com",))
        assert count(emulator, "GET", "/network-policy") == 2

    def test_wrong_key_fails_at_once_and_is_never_shown(self, create, emulator):
        key = "dtn_" + "wrong"
        answer(emulator, CREATE, 401, {"code": "UNAUTHORIZED", "message": f"unknown key {key}"})
        with pytest.raises(AuthenticationError, match="DAYTONA_API_KEY") as caught:
            create(provider_for(emulator, api_key=key))
        assert caught.value.__cause__.status_code == 401
        assert key not in "".join(traceback.format_exception(caught.value))
        assert count(emulator, "POST", "/sandboxes") == 1

    def test_quota_is_not_retried(self, create):
        with Emulator(max_sandboxes=0) as full, pytest.raises(QuotaError, match="limit of 0"):
            create(provider_for(full))
        assert count(full, "POST", "/sandboxes") == 1

    def test_unreachable_api_is_named_long_before_the_timeout(self, create, emulator, closed_url, caplog):
        with pytest.raises(SandboxError, match=f"cannot be reached at {closed_url}"):
            create(provider_for(emulator, api_url=closed_url), timeout=900, outage=0.3)
        assert not caplog.records

    def test_passing_failures_are_retried_once_each(self, create, emulator):
        for status in 429, 500, 502, 503:
            emulator.faults.fail(CREATE, status)
        create(outage=3)
        assert (count(emulator, "POST", "/sandboxes"), emulator.created) == (5, 1)

    @pytest.mark.parametrize(
        ("body", "headers"), [({"retry_after_seconds": 3600}, None), ({}, {"Retry-After": "3600"})]
    )
    def test_a_hint_beyond_the_deadline_ends_the_wait(self, create, emulator, body, headers):
        answer(emulator, CREATE, 429, {"code": "RATE_LIMITED", "message": "slow down", **body}, headers)
        with pytest.raises(SandboxError, match="slow down"):
            create()
        assert count(emulator, "POST", "/sandboxes") == 1

    def test_throttling_is_waited_out_and_is_no_outage(self, create, emulator):
        emulator.faults.fail(CREATE, 429, retry_after=1)
        emulator.faults.fail(CREATE, 429)
        began = time.monotonic()
        create(outage=0.9)
        assert time.monotonic() - began >= 1

    @pytest.mark.parametrize("fault", ["lose_reply", "drop_request", "hang"])
    @pytest.mark.parametrize("step", [CREATE, LAUNCH, WRITE, STREAM])
    def test_a_lost_request_or_reply_makes_one_of_everything(self, create, emulator, inbox, fault, step):
        getattr(emulator.faults, fault)(step)
        echo(create(outage=3), inbox)
        assert (emulator.faults.fired, emulator.created, len(emulator.sandboxes[0].processes)) == (1, 1, 1)

    def test_a_process_that_the_lookup_misses_is_not_started_twice(self, create, emulator, inbox):
        emulator.faults.lose_reply(LAUNCH)
        amend(emulator, LOOKUP, times=2, items=[])
        echo(create(), inbox)
        assert (count(emulator, "POST", "/processes"), len(emulator.sandboxes[0].processes)) == (2, 1)

    def test_waits_for_a_slow_boot(self, create, emulator, inbox):
        amend(emulator, CREATE, status="booting")
        echo(create(), inbox)
        assert emulator.requests[2].path.startswith("/sandboxes/")

    def test_a_failed_boot_is_deleted(self, create, emulator):
        amend(emulator, CREATE, status="failed", error="no room on the runner")
        with pytest.raises(SandboxError, match="no room on the runner"):
            create()
        assert (emulator.created, emulator.sandboxes) == (1, [])

    @pytest.mark.parametrize("step", [LAUNCH, WRITE, STREAM])
    def test_lasting_failure_leaves_nothing(self, create, emulator, inbox, step):
        emulator.faults.fail(step, 502, times=None)
        with pytest.raises(SandboxError, match="502"):
            create(outage=0.5, snapshot="bare")
        assert (emulator.created, emulator.sandboxes, inbox.errors) == (1, [], [])

    @pytest.mark.parametrize("step", [CREATE, LAUNCH, WRITE, STREAM])
    def test_timeout_leaves_nothing(self, create, emulator, step):
        provider_for(emulator).list_sandboxes()  # opens the client, which must not use up the time
        emulator.faults.delay(step, 1.2)
        with pytest.raises(SandboxError, match=r"timed out|never answered"):
            create(timeout=1)
        assert (emulator.created, emulator.sandboxes) == (1, [])

    @pytest.mark.parametrize("step", [CREATE, LAUNCH, WRITE, STREAM])
    @pytest.mark.parametrize("acted", [False, True])
    def test_ctrl_c_leaves_nothing(self, create, emulator, step, acted):
        async def interrupt(request, handler):
            response = await handler(request) if acted and step != STREAM else None
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.sleep(0.2)
            return await handler(request) if response is None else response

        emulator.faults._add(step, 1, interrupt)
        with pytest.raises(KeyboardInterrupt):
            create()
        assert (emulator.created, emulator.sandboxes) == (1, [])

    def test_a_sandbox_whose_reply_never_came_is_found_and_deleted(self, create, emulator):
        emulator.faults.lose_reply(CREATE)
        emulator.faults.fail(CREATE, 429, retry_after=3600)
        with pytest.raises(SandboxError, match="429"):
            create()
        assert (emulator.created, emulator.sandboxes) == (1, [])


class TestImages:
    def test_a_reference_is_registered_once(self, create, emulator):
        create(image="python:3.13")
        create(image="python:3.13")
        assert [sandbox.source.reference for sandbox in emulator.sandboxes] == ["python:3.13"] * 2
        assert count(emulator, "POST", "/images") == 1

    def test_racing_registrations_both_succeed(self, create, emulator):
        emulator.faults.delay("POST /images", 0.3, times=2)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda _: create(image="python:3.13"), range(2)))
        assert (count(emulator, "POST", "/images"), len(emulator.sandboxes)) == (2, 2)

    def test_similar_references_get_different_names(self):
        assert registered_name("a/b:1") != registered_name("a-b:1")

    def test_waits_for_an_image_that_is_being_built(self, create, emulator):
        answer(emulator, CREATE, 409, {"code": "IMAGE_NOT_READY", "message": "building"})
        amend(emulator, "GET /images/bare", status="building")
        create(snapshot="bare")
        assert count(emulator, "GET", "/images/bare") == 3

    def test_a_failed_pull_is_reported_and_tried_afresh(self, create, emulator):
        for _ in range(2):
            with pytest.raises(ImageError, match=r"'missing:1'.*manifest unknown"):
                create(image="missing:1")
        assert count(emulator, "POST", "/images") == 2

    def test_unknown_snapshot(self, create):
        with pytest.raises(ImageError, match="no snapshot 'nope'"):
            create(snapshot="nope")

    @pytest.mark.parametrize(("default", "wasted"), [(None, 0), ("no-python", 1)])
    def test_an_unusable_default_is_replaced_and_remembered(self, create, inbox, default, wasted):
        with Emulator(default_image=default) as cloud:
            first = create(provider_for(cloud))
            before = count(cloud, "POST", "/sandboxes")
            second = create(provider_for(cloud))
            assert [sandbox.source.reference for sandbox in cloud.sandboxes] == ["python:3.12"] * 2
            assert (count(cloud, "POST", "/sandboxes"), cloud.created) == (before + 1, 2 + wasted)
            assert not inbox.errors
            first.delete()
            second.delete()

    def test_a_python_that_exits_at_once_is_quoted(self, create, monkeypatch):
        old = ECHO_DRIVER._replace(argv=[part.replace("(3, 10)", "(4, 0)") for part in ECHO_DRIVER.argv])
        monkeypatch.setattr(sandbox_module, "packed_driver", lambda: old)
        with pytest.raises(ImageError, match=r"3\.10 or newer.*status 1:\npython3 is version 3\..*too old"):
            create(snapshot="bare")


class TestChannel:
    def test_a_burst_is_joined_into_modest_writes(self, create, emulator, inbox):
        sandbox = create()
        lines = [b"%d %b\n" % (number, b"x" * 1000) for number in range(1000)]
        sandbox.send(b"".join(lines))
        eventually(lambda: len(inbox.data) >= sum(map(len, lines)))
        assert sorted(inbox.data.splitlines(keepends=True)) == sorted(lines)
        assert count(emulator, "POST", "/stdin") <= 6
        assert max(request.size for request in emulator.requests) < channel.WRITE_BYTES * 1.4

    def test_a_write_that_hangs_holds_up_no_other(self, create, emulator, inbox):
        sandbox = create()
        emulator.faults.hang(WRITE)
        sandbox.send(b"first\n")
        eventually(lambda: emulator.faults.fired)
        echo(sandbox, inbox, b"second\n")
        assert inbox.data == b"second\n"

    def test_cut_and_silent_streams_resume_where_they_stopped(self, create, emulator, inbox):
        sandbox = create()
        echo(sandbox, inbox, b"1\n")
        emulator.faults.cut_streams()
        echo(sandbox, inbox, b"2\n")
        emulator.faults.silence_streams()
        sandbox.send(b"3\n")
        sandbox.reconnect()
        eventually(lambda: b"3" in inbox.data)
        assert (inbox.data, inbox.resyncs) == (b"1\n2\n3\n", 0)

    def test_cuts_of_an_idle_stream_add_up_to_no_outage(self, create, emulator, inbox, monkeypatch):
        monkeypatch.setattr(channel, "_HEALTHY_STREAM_SECONDS", 0.1)
        sandbox = create(outage=0.8)
        for _ in range(4):
            time.sleep(0.3)
            emulator.faults.cut_streams()
        echo(sandbox, inbox)

    @pytest.mark.parametrize("step", [WRITE, STREAM])
    @pytest.mark.parametrize(("status", "code"), [(400, "BAD_REQUEST"), (401, "UNAUTHORIZED")])
    def test_a_passing_refusal_of_the_proxy_is_ridden_out(self, create, emulator, inbox, step, status, code):
        sandbox = create()
        answer(emulator, step, status, {"code": code, "message": "no API", "source": "DAYTONA_PROXY"}, times=3)
        emulator.faults.cut_streams()
        sandbox.send(b"hello\n")
        eventually(lambda: inbox.errors or b"hello" in inbox.data)
        assert not inbox.errors

    def test_a_token_that_expires_while_the_api_is_down_is_replaced_later(self, create, emulator, inbox):
        sandbox = create(lease_seconds=86400)
        emulator.faults.fail("/access-token", 503, times=3)
        emulator.advance_clock(7200)
        sandbox.send(b"hello\n")
        eventually(lambda: inbox.errors or b"hello" in inbox.data)
        assert (inbox.errors, emulator.faults.fired) == ([], 3)

    def test_a_lasting_refusal_of_the_proxy_is_quoted(self, create, emulator, inbox):
        sandbox = create(outage=2)
        answer(emulator, WRITE, 401, {"code": "UNAUTHORIZED", "message": "no", "source": "DAYTONA_PROXY"}, times=None)
        sandbox.send(b"hello\n")
        eventually(lambda: inbox.errors)
        assert "proxy keeps refusing: no (401" in str(inbox.errors[0])

    def test_eviction_asks_for_a_resync(self, create, emulator, inbox):
        sandbox = create()
        emulator.faults.evict_logs()
        sandbox.send(b"lost\n")
        eventually(lambda: inbox.resyncs)
        answer(emulator, STREAM, 409, {"code": "CURSOR_EXPIRED", "message": "expired", "source": "DAYTONA_DAEMON"})
        before = inbox.resyncs
        emulator.faults.cut_streams()
        echo(sandbox, inbox)
        assert inbox.resyncs > before
        assert b"lost" not in inbox.data

    def test_exit_reports_status_and_only_the_end_of_stderr(self, create, inbox):
        create().send(b"!print('x' * 10**6, 'last words', file=sys.stderr, flush=True); os._exit(7)\n")
        eventually(lambda: inbox.errors)
        [error] = inbox.errors
        assert isinstance(error, SandboxLost)
        assert "status 7" in str(error)
        assert str(error).endswith("last words")
        assert len(str(error)) < 5000

    def test_an_expired_sandbox_is_gone(self, create, emulator, inbox):
        sandbox = create()
        emulator.advance_clock(601)
        eventually(lambda: inbox.errors)
        assert isinstance(inbox.errors[0], SandboxLost)
        with pytest.raises(SandboxLost, match=r"gone.*lease"):
            sandbox.put("late", [b""], 10)

    def test_deleting_is_not_reported_as_a_loss(self, create, inbox):
        sandbox = create()
        sandbox.delete()
        sandbox.send(b"late\n")
        with pytest.raises(SandboxLost, match="deleted"):
            sandbox.take("late", 1, 10)
        assert not inbox.errors


class TestFiles:
    @pytest.mark.parametrize("content", [b"", bytes(range(256)) * 5000], ids=["empty", "binary"])
    def test_round_trip_despite_failures(self, create, emulator, inbox, content):
        sandbox = create()
        echo(sandbox, inbox)
        for path in "/files/upload", "/files/download":
            emulator.faults.fail(path, 502)
            emulator.faults.lose_reply(path)
        fractions = []
        sandbox.put("data", iter([content[:7], content[7:]]), 30, on_progress=fractions.append)
        assert not content or 0 <= fractions[0] < fractions[-1] == 1
        with sandbox.take("data", len(content), 30) as file:
            assert file.read() == content

    def test_a_stalled_transfer_is_retried_and_a_slow_one_times_out(self, create, emulator, inbox):
        sandbox = create(outage=3)
        emulator.faults.hang("/files/upload")
        sandbox.put("data", [b"abc"], 30)
        emulator.faults.hang("/files/download")
        with pytest.raises(SandboxError, match=r"more than 0\.2 s"):
            sandbox.take("data", 3, 0.2)

    def test_a_huge_or_missing_file_is_refused_and_the_sandbox_lives(self, create, inbox):
        sandbox = create()
        sandbox.send(b"!open(os.environ['FLEET_RLM_ROOT'] + '/transfer/big', 'w').truncate(2**29); print('made')\n")
        eventually(lambda: b"made" in inbox.data)
        with pytest.raises(SandboxError, match="more than 1,000 bytes"):
            sandbox.take("big", 1000, 30)
        with pytest.raises(SandboxError, match="FILE_NOT_FOUND") as caught:
            sandbox.take("absent", 1000, 30)
        assert not isinstance(caught.value, SandboxLost)
        echo(sandbox, inbox)


class TestVolumes:
    def test_racing_makers_and_a_lost_reply_make_one_bucket(self, create, emulator):
        emulator.faults.delay("POST /volumes", 0.3)
        emulator.faults.lose_reply("POST /volumes")
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda _: create(volume="notes"), range(2)))
        first, second = (sandbox.mounts["/mnt/fleet-rlm"] for sandbox in emulator.sandboxes)
        assert first is second and first.object_store and count(emulator, "POST", "/volumes") == 2

    def test_one_that_is_not_ready_is_waited_for_and_a_broken_one_is_named(self, create, emulator):
        amend(emulator, "POST /volumes", status="creating")
        create(volume="notes")
        assert count(emulator, "GET", "/volumes/notes") == 2
        amend(emulator, "GET /volumes", status="error", error="no bucket")
        with pytest.raises(SandboxError, match="'notes' is broken: no bucket"):
            create(volume="notes")

    def test_disks_that_others_made_are_used_listed_and_deleted(self, create, emulator, inbox):
        names = [f"v{number}" for number in range(102)]

        async def fill():
            async with AsyncDaytona() as client:
                for name in names:
                    await client.v2.volumes.create(name=name)

        asyncio.run(fill())
        create(volume="v1").send(b"!print(os.environ['FLEET_RLM_VOLUME_KIND'])\n")
        eventually(lambda: inbox.data == b"folder\n")
        provider = provider_for(emulator)
        emulator.faults.lose_reply("DELETE /volumes")
        provider.delete_volume("v0")
        for name, cause in ("v0", "no volume 'v0'"), ("v1", "in use"):
            with pytest.raises(SandboxError, match=cause):
                provider.delete_volume(name)
        assert provider.list_volumes() == names[1:]


class TestHandingOver:
    def attach(self, emulator, address, inbox):
        return provider_for(emulator).attach(json.loads(json.dumps(address)), inbox, timeout=30, outage_seconds=30)

    def test_the_lease_the_owner_and_the_stream_pass_on(self, create, emulator, inbox):
        sandbox = create(lease_seconds=2, labels={"team": "a"})
        [record] = emulator.sandboxes
        echo(sandbox, inbox, b"1\n")
        emulator.faults.lose_reply("PUT .*/labels")
        address = sandbox.detach(5000)
        sandbox.delete()
        time.sleep(0.6)  # A renewal would have come by now.
        assert (record.lease_seconds, record.labels["fleet-rlm-pid"]) == (5000, "detached")
        assert not is_orphan(record.labels)
        emulator.faults.fail("GET /sandboxes", 502)
        again = self.attach(emulator, address, inbox)
        assert (record.lease_seconds, record.labels) == (2, {"team": "a", **owner_labels()})
        first_end = record.expires_at
        echo(again, inbox, b"2\n")
        eventually(lambda: record.expires_at > first_end)
        assert (inbox.data, inbox.errors) == (b"1\n2\n", [])
        again.delete()

    def test_a_sandbox_that_is_being_deleted_is_lost(self, create, emulator):
        sandbox = create()
        emulator.faults.fail(RENEW, 409)
        with pytest.raises(SandboxLost, match="was deleted"):
            sandbox.detach(5000)

    def test_a_refused_detach_or_attach_loses_nothing(self, create, emulator, inbox):
        sandbox = create()
        emulator.faults.fail(RENEW, 403)
        with pytest.raises(AuthenticationError):
            sandbox.detach(5000)
        echo(sandbox, inbox)
        address = sandbox.detach(5000)
        emulator.faults.fail("PUT .*/labels", 403)
        with pytest.raises(AuthenticationError):
            self.attach(emulator, address, inbox)
        with pytest.raises(ConfigurationError, match="not a handle"):
            self.attach(emulator, {"sandbox": sandbox.id}, inbox)
        self.attach(emulator, address, inbox).delete()


class TestLifetime:
    def test_the_lease_is_renewed_despite_failures(self, create, emulator, inbox):
        emulator.faults.fail(RENEW, 403)
        emulator.faults.fail(RENEW, 502, times=2)
        sandbox = create(lease_seconds=2)
        first_end = emulator.sandboxes[0].expires_at
        eventually(lambda: time.time() > first_end + 0.1)
        echo(sandbox, inbox)
        assert emulator.faults.fired == 3

    def test_delete_is_retried_and_happens_once(self, create, emulator):
        sandbox = create()
        emulator.faults.fail(DELETE, 503)
        emulator.faults.lose_reply(DELETE)
        sandbox.delete()
        sandbox.delete()
        assert (count(emulator, "DELETE", sandbox.id), emulator.sandboxes) == (3, [])

    def test_a_failed_delete_says_so_and_leaves_it_to_the_lease(self, create, emulator):
        sandbox = create(outage=0.5)
        emulator.faults.fail(DELETE, 500, times=None)
        with pytest.raises(SandboxError, match=f"{sandbox.id} could not be deleted"):
            sandbox.delete()
        emulator.advance_clock(601)

    def test_list_and_delete_touch_only_ours(self, emulator):
        async def fill():
            async with AsyncDaytona() as client:
                ours = [(await client.v2.create(labels=owner_labels())).id for _ in range(105)]
                return ours, (await client.v2.create(labels={"team": "other"})).id

        ours, foreign = asyncio.run(fill())
        provider = provider_for(emulator)
        provider.delete_sandbox(ours[0])
        provider.delete_sandbox(ours[0])
        with pytest.raises(SandboxError, match="left alone"):
            provider.delete_sandbox(foreign)
        emulator.faults.fail("/sandboxes/search", 500)
        listed = provider.list_sandboxes()
        assert [(info.id, info.state, info.labels) for info in listed] == [
            (sandbox_id, "started", owner_labels()) for sandbox_id in ours[1:]
        ]
        assert len(emulator.sandboxes) == 105

    @pytest.mark.parametrize(("status", "code"), [(501, "SEARCH_NOT_CONFIGURED"), (404, "NOT_FOUND")])
    def test_a_deployment_without_search_lists_only_ours_on_every_page(
        self, create, emulator, monkeypatch, status, code
    ):
        foreign, *ours = [create() for _ in range(3)]
        next(one for one in emulator.sandboxes if one.id == foreign.id).labels = {}
        monkeypatch.setattr("fleet_rlm.testing.emulator.v2.wire.number", page_of_one)
        answer(emulator, "GET /sandboxes/search", status, {"code": code, "message": "no search"}, times=None)
        assert [one.id for one in provider_for(emulator).list_sandboxes()] == [one.id for one in ours]
        assert count(emulator, "GET", "/sandboxes") == 3

    def test_works_across_fork_and_from_atexit(self, emulator):
        script = """
import atexit, os, sys, types, warnings
from daytona import AsyncDaytona
from fleet_rlm.providers.daytona.v2.provider import DaytonaProvider
from fleet_rlm.sandbox.spec import SandboxSpec

warnings.filterwarnings("ignore", "This process .* is multi-threaded")
from fleet_rlm.sandbox.provider import SandboxRequest
provider = DaytonaProvider(client_class=AsyncDaytona, api_key=sys.argv[1], api_url=sys.argv[2], region=None)
receiver = types.SimpleNamespace(feed=len, resync=print, end=print)
def create():
    atexit.register(provider.create(SandboxRequest(SandboxSpec(), receiver, 30, 30)).delete)
create()
if os.fork():
    assert os.wait()[1] == 0
    print(len(provider.list_sandboxes()))
else:
    create()
"""
        # Each deletion then needs a new connection, and so a look-up of the host's name.
        url = emulator.url.replace("127.0.0.1", "localhost")
        emulator.faults.drop_request(DELETE, times=3)
        command = [sys.executable, "-W", "error::ResourceWarning", "-c", script, emulator.api_key, url]
        result = subprocess.run(command, capture_output=True, text=True)
        assert (result.stdout, result.stderr) == ("1\n", "")
        assert (emulator.created, emulator.sandboxes) == (2, [])


class TestClient:
    def test_is_shared_then_closed_then_opened_again(self, create, emulator, monkeypatch):
        monkeypatch.setattr(clients, "WARM_EVERY_SECONDS", 0.05)
        monkeypatch.setattr(clients, "LINGER_SECONDS", 0.05)
        events = []

        class Watched(AsyncDaytona):
            def __init__(self, config):
                events.append("open")
                super().__init__(config)

            async def close(self):
                await super().close()
                events.append("close")

        with ThreadPoolExecutor() as pool:
            first, *others = pool.map(lambda _: create(provider_for(emulator, client_class=Watched)), range(3))
        for sandbox in others:
            sandbox.delete()
        time.sleep(0.2)
        assert events == ["open"]
        first.delete()
        eventually(lambda: events == ["open", "close"])
        create(provider_for(emulator, client_class=Watched))
        assert events == ["open", "close", "open"]

    def test_a_full_client_is_joined_by_another_and_its_places_are_reused(self, create, emulator, monkeypatch, mocker):
        monkeypatch.setattr(clients, "USERS_PER_CLIENT", 2)
        client_class = mocker.Mock(wraps=AsyncDaytona)
        provider = provider_for(emulator, client_class=client_class)
        first, *_ = [create(provider) for _ in range(4)]
        first.delete()
        create(provider)
        assert client_class.call_count == 2

    def test_address_reaches_the_sdk_and_the_environment_is_left_as_it_was(self, create, monkeypatch, closed_url):
        monkeypatch.setenv("DAYTONA_V2_API_URL", closed_url)
        create()
        assert os.environ["DAYTONA_V2_API_URL"] == closed_url

    def test_one_sandbox_keeps_the_connection_warm_for_a_while(self, create, emulator, monkeypatch):
        monkeypatch.setattr(clients, "WARM_EVERY_SECONDS", 0.1)
        monkeypatch.setattr(clients, "WARM_FOR_SECONDS", 0.5)
        create()
        create()
        before = len(emulator.requests)
        time.sleep(0.8)
        pings = emulator.requests[before:]
        time.sleep(0.3)
        assert len({request.path for request in pings}) == 1
        assert emulator.requests[before:] == pings
