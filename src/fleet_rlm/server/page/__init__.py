"""The web page. `export` and `markdown` work without the server extra; only the routes need it."""

from pathlib import Path

STATIC = Path(__file__).parent / "static"

POLICY = (
    "default-src 'none'; base-uri 'none'; form-action 'none'; "
    "require-trusted-types-for 'script'; trusted-types markdown"
)
"""What the page's and the export's content security policies share."""
