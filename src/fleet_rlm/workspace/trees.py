"""The user's working tree as it is now: its files, and a `.git` that tells the same story and holds no secret.

That `.git` is built anew from commits, the index and a few settings. Hooks, remotes and all else stay at home.
"""

import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from time import monotonic

from fleet_rlm.driver.helpers.copies import SPARE_SUFFIX, TEXT_SUFFIX
from fleet_rlm.errors import ConfigurationError, WorkspaceError
from fleet_rlm.hosts import is_junction
from fleet_rlm.sandbox.archives import Entry, is_private
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.workspace.changes import Change, Version
from fleet_rlm.workspace.documents import SUFFIXES
from fleet_rlm.workspace.repos import HISTORY_DEPTH, Git
from fleet_rlm.workspace.selection import LeftOut, leads_out, select

logger = logging.getLogger(__name__)

_LISTING_SECONDS = 120
_GUIDANCE_CHARACTERS = 12_000
_SETTINGS = r"^(core\.(autocrlf|eol|filemode|symlinks)|user\.(name|email))$"
_OTHER_HEADS = "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD"
_SUBMODULE_MODE = "160000"
_PRIVATE_PATHS = ":(glob)**/.env*", ":(glob)**/.env*/**", ":(exclude)*.example"
_INDEXED = re.compile(r"([^\0]*)\0.*\n  mtime: (\d+):(\d+)\n.*\n.*\n  size: (\d+).*\n")


def check_uncommitted(repo_url: StrPath | None, repo_ref: str | None) -> None:
    """Refuse a repo that has no working tree to copy."""
    if not (repo_url and os.path.isdir(os.path.expanduser(repo_url))):
        raise ConfigurationError("uncommitted needs a repo that is a folder on this machine.")
    if repo_ref:
        raise ConfigurationError("uncommitted takes the working tree as it is, so it cannot go with a ref.")


def tree_at(path: StrPath) -> Path:
    """The folder that `uncommitted` means."""
    return Path(path).expanduser().resolve()


def is_repo(folder: Path) -> bool:
    """Whether it is the top of a repo, a linked worktree or a submodule, and git will read it."""
    top = os.path.lexists(folder / ".git") and _git(folder).answer(folder, "rev-parse", "--show-toplevel")
    return bool(top and folder.samefile(top))


def select_tree(root: Path, name: str, left_out: LeftOut = lambda path, why: None) -> Iterator[Entry]:
    """As `select`, but in a repo git decides: it knows the user's own ignore file, and what is tracked all the same."""
    if not is_repo(root):
        yield from select(root, name, left_out)
        return
    yield root, name
    yield from ((root / path, f"{name}/{path}") for path in _listed(root, root, left_out))


def left_behind(url: StrPath, applied: Iterable[Change] = ()) -> str:
    """What to tell the user if a checkout of this repo lacks changes that they have made. It has those `applied`."""
    count = 0
    if is_repo(folder := Path(os.path.expanduser(url))):
        with suppress(WorkspaceError, OSError):
            included = {change.path for change in applied if Version.read(folder / change.path) == change.after}
            count = sum(entry[3:] not in included for entry in _status(folder))
    if not count:
        return ""
    return (
        f"The checkout leaves out your changes to {count:,} file{'s' * (count != 1)}. "
        "To include them, add --uncommitted (uncommitted=True)."
    )


def guidance(folder: Path) -> str:
    """The start of a project's AGENTS.md, for a prompt. A link must not bring in a file that is kept back."""
    path = Path(os.path.realpath(folder / "AGENTS.md"))
    if not (path.is_relative_to(folder.resolve()) and path.suffix == ".md" and path.is_file()):
        return ""
    with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
        text, rest = file.read(_GUIDANCE_CHARACTERS), "\n[The rest is in the file.]" * len(file.read(1))
        return f"The project's AGENTS.md says how to work in it:\n<AGENTS.md>\n{text}{rest}\n</AGENTS.md>"
    return ""


def copy_history(root: Path, target: Path, timeout: float) -> str | None:
    """Put in `target` a `.git` for the tree and for each repo inside it. Returns the commit, if there is one."""
    if not is_repo(root):
        return None
    sent = set(_listed(root, root, lambda path, why: None))
    for path in sent:
        if is_repo(root / path) and not (root / path).is_symlink():
            inside = {other.removeprefix(f"{path}/") for other in sent if other.startswith(f"{path}/")}
            _copy_repo(root / path, target / path, inside, timeout)
    return _copy_repo(root, target, sent, timeout)


def _git(repo: Path, timeout: float = _LISTING_SECONDS) -> Git:
    return Git(str(repo), monotonic() + timeout, settings=())


def _status(repo: Path) -> list[str]:
    """Without filters, since a folder's own `.git` can name any program as one. So can a submodule's."""
    git = _git(repo)
    git.environment.pop("GIT_CONFIG", None)  # It would hide the repo's own settings from the next command.
    keys = [key for key in git.names(repo, "config", "--list", "--name-only") if key.startswith("filter.")]
    first = int(git.environment.get("GIT_CONFIG_COUNT") or 0)
    for number, key in enumerate(keys, first):  # Not by -c, which splits a name at "=".
        git.environment |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": ""}
    git.environment["GIT_CONFIG_COUNT"] = str(first + len(keys))
    options = "--porcelain", "--no-renames", "--untracked-files=all", "--ignore-submodules=dirty"
    return git.names(repo, "status", *options)


def _filtered_and_untouched(git: Git, repo: Path) -> Iterator[str]:
    """By time and size alone, as git would run the filter to compare the content."""
    listing = git.output(repo, "ls-files", "-z", "--debug", "--", ".", ":(exclude,attr:!filter)")
    for path, seconds, fraction, size in _INDEXED.findall(os.fsdecode(listing)):
        with suppress(OSError):
            now = (repo / path).lstat()
            whole, rest = divmod(now.st_mtime_ns, 10**9)
            if (whole, now.st_size % 2**32) == (int(seconds), int(size)) and int(fraction) in (0, rest):
                yield path


