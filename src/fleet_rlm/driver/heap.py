"""Finding the objects that cells have made. Each search walks the whole heap, so no ordinary cell may cause one."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection
    from typing import Any


def instances(module: str, name: str) -> list[Any]:
    """Those of a heap type and its subclasses, if its module has been imported."""
    import gc

    base = getattr(sys.modules.get(module), name, None)
    if base is None:
        return []
    classes = [base]
    for known in classes:
        classes += known.__subclasses__()
    return of_types(classes, gc.get_referrers(*classes))


def of_types(classes: Collection[type], objects: list[Any]) -> list[Any]:
    wanted = set(map(id, classes))  # A cell's own class need not be hashable.
    return [item for item in objects if id(type(item)) in wanted]
