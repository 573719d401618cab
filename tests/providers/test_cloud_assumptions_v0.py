"""What `daytona-v0` assumes of a real server, and what follows if we are wrong. docs/daytona-v0.md has a summary.

These claims come from v0.190.0 of github.com/daytonaio/daytona, its last public release. Paths are under `apps/`.

- A log marks stdout and stderr only for a client that sends its SDK version or `X-Daytona-Split-Output`. It is
  replayed from its first byte: daemon/pkg/session/common.go and log.go.
- A command's input is a pipe that is made late, and its output is copied line by line: daemon/pkg/session/execute.go.
- A failed upload is a 400 with a list of `errors`: daemon/pkg/toolbox/fs/upload_files.go.
- Domains are not applied, and other rules are applied in the background: runner/pkg/docker/create.go and network.go,
  runner/pkg/netrules/set.go. So setting a policy again would prove nothing. For newer runners that request only
  queues a job, which empties the sandbox's rules before it fills them.
- The proxy answers 400, 401 or 307 for a sandbox that is gone, and 400 or 401 also when it could not ask the API. Its
  requests count as activity: proxy/pkg/proxy/get_sandbox_target.go and auth.go.
- A failed start leaves a sandbox that never expires, as only started ones are stopped when idle. Names are unique:
  sandbox.controller.ts, sandbox.service.ts and sandbox.manager.ts, under api/src/sandbox.
- Volumes are object stores that take about 5 s to become ready: volume.service.ts there, and
  runner/pkg/docker/volumes_mountpaths.go.
- What the cloud's tiers allow: docs/src/content/docs/en/network-limits.mdx.

Other people's public code shows that a region's proxy, such as proxy.app-eu.daytona.io, is not under app.daytona.io.
test_sdk_parity.py compares our requests with the SDK's, and the emulator checks its replies against the SDK's models.
"""

import asyncio
import os
import secrets
import time

import pytest

from fleet_rlm import (
    ConfigurationError,
    DaytonaInterpreter,
    DaytonaSandboxRuntime,
    ImageError,
    SandboxLost,
    SandboxSpec,
)
from fleet_rlm.providers.daytona.provider import blocking
from fleet_rlm.providers.daytona.v0 import replies, sandboxes
from fleet_rlm.providers.daytona.v0.client import is_cloud
from fleet_rlm.providers.daytona.v0.specs import creation
from fleet_rlm.providers.daytona.v0.translation import Refused
from fleet_rlm.sandbox.snapshots import SnapshotRecipe

LIVE = pytest.param("live-v0", marks=[pytest.mark.live, pytest.mark.timeout(1200)])
on_both = pytest.mark.parametrize("provider", ["daytona-v0", LIVE], indirect=True)
live_only = pytest.mark.parametrize("provider", [LIVE], indirect=True)


@pytest.fixture
def account(provider):
    return DaytonaSandboxRuntime().provider


@pytest.fixture
def wait(provider, request):
    return request.getfixturevalue("emulator").advance_clock if provider == "daytona-v0" else time.sleep


@on_both
def test_unique_name(account):
    """Two creates with one name make one sandbox, which that name finds.

    If not: after a lost reply, a second sandbox lives for one lease.
    """

    async def create_twice(client, patience):
        body = creation(SandboxSpec(), None)
        create = client.sandboxes.create_sandbox_without_preload_content
        results = await asyncio.gather(
            *(client.fetch(replies.Sandbox, create(body)) for _ in range(2)), return_exceptions=True
        )
        made = [result for result in results if isinstance(result, replies.Sandbox)]
        try:
            assert len(made) == 1 and any(isinstance(result, Refused) for result in results)
            assert (await sandboxes.get(client, body.name)).id == made[0].id
        finally:
            for sandbox in made:
                await sandboxes.delete(client, patience, sandbox.id)

    blocking(create_twice)(account)


@on_both
def test_session_command(provider):
    """Self-hosted, the toolbox is on the API's host or a subdomain and does not redirect. Its shell runs a quoted
    command of many lines, and goes on after it.

    If not: the start fails, or a dead driver is reported only after `outage_seconds`.
    """
    with DaytonaInterpreter() as interp:
        assert interp.execute("6 * 7") == "42"
        with pytest.raises(SandboxLost, match="exited with status 137"):
            interp.execute("import os, time; os.kill(os.getppid(), 9); time.sleep(60)")


@on_both
def test_plain_image(provider):
    """An image with no entrypoint stays up, and takes resources. If not: `image` and the sizes cannot be used."""
    with DaytonaInterpreter(sandbox_spec=SandboxSpec(image="python:3.12", cpu=1, memory_mib=2048)) as interp:
        assert interp.execute("6 * 7") == "42"


@on_both
def test_missing_snapshot(provider):
    """A create that is refused for its snapshot has that word in its message.

    If not: a `ConfigurationError` in place of `ImageError`, and no fallback to `python:3.12`.
    """
    with pytest.raises(ImageError):
        DaytonaInterpreter(sandbox_spec=SandboxSpec(snapshot=f"absent-{secrets.token_hex(4)}")).start()


