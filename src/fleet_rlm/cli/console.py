"""Writing to the user's terminal."""

import json
import re
import sys
from typing import NoReturn, TextIO

_CONTROL_CODES = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a sandbox or a model, with its control codes spelled out so that a terminal cannot obey them."""
    return _CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], text)


def write(text: str, stream: TextIO) -> None:
    """A terminal gets printable text. A file or pipe gets the text as it is."""
    stream.write(printable(text) if stream.isatty() else text.encode(errors="backslashreplace").decode())
    stream.flush()


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2, default=str))


def fail(message: str) -> NoReturn:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(1)
