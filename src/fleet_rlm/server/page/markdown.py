"""A model's Markdown as HTML that runs nothing and loads nothing."""

import re
from collections.abc import Sequence
from html import escape
from time import thread_time
from unicodedata import normalize

from markdown_it import MarkdownIt
from markdown_it.ruler import StateBase
from markdown_it.token import Token
from typing_extensions import override

from fleet_rlm.server.page.places import Cited, places

_SECONDS = 1
"""Of processor time. A few pages of brackets or ragged tables would take minutes."""
_WEB_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)
# Unicode keeps these for a program's own use. They carry a citation's place, index and name through the parser.
_OPEN, _CLOSE, _DUNDER = "\ufdd0", "\ufdd1", "\ufdd2"
_MENTION = re.compile(rf"(?:{_OPEN}|\A)([^{_OPEN}{_CLOSE}]*){_CLOSE}(\d+){_CLOSE}")
_MARKS = re.compile(rf"{_OPEN}|{_CLOSE}(\d+){_CLOSE}")


def _check_deadline(deadline: float) -> None:
    if thread_time() > deadline:
        raise TimeoutError


def _check_time(state: StateBase, *_: object) -> bool:
    _check_deadline(state.env["deadline"])
    return False


class _Parser(MarkdownIt):
    @override
    def normalizeLink(self, url: str) -> str:
        """A citation's mark goes to the end, and is not encoded as a part of the address."""
        marks = "".join(mark[0] for mark in _MARKS.finditer(url))
        return super().normalizeLink(_unmarked(url)) + marks


# Each use of a reference would repeat its address, however long.
_PARSER = _Parser("js-default", {"html": False}).disable("reference")
_PARSER.block.ruler.before("table", "time", _check_time, {"alt": ["blockquote"]})  # With `alt`, at each row too.
_PARSER.inline.ruler.before("text", "time", _check_time)


def to_html(text: str, citations: Sequence[Cited] = ()) -> str:
    """Each mention of a citation has its index in `data-citation`. What takes too long to parse is shown as it is."""
    text = re.sub(f"[{_OPEN}{_CLOSE}{_DUNDER}]", "\ufffd", text.encode(errors="replace").decode())
    deadline = thread_time() + _SECONDS
    try:
        tokens = _PARSER.parse(_marked(text, citations, deadline) if citations else text, {"deadline": deadline})
    except TimeoutError:
        return f"<pre>{escape(text)}</pre>"
    for block in tokens:
        _show_mentions(block.children or [])
        for token in block, *(block.children or ()):
            _disarm(token)
    return _unmarked(_PARSER.renderer.render(tokens, _PARSER.options, {}))


def _marked(text: str, citations: Sequence[Cited], deadline: float) -> str:
    text, parts, done = normalize("NFC", text), [], 0
    for start, end, index in places(text, citations, lambda: _check_deadline(deadline)):
        label = re.sub(r"__(\w+)__\.", rf"{_DUNDER}\1{_DUNDER}.", text[start:end])  # __init__.py is not bold.
        parts += [text[done:start], _OPEN, label, f"{_CLOSE}{index}{_CLOSE}"]
        done = end
    return "".join(parts) + text[done:]


def _unmarked(text: str) -> str:
    return _MARKS.sub("", text).replace(_DUNDER, "__")


def _show_mentions(tokens: list[Token]) -> None:
    """Not within a link, which is pressed as a whole. One such as [here](app.log#L3) is itself the mention."""
    is_in_link = False
    for token in tokens:
        if token.type == "link_open":
            address = str(token.attrs["href"])
            token.meta["citation"] = next(filter(None, _MARKS.findall(address)), None)
            is_in_link = bool(token.meta["citation"] or _WEB_ADDRESS.match(address))
        elif token.type == "link_close":
            is_in_link = False
        elif token.type in ("text", "code_inline") and _CLOSE in token.content and not is_in_link:
            html = _MENTION.sub(r'<span data-citation="\2">\1</span>', escape(token.content))
            token.type, token.content = "html_inline", f"<code>{html}</code>" if token.type == "code_inline" else html


def _disarm(token: Token) -> None:
    if token.type == "image":  # Its address could carry data away. Plots are shown from the run's own files.
        token.type, token.content = "html_inline", f"<em>{escape(token.content)}</em>"
    elif token.type == "link_open":
        address = str(token.attrs["href"])
        opens = {"href": address, "title": address, "target": "_blank", "rel": "noopener noreferrer"}
        cites = {"data-citation": token.meta["citation"]} if token.meta["citation"] else {}
        token.attrs = {**opens} if _WEB_ADDRESS.match(address) else cites
    elif style := token.attrs.pop("style", None):  # A table's alignment; the policy allows no inline style.
        token.attrs["class"] = str(style).removeprefix("text-align:")
