"""Patches, merges and applying, on the host alone. `git apply` and `git check-ignore` are the witnesses."""

import errno
import itertools
import json
import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fleet_rlm.errors import ConfigurationError, MergeConflict, WorkspaceError
from fleet_rlm.workspace.applying import apply
from fleet_rlm.workspace.changes import Change, Changes, Tree, Version, reverse
from fleet_rlm.workspace.kept_out import kept_out
from fleet_rlm.workspace.stored_changes import dump_changes, load_changes

LINES = b"".join(b"line %d\n" % number for number in range(20))


def file(content=b"x\n"):
    return Version("file", content)


def link(target):
    return Version("link", os.fsencode(target))


def make(root, files):
    root.mkdir(exist_ok=True)
    for name, version in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if version.mode == "link":
            path.symlink_to(os.fsdecode(version.content))
        else:
            path.write_bytes(version.content)
            path.chmod(0o755 if version.mode == "executable" else 0o644)
    return root


def read(root):
    return {str(path.relative_to(root)): found for path in root.rglob("*") if (found := Version.read(path))}


def between(root, before, after):
    return Changes(Change(Tree("tree", root), name, before.get(name), after.get(name)) for name in before | after)


def git(root, *arguments, stdin=b""):
    done = subprocess.run(["git", *arguments], cwd=root, input=stdin, capture_output=True, check=False)
    assert not done.returncode, done.stderr
    return done.stdout


def refusals(root, before, after):
    """Each refused path with its reason, having seen that nothing changed in or beside the tree."""
    start, names = read(root.parent), set(root.parent.rglob("*"))
    with pytest.raises(MergeConflict) as caught:
        apply(between(root, before, after))
    assert (read(root.parent), set(root.parent.rglob("*"))) == (start, names)
    return caught.value.conflicts


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return make(tmp_path.resolve() / "tree", {})


names = st.sampled_from(["a", "a", "b", "A", "sp ace ", 'q"\\', "new\nline\t", "é", "\udcff", "-x", "*"])
lines = st.sampled_from([b"one\n", b"two\r\n", b"\n", b"end", b"\xff\xfe\n", b"\0", b"-- a\n", b"\r", b"pad \n", LINES])
versions = st.one_of(
    st.builds(Version, st.sampled_from(["file", "executable"]), st.lists(lines, max_size=4).map(b"".join)),
    st.sampled_from([file(LINES), file(b""), link("absent"), link("ab sent")]),
)
trees = st.dictionaries(st.lists(names, min_size=1, max_size=2).map("/".join), versions, max_size=6).map(
    lambda files: {name: version for name, version in files.items() if name.rpartition("/")[0] not in files}
)


@pytest.mark.slow
@given(trees, trees)
@example({"a": link("absent")}, {"a/a": file(), "b": link("absent")})
@example({}, {"sp ace /a": file(b"")})
@example({"a": file(LINES)}, {"a/b": file(LINES)})
@example({"a/b": file(LINES)}, {"a": file(LINES)})
@example({"a": link("absent")}, {"a/b": file()})
@example({"a/b": file()}, {"a": link("absent")})
@example({"a": link("absent")}, {"b": file(b"absent")})
@example({"a": file(LINES)}, {"a": link("absent"), "b": file(LINES)})
def test_the_patch_and_applying_both_give_exactly_the_new_tree(before, after):
    with TemporaryDirectory() as folder:
        ours, gits = (make(Path(folder).resolve() / name, before) for name in ("ours", "gits"))
        changes = load_changes(json.loads(json.dumps(dump_changes(between(ours, before, after)))))
        git(gits, "apply", "--allow-empty", stdin=changes.patch())
        assert read(gits) == after
        assert apply(changes) == changes
        assert read(ours) == after
        assert not apply(changes)
        apply(reverse(changes))
        assert read(ours) == before
        changes.diff().encode()


def test_the_users_git_settings_do_not_change_the_patch(root, monkeypatch):
    changes = between(root, {"é": file(LINES), "b": file(b"\n1\r\n")}, {"new": file(LINES), "b": file(b"\n2\r\n")})
    plain = changes.patch()
    assert b"rename to new" in plain
    settings = b"[core]\nquotePath=false\nabbrev=20\nautocrlf=true\n[diff]\nnoprefix=true\nsuppressBlankEmpty=true\n"
    make(root.parent, {"gitconfig": file(settings), "config/git/attributes": file(b"* binary\n")})
    monkeypatch.setenv("GIT_DIFF_OPTS", "-u0")
    monkeypatch.setenv("GIT_DIR", str(root))
    assert changes.patch() == plain


