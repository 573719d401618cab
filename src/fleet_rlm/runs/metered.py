"""A model as a run uses it: counted, retried, and given up at once when the run is cancelled."""

import copy
import dataclasses
import re
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import dspy
import tenacity
from dspy import AdapterParseError

from fleet_rlm.runs import vendors
from fleet_rlm.runs.adapter import tolerant_adapter
from fleet_rlm.runs.base import BaseRun
from fleet_rlm.runs.budget import TOKENS_PER_BYTE, BudgetExceeded, Call, Role, Usage
from fleet_rlm.runs.dspy_private import BuildsRequests, build_request, response_text, streaming_here
from fleet_rlm.runs.models import cleaned
from fleet_rlm.runs.replay import model_reply
from fleet_rlm.threads import in_thread, shared_loop, wait_for

T = TypeVar("T")

_LONGEST_BACKOFF_SECONDS = 60
_LONGEST_WAIT_SECONDS = 300
"""A vendor that asks for more has a quota used up, and the user should hear of that at once."""
_SURROGATE = re.compile("[\ud800-\udfff]")


def _of_the_model(name: str, default: object) -> Any:
    return property(lambda self: getattr(self._lm, name, default))


class MeteredLM(BuildsRequests, dspy.BaseLM):
    """Stands in for `lm` in one role of a run. If a call fails, `fallback` is asked."""

    supports_function_calling = _of_the_model("supports_function_calling", False)
    supports_reasoning = _of_the_model("supports_reasoning", False)
    supports_response_schema = _of_the_model("supports_response_schema", False)
    supports_decision_requests = _of_the_model("supports_decision_requests", False)
    supported_params = _of_the_model("supported_params", frozenset())
    supported_tool_result_media = _of_the_model("supported_tool_result_media", frozenset())

    def __init__(self, lm: Any, run: BaseRun, role: Role, *, fallback: Any = None) -> None:
        super().__init__(getattr(lm, "model", "unnamed"), getattr(lm, "model_type", "chat"), num_retries=0)
        self.kwargs = dict(getattr(lm, "kwargs", self.kwargs))
        self._lm, self._run, self._role, self._fallback = lm, run, role, fallback
        self._on_text: Callable[[str], None] | None = None
        self._amend: Callable[[Any, Any], Any] = lambda prompt, reply: reply
        self._prompt_grows = self._afresh = False
        self._used_cache = threading.Event()

    def predict(self, predictor: Callable[[], T], *, prompt_grows: bool = False, has_own_types: bool = False) -> T:
        """Call a DSPy predictor on this model. If it cannot read a reply from DSPy's cache, the model is asked afresh.

        With `prompt_grows`, later prompts will start with this one, so the vendor is asked to cache it.
        """
        twin = copy.copy(self)
        twin._prompt_grows, twin._used_cache = prompt_grows, threading.Event()

        def attempt() -> T:
            try:
                with dspy.context(lm=twin, adapter=tolerant_adapter(has_own_types=has_own_types)):
                    return predictor()
            except vendors.CutOff as error:
                raise AdapterParseError("", dspy.Signature, vendors.CUT_OFF) from error

        try:
            return attempt()
        except AdapterParseError:
            if not twin._used_cache.is_set():
                raise
        twin._afresh = True
        return attempt()

    def amended(self, amend: Callable[[dspy.lm15.Request, dspy.lm15.Response], dspy.lm15.Response]) -> "MeteredLM":
        """The same model, whose replies pass through `amend` before an adapter reads them."""
        twin = copy.copy(self)
        twin._amend = amend
        return twin

    def streaming(self, on_text: Callable[[str], None]) -> "MeteredLM":
        """The same model, which hands over its reply's text as that arrives."""
        twin = copy.copy(self)
        engine = getattr(self._lm, "engine", None)
        twin._on_text = on_text if isinstance(engine, str) or hasattr(engine, "stream") else None
        return twin

    def copy(self, **options: Any) -> "MeteredLM":
        """A copy of the model with these options, in the same run."""
        return MeteredLM(self._lm.copy(**options), self._run, self._role, fallback=self._fallback)

    def __deepcopy__(self, memo: object) -> "MeteredLM":
        return self

    def request_for(self, prompt: Any, options: dict[str, Any] | None) -> dspy.lm15.Request:
        """As the model itself would build it."""
        return build_request(self._lm, prompt, options)

    def __call__(self, prompt: Any = None, **options: Any) -> Any:
        """The model's reply, within the run's budget."""
        prompt = _encodable(options.pop("request", prompt))
        return model_reply(self._run, prompt, options, lambda: self._new_reply(prompt, options))

    def _new_reply(self, prompt: Any, options: dict[str, Any]) -> Any:
        try:
            return self._await_reply(self._lm, prompt, options)
        except dspy.LMError as error:
            if isinstance(error, BudgetExceeded) or self._fallback in (None, self._lm):
                raise
            self._run.meter.count_fallback()
            self._run.emit(
                "warning", f"The delegate failed, so the planner is asked: {error}", code="delegate_fallback"
            )
        if isinstance(prompt, dspy.lm15.Request):
            prompt = _addressed_to(self._fallback, prompt)
        return self._await_reply(self._fallback, prompt, options)

    async def acall(self, prompt: Any = None, **options: Any) -> Any:
        """As a call, without blocking the event loop."""
        return await in_thread(lambda: self(prompt, **options))

    def _await_reply(self, lm: Any, prompt: Any, options: dict[str, Any]) -> Any:
        name, is_writing = getattr(lm, "model", "the model"), threading.Event()

        def announce(seconds: float) -> None:
            if not is_writing.is_set():
                text = f"Waiting for {name}: {seconds:.0f} s so far."
                self._run.emit("status", text, code="model_waiting", model=name, seconds=round(seconds))
            is_writing.clear()

        sink = self._on_text and _Sink(self._on_text, self._run, is_writing)
        return self._run.call(
            lambda: self._ask(lm, prompt, options, sink), role=self._role, grace=0, meanwhile=announce
        )

    def _ask(self, lm: Any, prompt: Any, options: dict[str, Any], sink: "_Sink | None") -> Any:
        call, used = self._describe(lm, prompt, options), Usage()
        self._run.meter.reserve(call, lambda: self._run.check(self._role))
        self._run.charge(Usage(calls=call.count))
        try:
            # The model's own retries would go on after a cancel.
            for attempt in tenacity.Retrying(
                retry=_is_worth_a_retry,
                stop=tenacity.stop_after_attempt(getattr(lm, "num_retries", 0) + 1),
                wait=self._announce_wait,
                sleep=lambda seconds: self._run.sleep(seconds, self._role),
                reraise=True,
            ):
                with attempt:
                    try:
                        reply, record = self._once(lm, prompt, options, sink)
                    except dspy.LMError as error:
                        # A second stream would run on from where the first broke off, or break as it did.
                        if sink and (sink.has_begun or not isinstance(error, dspy.LMRateLimitError)):
                            sink = None
                        raise
            used = _usage(record, call)
            return self._amend(prompt, self._checked(reply, record))
        finally:
            self._run.charge(used)
            self._run.meter.settle(call, used)

    def _checked(self, reply: Any, record: dict[str, Any]) -> Any:
        if _was_cached(record):
            self._run.emit("status", "This reply is from DSPy's cache.", code="model_cached")
        if not isinstance(response := record.get("response"), dspy.lm15.Response):
            return reply
        if reason := vendors.refusal_in(response):
            raise cleaned(vendors.Refusal(reason, model=record["model"]), self._run.events.redactor)
        if vendors.is_cut_off(response):
            if reply is response:
                raise vendors.CutOff(vendors.CUT_OFF, model=record["model"])
            self._run.emit("warning", "The model's reply was cut off at its max_tokens.", code="reply_cut_off")
        return reply

    def _describe(self, lm: Any, prompt: Any, options: dict[str, Any]) -> Call:
        name, size = getattr(lm, "model", ""), _size(prompt)
        if isinstance(prompt, dspy.lm15.Request):
            return Call(self._role, size, name, prompt.config.max_tokens)
        options = getattr(lm, "kwargs", {}) | options
        longest = options.get("max_tokens") or options.get("max_completion_tokens")
        return Call(self._role, size, name, _positive(longest), _positive(options.get("n")) or 1)

    def _announce_wait(self, state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        hint = getattr(error, "retry_after", None)
        seconds = min(2 ** (state.attempt_number - 1), _LONGEST_BACKOFF_SECONDS) if hint is None else hint
        if not state.retry_object.stop(state):
            what = "is at its rate limit" if isinstance(error, dspy.LMRateLimitError) else "failed"
            text = f"The model {what}; trying again in {seconds:g} s. ({' '.join(str(error).split())[:400]})"
            self._run.emit("status", text, code="model_retry")
        return seconds

    def _once(self, lm: Any, prompt: Any, options: dict[str, Any], sink: "_Sink | None") -> tuple[Any, dict[str, Any]]:
        """The reply, and DSPy's record of the call, which alone has its cost."""
        record: dict[str, Any] = {}
        probe = lm
        if isinstance(lm, dspy.BaseLM):
            probe = copy.copy(lm)
            vars(probe).update(num_retries=0, update_history=record.update, history=[record])
            probe.cache = getattr(lm, "cache", False) and not self._afresh
        try:
            if self._prompt_grows and isinstance(prompt, dspy.lm15.Request):
                prompt = vendors.with_cache_marks(lm, prompt)
            with dspy.context(disable_history=False, send_stream=sink), streaming_here() if sink else nullcontext():
                if self._run.is_awaited and not sink and type(lm) is dspy.LM and isinstance(lm.engine, str):
                    # Not on the SDKs' loop, as the user's callbacks run there too.
                    reply = wait_for(probe.acall(prompt, **options), shared_loop("models"))
                else:
                    reply = probe(prompt, **options)
        except dspy.LMError as error:
            raise cleaned(error, self._run.events.redactor) from None
        # With a service that reports no usage, a cached reply looks like any other.
        if record and options.get("cache", probe.cache) and not record["usage"]:
            self._used_cache.set()
            if isinstance(record["response"], dspy.lm15.Response) and _is_useless(record["response"]):
                return self._once(lm, prompt, options | {"cache": False}, sink)
        if record:
            # Where a run inside this one meters this model in turn, it needs the record too.
            vars(self).get("update_history", lambda _: None)(record)
            if not isinstance(lm, MeteredLM):
                lm.update_history(record)
        return reply, record or {"outputs": reply}


@dataclasses.dataclass
class _Sink:
    on_text: Callable[[str], None]
    run: BaseRun
    is_writing: threading.Event
    has_begun: bool = False

    async def send(self, chunk: Any) -> None:
        self.run.check("wrap_up")  # Raising closes the stream, so the service stops writing.
        self.is_writing.set()
        self.has_begun = True
        for choice in getattr(chunk, "choices", ())[:1]:
            calls = getattr(choice.delta, "tool_calls", None) or ()
            self.on_text((choice.delta.content or "") + "".join(call.function.arguments or "" for call in calls))


def _is_worth_a_retry(state: tenacity.RetryCallState) -> bool:
    error = state.outcome.exception() if state.outcome else None
    if not isinstance(error, dspy.LMError) or (error.retry_after or 0) > _LONGEST_WAIT_SECONDS:
        return False
    return state.attempt_number == 1 if isinstance(error, vendors.Silence) else dspy.is_retryable_lm_error(error)


def _was_cached(record: dict[str, Any]) -> bool:
    """DSPy says so only by leaving out the usage of a reply that has some."""
    usage = getattr(record.get("response"), "usage", None)
    return not record.get("usage") and bool(getattr(usage, "input_tokens", None))


def _is_useless(response: dspy.lm15.Response) -> bool:
    return bool(vendors.refusal_in(response)) or not (response.tool_calls or (response_text(response) or "").strip())


def _addressed_to(lm: Any, request: dspy.lm15.Request) -> dspy.lm15.Request:
    """With this model's own settings: it may refuse another's temperature, length or reasoning."""
    own, asked = build_request(lm, ".").config, request.config
    config = dataclasses.replace(
        own,
        reasoning=own.reasoning or (asked.reasoning if lm.supports_reasoning else None),
        tool_choice=asked.tool_choice,
        response_format=asked.response_format,
    )
    return dataclasses.replace(request, model=lm.model, config=config)


def _encodable(value: Any) -> Any:
    """A prompt without lone surrogates, which DSPy refuses. A file name that is not UTF-8 has them."""
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, list | tuple):
        return type(value)(map(_encodable, value))
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        old = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        return value if (new := _encodable(old)) == old else dataclasses.replace(value, **new)
    return value


def _positive(option: object) -> int | None:
    """Code in the sandbox may set options, and DSPy checks them only later."""
    return option if isinstance(option, int) and option > 0 else None


def _size(value: object) -> int:
    return len(str(value).encode(errors="replace"))


def _usage(record: dict[str, Any], call: Call) -> Usage:
    if _was_cached(record):
        return Usage()  # It was paid for when it was made.
    counts = record.get("usage") or {}
    cached = counts.get("prompt_tokens_details") or {}
    return Usage(
        input_tokens=counts.get("prompt_tokens") or round(call.count * call.size * TOKENS_PER_BYTE),
        output_tokens=counts.get("completion_tokens") or round(_size(record["outputs"]) * TOKENS_PER_BYTE),
        cost=record.get("cost"),
        cache_read_tokens=cached.get("cached_tokens") or 0,
        cache_write_tokens=cached.get("cache_creation_tokens") or 0,
    )
