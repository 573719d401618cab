"""A model's Markdown as HTML that runs nothing and loads nothing."""

import re
from html import escape
from time import thread_time

from markdown_it import MarkdownIt
from markdown_it.ruler import StateBase
from markdown_it.token import Token

_SECONDS = 1
"""Of processor time. A few pages of brackets or ragged tables would take minutes."""
_WEB_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)


def _check_time(state: StateBase, *_: object) -> bool:
    if thread_time() > state.env["deadline"]:
        raise TimeoutError
    return False


# Each use of a reference would repeat its address, however long.
_PARSER = MarkdownIt("js-default", {"html": False}).disable("reference")
_PARSER.block.ruler.before("table", "time", _check_time, {"alt": ["blockquote"]})  # With `alt`, at each row too.
_PARSER.inline.ruler.before("text", "time", _check_time)


def to_html(text: str) -> str:
    """Text that takes too long to parse is shown as it is."""
    text = text.encode(errors="replace").decode()
    try:
        tokens = _PARSER.parse(text, {"deadline": thread_time() + _SECONDS})
    except TimeoutError:
        return f"<pre>{escape(text)}</pre>"
    for block in tokens:
        for token in block, *(block.children or ()):
            _disarm(token)
    return str(_PARSER.renderer.render(tokens, _PARSER.options, {}))


def _disarm(token: Token) -> None:
    if token.type == "image":  # Its address could carry data away. Plots are shown from the run's own files.
        token.type, token.content = "html_inline", f"<em>{escape(token.content)}</em>"
    elif token.type == "link_open":
        address = str(token.attrs["href"])
        opens = {"href": address, "title": address, "target": "_blank", "rel": "noopener noreferrer"}
        token.attrs = {**opens} if _WEB_ADDRESS.match(address) else {}
    elif style := token.attrs.pop("style", None):  # A table's alignment; the policy allows no inline style.
        token.attrs["class"] = str(style).removeprefix("text-align:")