def test_several_trees_and_a_single_file(root):
    make(root, {"app/a.py": file(), ".env.sample": file()})
    changes = Changes(
        [
            Change(Tree("app", root / "app"), "a.py", file(), None),
            Change(Tree(".env.sample", root / ".env.sample"), "", file(), file(b"\x1b[2J\n")),
        ]
    )
    assert changes.summary() == "2 files changed: .env.sample, app/a.py (deleted)"
    assert "+\\x1b[2J\n" in changes.diff()
    git(root, "apply", "--check", stdin=changes.patch())
    apply(changes)
    assert read(root) == {".env.sample": file(b"\x1b[2J\n")}
    with pytest.raises(MergeConflict, match="save the patch"):
        apply(between(None, {}, {"a": file()}))


def test_a_record_that_is_newer_or_damaged_is_refused():
    with pytest.raises(ConfigurationError, match="Upgrade"):
        load_changes({"version": 2})
    with pytest.raises(WorkspaceError, match="damaged"):
        load_changes({"version": 1, "files": [{"tree": "a"}]})


def test_the_users_edits_permissions_and_index_are_kept(root):
    before = {"a": file(LINES), "key": file(b"key\n"), "run": file()}
    after = {"a": file(LINES + b"theirs\n"), "moved": file(b"key\n"), "run": Version("executable", b"x\n")}
    make(root, before | {"a": Version("executable", b"mine\n" + LINES)})
    git(root, "init")
    git(root, "add", ".")
    for name, permissions in {"a": 0o700, "key": 0o600, "run": 0o640}.items():
        (root / name).chmod(permissions)
    repo = read(root / ".git")
    assert apply(between(root, before, after)).paths == ["a", "key", "moved", "run"]
    assert not apply(between(root, before, after))
    assert (root / "a").read_bytes() == b"mine\n" + LINES + b"theirs\n"
    assert [(root / name).stat().st_mode & 0o777 for name in after] == [0o700, 0o600, 0o750]
    assert read(root / ".git") == repo


def test_a_second_apply_adds_no_second_copy_among_lines_that_repeat(root):
    before, after, mine, both = (
        {"a": file("".join(f"{letter}\n" for letter in text).encode())}
        for text in ("}cbabab____bcb", "}cbabab_____bcb", "}cbab____bcb", "}cbab_____bcb")
    )
    make(root, mine)
    for _ in range(2):
        apply(between(root, before, after))
        assert read(root) == both


def test_a_submodule_has_its_own_rules_and_tracked_files(root):
    git(root, "init")
    make(root, {"sub/kept.log": file(), "sub/.gitignore": file(b"*.log\n")})
    git(root / "sub", "init", f"--separate-git-dir={root}/.git/sub")
    git(root / "sub", "add", "--force", "kept.log")
    make(root, {".git/sub/info/exclude": file(b"mine\n")})
    assert kept_out(root, ["sub/kept.log", "sub/new.log", "sub/mine", "mine"]) == {"sub/new.log", "sub/mine"}


def test_each_conflict_is_named(root):
    before = dict.fromkeys(["line", "gone", "edited", "binary", "fine", "folder/a"], file())
    mine = dict.fromkeys(["line", "edited", "new", "file", "folder/mine"], file(b"mine\n"))
    make(root, mine | {"binary": file(b"\0mine"), "fine": file(), "folder/a": file()})
    after = dict.fromkeys(["line", "gone", "new", "binary", "fine", "file/a", "folder"], file(b"theirs\n"))
    assert set(refusals(root, before, after)) == {"line", "gone", "edited", "new", "binary", "file/a", "folder"}


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize("call", ["rename", "mkdir", "fsync"])
def test_a_failure_at_any_step_changes_nothing(root, monkeypatch, call, error):
    before = {"a": file(), "b/c": file(), "d": file(), "e": file()}
    after = {"a/new/deep": file(), "b": file(), "d": file(b"new\n"), "f": link("d")}
    make(root, before)
    names, real = set(root.rglob("*")), getattr(os, call)
    for step in itertools.count():
        calls = itertools.count()

        def failing(*arguments, calls=calls, step=step):
            if next(calls) != step:
                return real(*arguments)
            if call == "rename" and isinstance(error, KeyboardInterrupt):
                real(*arguments)
            raise error

        monkeypatch.setattr(os, call, failing)
        try:
            apply(between(root, before, after))
            break
        except (MergeConflict, KeyboardInterrupt):
            assert (read(root), set(root.rglob("*"))) == (before, names)
    assert step > 2
    assert read(root) == after


def test_a_save_during_the_apply_is_not_overwritten(root, monkeypatch):
    before = {"a": file(), "b": file()}
    make(root, before)
    monkeypatch.setattr(os, "fsync", lambda _: (root / "b").write_bytes(b"saved\n"))
    with pytest.raises(MergeConflict, match="b: it has just changed"):
        apply(between(root, before, dict.fromkeys(before, file(b"new\n"))))
    assert read(root) == {"a": file(), "b": file(b"saved\n")}


