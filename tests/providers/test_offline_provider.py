import os
import queue
import socket
import sys
import tempfile
import threading

import pytest

from fleet_rlm.errors import ConfigurationError, ConfinementError, SandboxError, SandboxLost
from fleet_rlm.providers.offline import launch
from fleet_rlm.providers.offline.provider import OfflineProvider
from fleet_rlm.sandbox.labels import owner_labels
from fleet_rlm.sandbox.provider import SandboxRequest
from fleet_rlm.sandbox.spec import SandboxSpec

ECHO = "while data := os.read(0, 65536): os.write(1, data)"


class Inbox:
    def __init__(self):
        self.data = queue.SimpleQueue()
        self.errors = queue.SimpleQueue()
        self.feed = self.data.put
        self.end = self.errors.put


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    (tmp_path / "temporary").mkdir()
    return tmp_path / "temporary"


@pytest.fixture
def offline(temporary, tmp_path):
    return OfflineProvider(home=tmp_path / "home", allow_unconfined=False)


@pytest.fixture
def inbox():
    return Inbox()


@pytest.fixture
def create(offline, inbox, temporary, monkeypatch):
    """Makes a sandbox in which a few lines stand in for the driver."""
    sandboxes = []
    boot = launch._BOOT.partition("from _fleet_rlm import supervisor")[0]

    def create(driver=ECHO, outage_seconds=60, volume_name=None, **spec):
        monkeypatch.setattr(launch, "_BOOT", f"{boot}import os, time\n{driver}")
        options = {"timeout": 60, "outage_seconds": outage_seconds, "volume_name": volume_name}
        sandboxes.append(offline.create(SandboxRequest(SandboxSpec(**spec), inbox, **options)))
        return sandboxes[-1]

    yield create
    for sandbox in sandboxes:
        sandbox.delete()
    assert not os.listdir(temporary)


def test_bytes_go_both_ways_whatever_the_default_socket_timeout(create, inbox):
    socket.setdefaulttimeout(0)
    try:
        sandbox = create()
    finally:
        socket.setdefaulttimeout(None)
    sandbox.send(b"hello\n")
    assert inbox.data.get(timeout=10) == b"hello\n"
    assert sandbox.isolation.endswith("landlock+seccomp" if sys.platform == "linux" else "seatbelt")


def test_delete_is_quiet_and_leaks_nothing(create, inbox):
    for _ in range(2):  # The second start leaves the fork server.
        create().delete()
    before = set(os.listdir("/dev/fd")), set(threading.enumerate())
    sandbox = create()
    sandbox.delete()
    sandbox.delete()
    sandbox.send(b"late\n")
    assert len(os.listdir("/dev/fd")) <= len(before[0])
    assert set(threading.enumerate()) <= before[1]
    assert inbox.errors.empty()
    with pytest.raises(SandboxLost):
        sandbox.put("late", [b""], 10)


def test_the_end_of_the_driver_is_reported_with_its_last_words(create, inbox):
    create("os.write(2, b'x' * 10**6 + b'last words'); os._exit(3)")
    error = inbox.errors.get(timeout=10)
    assert isinstance(error, SandboxLost)
    assert "status 3" in str(error)
    assert str(error).endswith("last words")
    assert len(str(error)) < 3000


def test_send_gives_up_on_a_driver_that_does_not_read(create, inbox):
    create("time.sleep(600)", outage_seconds=0.05).send(b"x" * 10**7 + b"\n")
    assert "stopped reading" in str(inbox.errors.get_nowait())


def test_the_spec_is_honoured(create, inbox):
    limits = "[resource.getrlimit(kind)[1] >> 20 for kind in (resource.RLIMIT_DATA, resource.RLIMIT_FSIZE)]"
    driver = f"import resource; os.write(1, repr([os.environ['A'], *{limits}]).encode())"
    create(driver, env={"A": "b"}, memory_mib=300, file_size_mib=5, network=False)
    assert inbox.data.get(timeout=10) == b"['b', 300, 5]"


@pytest.mark.parametrize(
    "spec", [{"image": "python:3.12"}, {"cpu": 2}, {"disk_mib": 1}, {"network": True}, {"network": ("example.org",)}]
)
def test_what_cannot_be_honoured_is_refused(create, spec):
    with pytest.raises(ConfigurationError, match=f"SandboxSpec.{next(iter(spec))}: it "):
        create(**spec)


