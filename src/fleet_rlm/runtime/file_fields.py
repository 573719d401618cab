"""Fields of an RLM that text cannot carry: files, and the frames of pandas, polars and Arrow."""

import filecmp
import functools
import itertools
import operator
import os
import shutil
import tempfile
import types
import typing
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from pathlib import Path, PurePosixPath
from typing import Any

import dspy
from dspy.primitives.code_interpreter import FinalOutput
from pydantic import TypeAdapter
from pydantic_core import core_schema, to_jsonable_python

from fleet_rlm.driver.tables import frame_name
from fleet_rlm.errors import ConfigurationError, SandboxLost
from fleet_rlm.interpreter.interpreter import DaytonaInterpreter
from fleet_rlm.interpreter.session import DaytonaSandboxSession
from fleet_rlm.runs.dspy_private import REPLVariable, Step
from fleet_rlm.runs.files import RunFiles
from fleet_rlm.runs.observed import ObservedRLM
from fleet_rlm.sandbox.copies import CopiesOut, plain_name, validated
from fleet_rlm.sandbox.file import FOR_A_MODEL, File, fetching, holds_file
from fleet_rlm.stored import make_private_folder
from fleet_rlm.threads import assigned

_wrapping_up: ContextVar[bool] = ContextVar("wrapping_up", default=False)


