"""A reply as Markdown, without the parts of Markdown that hide or change text."""

import re
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import Markdown, MarkdownElement, TableElement
from rich.table import Table

from fleet_rlm.cli.console import printable

# These would drop `<int>`, a link's target or a backslash, or turn `&#13;` into a control code.
_HIDING = ["html_block", "html_inline", "entity", "escape", "link", "image", "autolink", "reference"]
_CODE = re.compile(r"`+[^`]*`+")
_NOT_EMPHASIS = re.compile(r"__|[\w/]\*+[\w/]|/\*")
"""As in `__init__.py`, `x**2` and `src/*`."""


class _WholeTable(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class Reply(Markdown):
    """Line breaks are kept, and what is too wide is folded."""

    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {"table_open": _WholeTable}

    def __init__(self, text: str) -> None:
        super().__init__("", code_theme="ansi_dark", hyperlinks=False)
        parser = MarkdownIt().enable("table").disable(_HIDING)
        if _NOT_EMPHASIS.search(_CODE.sub("", text)):
            parser.disable("emphasis")
        self.parsed = parser.parse(printable(text))
        for token in (child for block in self.parsed for child in block.children or ()):
            if token.type == "softbreak":
                token.type = "hardbreak"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        return super().__rich_console__(console, options.update(no_wrap=False, overflow="fold"))
