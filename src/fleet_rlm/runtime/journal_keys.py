"""How a journal knows a run: by a digest of its inputs, and how many equal ones came before."""

import dataclasses
import hashlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any

from pydantic import BaseModel

from fleet_rlm.driver.values import TransferError
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.runtime.journal_values import packed


def keys_of(inputs: Iterable[Mapping[str, Any]], normal_form: Callable[[Any], Any]) -> list[str]:
    """The key of each run, in order."""
    keys, repeats = [], Counter[str]()
    for item in inputs:
        try:
            data = packed({name: normal_form(item[name]) for name in sorted(item)})
        except (TransferError, RecursionError) as error:
            message = f"A journal knows runs by their inputs, which must be plain data. {error}"
            raise ConfigurationError(message) from None
        hashed = hashlib.sha256()
        for chunk in data.to_chunks():
            hashed.update(chunk)
        digest = hashed.hexdigest()
        keys.append(f"{digest}-{repeats[digest]}")
        repeats[digest] += 1
    return keys


def normal_form(value: Any) -> Any:
    """The same for equal inputs, in any process and whatever the order of their keys."""
    name = type(value).__name__
    if isinstance(value, Enum):
        return "class", name, normal_form(value.value)
    if isinstance(value, BaseModel):
        return "class", name, normal_form(value.model_dump())
    if dataclasses.is_dataclass(value):
        return "class", name, normal_form({each.name: getattr(value, each.name) for each in dataclasses.fields(value)})
    if isinstance(value, set | frozenset):
        return "set", sorted(map(normal_form, value), key=repr)
    if isinstance(value, dict):
        pairs = [[normal_form(key), normal_form(item)] for key, item in value.items()]
        return "dict", pairs if isinstance(value, OrderedDict) else sorted(pairs, key=lambda pair: repr(pair[0]))
    if isinstance(value, list | tuple):
        items = [normal_form(item) for item in value]
        return items if isinstance(value, list) else ("tuple", items)
    return value


def normal_form_v1(value: Any) -> Any:
    """What version 1 made its keys from, and so what finds its rows."""
    if isinstance(value, set | frozenset):
        return ("set", sorted(map(repr, value)))
    if isinstance(value, dict):
        return {key: normal_form_v1(item) for key, item in value.items()}
    return type(value)(map(normal_form_v1, value)) if type(value) in (list, tuple) else value
