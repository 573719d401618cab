"""`context_paths`, and private repos."""

import base64
import errno
import http.server
import os
import subprocess
import tempfile
from contextlib import suppress

import pytest
from support import http_server

from fleet_rlm import ConfigurationError, DaytonaInterpreter, SandboxError, SandboxLost, WorkspaceError
from fleet_rlm.workspace.repos import check_out, without_credentials
from fleet_rlm.workspace.selection import name_roots, select

LOG = "2026-01-02 03:04:05 café\n  detail\n2026-01-02 03:04:06 end\n"
READ_ALL = "{os.path.relpath(p, CONTEXT_PATHS[0]): open(p, 'rb').read() for p in find_files('*', CONTEXT_PATHS[0])}"


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def contents(interp):
    return interp.run_cell(f"import os\n{READ_ALL}").value


@pytest.mark.contract
def test_files_as_people_save_them_arrive_byte_for_byte_and_read_alike(provider, tmp_path):
    files = {
        "clean.log": LOG.encode(),
        "crlf and bom.log": LOG.replace("\n", "\r\n").encode("utf-8-sig"),
        "sub/résumé.log": LOG.encode(),
        "utf16.log": LOG.encode("utf-16"),
        "empty.log": b"",
    }
    with DaytonaInterpreter(context_paths=[fill(tmp_path / "my logs", files)]) as interp:
        assert contents(interp) == files
        chunks = {
            name: interp.run_cell(f"chunk_by_timestamps(read_file(CONTEXT_PATHS[0] + '/{name}'))") for name in files
        }
    assert len(chunks["clean.log"].value) == 2
    assert chunks["clean.log"].value == chunks["crlf and bom.log"].value == chunks["sub/résumé.log"].value
    assert chunks["empty.log"].value == [] and chunks["utf16.log"].value == chunks["clean.log"].value


def test_a_folder_is_what_git_would_add_without_env_files(tmp_path, git):
    root = fill(
        tmp_path / "project",
        {
            ".gitignore": "\ufeff*.log\r\nbuild/\r\n/app/top.txt\r\n!\r\n",
            "app/.gitignore": "!keep.log\n",
            **dict.fromkeys(["app/a.log", "app/keep.log", "app/top.txt", "app/x/top.txt", "app/x/build/o"], ""),
            **dict.fromkeys(["app/.env", "app/x/.ENV.local", "app/build.py", "build/o.log"], ""),
        },
    )
    git(root, "init", "-q")
    untracked = git(root, "ls-files", "-o", "--exclude-standard", "app").split()
    by_git = {name for name in untracked if ".env" not in name.lower()}
    assert {name for path, name in select(root / "app", "app") if path.is_file()} == by_git
    assert len(by_git) == 4
    assert [name for _, name in select(root / "build", "build")] == ["build", "build/o.log"]
    assert not any(".git/" in name for _, name in select(root, "project"))


def test_an_ignore_rule_with_a_backward_range_means_what_it_does_to_git(tmp_path, git):
    files = dict.fromkeys(["x.a", "x.b", "x.Z", "x.5", "z-a.log"], "")
    root = fill(tmp_path / "root", {".gitignore": "*.[a-Z0-9]\nz-a.log\n", **files})
    git(root, "init", "-q")
    sent = {path.name for path, _ in select(root, "root") if path.is_file()}
    assert sent == set(git(root, "ls-files", "-o", "--exclude-standard").split()) == {".gitignore", "x.b", "x.Z"}


def test_what_cannot_be_sent_is_named_in_a_warning(tmp_path, caplog):
    root = fill(tmp_path / "root", {"a": "1", "../secret": "2"})
    (root / "inside").symlink_to("a")
    (root / "outside").symlink_to("../secret")
    os.mkfifo(root / "pipe")
    with DaytonaInterpreter(context_paths=[root]) as interp:
        assert contents(interp) == {"a": b"1", "inside": b"1"}
    assert f"{root}/outside was left out" in caplog.text and f"{root}/pipe was left out" in caplog.text


def test_paths_keep_their_names_unless_two_share_one(tmp_path):
    fill(tmp_path, dict.fromkeys(["a/app.log", "b/app.log", "a/other.log", "c/b"], ""))
    roots = name_roots([tmp_path / name for name in ("a/app.log", "b/app.log", "a/other.log", "a/app.log")])
    assert [name for _, name in roots] == ["a/app.log", "b/app.log", "other.log"]
    roots = name_roots([tmp_path / name for name in ("a/app.log", "b/app.log", "c/b")])
    assert [name for _, name in roots] == ["a/app.log", f"{tmp_path.name}/b/app.log", "c/b"]


def test_a_missing_path_costs_no_sandbox(emulator, tmp_path):
    with pytest.raises(WorkspaceError, match="absent does not exist"):
        DaytonaInterpreter(context_paths=[tmp_path / "absent"]).start()
    assert emulator.created == 0