@pytest.mark.parametrize("path", ["../a", "/a", "a/../../b", "a//b", "./a", "a\0"])
def test_a_path_stays_in_its_tree(path):
    with pytest.raises(WorkspaceError, match="not a path inside"):
        Change(Tree("tree"), path, None, file())


def test_nothing_is_written_through_a_link(root):
    make(root.parent, {"beside/a": file(), "tree/out": link("../beside"), "tree/sub/a": file()})
    after = {"out/new": file(), "out/a": file(b"new\n"), "in": link("sub"), "in/new": file()}
    assert set(refusals(root, {"out/a": file()}, after)) == {"out/new", "out/a", "in/new"}
    assert not apply(between(root, {"out/a": file()}, {}))
    assert (root.parent / "beside/a").exists()


@pytest.mark.parametrize(
    "links",
    [
        *({"a": target} for target in ["..", "/", "sub/../..", "C:x", "..\\x", "out/a", "a", "", "x\0"]),
        *({"a": target} for target in [".git/config", ".ENV", "build", "sub/x.log", "to-env"]),
        {"a": "b/..", "b": "."},
        {"a": "b/..", "B": "."},
        {"a": "b/secret", "b": "sub"},
        {"later": "."},
    ],
    ids=ascii,
)
def test_no_link_leaves_the_tree_or_leads_to_what_is_kept_out(root, links):
    make(root, {".gitignore": file(b"build/\n*.log\n/sub/secret\n"), "sub/a": file()})
    make(root, {"out": link("../beside"), "to-env": link(".env"), "mine": link("later/../x")})
    assert next(iter(links)) in refusals(root, {}, {name: link(target) for name, target in links.items()})


def test_links_inside_the_tree_are_made(root):
    after = {"a": file(), "sub/up": link("../a"), "folder": link("sub"), "chain": link("folder/up")}
    apply(between(root, {}, after))
    assert (root / "chain").read_bytes() == b"x\n"


def test_what_was_kept_out_is_refused_in_every_spelling(root):
    git(root, "init", "--template=")
    make(root.parent, {"config/git/ignore": file(b"*.global\n")})
    rules = {".gitignore": "build/\n*.log\n!Keep.log\ncafé\n", "Sub/.gitignore": "inner\n", ".git/info/exclude": "mine"}
    make(root, {name: file(text.encode()) for name, text in rules.items()} | {"tracked.log": file()})
    git(root, "add", "--force", "tracked.log")
    paths = [
        *[".git/config", "a/b/.git", ".GIT/x", ".git./x", ".git /x", "GIT~1/x", ".g\u200cit/x", ".git::$DATA/x"],
        *["a\\.git\\x", ".env", "a/.Env.local", ".envs/a", "ENV~1", ".venv/bin/python", ".VENV", "build/a", "BUILD./a"],
        *["a.log", "a.LOG", "a.log:x", "keep.log", "cafe\u0301", "Sub/inner", "sub/INNER", "mine", "a.global"],
        "deep/" * 600 + "a",
    ]
    assert kept_out(root, [*paths, "Keep.log", "tracked.log", ".gitignore", ".github/a", "env.py"]) == set(paths)
    assert len(refusals(root, {}, dict.fromkeys(paths, file()))) == len(paths)
    assert apply(between(root, {"tracked.log": file()}, {"tracked.log": file(b"new\n")}))


def test_the_ignore_rules_are_gits(root):
    git(root, "init", "--template=")
    make(root.parent, {"gitconfig": file(f"[core]\nexcludesFile={root.parent}/all\n".encode()), "all": file(b"c\n")})
    rules = b"/a\r\nb/**/c\n!a/b\n\\\nd/*\n!d/b\n!d/c\n"
    make(root, {".gitignore": file(rules), "b/.gitignore": file(b"!c\nd/\n")})
    paths = ["/".join(parts) for parts in itertools.product("abcd", repeat=3)]
    ignored = set(git(root, "check-ignore", "--stdin", stdin="\n".join(paths).encode()).decode().split())
    assert kept_out(root, paths) == ignored
    inside = {path[2:] for path in paths if path.startswith("b/")}
    assert kept_out(root / "b", inside) == {path for path in inside if f"b/{path}" in ignored}


def test_a_change_to_the_ignore_rules_gains_nothing(root):
    before = {".gitignore": file(b"secret\n")}
    make(root, before | {"sub/secret": file()})
    assert "secret" in refusals(root, before, {"secret": file()})
    for after in {}, {".gitignore": file(b"secret\n!sub/*\n")}, before | {"sub/.gitignore": file(b"!secret\n")}:
        assert "sub/secret would no longer be ignored" in str(refusals(root, before, after))
    assert refusals(root, {}, {"sub/.gitignore": link("rules"), "sub/rules": file(b"!secret\n")})
    more = between(root, before, {".gitignore": file(b"secret\n*.log\n"), "a.log": file()})
    assert apply(more) == more
    assert not apply(more)
