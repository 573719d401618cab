"""A model's Markdown as HTML that runs nothing and loads nothing."""

import re
from html import escape

from markdown_it import MarkdownIt
from markdown_it.token import Token

_PARSER = MarkdownIt("js-default", {"html": False})
_WEB_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)


def to_html(text: str) -> str:
    tokens = _PARSER.parse(text.encode(errors="replace").decode())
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