@pytest.mark.parametrize("api", ["emulator", "emulator_v0"])
def test_ten_thousand_files_take_few_requests_and_a_second_sync_sends_only_changes(api, request, tmp_path):
    emulator = request.getfixturevalue(api)
    root = fill(tmp_path / "root", {f"{n % 10}/{n}": str(n) for n in range(10_000)})
    with DaytonaInterpreter() as interp:
        interp.start()
        before = len(emulator.requests)
        assert interp.session.update_context([root]) == 10_011
        # While the host waits, its pulse checks are tiny writes, and it keeps its connections warm with GETs.
        assert len([r for r in emulator.requests[before:] if r.size > 200]) <= 5
        (root / "0" / "0").unlink()
        (root / "1" / "1").unlink()
        fill(root, {"1/1/now a folder": "x", "2/2": "changed"})
        assert interp.session.update_context([root]) == 3
        assert interp.session.update_context([root]) == 0
        got = contents(interp)
    assert (len(got), got["1/1/now a folder"], got["2/2"], "0/0" in got) == (9_999, b"x", b"changed", False)


def test_documents_get_a_text_copy(tmp_path, caplog):
    import openpyxl
    from matplotlib.figure import Figure

    root = fill(tmp_path / "docs", {"page.html": "<h1>From HTML</h1>", "broken.pdf": b"%PDF-1.4\n\xff\0"})
    figure = Figure()
    figure.text(0.1, 0.5, "From PDF")
    figure.savefig(root / "report.pdf")
    book = openpyxl.Workbook()
    book.active.append(["From Excel"])
    book.save(root / "book.xlsx")
    with DaytonaInterpreter(context_paths=[root]) as interp:
        got = contents(interp)
    for name, text in {"page.html": b"From HTML", "report.pdf": b"From PDF", "book.xlsx": b"From Excel"}.items():
        assert got[name] == (root / name).read_bytes() and text in got[f"{name}.txt"]
    assert "broken.pdf has no text copy" in caplog.text


