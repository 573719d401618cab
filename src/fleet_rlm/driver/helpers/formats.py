"""What a file is, by its first bytes: its compression, encoding or binary kind. The host uses this too."""

from __future__ import annotations

import codecs
import re

_UNREAD_COMPRESSION = {
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": ("Zstandard", "zstd -d"),
    rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18": ("LZ4", "lz4 -d"),
    rb"\x1f\x9d": ("compress (.Z)", "uncompress"),
    rb"LZIP\x01": ("lzip", "lzip -d"),
    rb"\x89LZO\0": ("lzop", "lzop -d"),
    rb"\x5d\0\0": ("LZMA", "unlzma"),
    rb"7z\xbc\xaf\x27\x1c": ("7-Zip", "7z x"),
    rb"Rar!\x1a\x07": ("RAR", "unrar x"),
    rb"\xff\x06\0\0sNaPpY": ("Snappy", "snzip -d"),
    rb"\x1f\x8b|\xfd7zXZ\0|BZh\d1AY&SY": ("two layers of compression", "gunzip, bunzip2 or unxz"),
}
_KINDS = {
    rb"PAR1\x15": "a Parquet file",
    rb"SQLite format 3\0": "a SQLite database",
    rb".{8}DUCK\x40\0": "a DuckDB database",
    rb"ARROW1\0": "an Arrow file",
    rb"Obj\x01": "an Avro file",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x89HDF": "an HDF5 file",
    rb"\x89PNG": "a PNG image",
    rb"\xff\xd8\xff": "a JPEG image",
    rb"GIF8[79]a.{0,800}\0": "a GIF image",
    rb"RIFF....WEBP": "a WebP image",
    rb"II\*\0|MM\0\*": "a TIFF image",
    rb"%PDF-.*\0": "a PDF",
    rb"PK\x03\x04": "a zip archive",
    rb".{257}ustar(?:\0|  \0)": "a tar archive",
    rb"\x7fELF": "an ELF program or core dump",
    rb"\xd4\xc3\xb2\xa1|\xa1\xb2\xc3\xd4|\n\r\r\n..\0\0": "a packet capture",
    rb"ElfFile\0": "a Windows event log",
    rb"LPKSHHRH": "a systemd journal",
}
MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # Before UTF-16's, with which it starts.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_WITHOUT_MARK = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}


class BadFile(OSError):
    """A compressed file is truncated, corrupt or a bomb. `strerror` says which, and what to do."""

    def __init__(self, reason: str, path: str | None = None) -> None:
        super().__init__(None, reason, path)

    def __str__(self) -> str:
        return f"{self.filename} cannot be read to its end. {self.strerror}."


def compression_of(head: bytes) -> str | None:
    """By a file's first ten bytes, since stdin has no name, and a download may be unpacked under its old one."""
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return "bzip2"
    return "gzip" if head.startswith(b"\x1f\x8b") else "xz" if head.startswith(b"\xfd7zXZ\0") else None


def encoding_of(head: bytes, given: str | None) -> str:
    """A byte-order mark outranks what was given."""
    if mark := next(filter(head.startswith, MARKS), None):
        return MARKS[mark]
    name = codecs.lookup(given).name if given else "utf-8"
    return _WITHOUT_MARK.get(name, name)


def unread_compression(path: str, head: bytes) -> str | None:
    """If it is compressed in a way that is not read: how, and what to do."""
    found = next((each for start, each in _UNREAD_COMPRESSION.items() if re.match(start, head)), None)
    if not found and path.endswith(".br"):  # Brotli has no signature.
        found = "Brotli", "brotli -d"
    return f"compressed with {found[0]} (unpack it first, with {found[1]})" if found else None


def binary_kind(head: bytes) -> str | None:
    """What it is, unless it is text."""
    if kind := next((kind for start, kind in _KINDS.items() if re.match(start, head, re.DOTALL)), None):
        return kind
    return "binary data, or UTF-16 with no byte-order mark" if b"\0" in head[:1024] else None


def has_signature(head: bytes) -> bool:
    """Whether it starts as a known format does, and so is no text in any encoding."""
    return any(re.match(start, head[:1024], re.DOTALL) for start in (*_UNREAD_COMPRESSION, *_KINDS))


def is_utf8(sample: bytes, *, whole: bool = False) -> bool:
    """Unless it is `whole`, it may end within a character."""
    if sample.isascii():
        return True
    try:
        codecs.utf_8_decode(sample, "strict", whole)
    except UnicodeDecodeError:
        return False
    return True
