"""The lines of large files that hold a needle, from `rg`. It is given the files by name, so it passes over none."""

import os
import re
import subprocess
from collections.abc import Iterator

from .needles import FOLDS, Needles

_OPTIONS = (
    "--no-config --text --encoding=none --no-mmap --threads=1 --line-buffered "
    "--with-filename --null --line-number --byte-offset --no-context-separator"
)
_OUTPUT_LINE = re.compile(rb"([^\0]+)\0(\d+)[:-](\d+)[:-](.*\n)")


class Ripgrep:
    """One process for all the files, whose lines must be asked for in the same order. Its failures are `OSError`s."""

    def __init__(self, needles: Needles, sizes: dict[str, int], context: int) -> None:
        self.sizes = sizes
        pattern = "|".join("".join(_either(chr(byte), needles.blind) for byte in text) for text in needles.texts)
        command = ["rg", *_OPTIONS.split(), f"--context={context}", f"--regexp={pattern}", "--"]
        # A complaint about a file lands among the lines, and so ends the reading before that file is taken as done.
        self._process = subprocess.Popen(
            [*command, *map(_argument, sizes)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._order = {_argument(path): at for at, path in enumerate(sizes)}
        self._ahead = b""

    def lines(self, path: str) -> Iterator[tuple[int, bytes]]:
        assert self._process.stdout
        place = self._order[_argument(path)]
        while output := self._ahead or self._process.stdout.readline():
            self._ahead = b""
            if not (parts := _OUTPUT_LINE.fullmatch(output)) or parts[1] not in self._order:
                raise OSError(output)
            name, number, offset, line = parts.groups()
            if self._order[name] > place:
                self._ahead = output
                return
            if self._order[name] == place:
                # It adds an LF to a last line that has none.
                yield int(number), line[:-1] if int(offset) + len(line) == self.sizes[path] + 1 else line
        if self._process.wait() not in (0, 1):
            raise OSError("rg failed")

    def close(self) -> None:
        with self._process:
            self._process.kill()


def _argument(path: str) -> bytes:
    return os.fsencode(os.path.join(".", path))  # "-" would be the standard input.


def _either(character: str, blind: bool) -> str:
    same = character + character.upper() + FOLDS.get(character, "") if blind else character
    return "[" + "".join(rf"\x{{{ord(each):x}}}" for each in same) + "]"
