"""The finished runs of a batch, on disk."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import dspy
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from fleet_rlm import jsonl
from fleet_rlm.driver.values import Packed, TransferError, pack
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.formats import refuse_newer

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_HEADER = {"format": "fleet-rlm-batch", "version": FORMAT_VERSION}
_MAX_BYTES, _MAX_DEPTH = 2**63, 200


class Journal:
    """Runs are known by their inputs, so a batch may be reordered or extended before it is resumed."""

    def __init__(self, path: Path, program: Callable[..., Any], inputs: Iterable[Mapping[str, Any]]) -> None:
        self._path = path
        self._program = program
        self._keys: list[str] = []
        repeats: Counter[str] = Counter()
        for digest in map(_digest, inputs):
            self._keys.append(f"{digest}-{repeats[digest]}")
            repeats[digest] += 1
        if not path.exists() or not path.stat().st_size:
            path.parent.mkdir(parents=True, exist_ok=True)
            jsonl.append(path, _HEADER)

    def finished(self) -> dict[int, Any]:
        rows = jsonl.read(self._path)
        refuse_newer(header := next(rows, None), FORMAT_VERSION, str(self._path))
        if header != _HEADER:
            raise ConfigurationError(f"{self._path} is not a batch journal. Name another file.")
        places = {key: index for index, key in enumerate(self._keys)}
        return {places[row["key"]]: self._revive(row) for row in rows if row.get("key") in places}

    def record(self, index: int, result: object) -> None:
        row: dict[str, Any] = {"key": self._keys[index]}
        try:
            if isinstance(result, dspy.Prediction):
                # An RLM's history repeats its inputs, which can be huge.
                fields = {name: value for name, value in result.items() if not isinstance(value, dspy.History)}
                row["fields"] = {name: pack(value, _MAX_BYTES, _MAX_DEPTH).to_line() for name, value in fields.items()}
                row["typed"] = [name for name, value in fields.items() if _changes_type(value, row["fields"][name])]
                row["usage"] = pack(result.get_lm_usage(), _MAX_BYTES, _MAX_DEPTH).to_line()
            else:
                row["value"] = pack(result, _MAX_BYTES, _MAX_DEPTH).to_line()
            jsonl.append(self._path, row)
        except Exception as error:  # Packing runs the user's serialisers.
            logger.warning("Result %d is not in the journal, so a resumed batch would run it again: %s", index, error)

    def _revive(self, row: dict[str, Any]) -> Any:
        if "value" in row:
            return _unpack(row["value"])
        fields = {name: _unpack(line) for name, line in row["fields"].items()}
        predictors = self._program.predictors() if isinstance(self._program, dspy.Module) else []
        declared = {name: field for each in predictors for name, field in each.signature.output_fields.items()}
        for name in declared.keys() & row["typed"]:
            with suppress(ValidationError, PydanticUserError):
                fields[name] = TypeAdapter(declared[name].annotation).validate_python(fields[name])
        prediction = dspy.Prediction(**fields)
        prediction.set_lm_usage(_unpack(row["usage"]))
        return prediction


def _unpack(line: str) -> Any:
    return Packed.from_line(line).unpack(_MAX_DEPTH)


def _changes_type(value: object, line: str) -> bool:
    """Models, dataclasses and enums are stored as plain data."""
    return repr(_unpack(line)) != repr(value)


def _digest(inputs: Mapping[str, Any]) -> str:
    try:
        packed = pack({name: _in_order(inputs[name]) for name in sorted(inputs)}, _MAX_BYTES, _MAX_DEPTH)
    except TransferError as error:
        raise ConfigurationError(f"A journal knows runs by their inputs, which must be plain data. {error}") from None
    digest = hashlib.sha256()
    for chunk in packed.to_chunks():
        digest.update(chunk)
    return digest.hexdigest()


def _in_order(value: Any) -> Any:
    """A set's order differs from one process to the next."""
    if isinstance(value, set | frozenset):
        return ("set", sorted(map(repr, value)))
    if isinstance(value, dict):
        return {key: _in_order(item) for key, item in value.items()}
    return type(value)(map(_in_order, value)) if type(value) in (list, tuple) else value
