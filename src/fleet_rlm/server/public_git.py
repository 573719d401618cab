"""Fetching a repo on a stranger's word, which must use neither this machine's credentials nor its network."""

import re

from fleet_rlm.runtime.agent import web
from fleet_rlm.sandbox.threads import wait_for

# Strict, so that git cannot read another host out of the URL than we do.
_URL = re.compile(r"https://(?:[\w.~%:+=-]+@)?([a-z0-9][a-z0-9.-]*)(?::([1-9]\d{0,4}))?/[\w.~%+/-]*", re.A | re.I)


def public_addresses(url: str) -> tuple[str, int, list[str]]:
    """The URL's host, port and addresses. Raises `OSError` unless all are public."""
    if not (match := _URL.fullmatch(url)):
        raise PermissionError("a shared server fetches only plain https:// URLs")
    try:
        addresses = wait_for(web.resolve(match[1]))
    except UnicodeError:
        addresses = []
    if not addresses or not all(map(web.is_public, addresses)):
        raise PermissionError(f"{match[1]} is not a public address")
    return match[1], int(match[2] or 443), addresses
