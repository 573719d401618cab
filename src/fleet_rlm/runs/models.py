"""Choosing a run's models, and saying what went wrong with one."""

from importlib.util import find_spec
from operator import attrgetter
from typing import Any, NoReturn

import dspy
from dspy import AdapterParseError

from fleet_rlm.config.lms import EXAMPLE_MODEL, find_route
from fleet_rlm.config.models import ModelSettings
from fleet_rlm.errors import ConfigurationError, ModelError
from fleet_rlm.runs import vendors
from fleet_rlm.runs.budget import BudgetExceeded
from fleet_rlm.runs.dspy_private import BuildsRequests
from fleet_rlm.runs.redaction import Redactor

_NO_MODEL = (
    "No model is configured. Set DSPY_LM_MODEL, in the environment or in .env (one variable a line):\n"
    f"  hosted: DSPY_LM_MODEL={EXAMPLE_MODEL} DSPY_LLM_API_KEY=...\n"
    "  local:  DSPY_LM_MODEL=openai/qwen3 DSPY_LM_API_BASE=http://localhost:11434/v1"
)
_ERROR_CHARACTERS = 2000
_ADVICE: dict[type[Exception], str] = {
    BudgetExceeded: "The budget is used up",
    dspy.LMAuthError: "The model's service refused the key, or has none. Check DSPY_LLM_API_KEY, or the vendor's own",
    dspy.LMBillingError: "The model's account has no credit left",
    dspy.LMRateLimitError: "The model's service is at its rate limit. Wait, and try again",
    dspy.ContextWindowExceededError: "The prompt is too long for this model's context window",
    dspy.LMUnsupportedModelError: "The service does not know this model. Check DSPY_LM_MODEL",
    dspy.LMTransportError: "The model cannot be reached. Check the network, and DSPY_LM_API_BASE or the vendor's own",
    vendors.Refusal: "The model refused, or its vendor's filter stopped it",
    vendors.Silence: "The model did not reply in time. If it needs longer, raise DSPY_LM_TIMEOUT",
    vendors.CutOff: "The model's reply was cut off at the limit on its length. Raise DSPY_LM_MAX_TOKENS",
    dspy.LMTimeoutError: "The model did not reply in time",
    dspy.LMConfigurationError: "The model is not set up. Check DSPY_LM_MODEL and DSPY_LLM_API_KEY",
}


def choose_models(lm: Any = None, sub_lm: Any = None, *, planner_name: str | None = None) -> tuple[Any, Any]:
    """The planner and the delegate: the arguments, else DSPy's model, else the environment's.

    `planner_name` takes the place of `DSPY_LM_MODEL`.
    """
    for name, model in ("lm", lm), ("sub_lm", sub_lm):
        if model is not None and not callable(model):
            raise ConfigurationError(f"{name} must be a model, such as dspy.LM(name), not {type(model).__name__}.")
    if planner := lm or dspy.settings.lm:
        return planner, sub_lm or planner
    settings = ModelSettings.load()
    chosen = settings.with_planner(planner_name) if planner_name else settings
    planner = chosen.planner_lm()
    delegate = sub_lm or (settings if settings.delegate_lm_model else chosen).delegate_lm()
    if not delegate:
        raise ConfigurationError(_NO_MODEL)
    for configured in filter(None, (planner, None if sub_lm else delegate)):
        if not (find_spec("litellm") or find_route(configured.model, {})):
            raise ConfigurationError(
                f"DSPy has no route of its own to the model {configured.model}. Check the vendor's name, as in "
                f'{EXAMPLE_MODEL}, or add other vendors with: pip install "dspy[litellm]"'
            )
    identity = attrgetter("model", "model_type", "kwargs")
    if planner and not sub_lm and identity(planner) == identity(delegate):
        return planner, planner
    return planner or delegate, delegate


def cleaned(error: dspy.LMError, redactor: Redactor) -> dspy.LMError:
    """A service may quote the key in an error, whose text goes on to the sandbox and the planner."""
    kind, text = vendors.as_reported(error)
    wait = vendors.seconds_to_wait(error)
    if kind is not type(error):
        error = kind(model=error.model, message=text, status=error.status)
    error.message, error.retry_after = redactor.text(text, _ERROR_CHARACTERS), wait
    error.args = (f"[{error.model}] {error.message}" if error.model else error.message,)
    return error


def explain(error: dspy.LMError | AdapterParseError) -> ModelError:
    """The error as the user should hear it, with what to do."""
    if isinstance(error, AdapterParseError):
        reply = " ".join(str(error.lm_response).split())
        if reply == vendors.CUT_OFF:
            return ModelError(f"{_ADVICE[vendors.CutOff]}.")
        if not reply:
            return ModelError("The model's replies are empty. Try again, or try another model.")
        return ModelError(
            f"The model's reply is not in the form that was asked for, so it may be too small for this. "
            f"It began: {reply[:200]!r}"
        )
    advice = next((text for kind, text in _ADVICE.items() if isinstance(error, kind)), "The model failed")
    return ModelError(f"{advice}. ({' '.join(str(error).split())[:400]})")


class MissingModel(BuildsRequests):
    """Stands in where a run may need no model, and raises why there is none if it does."""

    def __init__(self, error: ConfigurationError) -> None:
        self._error = error

    def __call__(self, *_: object, **__: object) -> NoReturn:
        """Raise why there is no model."""
        raise self._error

    request_for = __call__
