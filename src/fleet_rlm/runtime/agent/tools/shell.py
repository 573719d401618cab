"""Reading a shell command without running it: what only looks or tidies, and what might be a check."""

import re

_GIT = r"git(?: -[cC] \S+| --no-pager)*"
LOOKS = "cat|cd|cut|echo|[ef]?grep|find|head|ls|nl|printf|pwd|rg|sed -n|seq|sort|tail|tr|tree|true|uniq|wc|which|yes"
LOOKS += rf"|{_GIT} (?:diff|log|show|status|grep|blame)"
RECORDS = rf"cd|{_GIT} (?:add|commit|status)"
CHORES = rf"{LOOKS}|{RECORDS}|chmod|cp|mkdir|mv|rm|sleep|touch"

_NO_CHECKS = rf"{CHORES}|git|diff|cmp|pgrep|pkill|tee|xargs (?:-\S+ )*grep|:|exit|false"
_KEYWORDS = "case|coproc|do|done|elif|else|esac|fi|for|function|if|in|select|then|time|until|while"
_HEREDOC = re.compile(r"(?<!<)<<-? *['\"]?(\w+)['\"]?(.*)\n(?s:.*?)^\t*\1$", re.MULTILINE)
_TEXT = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*""", re.DOTALL)
_PREAMBLE = re.compile(r"\s*(?:(?:then|do|else|time|[{}]|\w+=\S*)(?:\s+|$))*")


def is_only(programs: str, command: str) -> bool:
    """Whether each part of the command starts with one of `programs`, which is a regex."""
    return all(not text or _is_one_of(programs, text) for text, _ in _simple_commands(command))


def hidden_checks(command: str) -> list[str]:
    """The programs whose failure would matter, and might not show in the command's exit code."""
    parts = _simple_commands(command)
    if all(after in ("&&", "") for _, after in parts):
        return []
    # Watching a program would change what these say of it, and which process `$!` is.
    spared = set(re.findall(r"\b(?:command -[vV]|type|hash) +([\w./+-]+)", command))
    # A condition is a check if it only decides what is printed, and a probe if it decides what is run.
    is_alone = sum(bool(text) and not _is_one_of(f"{_NO_CHECKS}|fi", text) for text, _ in parts) == 1
    watched = set()
    for (text, after), (following, _) in zip(parts, [*parts[1:], ("", "")], strict=True):
        text = re.sub(r"^(?:(?:if|!)\s+)*", "", text) if is_alone else text
        name = next(iter(text.split()), "")
        has_fallback = after == "||" and following and not _is_one_of(_NO_CHECKS, following)
        if after == "&":
            spared.add(name)
        elif not has_fallback and not _is_one_of(f"{_NO_CHECKS}|{_KEYWORDS}", text):
            watched.add(name)
    return sorted(name for name in watched - spared if re.fullmatch(r"[\w./][\w./+-]*", name))


def _is_one_of(programs: str, text: str) -> bool:
    return bool(re.match(rf"(?:{programs})(?:\s|$)", text))


def _simple_commands(command: str) -> list[tuple[str, str]]:
    """Each without its quoted text and leading assignments, and with the operator that follows it."""
    bare = _HEREDOC.sub(r"\2", command)
    bare = _TEXT.sub(lambda text: " " if text[0] == "\\\n" or text[0][0] == "#" else "''", bare).strip()
    bare = re.sub(r"\)[^;&|\n()]*(?:&\d[^;&|\n()]*)?", ")", bare)  # What follows a bracket starts no command.
    pieces = [*re.split(r"(&&|\|\||\|&?|(?<![<>])&(?!>)|\$?\(|[;\n)])", bare), ""]
    texts = (_PREAMBLE.sub("", text, count=1).strip() for text in pieces[::2])
    return list(zip(texts, pieces[1::2], strict=True))
