"""Which lines of a log start an entry.

A stamp starts an entry when nothing but the usual fields (level, thread, client address) stands before it, so a date
quoted in a traceback does not. Looser layouts would split such entries, and count only in a log that is mostly theirs.
"""

import re
from itertools import islice

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_WEEKDAY = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{0,6},? "
_FRACTION = r"(?:[.,:]\d{1,9})?"
_ZONE = r"(?: ?[AP]M\b)?(?:Z| ?[+-]\d\d:?\d\d|[+-]\d\d)?(?: (?:UTC|GMT|MSK|[ECMP][SD]T|[CEW]ES?T|AE[SD]T|[BIJK]ST)\b)?"
_TIME = rf"\d\d?:\d\d?(?::\d\d?{_FRACTION})?{_ZONE}"
_DATE = (
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?"  # 2024-03-01
    r"|\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?"  # 01.03.2024, 24/03/01
    rf"|\d\d?[-/ ]{_MONTH}[-/ ]\d\d(?:\d\d)?"  # 01/Mar/2024
    rf"|\d{{4}}[-/ ]{_MONTH}[-/ ]\d\d?"  # 2024-Mar-01
    rf"|{_MONTH} \d\d?,? \d{{4}})"  # Mar 01, 2024
)
_SHORT_DATE = rf"(?:{_MONTH}  ?\d\d?|\d\d[-/.]\d\d|\d{{8}}|\d{{6}}|\d{{4}}(?= ))"  # syslog, logcat, MySQL, glog
_DATE_AND_TIME = (
    rf"{_WEEKDAY}{_MONTH}  ?\d\d? {_TIME} \d{{4}}"  # ctime
    rf"|(?:{_WEEKDAY})?(?:{_DATE}|{_SHORT_DATE})(?:[T_:-]|,?  ?| - ){_TIME}"
    rf"|(?:\d\d)?\d\d[01]\d[0-3]\d[T _-][0-2]\d[0-5]\d[0-6]\d{_FRACTION}{_ZONE}"  # 20240301T120000Z
)
_EPOCH = r"[12]\d{9}(?:\d{3}){0,3}(?:\.\d{1,9})?"
_STAMP = rf"{_DATE_AND_TIME}|\d\d?:\d\d:\d\d{_FRACTION}(?![:\da-f]){_ZONE}"

_LEVEL = r"(?i:trace|debug|info|notice|warn(?:ing)?|error|err|severe|crit(?:ical)?|fatal|alert|emerg|panic|log)\b"
_FIELD = (
    rf"(?:{_LEVEL}"
    r"|\[[^\]\n]{0,80}\]"
    r"|\x1b\[[\d;]{0,20}m"  # colour
    r"|[\w.-]{1,80} {1,40}\|"  # docker compose
    r"|<\d{1,3}>(?:1 )?"  # syslog's priority and version
    r"|\d{1,7}:[A-Z] "  # Redis
    r"|[DIWEF](?:,|(?=\d{4}))"  # Ruby, glog
    r"|# Time)"  # MySQL's slow log
)
_FIELDS = rf"(?: (?={_LEVEL}))?(?:{_FIELD}[ \t:|,-]{{0,12}}){{0,6}}?"
_TIME_KEY = r"(?i:[\w@$.]{0,24}(?:time|timestamp|date)|ts|t|@t|created(?:_at)?)"


def _layout(before: str, stamp: str, after: str = r"(?!\d)") -> str:
    return rf"{before}({stamp}){after}"


_USUAL = [
    _layout(rf"{_FIELDS}[\[(\"]?", _STAMP),
    _layout(r"(?:\S{1,255} ){1,6}\[", rf"\d\d/{_MONTH}/\d{{4}}[: ]{_TIME}"),  # Apache, nginx, HAProxy
    _layout(rf'(?:[\w.]{{1,40}}=(?:"[^"\n]*"|[^\s"]*) ){{0,8}}{_TIME_KEY}="?', f"{_STAMP}|{_EPOCH}"),  # logfmt
    _layout(rf"{_FIELDS}\[ {{0,6}}", rf"{_EPOCH}|\d{{1,9}}\.\d{{6}}", r"\]"),  # Nagios, dmesg
    _layout(r"(?:node=\S+ )?type=\S+ msg=audit\(", _EPOCH),
]
_LOOSE = [
    _layout(rf'\{{.*?"{_TIME_KEY}": ?"?', f"{_STAMP}|{_EPOCH}"),  # JSON lines
    _layout(_FIELDS, _EPOCH, r"(?![\w-])"),
    _layout(r"\S.{0,200}?\b", _DATE_AND_TIME),
    _layout(rf"{_FIELDS}\[?", _DATE),
]
_SAMPLE_LINES = 1000


def entry_pattern(log: list[str]) -> re.Pattern[str]:
    """For a log's lines: matches from the start of an entry to its stamp, which is the last group that took part."""
    lines = list(islice((line for line in log if line[:1].strip()), _SAMPLE_LINES))
    layouts = list(_USUAL)
    found = _matching("|".join(layouts), lines)
    for layout in _LOOSE if len(found) <= len(lines) / 2 else ():
        more = _matching(layout, lines) - found
        if len(more) > 4 * len(found) or (0 in more and len(more) >= len(found)):
            layouts.append(layout)
            found |= more
    return re.compile("|".join(layouts))


def _matching(layout: str, lines: list[str]) -> set[int]:
    match = re.compile(layout).match
    return {number for number, line in enumerate(lines) if match(line)}