class FileFieldsRLM(ObservedRLM):
    """Copies `File` inputs in before the first step, and `File` outputs to the run's folder."""

    _outputs: "_OutputFiles | None" = None

    def forward(self, **inputs: Any) -> dspy.Prediction:
        """If files are to come out, the sandbox is kept until after any wrap-up."""
        with ExitStack() as self._at_end:
            return super().forward(**inputs)

    def describe_input(self, name: str, value: Any, characters: int) -> REPLVariable:
        """The model is not shown a path of the host's, which its code could not open."""
        if not self._has_files(name, value):
            return super().describe_input(name, value, characters)
        shown = to_jsonable_python(value, context=FOR_A_MODEL, fallback=str)
        return super().describe_input(name, shown, characters)

    def load_inputs(self, repl: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        """A file that cannot be sent is an error before any model is paid."""
        files = {name: value for name, value in inputs.items() if self._has_files(name, value)}
        returns_files = any(holds_file(field.annotation) for field in self.signature.output_fields.values())
        if not isinstance(repl, DaytonaInterpreter):
            if files or returns_files:
                raise ConfigurationError(f"A File needs a DaytonaInterpreter, not {type(repl).__name__}.")
            return super().load_inputs(repl, inputs)
        if files:
            self._run.call(lambda: repl.session.driver.transfer.inputs(files, {}))
        if returns_files:
            self._outputs = _OutputFiles(repl.session, repl._copies_out(), self._run.files)
            self._at_end.callback(self._outputs.release)
        return super().load_inputs(repl, inputs)

    def read_result(self, action: dspy.Prediction, code: str, result: Any) -> Step:
        """A path that cannot be fetched is an error for the model to mend."""
        if self._outputs and isinstance(result, FinalOutput):
            try:
                result = self._run.call(functools.partial(self._with_files, result.output, self._outputs))
            except ValueError as error:
                result = f"[Error] {error}"
        return super().read_result(action, code, result)

    def _with_files(self, submitted: dict[str, Any], outputs: "_OutputFiles") -> FinalOutput:
        with fetching(outputs.fetch):
            files = {
                name: validated(name, self.submitted(submitted[name]), field.annotation)
                for name, field in self.signature.output_fields.items()
                if name in submitted and holds_file(field.annotation)
            }
        return FinalOutput(submitted | files)

    def _wrap_up(self, reason: str, cause: Exception | None = None) -> dspy.Prediction:
        """Nobody can mend a path now, so its field is `None`, and the other fields are kept."""

        def fetch(path: str) -> File | None:
            try:
                return self._outputs.fetch(path) if self._outputs else None
            except (ValueError, SandboxLost) as error:
                self._run.emit("warning", str(error), code="artifact_lost", name=path[:300])
                return None

        with assigned(_wrapping_up, True), fetching(fetch):
            prediction = super()._wrap_up(reason, cause)
        for name, field in self.signature.output_fields.items():
            if holds_file(field.annotation) and not _is_whole(prediction[name], field.annotation):
                prediction[name] = None
        return prediction

    def _has_files(self, name: str, value: Any) -> bool:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        return any(map(holds_file, [self.signature.input_fields[name].annotation, *set(map(type, items))]))


def _is_whole(value: object, annotation: Any) -> bool:
    with suppress(ValueError):
        validated("", TypeAdapter(Any).dump_python(value, round_trip=True, by_alias=True, warnings=False), annotation)
        return True
    return False


class _OutputFiles:
    """Holds a share of the sandbox, and copies from it to the run's folder."""

    def __init__(self, session: DaytonaSandboxSession, copies: CopiesOut, files: RunFiles) -> None:
        session.share()
        self._session, self._copies, self._files = session, copies, files
        self._names: dict[PurePosixPath, str] = {}

    def fetch(self, path: str) -> File:
        """The copy takes its place only once it is whole."""
        make_private_folder(self._files.folder.parent)
        with tempfile.TemporaryDirectory(prefix=".", dir=self._files.folder.parent) as draft:
            name = self._name(self._copies.fetch(path, copy := Path(draft, "copy")))
            try:
                target = self._files.place(name)
                if _is_same(copy, target):  # An artifact, of which the user has been told.
                    return File(target)
                self._files.forget(name)
                shutil.move(copy, target)
            except OSError as error:
                raise ValueError(f"{path[:300]!r} cannot be saved: {error.strerror}") from None
        return File(self._files.add(name))

    def release(self) -> None:
        if self._session.release():
            self._session.on_released(self._session)

    def _name(self, path: PurePosixPath) -> str:
        """An artifact has the name that it came back with already. Others keep theirs, in a folder of their own."""
        artifacts = PurePosixPath(self._session.constants["ARTIFACTS_PATH"])
        if artifacts in path.parents:
            parts = path.relative_to(artifacts).parts
            if all(plain_name(part) == part for part in parts):
                return "/".join(parts)
        if path not in self._names:
            folders = itertools.chain(["outputs"], (f"outputs-{number}" for number in itertools.count(2)))
            names = (f"{folder}/{plain_name(str(path))}" for folder in folders)
            self._names[path] = next(name for name in names if not (self._files.folder / name).exists())
        return self._names[path]


def _is_same(new: Path, old: Path) -> bool:
    if new.is_dir() and old.is_dir():
        return all(_is_same(new / name, old / name) for name in {*os.listdir(new), *os.listdir(old)})
    return new.is_file() and old.is_file() and filecmp.cmp(new, old, shallow=False)


class _Frame:
    """Stands for a frame's class in an output field, where DSPy needs a schema."""

    kind: type

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(functools.partial(_checked_frame, cls.kind, cls.__name__))

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        return {"type": "string", "description": f"Not text: pass SUBMIT the {cls.__name__} itself."}


def _checked_frame(kind: type, name: str, value: object) -> object:
    if isinstance(value, kind):
        return value
    if _wrapping_up.get():
        return None
    raise ValueError(f"Pass the {name} itself.")


def with_frame_outputs(signature: Any) -> Any:
    """The signature, in a form that DSPy accepts if frames are among its outputs."""
    signature = dspy.ensure_signature(signature)
    for name, field in signature.output_fields.items():
        if (annotation := _with_stand_ins(field.annotation)) is not field.annotation:
            signature = signature.with_updated_fields(name, type_=annotation)
    return signature


def _with_stand_ins(annotation: Any) -> Any:
    """The very same object if it holds no frame."""
    if arguments := typing.get_args(annotation):
        changed, origin = tuple(map(_with_stand_ins, arguments)), typing.get_origin(annotation)
        if changed == arguments:
            return annotation
        return functools.reduce(operator.or_, changed) if origin is types.UnionType else origin[changed]
    return type(name, (_Frame,), {"kind": annotation}) if (name := frame_name(annotation)) else annotation
