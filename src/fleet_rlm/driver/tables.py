"""What counts as a frame; and Arrow's tables and polars' frames as Arrow streams, and back."""

from __future__ import annotations

import importlib
import struct
import sys
from io import BytesIO

TYPE_CHECKING = False  # `import fleet_rlm` loads this, and typing is slow.
if TYPE_CHECKING:
    from typing import Any

_IN_SANDBOX = __package__ == "_fleet_rlm"
_FRAMES = {("pandas", "DataFrame"), ("pandas", "Series"), ("polars", "DataFrame"), ("pyarrow", "Table")}


def frame_name(kind: object) -> str | None:
    """Such as `pandas.DataFrame`, if it is a frame's class."""
    name = (kind.__module__.partition(".")[0], kind.__name__) if isinstance(kind, type) else ()
    return ".".join(name) if name in _FRAMES else None


def reduce_table(value: Any) -> tuple[str, Any] | None:
    polars, arrow = sys.modules.get("polars"), sys.modules.get("pyarrow")
    stream = BytesIO()
    if polars and isinstance(value, polars.DataFrame) and polars.Object not in value.dtypes:
        value.write_ipc_stream(stream, compression="uncompressed")
        return "table", ["polars", stream.getbuffer()]
    if arrow and isinstance(value, arrow.Table):
        with arrow.ipc.new_stream(stream, value.schema) as writer:
            writer.write_table(value)
        return "table", ["pyarrow", stream.getbuffer()]
    return None


def revive_table(library: str, data: Any) -> Any:
    if library == "polars" and _IN_SANDBOX:  # What the host sends needs no check, and so no pyarrow.
        return importlib.import_module("polars").read_ipc_stream(bytes(data))
    arrow = importlib.import_module("pyarrow")
    # Some extension types hold a pickle, and polars' hold addresses in memory.
    refused = b"ARROW:extension:name" if library == "polars" else b"py_extension_type"
    for message in arrow.ipc.MessageReader.open_stream(data):
        header = message.metadata.to_pybytes()
        if refused in header or _is_compressed(message.type, header):
            raise ValueError("it is not a plain stream")
    table = arrow.ipc.open_stream(data).read_all()
    table.validate(full=True)
    return importlib.import_module("polars").from_arrow(table) if library == "polars" else table


def _is_compressed(kind: str, header: bytes) -> bool:
    """Then it could grow to any size. pyarrow does not tell, so this follows the FlatBuffers of Arrow's Message.fbs."""
    if kind == "schema":
        return False
    table = struct.unpack_from("<I", header)[0]
    # Message.header, then any DictionaryBatch.data, then RecordBatch.compression.
    for field in (2, 1, 3) if kind == "dictionary" else (2, 3):
        fields = table - struct.unpack_from("<i", header, table)[0]
        size, slot = struct.unpack_from("<H", header, fields)[0], 4 + 2 * field
        if slot >= size or not (offset := struct.unpack_from("<H", header, fields + slot)[0]):
            return b"experimental_compression" in header
        table += offset + struct.unpack_from("<I", header, table + offset)[0]
    return True
