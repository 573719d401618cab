"""Fetching a repo on a stranger's word, which must use neither this machine's credentials nor its network."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from fleet_rlm.errors import WorkspaceError
from fleet_rlm.threads import wait_for
from fleet_rlm.workspace import repos, web

# Strict, so that git cannot read another host out of the URL than we do.
_URL = re.compile(r"https://(?:[\w.~%:+=-]+@)?([a-z0-9][a-z0-9.-]*)(?::([1-9]\d{0,4}))?/[\w.~%+/-]*", re.A | re.I)
_KEPT = ("PATH", "LD_LIBRARY_PATH", "GIT_EXEC_PATH", "GIT_SSL_CAINFO", "GIT_SSL_CAPATH", "SSL_CERT_FILE")


def public_environment(url: str) -> dict[str, str]:
    """All of git's environment for this URL. Raises `WorkspaceError` unless its host is public."""
    refused = f"The repo {repos.without_credentials(url)!r} is refused"
    if not (match := _URL.fullmatch(url)):
        raise WorkspaceError(f"{refused}: a shared server fetches only plain https:// URLs.")
    host, port = match[1], match[2] or 443
    try:
        addresses = wait_for(web.resolve(host))
    except (OSError, UnicodeError):
        addresses = []
    if not addresses or not all(map(web.is_public, addresses)):
        raise WorkspaceError(f"{refused}: {host} is not a public address.")
    pinned = ",".join(f"[{address}]" if ":" in address else address for address in addresses)
    return {name: os.environ[name] for name in _KEPT if name in os.environ} | {
        "HOME": os.devnull,  # No .gitconfig and no .netrc.
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_CONFIG_COUNT": "2",
        # A redirect or a second look-up could give another address than the one that was checked.
        "GIT_CONFIG_KEY_0": "http.followRedirects",
        "GIT_CONFIG_VALUE_0": "false",
        "GIT_CONFIG_KEY_1": "http.curloptResolve",
        "GIT_CONFIG_VALUE_1": f"{host}:{port}:{pinned}",
    }


@contextmanager
def public_repos_only() -> Iterator[None]:
    """For the whole process, as an agent fetches its repo again on any thread and at any time."""
    repos.remote_guards.append(public_environment)
    try:
        yield
    finally:
        repos.remote_guards.remove(public_environment)
