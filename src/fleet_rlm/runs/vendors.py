"""What vendors' replies and errors mean, where DSPy loses or misreads it."""

import dataclasses
import re
from typing import Any

import dspy
from dspy import lm15

from fleet_rlm.runs.dspy_private import error_body, select_backend

CUT_OFF = "[Cut off at the limit on its length.]"

_LENGTH_STOPS = {"length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"}
_FILTER_STOPS = {"content_filter", "refusal"}
_GEMINI_BLOCKS = {"promptFeedback", "SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII"}
_GEMINI_BLOCKS |= {"inband_finish_reason"}  # DSPy's name for any of them in a stream.
_GEMINI_SLIP = re.compile(r"malformed[ _](function|response)|unexpected[ _]tool[ _]call", re.IGNORECASE)
_RATE_CODES = {"rate_limit_error", "RESOURCE_EXHAUSTED"}
# DSPy knows a full context window by OpenAI's error code, which compatible servers do not send.
_TOO_LONG = re.compile(r"context[ _](length|window|size)|prompt is too long", re.IGNORECASE)
_WAIT = re.compile(r'(?:"retryDelay":\s*"|(?:retry|try again) in )((?:\d+(?:\.\d+)?(?:h|ms|m|s))+)\b')
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
_SILENCE = re.compile(r"no bytes for ([\d.]+)s")
_LIBRARY_ADVICE = re.compile(r"lm15|RouterConfig|Timeouts\(|dspy\.LM|DSPy:")


class Refusal(dspy.LMError):
    """The model declined, or its vendor's filter stopped the reply."""


class CutOff(dspy.LMError):
    """DSPy would close such a reply's JSON, and half a cell or tool call would run."""


class Silence(dspy.LMTimeoutError):
    """The service took the request, and then sent nothing."""


def with_cache_marks(lm: Any, request: lm15.Request) -> lm15.Request:
    """Anthropic caches only a marked prompt; the others cache unasked."""
    if request.config.cache or not isinstance(getattr(lm, "engine", None), str):
        return request
    backend = select_backend(lm, request=request)
    if not (backend.native and backend.resolution.adapter == "AnthropicLM"):
        return request
    config = dataclasses.replace(request.config, cache=lm15.CacheConfig(prefix="history"))
    return dataclasses.replace(request, config=config)


def _ending(response: lm15.Response) -> dict[str, Any]:
    """The part of the vendor's reply that says how it ended. `finish_reason` hides that behind any tool call."""
    data: dict[str, Any] = dict(response.provider_data or {})
    choices = data.get("choices") or data.get("candidates")
    return choices[0] if choices else data.get("delta") or data.get("incomplete_details") or data


def _stop(response: lm15.Response) -> str:
    ending = _ending(response)
    given = (ending.get(key) for key in ("finish_reason", "finishReason", "stop_reason", "reason"))
    return str(next(filter(None, given), response.finish_reason)).lower()


def is_cut_off(response: lm15.Response) -> bool:
    """Whether the reply ended at a limit on its length."""
    return _stop(response) in _LENGTH_STOPS


def refusal_in(response: lm15.Response) -> str | None:
    """The vendor's reason, if this is a refusal."""
    said = [part.text for part in response.message.parts_of(lm15.RefusalPart)]
    data: dict[str, Any] = dict(response.provider_data or {})
    for item in data.get("output") or ():  # In a stream, DSPy takes it for plain text.
        said += [part["refusal"] for part in item.get("content") or () if "refusal" in part]
    if said:
        return said[0]
    if _stop(response) not in _FILTER_STOPS:
        return None
    details = _ending(response).get("stop_details") or {}
    return str(details.get("explanation") or details.get("category") or response.text or _stop(response))


def as_reported(error: dspy.LMError) -> tuple[type[dspy.LMError], str]:
    """What kind of error it really is, and its text without a library's advice."""
    sentences = re.split(r"(?<=[.;]) ", error.message.partition("\n\n  ")[0])
    text = " ".join(sentence for sentence in sentences if not _LIBRARY_ADVICE.search(sentence))
    if silence := _SILENCE.search(error.message):
        return Silence, f"Nothing came for {silence[1]} s"
    if error.status == 429 and text.startswith("Request too large"):  # More than a minute's tokens: no wait helps.
        return dspy.ContextWindowExceededError, text
    if isinstance(error, dspy.ContextWindowExceededError) and (
        error.status == 429 or error.provider_code in _RATE_CODES
    ):
        return dspy.LMRateLimitError, text
    if _GEMINI_SLIP.search(f"{error.provider_code} {text}"):  # The model wrote a bad call, and may not next time.
        return dspy.LMServerError, text
    if error.provider_code in _GEMINI_BLOCKS | _FILTER_STOPS:
        return Refusal, text
    if type(error) is dspy.LMInvalidRequestError and _TOO_LONG.search(text):
        return dspy.ContextWindowExceededError, text
    return type(error), text


def seconds_to_wait(error: dspy.LMError) -> float | None:
    """How long the vendor asks us to wait, if it says."""
    if error.retry_after is not None:
        return float(error.retry_after)
    wait = _WAIT.search(error_body(error) + error.message)
    if not wait:
        return None
    return sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(r"([\d.]+)([a-z]+)", wait[1]))