@pytest.mark.parametrize(
    ("boot", "error"),
    [
        ("raise SystemExit", SandboxError),
        ("import time; time.sleep(600)", SandboxError),
        (launch._BOOT.replace("warden.main(", "warden.Confinement.__init__ = None; warden.main("), SandboxError),
        (launch._BOOT.replace("import warden", "import warden, landlock; landlock.abi = int"), ConfinementError),
    ],
    ids=["exits", "hangs", "breaks", "unconfined"],
)
def test_a_failed_start_leaves_nothing(offline, inbox, temporary, monkeypatch, boot, error):
    monkeypatch.setattr(launch, "_BOOT", boot)
    with pytest.raises(error):
        offline.create(SandboxRequest(SandboxSpec(), inbox, timeout=0.2 if "sleep" in boot else 60, outage_seconds=60))
    assert not os.listdir(temporary)


def test_files_go_both_ways(create):
    sandbox = create()
    sandbox.put("file", [b"ab", b"c"], 10)
    with sandbox.take("file", 3, 10) as file:
        assert file.read() == b"abc"
    with pytest.raises(SandboxError, match="at most 2 bytes"):
        sandbox.take("file", 2, 10)


def test_transfers_follow_no_link_and_wait_for_no_fifo(create, temporary, tmp_path):
    sandbox = create()
    secret = tmp_path / "secret"
    secret.write_text("secret")
    transfer = temporary / sandbox.id / "root" / "transfer"
    (transfer / "link").symlink_to(secret)
    (transfer / "folder").mkdir()
    os.mkfifo(transfer / "fifo")

    def refused(name):
        with pytest.raises(SandboxError):
            sandbox.take(name, 100, 10)
        with pytest.raises(SandboxError):
            sandbox.put(name, [b"overwritten"], 10)

    for name in ("link", "folder", "fifo", "..", "../../labels.json", str(secret)):
        refused(name)
    transfer.rename(transfer.with_name("moved"))
    transfer.symlink_to(tmp_path)
    refused("secret")
    assert secret.read_text() == "secret"


def test_sandboxes_are_listed_and_deleted_by_id(create, offline, inbox, temporary):
    doomed, kept = create(labels={"team": "a"}), create()
    listed = {info.id: info for info in offline.list_sandboxes()}
    assert listed.keys() == {doomed.id, kept.id}
    assert (listed[doomed.id].state, listed[doomed.id].labels) == ("started", {"team": "a", **owner_labels()})

    offline.delete_sandbox(doomed.id)
    offline.delete_sandbox(doomed.id)
    assert os.listdir(temporary) == [kept.id]
    assert isinstance(inbox.errors.get(timeout=10), SandboxLost)


def test_a_volume_is_private_and_is_deleted_without_following_links(create, offline, inbox, tmp_path):
    (kept := tmp_path / "kept").mkdir()
    (kept / "file").touch()
    litter = f"os.chdir(os.environ['FLEET_RLM_VOLUME']); os.symlink({str(kept)!r}, 'link'); os.mkdir('locked', 0)"
    create(f"{litter}; os.write(1, os.environ['FLEET_RLM_VOLUME_KIND'].encode())", volume_name="notes")
    assert inbox.data.get(timeout=10) == b"folder"
    volumes = tmp_path / "home" / "volumes"
    assert {path.stat().st_mode & 0o777 for path in (volumes, volumes / "notes")} == {0o700}
    (volumes / "linked").symlink_to(kept)
    assert offline.list_volumes() == ["linked", "notes"]
    for name in offline.list_volumes():
        offline.delete_volume(name)
    for name in ("notes", "..", "../../kept"):
        with pytest.raises(SandboxError, match="no volume"):
            offline.delete_volume(name)
    assert (os.listdir(volumes), os.listdir(kept)) == ([], ["file"])


def test_only_our_own_folders_are_listed_and_deleted(offline, temporary, tmp_path):
    for folder in (temporary / "fleet-rlm-offline-stale", tmp_path / "other"):
        folder.mkdir()
        (folder / "labels.json").write_text("{}")
    (temporary / "fleet-rlm-offline-link").symlink_to(tmp_path / "other")
    assert [(info.id, info.state) for info in offline.list_sandboxes()] == [("fleet-rlm-offline-stale", "stopped")]
    for name in ("fleet-rlm-offline-stale", "fleet-rlm-offline-link", "../other"):
        offline.delete_sandbox(name)
    assert os.listdir(temporary) == ["fleet-rlm-offline-link"]
    assert (tmp_path / "other" / "labels.json").exists()
