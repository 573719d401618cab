"""Where a model is called: its vendor's address, the path under that, and which API."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

import dspy
from dspy.clients.base_lm import LM_CLASS_STATE_KEY

from fleet_rlm.config.concern import ModelType
from fleet_rlm.errors import ConfigurationError

# These vendors' own clients add the version to an address, and DSPy does not.
_VERSIONS = {"anthropic": "/v1", "gemini": "/v1beta", "ollama": "/v1"}
_VERSIONED = re.compile(r"/v\d+\w*$")
_OPENAI_HOST = re.compile(r"(.+\.)?api\.openai\.com")
_OPENAI_REASONING_MODEL = re.compile(r"(o\d+|gpt-([5-9]|[12]\d))([.-].*)?", re.IGNORECASE)
_NO_SUCH_PATH = (404, 405, 501)
_MAYBE_NO_SUCH_PATH = (400, 401, 403, 422, 500, *_NO_SUCH_PATH)  # Gateways differ in how they refuse a path.


class Endpoint(NamedTuple):
    """An API, and the path to add to the address for it."""

    model_type: Literal["auto", "chat", "responses"]
    """`auto` is the vendor's own API, which for OpenAI is Responses."""
    added_path: str = ""


def vendor_address(vendor: str, provider: str, variables: Mapping[str, str]) -> str | None:
    """What the vendor's own variables say. `vendor` is as the user spelled it, and `provider` is DSPy's name."""
    if address := variables.get(f"{vendor}_API_BASE") or variables.get(f"{vendor}_BASE_URL"):
        return address
    if provider == "gemini":
        return variables.get("GOOGLE_GEMINI_BASE_URL")
    if provider == "ollama":
        host = variables.get("OLLAMA_HOST", "").strip()
        return variables.get("OLLAMA_API_BASE") or (_ollama_url(host) if host else None)
    return None


def _ollama_url(host: str) -> str:
    """Ollama's server listens on this too, so it may be only a port, or stand for every interface."""
    try:
        url = urlsplit(host if "://" in host else f"//{'[::]' if host == '::' else host}")
        port = url.port or (None if url.scheme else 11434)
    except ValueError:
        raise ConfigurationError("Bad OLLAMA_HOST: expected a host, host:port or URL") from None
    name = url.hostname or "0.0.0.0"
    name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(name, name)
    login, at, _ = url.netloc.rpartition("@")
    netloc = login + at + (f"[{name}]" if ":" in name else name) + (f":{port}" if port else "")
    return f"{url.scheme or 'http'}://{netloc}{url.path}"


def endpoints(provider: str, name: str, base: str | None, model_type: ModelType | None) -> list[Endpoint]:
    """The one that the settings mean, or the two that they may mean, the likelier first."""
    chosen = Endpoint(model_type or "auto")
    if not base:
        return [chosen]
    if provider in _VERSIONS and not _VERSIONED.search(urlsplit(base).path.rstrip("/")):
        return [chosen._replace(added_path=_VERSIONS[provider]), chosen]
    if provider != "openai" or model_type or _OPENAI_HOST.fullmatch(urlsplit(base).hostname or ""):
        return [chosen]
    # Most compatible servers lack Responses, but OpenAI's newer models take tools only there.
    return [chosen, Endpoint("chat")] if _OPENAI_REASONING_MODEL.fullmatch(name) else [Endpoint("chat")]


class TwoEndpointLM(dspy.LM):
    """Tries a second endpoint if the server lacks the first, and from then on starts with the one that answered."""

    def __init__(self, model: str, candidates: list[Endpoint], **options: Any) -> None:
        super().__init__(model, **options)
        self._own_type = self.model_type
        self._likelier = candidates[0]
        self._endpoints = candidates  # Shared with its copies, so that one finds out for all.

    def __call__(self, *args: Any, **options: Any) -> Any:
        refusals: list[dspy.LMError] = []
        for endpoint in list(self._endpoints):
            with self._trying(endpoint, refusals) as lm:
                return dspy.LM.__call__(lm, *args, **options)
        raise _most_telling(refusals)

    async def acall(self, *args: Any, **options: Any) -> Any:
        refusals: list[dspy.LMError] = []
        for endpoint in list(self._endpoints):
            with self._trying(endpoint, refusals) as lm:
                return await dspy.LM.acall(lm, *args, **options)
        raise _most_telling(refusals)

    @contextmanager
    def _trying(self, endpoint: Endpoint, refusals: list[dspy.LMError]) -> Iterator["TwoEndpointLM"]:
        try:
            yield self._at(endpoint)
        except dspy.LMError as error:
            if error.status not in _MAYBE_NO_SUCH_PATH:
                raise
            refusals.append(error)
        else:
            is_certain = endpoint == self._likelier or any(error.status in _NO_SUCH_PATH for error in refusals)
            others = [other for other in self._endpoints if other != endpoint and not is_certain]
            self._endpoints[:] = [endpoint, *others]

    def dump_state(self) -> dict[str, Any]:
        """As a plain `dspy.LM`: DSPy loads another class only from a file that it is told to trust."""
        state: dict[str, Any] = dspy.LM.dump_state(self._at(self._endpoints[0]))
        return state | {LM_CLASS_STATE_KEY: f"{dspy.LM.__module__}.{dspy.LM.__qualname__}"}

    def _at(self, endpoint: Endpoint) -> "TwoEndpointLM":
        """The same model, with the same history. What `copy` was told to change is kept."""
        lm = copy.copy(self)
        if self.model_type == self._own_type:
            lm.model_type = endpoint.model_type
        base = (self.kwargs.get("api_base") or "").rstrip("/")
        if base and endpoint.added_path:
            lm.kwargs = self.kwargs | {"api_base": base.removesuffix(endpoint.added_path) + endpoint.added_path}
        return lm


def _most_telling(refusals: list[dspy.LMError]) -> dspy.LMError:
    return min(refusals, key=lambda error: (error.status in _NO_SUCH_PATH, error.status == 403))
