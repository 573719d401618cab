"""Letting a DSPy signature name a frame of pandas, polars or Arrow."""

from __future__ import annotations

from fleet_rlm.driver.tables import frame_name

TYPE_CHECKING = False  # `import fleet_rlm` loads this, and typing is slow.
if TYPE_CHECKING:
    from typing import Any


def admit_frames(signature_class: Any) -> None:
    """Pydantic refuses a frame in the `class` statement, before we are given anything.

    Every other signature stays as it is. A hook on the frames' classes would change all Pydantic models, and Arrow's
    takes none.
    """

    def schema(cls: Any, source: Any, handler: Any) -> Any:
        if any(_names_a_frame(field.annotation) for field in cls.model_fields.values()):
            cls.model_config["arbitrary_types_allowed"] = True
        return handler(source)

    signature_class.__get_pydantic_core_schema__ = classmethod(schema)


def _names_a_frame(annotation: Any) -> bool:
    return bool(frame_name(annotation)) or any(map(_names_a_frame, getattr(annotation, "__args__", ())))
