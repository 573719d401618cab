"""Numbers as a message gives them."""

from rich.filesize import decimal


def in_units(size: int) -> str:
    """A number of bytes, such as "2.5 GB"."""
    return decimal(size).replace(".0 ", " ")
