"""The first program in a sandbox, run with `python3 -c`: it reads the driver from stdin and becomes it.

Any Python 3 must be able to parse this file, so that an old one can say that it is too old.
"""

import binascii
import json
import os
import sys
import zlib

ALIVE = b"\nfleet-rlm is starting\n"
OLDEST_PYTHON = (3, 10)


def read_sources(size: int) -> "dict[str, str]":
    """Decode the first intact line of this size, and read nothing past it: the rest is the driver's."""
    line = b""
    while True:
        chunk = os.read(0, size - len(line))
        if not chunk:
            sys.exit("stdin closed before the driver arrived")
        line = (line + chunk).rpartition(b"\n")[2]
        if len(line) == size:
            try:
                return dict(json.loads(zlib.decompress(binascii.a2b_base64(line))))
            except (ValueError, zlib.error):
                line = b""


def main() -> None:
    """Write the driver's files, and run it in this process."""
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("python3 is version " + sys.version.split()[0] + ", which is too old")
    os.write(1, ALIVE)
    root = os.environ["FLEET_RLM_ROOT"]
    os.makedirs(root + "/_fleet_rlm/helpers", exist_ok=True)
    for name, source in read_sources(int(sys.argv.pop())).items():
        with open(root + "/_fleet_rlm/" + name, "w", encoding="utf-8") as file:
            file.write(source)
    # The working directory goes too: a file there must not stand in for a module that the driver imports later.
    sys.path[:] = [root, *filter(None, sys.path)]
    __import__("_fleet_rlm")
    sys.path.remove(root)
    __import__("_fleet_rlm.supervisor").supervisor.main()


if __name__ == "__main__":
    main()
