"""Zips, tars and pipes that are named as inputs."""

import bz2
import contextlib
import gzip
import io
import os
import random
import struct
import subprocess
import sys
import tarfile
import tempfile
import threading
import zipfile
import zlib

import pytest
from support import step

from fleet_rlm import DaytonaInterpreter, WorkspaceError, ask
from fleet_rlm.testing import ScriptedLM, ScriptedServer
from fleet_rlm.workspace import unpacking
from fleet_rlm.workspace.unpacking import unpack_archives

LOG = "started\ncafé is open\nERROR No space left\nstopped\n".encode()
CITE_ERRORS = "SUBMIT(answer=' '.join(f\"{hit['path']}:{hit['line']}\" for hit in search_files('ERROR', files)))"
MIB = 2**20


@pytest.fixture(autouse=True)
def left_on_the_host(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return lambda: [*folder.glob("fleet-rlm-unpacked-*"), *folder.glob("fleet-rlm-pipe-*")]


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(data := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def tarred(files, compression=""):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def saved(path, content):
    path.write_bytes(content)
    return path


def files_of(path):
    [archive] = unpack_archives([(path, path.name)])
    start = f".unpacked/{path.name}/"
    return {name.removeprefix(start): file.read_bytes() for file, name in archive if not file.is_dir()}


def cited(*paths, code=CITE_ERRORS):
    result = ask("What failed?", *paths, lm=ScriptedLM([step(code)]))
    assert all(each.verified for each in result.citations)
    assert result.answer == " ".join(f"{each.path}:{each.line}" for each in result.citations)
    return [(each.path, each.line, each.text) for each in result.citations]


def pipe_with(content, path):
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=[content], daemon=True).start()
    return path


@pytest.mark.contract
def test_a_log_gives_the_same_lines_plain_gzipped_zipped_and_in_utf_16(provider, tmp_path, left_on_the_host):
    forms = {
        "app.log": LOG,
        "app.log.gz": gzip.compress(LOG),
        "bundle.zip": zipped({"var/log/app.log": LOG}),
        "wide.log": LOG.decode().replace("\n", "\r\n").encode("utf-16"),
    }
    paths = [saved(tmp_path / name, content) for name, content in forms.items()]
    assert cited(*paths, code=CITE_ERRORS.replace("ERROR", "café|ERROR")) == [
        (name, *line)
        for name in ("app.log", "app.log.gz", "bundle.zip/var/log/app.log", "wide.log")
        for line in ((2, "café is open"), (3, "ERROR No space left"))
    ]
    assert not left_on_the_host()


def test_compressed_logs_and_archives_inside_are_cited_from_the_users_bytes(provider, tmp_path):
    inner = tarred({"log/app.log.1.gz": gzip.compress(LOG)}, "xz")
    bundle = saved(tmp_path / "bundle.zip", zipped({"node.tar.xz": inner, "app.log": LOG}))
    code = "open(find_files('app.log', files)[0], 'w').write('\\n\\nERROR made up')\n" + CITE_ERRORS
    assert cited(bundle, code=code) == [
        ("bundle.zip/app.log", 3, "ERROR No space left"),
        ("bundle.zip/node.tar.xz/log/app.log.1.gz", 3, "ERROR No space left"),
    ]
    for path in "files[0] + '/app.log'", "CONTEXT_PATHS[0] + '/app.log'", "find_files('app.log')[0]":
        assert cited(bundle, code=f"SUBMIT(answer={path} + ':1')") == [("bundle.zip/app.log", 1, "started")]


def test_the_preview_lists_what_is_inside(provider, tmp_path):
    lm = ScriptedLM([step("SUBMIT(answer='Nothing.')")])
    ask("What failed?", saved(tmp_path / "bundle.zip", zipped({"kernel.log": LOG})), lm=lm)
    assert "bundle.zip: an archive" in str(lm.history) and "kernel.log" in str(lm.history)


def test_code_has_the_original_bytes_and_the_helpers_a_folder_that_follows_changes(
    provider, tmp_path, left_on_the_host
):
    bundle = saved(tmp_path / "b.tgz", tarred({"var/a.log": LOG, "old.log": b""}, "gz"))
    names = "[path.partition('b.tgz/')[2] for path in list_files(CONTEXT_PATHS[0])]"
    with DaytonaInterpreter(context_paths=[bundle]) as interp:
        assert interp.run_cell("[open(path, 'rb').read() for path in CONTEXT_PATHS]").value == [bundle.read_bytes()]
        assert interp.run_cell("read_file(CONTEXT_PATHS[0] + '/var/a.log')").value == LOG.decode()
        assert interp.run_cell("len(search_files('ERROR', CONTEXT_PATHS[0] + '/**/*.log'))").value == 1
        assert interp.run_cell(names).value == ["old.log", "var/"]
        assert interp.session.update_context([bundle]) == 0
        interp.session.update_context([saved(bundle, tarred({"new.log": LOG}, "gz"))])
        assert interp.run_cell(names).value == ["new.log"]
    assert not left_on_the_host()


def test_the_agent_lists_searches_reads_and_loads_an_archive(provider, make_agent, tmp_path, left_on_the_host):
    agent = make_agent()
    agent.configure_workspace(context_paths=[saved(tmp_path / "b.zip", zipped({"var/a.log": LOG}))])
    agent.workspace.roots.append(tmp_path)
    agent.workspace.load(str(saved(tmp_path / "c.tar.gz", tarred({"c.log": LOG}, "gz"))), "more")
    assert agent.execute_command("list_files", {"path": "b.zip"})["paths"] == ["b.zip/var/"]
    matches = agent.execute_command("search_files", {"pattern": "ERROR"})["matches"]
    assert [match["path"] for match in matches] == ["b.zip/var/a.log", "more.tar.gz/c.log"]
    for path in "b.zip/var/a.log", "more.tar.gz/c.log", "more/c.log":
        assert "3: ERROR" in agent.execute_command("read_file", {"path": path})["text"]
    agent.workspace.release()
    assert not left_on_the_host()


@pytest.mark.parametrize(
    ("program", "command"),
    [
        ("zip", "zip -qry a.zip ."),
        ("zip", "zip -qry -Z bzip2 a.zip ."),
        ("zip", "zip -qry -fz a.zip ."),
        ("zip", "zip -qr - . -x link | cat > a.zip && zip -qy a.zip link"),
        ("tar", "tar cf a.tar ."),
        ("tar", "tar czf a.tgz --format=posix ."),
        ("bzip2", "tar cjf a.tar.bz2 ."),
        ("xz", "tar cJf a.TAR.XZ ."),
    ],
)
def test_what_the_real_programs_pack_comes_out_without_links_and_secrets(program, command, tmp_path, caplog, needs):
    needs(program)
    wanted = {"var/résumé 日本.log": LOG * 50, f"{'long' * 40}/empty": b"", "report.docx": zipped({"a": b"b"})}
    private = dict.fromkeys([".env", "var/.env.local", ".git/config", "__MACOSX/var/._a", "var/._a"], b"secret")
    for name, content in (wanted | private).items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        saved(tmp_path / "in" / name, content)
    (tmp_path / "in/link").symlink_to(saved(tmp_path / "outside", b"secret"))
    subprocess.run(command.replace(" a.", " ../a."), shell=True, check=True, cwd=tmp_path / "in")
    assert files_of(next(tmp_path.glob("a.*"))) == wanted
    assert "left out: " in caplog.text and "link'" in caplog.text


@pytest.mark.parametrize(
    "name, pack", [("a.zip", zipped), ("a.zip", lambda files: zipped(files, zipfile.ZIP_LZMA)), ("a.tar", tarred)]
)
def test_no_entry_leaves_its_folder(name, pack, tmp_path, caplog):
    names = ["../up", "a/../../up", "..\\up", f"{tmp_path}/abs", "C:\\logs\\win.log", "file", "file/under", "x" * 300]
    found = files_of(saved(tmp_path / name, pack(dict.fromkeys(names, LOG))))
    assert found == dict.fromkeys([f"{tmp_path}/abs"[1:], "logs/win.log", "file"], LOG)
    assert os.listdir(tmp_path) == [name] and not os.listdir(tempfile.gettempdir())
    assert "lead out of it" in caplog.text and "clash" in caplog.text


def test_an_encrypted_or_damaged_one_stays_packed_with_a_warning(tmp_path, caplog):
    whole, tar = zipped({"a": LOG}), tarred({"a": LOG, "b": LOG})
    locked = bytearray(whole)
    locked[whole.index(b"PK\1\2") + 8] |= 1
    bad = [("a.zip", locked, "encrypted"), ("a.zip", whole[:-30], "damaged"), ("a.tar", LOG, "damaged")]
    bad += [("a.tar", tar[:end], "damaged") for end in (0, 520, 1024, 1100)]
    bad += [("a.tar", tar[:1030] + b"?" + tar[1031:], "damaged"), ("a.tgz", gzip.compress(tar)[:-4], "truncated")]
    for name, content, why in bad:
        assert files_of(saved(tmp_path / name, content)) == {}
        assert caplog.messages[-1].startswith(f"{name} is sent as it is") and why in caplog.messages[-1]
        files = {name: bytes(content), "app.log": LOG}
        assert files_of(saved(tmp_path / "outer.zip", zipped(files))) == files
    assert caplog.text.count("was not unpacked") == len(bad)


def test_code_opens_an_encrypted_one_and_the_preview_says_why_it_is_packed(provider, tmp_path, left_on_the_host, needs):
    needs("zip")
    subprocess.run(["zip", "-qjP", "sesame", tmp_path / "a.zip", saved(tmp_path / "app.log", LOG)], check=True)
    code = "import zipfile; SUBMIT(answer=zipfile.ZipFile(CONTEXT_PATHS[0]).read('app.log', b'sesame').decode())"
    result = ask("What failed?", tmp_path / "a.zip", lm=(lm := ScriptedLM([step(code)])))
    assert result.answer.strip() == LOG.decode().strip()
    assert "not unpacked: it is encrypted" in str(lm.history) and not left_on_the_host()


def test_a_tar_of_too_many_files_is_refused_before_most_are_made(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "MAX_ENTRIES", 20)
    monkeypatch.setattr(unpacking, "_ENTRIES_BEFORE_COUNTING", 3)
    files = dict.fromkeys(map(str, range(20)), LOG)
    assert files_of(saved(tmp_path / "a.tgz", tarred(files, "gz"))) == files
    made = []
    monkeypatch.setattr(unpacking._Unpacker, "_place", lambda self, name, *rest: made.append(name))
    with pytest.raises(WorkspaceError, match="more than 20 files"):
        files_of(saved(tmp_path / "a.tgz", tarred(files | {"more": LOG}, "gz")))
    assert len(made) == 3


@pytest.mark.parametrize("name", ["a.tar", "a.tgz", "8.zip", "12.zip", "14.zip"])
def test_damage_anywhere_is_a_clear_error_or_harmless(name, tmp_path, left_on_the_host, caplog):
    files, chance = {"a/é.log": LOG, "b": LOG}, random.Random(0)
    whole = zipped(files, int(name[:-4])) if "zip" in name else tarred(files, "gz" * ("gz" in name))[:3600]
    for _ in range(200):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        with contextlib.suppress(WorkspaceError):  # A damaged size may be a bomb's.
            assert len(files_of(saved(tmp_path / name, damaged))) <= 2
    assert "is sent as it is" in caplog.text and not left_on_the_host()


def test_the_count_and_the_nesting_are_limited(tmp_path, monkeypatch):
    nested = LOG
    for _ in range(unpacking.MAX_NESTING):
        nested = zipped({"a.log" if nested is LOG else "a.zip": nested})
    assert list(files_of(saved(tmp_path / "a.zip", nested)).values()) == [LOG]
    with pytest.raises(WorkspaceError, match="more than 5 deep"):
        files_of(saved(tmp_path / "a.tar", tarred({"a.zip": nested})))
    monkeypatch.setattr(unpacking, "MAX_ENTRIES", 20)
    for files in dict.fromkeys(map(str, range(21)), b""), {"a/" * 21 + "b": b""}:
        with pytest.raises(WorkspaceError, match="more than 20 files"):
            files_of(saved(tmp_path / "a.tar", tarred(files)))


def header(size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo("zeros")
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def zip_claiming(size, method, data):
    """One entry that holds `data` as it is."""
    content = bytearray(zipped({"zeros": data}, zipfile.ZIP_STORED))
    for at in 8, content.rindex(b"PK\1\2") + 10:
        struct.pack_into("<H", content, at, method)
        struct.pack_into("<I", content, at + 14, size)
    return bytes(content)


REFUSE = """
import resource, sys
from pathlib import Path
from fleet_rlm.workspace.unpacking import unpack_archives
from fleet_rlm import DaytonaInterpreter, WorkspaceError
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 100 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
for path in sys.argv[1:]:
    try:
        if path.endswith("lying.zip"):
            assert unpack_archives([(Path(path), "lying.zip")])[0].notes
        else:
            DaytonaInterpreter(provider="offline", context_paths=[path]).start()
    except WorkspaceError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The cap on memory is Linux's")
def test_a_bomb_is_refused_under_caps_on_memory_and_processor_time(tmp_path, left_on_the_host):
    zeros, deflater = gzip.compress(bytes(16 * MIB)), zlib.compressobj(wbits=-15)
    deflated = (deflater.compress(bytes(16 * MIB)) + deflater.flush(zlib.Z_FULL_FLUSH)) * 250
    bombs = {
        "honest.zip": (zip_claiming(4000 * MIB, zipfile.ZIP_DEFLATED, deflated), "bomb"),
        "nested.zip": (zipped({"a.zip": zip_claiming(4000 * MIB, zipfile.ZIP_DEFLATED, deflated)}), "bomb"),
        "lying-bzip2.zip": (zip_claiming(100, zipfile.ZIP_BZIP2, bz2.compress(bytes(16 * MIB)) * 9000), "bomb"),
        "one.tgz": (gzip.compress(header(2**40)) + zeros, "32 GiB"),
        "many.tgz": ((gzip.compress(header(16 * MIB)) + zeros) * 1000, "bomb"),
        "header.tgz": (gzip.compress(header(2**32, tarfile.GNUTYPE_LONGNAME)) + zeros * 256, "header of"),
    }
    paths = [saved(tmp_path / name, content) for name, (content, _) in bombs.items()]
    paths.append(saved(tmp_path / "lying.zip", zip_claiming(100, zipfile.ZIP_DEFLATED, deflated)))
    environment = os.environ | {"TMPDIR": tempfile.gettempdir()}
    done = subprocess.run([sys.executable, "-c", REFUSE, *paths], env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    assert done.stdout.count("\n") == len(bombs)  # The last stops at the size it claims, and so is only damaged.
    for (name, (_, why)), error in zip(bombs.items(), done.stdout.splitlines(), strict=True):
        assert error.startswith(f"{name} cannot be unpacked") and why in error
    assert not left_on_the_host()


def test_pipes_are_cited(provider, tmp_path, left_on_the_host):
    reader, writer = os.pipe()
    os.write(writer, LOG)
    os.close(writer)
    with open(reader):
        assert cited(f"/dev/fd/{reader}", pipe_with(LOG, tmp_path / "api.log")) == [
            (f"pipe-{reader}", 3, "ERROR No space left"),
            ("api.log", 3, "ERROR No space left"),
        ]
        with pytest.raises(WorkspaceError, match="Nothing came through"):
            cited(f"/dev/fd/{reader}")
    assert not left_on_the_host()


def test_an_archive_in_a_pipe_reads_like_a_folder(provider, tmp_path, left_on_the_host):
    packed = {"a": zipped({"x.log": LOG}), "b": tarred({"x.log": LOG}, "gz"), "c": gzip.compress(LOG)}
    found = cited(*(pipe_with(content, tmp_path / name) for name, content in packed.items()))
    assert [path for path, *_ in found] == ["a.zip/x.log", "b.tar.gz/x.log", "c"]
    assert not left_on_the_host()


def test_the_user_is_told_of_each_archive_that_is_not_searched(provider, tmp_path):
    (tmp_path / "logs").mkdir()
    saved(tmp_path / "logs/old.tgz", tarred({"x.log": LOG}, "gz"))
    whole, events = zipped({"x.log": LOG}), []
    paths = tmp_path / "logs", saved(tmp_path / "good.zip", whole), saved(tmp_path / "cut.zip", whole[:-30])
    ask("What failed?", *paths, lm=ScriptedLM([step(CITE_ERRORS)]), on_event=events.append)
    [warning] = [event.text for event in events if event.kind == "warning"]
    assert warning.startswith("Searches leave out archives") and warning.endswith(": logs/old.tgz, cut.zip.")


def test_a_pipe_is_read_once_for_all_the_sandboxes_that_need_it(provider, make_agent, tmp_path):
    factory = DaytonaInterpreter.factory(context_paths=[pipe_with(LOG, tmp_path / "a")])
    agent = make_agent()
    agent.configure_workspace(context_paths=[pipe_with(LOG, tmp_path / "b")])
    for _ in range(2):
        with factory() as interp:
            assert interp.run_cell("read_file(CONTEXT_PATHS[0])").value == LOG.decode()
        assert "3: ERROR" in agent.execute_command("read_file", {"path": "b"})["text"]
        agent.workspace.release()
        agent.configure_workspace(context_paths=[*agent.workspace.context_paths])


@pytest.mark.slow
def test_the_shells_pipes_work_on_the_command_line(left_on_the_host):
    command = """echo ERROR one | "$0" -m fleet_rlm ask Why? /dev/stdin <(printf 'ok\\nERROR two')"""
    with ScriptedServer.cells(CITE_ERRORS) as server:
        settings = server.environment | {"FLEET_RLM_PROVIDER": "offline", "TMPDIR": tempfile.gettempdir()}
        shown = subprocess.check_output(["bash", "-c", command, sys.executable], env=os.environ | settings, text=True)
    assert shown.startswith("stdin:1 pipe-63:2\n") and "ERROR one" in shown and "ERROR two" in shown
    assert not left_on_the_host()


@pytest.mark.slow
def test_an_upload_reads_like_a_folder_and_a_bad_one_can_be_taken_back(chat_server):
    chat = chat_server().chat().create()
    chat.request("PUT", "/uploads/b.zip", content=zipped({"var/a.log": LOG}))
    chat.request("PUT", "/uploads/bad.zip", content=zip_claiming(4000 * MIB, zipfile.ZIP_DEFLATED, LOG))
    assert chat.command("list_files")["message"].startswith("bad.zip cannot be unpacked")
    chat.request("DELETE", "/uploads/bad.zip")
    assert "3: ERROR" in chat.command("read_file", path="b.zip/var/a.log")["result"]["text"]
