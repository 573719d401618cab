"""Going on from an earlier run: what it was asked, and the record that the new run reads and extends."""

import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import dspy

from fleet_rlm.driver.values import pack
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.hosts import absolute
from fleet_rlm.interpreter.arguments import check_type
from fleet_rlm.runs.budget import Budget, BudgetExceeded
from fleet_rlm.runs.record import Record, has_record
from fleet_rlm.runs.replay import Place, Replay, Row, at, digest, file_stamp, stored
from fleet_rlm.runs.run import Run
from fleet_rlm.runs.runlog import RunLog, SavedRun, default_folder, find_run
from fleet_rlm.runtime.journal_keys import normal_form
from fleet_rlm.sandbox.file import HostPath
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.stored import read_rows
from fleet_rlm.workspace.pipes import SPOOLS, is_spooled, with_pipes_read


class Continuation:
    """What a run starts from. With neither `follow` nor `resume`, that is nothing."""

    def __init__(
        self,
        command: str,
        runs_folder: StrPath | None,
        *,
        record: bool | None,
        follow: str | None = None,
        resume: str | None = None,
    ) -> None:
        """With `record=None`, the run is recorded if the earlier one was."""
        check_type("record", record, bool, "True or False")
        if follow is not None and resume is not None:
            raise ConfigurationError("Give follow, for a further question, or resume, for the same one: not both.")
        self._command, self._is_resumed = command, resume is not None
        self._folder = _runs_folder(runs_folder)
        self._record, self._warnings = Record(self._folder), list[str]()
        self.is_recorded, self._takes_over = bool(record), False
        self.earlier: Row = {}
        """What the earlier run was asked."""
        if (name := resume if self._is_resumed else follow) is not None:
            self._open(name, record)
        self._turn = str(int(self.earlier.get("at", -1)) + (not self._is_resumed))

    def _open(self, name: object, record: bool | None) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigurationError(f"follow and resume take a run's id, or 'last', not {name!r:.200}.")
        saved = find_run(self._folder, name)
        is_same_kind = saved.header.get("command") == self._command
        if self._is_resumed and not is_same_kind:
            raise ConfigurationError(f"The run {saved.id} was not made by {self._command}, which cannot resume it.")
        found = Record.read(self._folder, saved.id) if is_same_kind else None
        self.is_recorded = bool(found) if record is None else record
        self._takes_over = bool(found and self._is_resumed and self.is_recorded)
        self._record = found or Record(self._folder, _rows_from_log(self._folder, saved))
        self.earlier = self._record.of_kind("request")[-1]
        if "question" not in self.earlier:
            raise ConfigurationError(f"The log of the run {saved.id} is damaged: it does not say what was asked.")

    def same(self, name: str, given: Any) -> Any:
        """A resumed run's question or output, which cannot be changed."""
        earlier = self.earlier.get(name) if self._is_resumed else None
        if earlier and given and earlier != given:
            raise ConfigurationError(f"A resumed run keeps its {name}. For another, use follow.")
        return earlier or given

    def require(self, given: Sequence[str]) -> None:
        """Refuse to resume without what the run had and no record can hold."""
        if self._is_resumed and (missing := [name for name in self.earlier.get("needs", ()) if name not in given]):
            raise ConfigurationError(f"To resume this run, give it again, in Python: {', '.join(missing)}.")

    def budget(self, given: Budget | None) -> Budget:
        """The earlier limits, but for those that are given. They count new calls only."""
        return Budget(**self.earlier.get("budget", {}) | (given.model_dump(exclude_unset=True) if given else {}))

    def max_iters(self, given: int, usual: int) -> int:
        """Unless told otherwise, a resumed run has as many steps as it had, or more if it has used them up."""
        if not self._is_resumed or given != usual:
            return given
        *_, last = (row for row in self._record.rows if row.get("kind") in ("request", "answer"))
        return int(self.earlier.get("max_iters", usual)) + usual * (last.get("stopped_by") == "max_iters")

    def paths(self) -> list[Path]:
        """Those of the earlier run that are still there."""
        if self.earlier and "paths" not in self.earlier:
            self._warnings.append("The earlier run does not say which files it had. To use them, give them again.")
        paths = [self._record.folder / path for path in self.earlier.get("paths", ())]
        for path in paths:
            if not path.exists():
                what = f"The piped input {path.name} was not kept" if is_spooled(path) else f"{path} has gone"
                self._warnings.append(f"{what}, and is left out.")
        return [path for path in paths if path.exists()]

    def claim(self) -> None:
        """Call it last before the run starts. Only one process at a time can resume a run."""
        if self._takes_over:
            self._record.take_over()

    @contextmanager
    def running(
        self, run: Run, request: Mapping[str, Any], paths: Sequence[StrPath] = (), inputs: str = ""
    ) -> Iterator[Sequence[StrPath]]:
        """Replay and record the block. Gives `paths`, with a file for each pipe. `inputs` is a digest of all others."""
        with closing(self._record):
            if self.is_recorded:
                self._record.begin(self._folder, run.id)
                with suppress(BudgetExceeded):  # With no time left, the question is still worth keeping.
                    paths = run.call(lambda: with_pipes_read(paths), grace=None)
            request = {**request, "paths": [self._kept(run, *each) for each in enumerate(paths)]}
            if not self.is_recorded and self._command == "ask":
                run.record(name="request", **request)
            for text in self._warnings:
                run.emit("warning", text, code="source_gone")
            if not (self.is_recorded or self.earlier):
                yield paths
                return
            self._replay = Replay(run, self._record, inputs)
            self._replay.write("request", self._turn, **request)
            with at(Place(self._replay, self._turn, self._turn)):
                yield paths

    def answered(self, text: str, stopped_by: str | None) -> None:
        """Keep the answer, for the questions that follow."""
        if self.is_recorded:
            self._replay.write("answer", self._turn, text=text, stopped_by=stopped_by)

    def _kept(self, run: Run, position: int, given: StrPath) -> str:
        path = Path(absolute(given))
        if not is_spooled(path) and not path.is_fifo():
            return str(path)
        if self.is_recorded and path.is_relative_to(folder := self._record.folder):
            return str(path.relative_to(folder))
        name = f"{SPOOLS[0]}{run.id}-{position}/{path.name}"
        if path.is_file():
            self._record.keep(path, name)
        return name


