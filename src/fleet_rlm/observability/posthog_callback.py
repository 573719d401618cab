"""Model calls as PostHog's `$ai_generation` events."""

import functools
from typing import Any

from pydantic import SecretStr

from fleet_rlm.config.services import PostHogSettings
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.forks import at_worker_exit
from fleet_rlm.observability.extras import require, warn_once
from fleet_rlm.observability.model_calls import ModelCall, ModelCallback
from fleet_rlm.runs.redaction import Redactor


class PostHogCallback(ModelCallback):
    """Each event is only queued: the client sends it from a thread of its own, and gets one second at exit."""

    def __init__(self, settings: PostHogSettings | None = None) -> None:
        super().__init__()
        settings = settings or PostHogSettings.load()
        if not settings.posthog_api_key:
            raise ConfigurationError("PostHog needs POSTHOG_API_KEY, the key of your project.")
        require("posthog")
        self.client = _client(settings.posthog_api_key, settings.posthog_host)
        self._with_content = settings.posthog_capture_content
        self._secrets = settings.secrets()

    def on_call(self, call: ModelCall) -> None:
        """Queue the call's event."""
        events = call.node.events if call.node else None
        trace_id = events.run_id if events else call.id
        provider, _, model = call.lm.model.partition("/")
        properties: dict[str, Any] = {
            "$ai_trace_id": trace_id,
            "$ai_span_id": call.id,
            "$ai_model": model or provider,
            "$ai_provider": provider if model else None,
            "$ai_latency": (call.ended or call.started) - call.started,
            "$ai_is_error": call.error is not None,
            "$ai_error": type(call.error).__name__ if call.error else None,  # Its message may quote the prompt.
            "$process_person_profile": False,
        }
        if usage := call.usage:
            properties["$ai_input_tokens"], properties["$ai_output_tokens"] = usage.input_tokens, usage.output_tokens
            properties["$ai_total_cost_usd"] = usage.cost
        if self._with_content:
            redactor = events.redactor if events else Redactor([*self._secrets, call.lm.kwargs.get("api_key")])
            properties["$ai_input"], properties["$ai_output_choices"] = call.messages(redactor), call.choices(redactor)
            properties["$ai_error"] = call.failure(redactor)
        known = {name: value for name, value in properties.items() if value is not None}
        self.client.capture("$ai_generation", distinct_id=trace_id, properties=known)
        at_worker_exit(self.client.flush, 1)


@functools.cache
def _client(key: SecretStr, host: str | None) -> Any:
    from posthog import Posthog

    return Posthog(key.get_secret_value(), host, on_error=_lost)


def _lost(error: Exception, *_: object) -> None:
    warn_once(f"PostHog did not take some events ({type(error).__name__}). Check POSTHOG_HOST and POSTHOG_API_KEY.")
