"""Writing to the user's terminal."""

import json
import logging
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NoReturn, TextIO

_CONTROL_CODES = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a sandbox or a model, with its control codes spelled out so that a terminal cannot obey them."""
    return _CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], text)


def write(text: str, stream: TextIO) -> None:
    """A terminal gets printable text. A file or pipe gets the text as it is."""
    stream.write(printable(text) if stream.isatty() else text)
    stream.flush()


def print_json(data: object) -> None:
    """Indented, with what JSON cannot hold as text."""
    print(json.dumps(data, indent=2, default=str))


def print_result(data: object, text: str, *, as_json: bool) -> None:
    """A command's result: `data` as JSON, or else `text`."""
    if as_json:
        print_json(data)
    else:
        write(f"{text}\n", sys.stdout)


def print_rows(rows: Sequence[Mapping[str, object]], *, as_json: bool = False, if_none: str = "") -> None:
    """As a table or as JSON. An empty table is `if_none`, on stderr."""
    if as_json:
        print_json(rows)
    elif not rows:
        print(if_none, file=sys.stderr)
    else:
        table = [[name.upper() for name in rows[0]]]
        table += [[printable(" ".join(str(value).splitlines())) for value in row.values()] for row in rows]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for line in table:
            print("  ".join(map(str.ljust, line, widths)).rstrip())


def fail(message: str) -> NoReturn:
    """Tell the user what is wrong, and exit with 1."""
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(1)


@contextmanager
def exit_on_ctrl_c() -> Iterator[None]:
    """Say that the work was cancelled, and exit as a shell expects."""
    try:
        yield
    except KeyboardInterrupt:
        print("\nCancelled.", file=sys.stderr)
        sys.exit(130)


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("fleet_rlm") and (message := record.getMessage()) not in self._shown:
            self._shown.add(message)
            print(f"Warning: {printable(message)}", file=sys.stderr)


def quiet_libraries(*, shows_events: bool = False) -> None:
    """Show our own warnings, once each, and no library's log. DSPy sets up its own, so call this after importing it."""
    handler = _Warnings()
    if shows_events:
        handler.addFilter(lambda record: not getattr(record, "is_event", False))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in "dspy", "LiteLLM":
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
