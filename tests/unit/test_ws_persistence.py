"""What outlasts a process, on each database."""

import subprocess
import sys

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from chat_server import killable

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.server.storage.database import open_database
from fleet_rlm.server.storage.tables import metadata
from fleet_rlm.testing import say, use_tool

MIGRATIONS = """
import multiprocessing, sys
from fleet_rlm.server.storage.database import open_database
fork = multiprocessing.get_context("fork")
together = fork.Barrier(6)
def migrate():
    together.wait()
    open_database(sys.argv[1]).dispose()
processes = [fork.Process(target=migrate) for _ in range(6)]
for process in processes:
    process.start()
sys.exit(any([process.join() or process.exitcode for process in processes]))
"""


@pytest.mark.slow
def test_after_sigkill_a_finished_turn_is_there_and_a_cut_one_says_so(database_url, chat_server, tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "notes.txt").write_text("old words")
    options = {"database_url": database_url, "lease_seconds": 1, "roots": [str(root)]}
    load, edit = (
        use_tool("load_document", source="notes.txt"),
        use_tool("edit_file", path="notes.txt", old="old", new="new"),
    )
    replies = [say("Saved"), load, edit, use_tool("ask_user", question="Well?")]
    with killable(replies, **options) as first:
        chat = first.chat(open_timeout=100)
        finished = chat.turn("The first message")
        cut = chat.turn("The second", until="hitl_request")
        first.kill()
    server = chat_server(say("Again"), database_url=database_url, roots=[root])
    chat = server.chat(chat.session_id)
    chat.send("resume", after=cut[-1]["id"])
    (last,) = chat.events()
    assert (last["kind"], last["payload"]["code"]) == ("error", "interrupted")
    chat.turn()
    turns = chat.read()["turns"]
    assert [turn["status"] for turn in turns] == ["done", "interrupted", "done"]
    assert (turns[0]["events"], turns[1]["events"]) == (finished, [*cut, last])
    assert all(text in server.lm.requests[0] for text in ("The first message", "The second", "was cut off"))
    assert "new words" in str(chat.command("read_file", path="notes.txt")["result"])


def test_documents_are_back_after_a_restart(database_url, chat_server, tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "notes.txt").write_text("lasting words")
    first = chat_server(database_url=database_url, roots=[root])
    chat = first.chat().create()
    chat.command("load_document", source="notes.txt", alias="notes")
    first.stop()
    chat = chat_server(database_url=database_url, roots=[root]).chat(chat.session_id)
    assert "lasting words" in str(chat.command("read_file", path="notes")["result"])


def test_several_can_migrate_at_once_and_the_schema_is_the_declared_one(database_url):
    subprocess.run([sys.executable, "-c", MIGRATIONS, database_url], check=True)
    with (engine := open_database(database_url)).connect() as db:
        context = MigrationContext.configure(db, opts={"version_table": "fleet_rlm_version"})
        assert compare_metadata(context, metadata) == []
    engine.dispose()


def test_a_newer_schema_is_refused(database_url, sql):
    open_database(database_url).dispose()
    sql("UPDATE fleet_rlm_version SET version_num = 'future'")
    with pytest.raises(ConfigurationError, match="newer fleet-rlm"):
        open_database(database_url)


def test_a_database_that_cannot_be_used_is_reported_without_its_password(tmp_path, closed_url):
    (tmp_path / "junk").write_text("not a database" * 100)
    closed = closed_url.replace("http://", "postgres://ann:hunter22@")
    for url in f"sqlite:///{tmp_path}/junk", "sqlite://", "mysql://ann:hunter22@localhost/x", "hunter22", closed:
        with pytest.raises(ConfigurationError, match=r"DATABASE_URL must|cannot be opened") as raised:
            open_database(url)
        assert "hunter22" not in str(raised.value)