@on_both
def test_long_lines_and_files(provider):
    """Long lines pass both ways; a chunked upload, a move and `/files/download` work under `/tmp`.

    If not: large values fail.
    """
    data = secrets.token_bytes(5_000_000)
    with DaytonaInterpreter() as interp:
        assert interp.execute("print(text)", {"text": "ż" * 9000}).strip() == "ż" * 9000
        assert interp.execute("SUBMIT(data=data[::-1])", {"data": data}).data == data[::-1]


@on_both
def test_replay(provider):
    """A log that is opened again repeats the same bytes. If not: output is lost and sent again, which is slower."""
    with DaytonaInterpreter() as interp:
        for step in range(3):
            assert interp.execute(f"print({step}, 'x' * 5000)").startswith(f"{step} x")
            interp.session._sandbox.reconnect()


@on_both
def test_detaching(account, wait):
    """Labels and the auto-stop interval can be replaced, a command outlasts its stream, and a stopped sandbox is
    deleted.

    If not: detaching fails, or dead hosts leave sandboxes.
    """
    interp = DaytonaInterpreter(sandbox_spec=SandboxSpec(lease_seconds=60))
    interp.execute("x = 1")
    sandbox_id, handle = interp.session.sandbox_id, interp.detach(keep_seconds=300)
    wait(150)
    interp = DaytonaInterpreter.attach(handle)
    assert interp.execute("x") == "1"
    handle = interp.detach(keep_seconds=60)
    wait(240)
    assert sandbox_id not in [info.id for info in account.list_sandboxes()]
    with pytest.raises(SandboxLost, match="expired"):
        DaytonaInterpreter.attach(handle)


@live_only
def test_renewal(provider):
    """A quiet sandbox outlives a lease of one minute while the host renews it. If not: long runs end."""
    with DaytonaInterpreter(sandbox_spec=SandboxSpec(lease_seconds=60)) as interp:
        interp.execute("x = 1")
        time.sleep(240)
        assert interp.execute("x") == "1"


@on_both
def test_labels_and_deletion(account, wait):
    """The list finds labels within seconds, and the API answers 404 for a deleted sandbox, or gives its state.

    If not: a new sandbox is missing from the list, or its loss is reported late.
    """
    with DaytonaInterpreter() as interp:
        interp.start()
        wait(10)
        assert interp.session.sandbox_id in [info.id for info in account.list_sandboxes()]
        account.delete_sandbox(interp.session.sandbox_id)
        with pytest.raises(SandboxLost, match=r"stopped or deleted|exited with status"):
            interp.execute("import time; time.sleep(100)")


@on_both
@pytest.mark.parametrize("network", [False, ("192.0.2.0/24",), ("example.com",)])
def test_network_policy(provider, network):
    """The reply to a create repeats its policy. That it is then applied is a separate assumption, which the emulator
    cannot test.

    If not: a restriction is refused, or leaks.
    """
    interp = DaytonaInterpreter(sandbox_spec=SandboxSpec(network=network))
    if network == ("example.com",) and not is_cloud(os.environ.get("DAYTONA_API_URL")):
        with pytest.raises(ConfigurationError, match="Self-hosted"):
            interp.start()
        return
    with interp:
        interp.start()
        if provider == "live-v0":
            fetch = "import urllib.request; urllib.request.urlopen('https://example.org', timeout=10)"
            assert interp.run_cell(fetch).error


@on_both
def test_volume(volume_name):
    """The sandbox's user can write to `/mnt/fleet-rlm`, and a closed file is seen at once by another sandbox.

    If not: volumes fail, or reads are stale.
    """
    with DaytonaInterpreter(volume_name=volume_name) as first, DaytonaInterpreter(volume_name=volume_name) as second:
        first.execute("with open(MEMORY_ROOT + '/a', 'w') as file: file.write('1')")
        assert second.execute("print(open(MEMORY_ROOT + '/a').read())").strip() == "1"
        assert second.run_cell("import os; os.rename(MEMORY_ROOT + '/a', MEMORY_ROOT + '/b')").error


@on_both
def test_build(account):
    """A Dockerfile builds with no context, and its log is on the API's host or a subdomain.

    If not: snapshots fail, or build without a log.
    """
    recipe, lines = SnapshotRecipe(f"fleet-rlm-test-{secrets.token_hex(4)}", ("tenacity",)), []
    try:
        assert account.build_snapshot(recipe, lines.append, 900).state == "ready"
        with DaytonaInterpreter(sandbox_spec=SandboxSpec(snapshot=recipe.name)) as interp:
            assert interp.execute("import tenacity; 1") == "1"
    finally:
        account.delete_snapshot(recipe.name)
    assert "cannot be shown" not in lines[0] and any("tenacity" in line for line in lines)