@contextmanager
def saying_how_to_resume(run_id: str, runs_folder: StrPath | None, call: str) -> Iterator[None]:
    """An error that ends a recorded run gets a note with `call`, in which the run's id is filled in."""
    try:
        yield
    except BaseException as error:
        if has_record(_runs_folder(runs_folder), run_id):
            error.add_note(f"To go on: {call.format(run_id)}")
        raise


def digest_of(inputs: Mapping[str, Any], signature: Any) -> str:
    """The same for the same values, files and fields. Values that cannot be compared count as changed."""

    def stand_in(value: Any) -> str | None:
        if isinstance(value, dspy.SandboxSerializable):
            return repr(value.to_sandbox())
        return f"{value} {file_stamp(value)}" if type(value) is HostPath else None

    try:
        return digest([signature.signature, pack(normal_form(dict(inputs)), 2**63, 600, stand_in).to_line()])
    except (ValueError, RecursionError):
        return secrets.token_hex()


def _runs_folder(given: StrPath | None) -> Path:
    return Path(os.path.abspath(Path(given or default_folder()).expanduser()))


def _rows_from_log(folder: Path, saved: SavedRun) -> list[Row]:
    """All that can be had of a run with no record: its steps as text, redacted and cut."""
    asked = next((row for row in read_rows(RunLog(folder, saved.id).path) if row.get("name") == "request"), {})
    question = {"question": saved.header["request"]} if "request" in saved.header else {}
    rows: list[Row] = [asked | question | {"kind": "request", "at": "0"}]
    leaders = {each.id for each in saved.events if each.kind == "rlm_executing" and not each.payload.get("depth")}
    steps = [each for each in saved.events if each.kind == "reasoning_step" and each.parent_id in leaders]
    for number, step in enumerate(steps, 1):
        within = [each for each in saved.events if each.parent_id == step.id]
        output = "".join(each.text for each in within if each.kind == "cell_output")
        output += "".join(str(each.payload.get("error", "")) for each in within if each.kind == "status")
        rows.append({"kind": "plan", "at": f"0.{number}", "reasoning": step.text, "code": step.payload.get("source")})
        rows.append({"kind": "end", "at": f"0.{number}", **stored(output)})
    for end in saved.events[-1:]:
        if end.kind == "final":
            rows.append({"kind": "answer", "at": "0", "text": end.text, "stopped_by": end.payload.get("stopped_by")})
    return rows
