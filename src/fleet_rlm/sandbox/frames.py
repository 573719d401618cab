"""The frames of pandas, polars and Arrow, known by name, so that no library is imported for it."""

import typing
from typing import Any

_FRAMES = {("pandas", "DataFrame"), ("pandas", "Series"), ("polars", "DataFrame"), ("pyarrow", "Table")}


def frame_name(kind: object) -> str | None:
    """Such as `pandas.DataFrame`, if it is a frame's class."""
    name = (kind.__module__.partition(".")[0], kind.__name__) if isinstance(kind, type) else ()
    return ".".join(name) if name in _FRAMES else None


def admit_frames(signature_class: Any) -> None:
    """Let a signature name a frame. Pydantic refuses that in the `class` statement, before we are given anything.

    Every other signature stays as it is. A hook on the frames' classes would change all Pydantic models, and Arrow's
    takes none.
    """

    def schema(cls: Any, source: Any, handler: Any) -> Any:
        if any(_names_a_frame(field.annotation) for field in cls.model_fields.values()):
            cls.model_config["arbitrary_types_allowed"] = True
        return handler(source)

    signature_class.__get_pydantic_core_schema__ = classmethod(schema)


def _names_a_frame(annotation: Any) -> bool:
    return bool(frame_name(annotation)) or any(map(_names_a_frame, typing.get_args(annotation)))
