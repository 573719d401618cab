"""Which commands are worth a question. It catches slips, not tricks: what confines a command is the sandbox."""

import re
from collections.abc import Mapping
from typing import Any

_SEPARATOR = re.compile(r"[;&|(`\n]|\s-exec\s")
_WRAPPER = r"(?:\w+=\S*|env|exec|command|time|timeout|nohup|xargs|if|then|else|do|[!{]|-\S+|\d\S*|(?:ba|z)?sh)\s+['\"]?"
_START = rf"\s*+(?:{_WRAPPER})*+\\?(?:[\w./]*/)?"
_GIT = r"git\s+(?:-[cC]\s+\S+\s+|--\S+\s+)*"
_COMMANDS = (
    r"rm\b.*\s(?:-[a-qs-zA-QS-Z]*[rR][a-zA-Z]*|--recursive)",
    r"find\b.*\s-delete",
    r"sudo|shred|mkfs|dd",
    rf"{_GIT}(?:push|clean|restore|stash\s+(?:drop|clear))",
    rf"{_GIT}(?:reset.*\s--hard|branch.*\s-D|checkout.*\s(?:--|\.|-f|--force)(?!\S))",
    r"curl|wget|ssh|scp|sftp|rsync|nc|gh",
    r"(?:npm|pnpm|yarn|cargo|uv|poetry)\s+publish|twine\s+upload|docker\s+push",
)
_RISKY = re.compile(rf"{_START}(?:{'|'.join(_COMMANDS)})(?![\w=-])")


def is_risky_command(args: Mapping[str, Any]) -> bool:
    """Whether any part of the argument `command` plainly destroys something or reaches outward."""
    return any(map(_RISKY.match, _SEPARATOR.split(str(args.get("command", "")))))
