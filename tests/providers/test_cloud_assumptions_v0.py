"""What `daytona-v0` assumes of a real server. docs/daytona.md lists these, and what follows if one is wrong."""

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
    with DaytonaInterpreter() as interp:
        assert interp.execute("6 * 7") == "42"
        with pytest.raises(SandboxLost, match="exited with status 137"):
            interp.execute("import os, time; os.kill(os.getppid(), 9); time.sleep(60)")


@on_both
def test_plain_image(provider):
    with DaytonaInterpreter(sandbox_spec=SandboxSpec(image="python:3.12", cpu=1, memory_mib=2048)) as interp:
        assert interp.execute("6 * 7") == "42"


@on_both
def test_missing_snapshot(provider):
    with pytest.raises(ImageError):
        DaytonaInterpreter(sandbox_spec=SandboxSpec(snapshot=f"absent-{secrets.token_hex(4)}")).start()


@on_both
def test_long_lines_and_files(provider):
    data = secrets.token_bytes(5_000_000)
    with DaytonaInterpreter() as interp:
        assert interp.execute("print(text)", {"text": "ż" * 9000}).strip() == "ż" * 9000
        assert interp.execute("SUBMIT(data=data[::-1])", {"data": data}).data == data[::-1]


@on_both
def test_replay(provider):
    with DaytonaInterpreter() as interp:
        for step in range(3):
            assert interp.execute(f"print({step}, 'x' * 5000)").startswith(f"{step} x")
            interp.session._sandbox.reconnect()


@on_both
def test_detaching(account, wait):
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
    with DaytonaInterpreter(sandbox_spec=SandboxSpec(lease_seconds=60)) as interp:
        interp.execute("x = 1")
        time.sleep(240)
        assert interp.execute("x") == "1"


@on_both
def test_labels_and_deletion(account, wait):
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
    with DaytonaInterpreter(volume_name=volume_name) as first, DaytonaInterpreter(volume_name=volume_name) as second:
        first.execute("with open(MEMORY_ROOT + '/a', 'w') as file: file.write('1')")
        assert second.execute("print(open(MEMORY_ROOT + '/a').read())").strip() == "1"
        assert second.run_cell("import os; os.rename(MEMORY_ROOT + '/a', MEMORY_ROOT + '/b')").error


@on_both
def test_build(account):
    recipe, lines = SnapshotRecipe(f"fleet-rlm-test-{secrets.token_hex(4)}", ("tenacity",)), []
    try:
        assert account.build_snapshot(recipe, lines.append, 900).state == "ready"
        with DaytonaInterpreter(sandbox_spec=SandboxSpec(snapshot=recipe.name)) as interp:
            assert interp.execute("import tenacity; 1") == "1"
    finally:
        account.delete_snapshot(recipe.name)
    assert "cannot be shown" not in lines[0] and any("tenacity" in line for line in lines)
