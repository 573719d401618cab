"""Where a reply's citations stand in it, found by the parser that found them. No turn has to store that."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from pydantic import BaseModel

from fleet_rlm.driver.citations import mentions
from fleet_rlm.driver.helpers.copies import SPARE_SUFFIX, TEXT_SUFFIX, is_text_copy

_ROOT = "/context/"


class Cited(BaseModel):
    """As much of a citation as it takes to find it again."""

    path: str
    line: int
    end_line: int
    host_path: str | None = None


def places(text: str, citations: Sequence[Cited], check_time: Callable[[], object]) -> Iterator[tuple[int, int, int]]:
    """The start and end of each mention in `text`, which is in NFC, and the index of its citation."""
    paths = {_ROOT + cited.path for cited in citations}
    paths |= {path.removesuffix(SPARE_SUFFIX).removesuffix(TEXT_SUFFIX) for path in paths if is_text_copy(path)}
    origins = {_ROOT + cited.path: cited.host_path for cited in citations if cited.host_path}
    by_lines: dict[tuple[int, int], dict[str, int]] = defaultdict(dict)
    for index, cited in enumerate(citations):
        by_lines[cited.line, cited.end_line].setdefault(_ROOT + cited.path, index)
    for start, end, (name, files), lines in mentions(text, paths, [_ROOT], origins, check_time):
        indexes = by_lines[lines]
        found = [indexes[file] for file in files or [_ROOT + name] if file in indexes]
        # A file that is written in two ways, as a.log and logs/a.log, is one citation under the first.
        found += [index for path, index in indexes.items() if name.endswith("/" + path.removeprefix(_ROOT))]
        if found:
            yield start, end, found[0]