def _listed(root: Path, repo: Path, left_out: LeftOut) -> Iterator[str]:
    """Files and folders by their paths in `repo`, each after its parent."""
    folders = {""}
    names = _git(repo).names(repo, "ls-files", "--cached", "--others", "--exclude-standard")
    paths = {PurePosixPath(name) for name in names}
    for name in sorted(map(str, paths.union(*(path.parents[:-1] for path in paths)))):
        (parent, _, last), path = name.rpartition("/"), repo / name
        if parent not in folders or is_private(last) or not os.path.lexists(path):
            continue
        if is_junction(path) or (path.is_symlink() and leads_out(path, root)):
            left_out(path, "it is a link that would lead nowhere in the sandbox")
            continue
        yield name
        if path.is_dir() and not path.is_symlink():
            if is_repo(path):
                yield from (f"{name}/{inner}" for inner in _listed(root, path, left_out))
            else:
                folders.add(name)


def _copy_repo(home: Path, copy: Path, sent: set[str], timeout: float) -> str | None:
    git = _git(home, timeout)
    own, shared, hashing = git.run(
        home, "rev-parse", "--absolute-git-dir", "--git-common-dir", "--show-object-format"
    ).split("\n")
    commit = git.answer(home, "rev-parse", "--verify", "HEAD")
    branch = git.answer(home, "symbolic-ref", "HEAD")
    upstream = git.answer(home, "rev-parse", "--symbolic-full-name", "@{upstream}")
    (copy / ".git" / "info").mkdir(parents=True)
    git.run(copy, "init", "--quiet", "--template=", f"--object-format={hashing}")
    wanted = ["+refs/heads/*:refs/heads/*", *filter(None, [commit, upstream and f"+{upstream}:{upstream}"])]
    for name in (*_OTHER_HEADS, "MERGE_MSG", "index", *(path.name for path in Path(own).glob("sharedindex.*"))):
        with suppress(FileNotFoundError):
            shutil.copy2(Path(own, name), copy / ".git" / name)
            wanted += Path(own, name).read_text().split() if name in _OTHER_HEADS else []
    if commit:
        options = "--quiet", f"--depth={HISTORY_DEPTH}", "--update-shallow", "--update-head-ok", "--no-write-fetch-head"
        git.run(copy, "fetch", *options, "--no-recurse-submodules", "up", *dict.fromkeys(wanted))
    (copy / ".git" / "HEAD").write_bytes(os.fsencode(f"ref: {branch}\n" if branch else f"{commit}\n"))
    if commit and git.answer(copy, "rev-list", "-1", "--all", "--full-history", "--", *_PRIVATE_PATHS):
        logger.warning("A .env file was committed to %s, so the sandbox can read it in the git history.", home)
    settings = [line.partition(" ") for line in git.answer(home, "config", "--get-regexp", _SETTINGS).splitlines()]
    for key, _, value in settings:
        git.run(copy, "config", key, value or "true")
    if upstream:
        for key, value in ("remote", "."), ("merge", upstream):
            git.run(copy, "config", f"branch.{branch.removeprefix('refs/heads/')}.{key}", value)
    _complete_index(git, home, copy, sent, commit)
    excluded = [f"*{suffix}{TEXT_SUFFIX}" for suffix in SUFFIXES] + [f"*{SPARE_SUFFIX}"]
    with suppress(OSError):
        excluded.append(os.fsdecode((home / shared / "info" / "exclude").read_bytes()))
    (copy / ".git" / "info" / "exclude").write_bytes(os.fsencode("\n".join(excluded)))
    shutil.rmtree(copy / ".git" / "logs", ignore_errors=True)
    return commit or None


def _complete_index(git: Git, home: Path, copy: Path, sent: set[str], commit: str) -> None:
    """Add what is staged, and keep git from taking the way that files were sent for the user's changes."""

    def update(*options: str, lines: Iterable[str]) -> None:
        if text := "".join(f"{line}\0" for line in lines):
            git.output(copy, "update-index", "-z", *options, stdin=os.fsencode(text))

    def entries(*command: str) -> list[tuple[list[str], str]]:
        return [(line.partition("\t")[0].split(), line.partition("\t")[2]) for line in git.names(home, *command)]

    index, committed = entries("ls-files", "--stage"), entries("ls-tree", "-r", commit) if commit else []
    private = {path for _, path in index if any(map(is_private, path.split("/")))}
    staged = {blob for (mode, blob, _), path in index if mode != _SUBMODULE_MODE and path not in private}
    if staged := staged - {blob for (_, _, blob), _ in committed}:
        pack = git.output(home, "pack-objects", "--quiet", "--stdout", stdin="\n".join([*staged, ""]).encode())
        git.output(copy, "index-pack", "--stdin", stdin=pack)
    git.run(copy, "update-index", "--no-split-index", "--no-untracked-cache", "--no-fsmonitor")
    update("--force-remove", "--stdin", lines=private)
    update("--index-info", lines=(f"{' '.join(entry)}\t{path}" for entry, path in committed if path in private))
    merged = {path for (_, _, stage), path in index if stage == "0"} - private
    kept_back = {path for path in merged - sent if os.path.lexists(home / path)}
    update("--skip-worktree", "--stdin", lines=kept_back | private & {path for _, path in committed})
    # The sandbox lacks the program, such as LFS, that turns these files into what is stored.
    update("--assume-unchanged", "--stdin", lines=merged.intersection(_filtered_and_untouched(git, home)))
