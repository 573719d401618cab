"""Whether skills and playbooks help, as far as the logs show. Each finding says how many runs are behind it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from statistics import mean, median
from typing import Any

from fleet_rlm.runtime.skills.store import EVENTS, TASKS, Store

Row = dict[str, Any]


def report(store: Store) -> list[str]:
    """The findings, one line each."""
    tasks, events = list(store.rows(TASKS)), list(store.rows(EVENTS))
    findings = [line for name, rows in _by(tasks, "scope", "task_sig") for line in _replays(name, rows)]
    for name, rows in _by(events, "scope", "task_sig"):
        kinds = Counter(str(row.get("kind")) for row in rows)
        if (learnt := kinds["learn"] + kinds["edit"]) >= 2 and not kinds["promote"]:
            findings.append(f"THRASH {name}: learnt or edited in {learnt} runs, and never promoted")
    built, sent_back = (sum(row.get("kind") == kind for row in events) for kind in ("compose", "invalidate"))
    if built or sent_back:
        findings.append(
            f"composition: {_count(built, 'run')} built on proven skills; "
            f"{_count(sent_back, 'dependent')} sent back to probation"
        )
    return findings + [line for name, rows in _by(tasks, "scope") for line in _playbook(name, rows)]


def _replays(name: str, rows: list[Row]) -> Iterator[str]:
    fast, slow = (_values(rows, "total_ms", path=path) for path in ("replay", "llm"))
    if fast and slow:
        ratio = median(slow) / max(median(fast), 1)
        verdict = (
            f"REPLAY SPEEDUP {name}: {ratio:.1f}x faster" if ratio > 1 else f"no gain {name}: replay is not quicker"
        )
        yield (
            f"{verdict} (median {median(fast):,.0f} ms over {_count(len(fast), 'replay')}, "
            f"{median(slow):,.0f} ms over {_count(len(slow), 'run')} with the model)"
        )
    if len(rows) >= 2 and all(row.get("path") != "replay" for row in rows):
        reason = f"; the last was not learnt, as {rows[-1]['not_learnt']}" if "not_learnt" in rows[-1] else ""
        yield f"SILENT NON-HELP {name}: {len(rows)} runs, and none by replay{reason}"


def _playbook(name: str, rows: list[Row]) -> Iterator[str]:
    planned = [row | {"seeded": bool(row.get("playbook_seeded"))} for row in rows if row.get("path") != "replay"]
    seeded, plain = (_values(planned, "turns", seeded=seeded) for seeded in (True, False))
    if seeded and plain:
        yield (
            f"STRATEGIC PLAYBOOK {name}: {'HELPS' if mean(seeded) < mean(plain) else 'NOT HELPING'} "
            f"(mean {mean(seeded):.1f} turns over {_count(len(seeded), 'run')} with it, "
            f"{mean(plain):.1f} over {_count(len(plain), 'run')} without)"
        )


def _by(rows: Iterable[Row], *fields: str) -> list[tuple[str, list[Row]]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[field] for field in fields)].append(row)
    return [(f"[{' '.join(key)}]", group) for key, group in groups.items()]


def _values(rows: list[Row], field: str, **wanted: object) -> list[float]:
    """Of completed runs only: one that failed early would look quick."""
    wanted = {"status": "completed", **wanted}
    chosen = (row.get(field) for row in rows if all(row.get(name) == value for name, value in wanted.items()))
    return [value for value in chosen if isinstance(value, int | float)]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
