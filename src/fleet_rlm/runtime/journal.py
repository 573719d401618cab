"""The finished runs of a batch, on disk."""

import functools
import inspect
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, get_type_hints

import dspy
import filelock  # noqa: F401  Or a batch's threads would import it, while the user's program may fork.
from pydantic import TypeAdapter

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.runtime.journal_keys import keys_of, normal_form, normal_form_v1
from fleet_rlm.runtime.journal_values import Rebuilder, flatten, packed, unpacked
from fleet_rlm.stored import Tail, append_row, refuse_newer, try_lock

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
_HEADER = {"format": "fleet-rlm-batch", "version": FORMAT_VERSION}
_HEADER_V1 = _HEADER | {"version": 1}


class Journal:
    """Runs are known by their inputs, so a batch may be reordered or extended before it is resumed."""

    def __init__(self, path: Path, program: Callable[..., Any], inputs: Sequence[Mapping[str, Any]]) -> None:
        self._path, self._inputs = path.resolve(), inputs
        self._keys = keys_of(inputs, normal_form)
        self._places = {key: index for index, key in enumerate(self._keys)}
        self._places_v1: dict[str, int] = {}
        self._returns, self._outputs = _declared_types(program)
        self._warn_once = functools.cache(logger.warning)
        self._rebuild = Rebuilder([self._returns, *self._outputs.values()], self._warn_once)
        self._reading = threading.Lock()
        if not path.exists() or not path.stat().st_size:
            path.parent.mkdir(parents=True, exist_ok=True)
            append_row(path, _HEADER)
        self._tail = Tail(self._path)
        header = next(self._tail.read(), None)
        refuse_newer(header, FORMAT_VERSION, str(path))
        if header not in (_HEADER, _HEADER_V1):
            raise ConfigurationError(f"{path} is not a batch journal. Name another file.")
        self._is_v1 = header == _HEADER_V1
        self.finished: dict[int, Any] = {}
        """By index: the result, or the error that says why it cannot be rebuilt."""
        self._catch_up()

    @contextmanager
    def claim(self, index: int) -> Iterator[bool]:
        """Whether no other batch is at this run. If none is, `finished` says whether one has done it."""
        path = Path(f"{self._path}.locks", self._keys[index])
        lock = try_lock(path)
        if lock is None:
            yield False
            return
        try:
            self._catch_up()
            yield True
        finally:
            lock.release()
        if index in self.finished:  # Only now is it harmless if two batches lock two files of this name.
            with suppress(OSError):  # It is gone, or Windows keeps it while another batch has it open.
                path.unlink()

    def record(self, index: int, result: object) -> None:
        """Keep a finished run. A result that cannot be stored costs a warning, not the batch."""
        try:
            data = flatten(result)
            self._rebuild(data)  # Better to be told now than when resuming.
            if self._is_v1:
                self._upgrade()
            append_row(self._path, {"key": self._keys[index], "result": packed(data).to_line()})
            self.finished[index] = result
        except Exception as error:  # Packing runs the user's serialisers.
            logger.warning("Result %d is not in the journal, so a resumed batch would run it again: %s", index, error)

    def _upgrade(self) -> None:
        """One byte changes. The old rows stay, and their fields tell them from the new."""
        with self._path.open("r+b") as file:
            header = file.readline()
            file.seek(0)
            file.write(header.replace(b"1", b"2"))
        self._is_v1 = False

    def _catch_up(self) -> None:
        with self._reading:
            for row in self._tail.read():
                if "key" not in row:  # Two batches that start a journal at once may each write a header.
                    continue
                if "result" not in row and not self._places_v1:
                    self._places_v1 = {key: index for index, key in enumerate(keys_of(self._inputs, normal_form_v1))}
                index = (self._places if "result" in row else self._places_v1).get(row["key"])
                if index is not None and index not in self.finished:
                    self.finished[index] = self._revive(row)

    def _revive(self, row: dict[str, Any]) -> Any:
        try:
            return self._rebuild(unpacked(row["result"])) if "result" in row else self._revive_v1(row)
        except Exception as error:
            message = f"A result in {self._path} cannot be rebuilt, and was not run again. {error}"
            self._warn_once(message)
            return ConfigurationError(message)

    def _revive_v1(self, row: dict[str, Any]) -> Any:
        """It has models, dataclasses and enums as plain data, so only an annotation can say what they were."""
        if "value" in row:
            value = unpacked(row["value"])
            return self._as_declared(value, self._returns, warn=_has_dict(value))
        fields = {name: unpacked(line) for name, line in row["fields"].items()}
        for name in row["typed"]:
            fields[name] = self._as_declared(fields[name], self._outputs.get(name), warn=True)
        prediction = dspy.Prediction(**fields)
        prediction.set_lm_usage(unpacked(row["usage"]))
        return prediction

    def _as_declared(self, value: Any, annotation: Any, *, warn: bool) -> Any:
        if annotation not in (None, Any):
            with suppress(Exception):  # It runs the user's validators, which may also change a value a second time.
                typed = TypeAdapter(annotation).validate_python(value, strict=False, by_name=True)
                if _is_within(value, unpacked(packed(typed).to_line())):
                    return typed
        if warn:
            self._warn_once(
                f"{self._path} has results from a version that stored no classes, so a model or dataclass among them "
                "comes back as a dict. Annotate what the program returns to have it rebuilt."
            )
        return value


def _is_within(stored: Any, rebuilt: Any) -> bool:
    """Equal, but for fields that a class has gained since."""
    if isinstance(stored, dict) and isinstance(rebuilt, dict):
        return all(key in rebuilt and _is_within(item, rebuilt[key]) for key, item in stored.items())
    if isinstance(stored, list | tuple) and isinstance(rebuilt, list | tuple):
        return len(stored) == len(rebuilt) and all(map(_is_within, stored, rebuilt))
    return repr(stored) == repr(rebuilt) or bool(stored == rebuilt)


def _has_dict(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list | tuple) and any(map(_has_dict, value)))


def _declared_types(program: Any) -> tuple[Any, dict[str, Any]]:
    """What the program says that it returns, and the output fields of its predictors."""
    while isinstance(program, functools.partial):
        program = program.func
    owner, returns = getattr(program, "__self__", program), None
    is_module = isinstance(owner, dspy.Module)
    if is_module and (program is owner or program.__name__ in ("acall", "__call__")):
        program = inspect.getattr_static(owner, "forward", None)
    with suppress(Exception):  # An annotation may name what only a type checker imports.
        hints = get_type_hints(program if inspect.isroutine(program) else program.__call__)
        returns = program if isinstance(program, type) else hints.get("return")
    predictors = owner.predictors() if is_module else []
    fields = {name: field for each in predictors for name, field in each.signature.output_fields.items()}
    return returns, {name: field.annotation for name, field in fields.items()}