@pytest.fixture
def private_url(repo):
    """git's own HTTP server, behind the password `s3cret`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] != "Basic " + base64.b64encode(b"user:s3cret").decode():
                self.wfile.write(b"HTTP/1.0 401 No\r\nWWW-Authenticate: Basic\r\n\r\n")
                return
            path, _, query = self.path.partition("?")
            cgi = {"GIT_PROJECT_ROOT": str(repo), "GIT_HTTP_EXPORT_ALL": "1", "PATH_INFO": path, "QUERY_STRING": query}
            cgi |= {"REQUEST_METHOD": self.command, "CONTENT_TYPE": self.headers["Content-Type"] or ""}
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            reply = subprocess.check_output(["git", "http-backend"], input=body, env=os.environ | cgi)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + reply)

        do_POST = do_GET

    with http_server(Handler) as server:
        yield f"http://user:s3cret@127.0.0.1:{server.server_port}/.git"


def test_a_private_repos_token_is_in_no_sandbox_log_or_error(private_url, caplog, cli):
    caplog.set_level("DEBUG")
    with DaytonaInterpreter(repo_url=private_url) as interp:
        assert interp.session.read_file("version.txt") == "two"
        assert interp.session.run("env | grep s3cret; grep -r s3cret ..")["stdout"] == ""
    wrong = cli("daytona-smoke", "--repo", private_url.replace("s3cret", "s3cret2"))
    assert "Authentication failed" in wrong.stderr
    with pytest.raises(WorkspaceError, match="nope") as caught:
        DaytonaInterpreter(repo_url=private_url, repo_ref="nope").start()
    assert "s3cret" not in caplog.text + wrong.stdout + wrong.stderr + str(caught.value)


def test_a_folder_inside_a_repo_is_not_taken_for_the_repo(repo):
    (repo / "docs").mkdir()
    with pytest.raises(WorkspaceError, match="the folder docs/ of a repo"):
        DaytonaInterpreter(repo_url=repo / "docs").start()


def test_a_text_copy_neither_follows_a_link_nor_spoils_the_upload(tmp_path):
    longest = "n" * 250 + ".html"
    root = fill(tmp_path / "root", {".env": "KEY=s3cret", longest: "<p>text</p>"})
    (root / "page.html").symlink_to(".env")
    with DaytonaInterpreter(context_paths=[root]) as interp:
        assert contents(interp) == {longest: b"<p>text</p>"}


@pytest.mark.parametrize("paths", [".", [""]])
def test_a_slip_does_not_send_the_working_directory(paths):
    with pytest.raises(ConfigurationError, match="list of paths"):
        name_roots(paths)


def test_a_sync_that_failed_half_way_is_made_good(tmp_path, mocker):
    first, second = fill(tmp_path / "first", {"a": "1"}), fill(tmp_path / "second", {"b": "2"})
    with DaytonaInterpreter(context_paths=[first]) as interp:
        mocker.patch.object(interp.session.driver.transfer, "put_files", return_value="@" + "0" * 32)
        with pytest.raises(WorkspaceError):
            interp.session.update_context([second])
        mocker.stopall()
        interp.session.update_context([first])
        assert contents(interp) == {"a": b"1"}


def test_a_later_sync_keeps_the_rest_and_shares_nothing_with_the_users_files(tmp_path):
    root = fill(tmp_path / "root", {"sub/a": "1", "sub/b": "2", "sub/c": "3", "run.sh": "echo ran"})
    (root / "run.sh").chmod(0o700)
    with DaytonaInterpreter(context_paths=[root]) as interp:
        done = interp.session.run("cd ../context/root; echo -n + >> sub/a; mkdir sub/new; ./run.sh")
        fill(root, {"sub/b": "changed", "sub/new": "4"})
        (root / "sub/c").unlink()
        assert interp.session.update_context([root]) == 2
        assert contents(interp) == {"sub/a": b"1+", "sub/b": b"changed", "sub/new": b"4", "run.sh": b"echo ran"}
    assert (done["stdout"], (root / "sub/a").read_text()) == ("ran\n", "1")


@pytest.mark.parametrize("planted", ["context/root/sub", "context/root", "context", "transfer"])
def test_the_host_writes_through_no_link_that_code_has_planted(planted, tmp_path):
    root, outside = fill(tmp_path / "root", {"sub/a": "1"}), fill(tmp_path / "outside", {"a": "mine"})
    with DaytonaInterpreter(context_paths=[root]) as interp:
        assert interp.session.run(f"cd ..; rm -r {planted} && ln -s {outside} {planted}")["ok"]
        fill(root, {"sub/a": "changed", "sub/b": "new"})
        with suppress(SandboxError):
            interp.session.update_context([root])
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"a": "mine"}


def test_no_copy_is_written_through_a_link_that_is_sent_with_it(tmp_path):
    fill(tmp_path, {"file": "sent", "outside/a": "mine"})
    (tmp_path / "link").symlink_to(tmp_path / "outside")
    with DaytonaInterpreter(provider="offline") as interp:
        driver = interp.session.driver
        sent = driver.transfer.put_files([(tmp_path / "link", "x"), (tmp_path / "file", "x/a")])
        driver.unpack(sent, "workspace")
        assert (interp.session.read_file("x/a"), (tmp_path / "outside/a").read_text()) == ("sent", "mine")
        for name in str(tmp_path / "outside/a"), "x/../../a":
            with pytest.raises(WorkspaceError, match="outside the folder"):
                driver.transfer.put_files([(tmp_path / "file", name)])


@pytest.mark.parametrize("kernel_copies", [True, False])
def test_a_file_that_grows_is_sent_as_it_was_and_one_that_shrinks_is_refused(kernel_copies, tmp_path, mocker):
    mocker.patch("fleet_rlm.providers.offline.copying._KERNEL_CHUNK_BYTES", 2**20)
    if not kernel_copies:
        mocker.patch("os.copy_file_range", side_effect=OSError(errno.EXDEV, "Another disk"), create=True)
    text = "".join(f"{n}\n" for n in range(500_000))
    log = fill(tmp_path, {"log": text}) / "log"
    with DaytonaInterpreter(provider="offline") as interp, log.open("ab", buffering=0) as writer:
        driver = interp.session.driver
        driver.unpack(driver.transfer.put_files([(log, "log")], None, lambda _: writer.write(b"more")), "workspace")
        assert interp.session.read_file("log") == text
        with pytest.raises(WorkspaceError, match="shrank"):
            driver.transfer.put_files([(log, "log")], None, lambda _: writer.truncate(0))


def test_a_sandbox_that_is_deleted_during_a_copy_leaves_nothing(tmp_path):
    root = fill(tmp_path, {"a": "1", "b": "2"})
    with DaytonaInterpreter(provider="offline") as interp:
        session = interp.session
        with pytest.raises(SandboxLost):
            session.driver.transfer.put_files([(root / n, n) for n in "ab"], None, lambda _: session.delete())
    assert not os.path.exists(os.path.join(tempfile.gettempdir(), session.sandbox_id))


@pytest.mark.parametrize(
    "form",
    ["http://127.0.0.1:a/s3cret@{}", "http://{}?token=s3cret", "http://s3cret{long}@{}"],
)
def test_a_token_in_any_form_stays_out_of_errors(form, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    closed = os.environ["DAYTONA_V2_API_URL"].removeprefix("http://")
    with pytest.raises(WorkspaceError) as caught:
        check_out(form.format(f"{closed}/repo", long="x" * 5000), None, tmp_path, 30)
    assert "s3cret" not in str(caught.value) and f"{closed}/repo" in str(caught.value)


def test_only_credentials_are_taken_from_an_address():
    assert without_credentials("user:s3cret@host.invalid/repo") == "host.invalid/repo"
    assert without_credentials("http://user:a@s3cret@host.invalid") == "http://host.invalid"
    assert without_credentials("git@host.invalid:repo") == "git@host.invalid:repo"
