"""Markdown that would cost the server far more than its length."""

import pytest

from fleet_rlm.server.page import markdown


@pytest.mark.parametrize(
    "text", ["[" * 100_000, ("|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 300 + "\n") * 5], ids=len
)
def test_what_takes_too_long_stays_text(text, monkeypatch):
    monkeypatch.setattr(markdown, "_SECONDS", 0.01)
    assert markdown.to_html(f"{text}<b>") == f"<pre>{text}&lt;b&gt;</pre>"


def test_a_reference_does_not_multiply_its_address():
    assert markdown.to_html("[a]: https://example.com\n\n" + "[a] " * 100).count("example.com") == 1
