"""Which paths of a host's folder stay out of a sandbox, so that no change from one may touch them."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from fleet_rlm.errors import WorkspaceError
from fleet_rlm.workspace.local_git import run_git
from fleet_rlm.workspace.selection import parse_ignore_rules

LONGEST_PATH = 4096
_DEEPEST = 100

# With the short names that Windows has for them.
_PRIVATE = re.compile(r"\.git|\.env.*|\.venv|(git|env\w{0,3}|venv)~\d+(\.\w*)?", re.DOTALL)
_UNSEEN_BY_MACOS = re.compile(r"[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_UNSEEN_BY_WINDOWS = re.compile(r"(?<=[^/])[. ]*(:[^/]*)?(?=/|\Z)")


def kept_out(folder: Path, paths: Iterable[str]) -> set[str]:
    """Those of the files that are `.git`, `.env*`, `.venv` or ignored, or lie in such a folder, in any spelling."""
    return set(filter(KeptOut(folder).covers, paths))


def fold(path: str) -> str:
    """The same text for all spellings that macOS or Windows takes for one path."""
    return _UNSEEN_BY_WINDOWS.sub("", _fold_letters(path).replace("\\", "/"))


def _fold_letters(text: str) -> str:
    return unicodedata.normalize("NFC", _UNSEEN_BY_MACOS.sub("", text).upper().casefold())


class KeptOut:
    """The rules of a folder. `ignore_files` gives, by its folder, the content that a `.gitignore` is to have."""

    def __init__(self, root: Path, ignore_files: Mapping[Path, bytes] | None = None) -> None:
        self._root, self._ignore_files = root, ignore_files or {}
        self._rules_in, self._tracked_in = cache(self._read_rules), cache(_tracked_in)
        self._folders_in, self._is_ignored = cache(_folders_in), cache(self._match)
        self._top = next((folder for folder in (root, *root.parents) if _is_repo(folder)), root)
        if self._match(root, is_folder=True, folded=False):  # The user asked for it all the same.
            self._top = root
            self._is_ignored.cache_clear()

    def covers(self, path: str, is_folder: bool = False) -> bool:
        """Whether the path is kept out, in this spelling or another. So is one too long or deep to check."""
        if len(path) > LONGEST_PATH or path.count("/") > _DEEPEST or _is_private(path):
            return True
        is_ignored = self._is_ignored(self._root / path, is_folder, False) or self._is_ignored(
            self._respell(path), is_folder, True
        )
        return is_ignored and not self._is_tracked(self._root / path)

    def files(self, folder: Path | None = None) -> Iterator[Path]:
        """The files and links that are neither private nor ignored."""
        for path in _children(folder or self._root):
            is_folder = path.is_dir() and not path.is_symlink()
            if not _is_private(path.name) and not self._is_ignored(path, is_folder, False):
                yield from self.files(path) if is_folder else [path]

    def hides(self, file: Path) -> bool:
        """Whether the file is ignored as it is spelled."""
        return self._is_ignored(file, False, False) and not self._is_tracked(file)

    def _respell(self, path: str) -> Path:
        """With its folders as the host spells them, as their rules would hold there."""
        found = self._root
        for name in filter(None, fold(path).split("/")):
            found /= self._folders_in(found).get(name, name)
        return found

    def _match(self, path: Path, is_folder: bool, folded: bool) -> bool:
        """As in git, nothing in an ignored folder comes back, and the nearest file with an opinion decides."""
        folders = path.parents[: max(0, len(path.parts) - len(self._top.parts))]
        if len(folders) > 1 and self._is_ignored(path.parent, True, folded):
            return True
        for depth, folder in enumerate(folders, 1):
            name = "/".join(path.parts[-depth:]) + "/" * is_folder
            verdict = self._rules_in(folder, folded).check_file(_fold_letters(name) if folded else name).include
            if verdict is not None:
                return verdict
        return False

    def _read_rules(self, folder: Path, folded: bool) -> GitIgnoreSpec:
        contents = [_read(file) for file in _exclude_files(folder)] if _is_repo(folder) else []
        contents.append(self._ignore_files.get(folder, _read(folder / ".gitignore")))
        text = "\n".join(content.decode("utf-8-sig", "surrogateescape") for content in contents)
        return parse_ignore_rules(re.split(r"\r?\n", _fold_letters(text) if folded else text))

    def _is_tracked(self, path: Path) -> bool:
        repo = next(filter(_is_repo, path.parents), None)
        return repo is not None and path.relative_to(repo).as_posix() in self._tracked_in(repo)


def _is_private(path: str) -> bool:
    return any(map(_PRIVATE.fullmatch, fold(path).split("/")))


def _is_repo(folder: Path) -> bool:
    return os.path.exists(folder / ".git")


def _children(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(folder.iterdir())
    return []


def _folders_in(folder: Path) -> dict[str, str]:
    return {fold(path.name): path.name for path in _children(folder) if os.path.isdir(path)}


def _read(file: Path) -> bytes:
    with suppress(OSError):
        return file.read_bytes()
    return b""


def _exclude_files(repo: Path) -> list[Path]:
    """The user's and the repo's, the weaker first."""
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git/ignore")
    users = _ask_git(repo, "config", "--path", "core.excludesFile") or usual
    return [repo / users, repo / (_ask_git(repo, "rev-parse", "--git-path", "info/exclude") or ".git/info/exclude")]


def _tracked_in(repo: Path) -> set[str]:
    return set(_ask_git(repo, "ls-files", "-z").split("\0"))


def _ask_git(repo: Path, *arguments: str) -> str:
    """Empty if git has no answer, as for a setting that is not set or a `.git` that is no repo."""
    with suppress(WorkspaceError):
        return os.fsdecode(run_git(repo, "--git-dir=.git", *arguments, as_user=True).stdout).removesuffix("\n")
    return ""
