"""The planner and the delegate. DSPy is imported only when one is made."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, PositiveInt

from fleet_rlm.config.concern import Concern, Grouped, Key, ModelType, Url, variable

if TYPE_CHECKING:
    import dspy


class PlannerSettings(Concern):
    """The model that plans and writes code."""

    lm_model: str | None = variable("DSPY_LM_MODEL")
    lm_api_key: Key | None = variable("DSPY_LLM_API_KEY", "DSPY_LM_API_KEY")
    lm_api_base: Url | None = variable("DSPY_LM_API_BASE")
    lm_max_tokens: Annotated[PositiveInt, Grouped] | None = variable("DSPY_LM_MAX_TOKENS")
    lm_model_type: ModelType | None = variable("DSPY_LM_MODEL_TYPE")
    lm_timeout: Annotated[float, Field(gt=0, le=86_400), Grouped] = variable("DSPY_LM_TIMEOUT", default=300.0)
    lm_cache: bool = variable("DSPY_LM_CACHE", default=False)

    def planner_lm(self, variables: Mapping[str, str] | None = None) -> "dspy.LM | None":
        """The model that plans and writes code, or `None`. A vendor's own `variables` default to the real ones."""
        from fleet_rlm.config.lms import build_lm

        if not self.lm_model:
            return None
        key, base, options = self.lm_api_key, self.lm_api_base, self._lm_options(self.lm_max_tokens)
        return build_lm("DSPY_LM", self.lm_model, key, base, self.lm_model_type, variables, **options)

    def _lm_options(self, max_tokens: int | None) -> dict[str, Any]:
        return {"max_tokens": max_tokens, "timeout": self.lm_timeout, "cache": self.lm_cache}


class ModelSettings(PlannerSettings):
    """The planner, and the delegate that answers sub-queries."""

    delegate_lm_model: str | None = variable("DSPY_DELEGATE_LM_MODEL")
    delegate_lm_api_key: Key | None = variable("DSPY_DELEGATE_LM_API_KEY")
    delegate_lm_api_base: Url | None = variable("DSPY_DELEGATE_LM_API_BASE")
    delegate_lm_max_tokens: Annotated[PositiveInt, Grouped] | None = variable("DSPY_DELEGATE_LM_MAX_TOKENS")
    delegate_lm_model_type: ModelType | None = variable("DSPY_DELEGATE_LM_MODEL_TYPE")

    def with_planner(self, model: str) -> Self:
        """With this model in the planner's place. Keys and addresses that are for another vendor are left behind."""
        from fleet_rlm.config.lms import vendor_of

        is_same_service = not self.lm_model or vendor_of(model) == vendor_of(self.lm_model)
        stays = is_same_service or (self.lm_api_base and not vendor_of(model))
        left = [] if stays else [name for name in type(self).model_fields if name.endswith(("_key", "_base", "_type"))]
        return self.model_copy(update=dict.fromkeys(left) | {"lm_model": model})

    def delegate_lm(self, variables: Mapping[str, str] | None = None) -> "dspy.LM | None":
        """The model for sub-queries. What is not set for it comes from the planner."""
        from fleet_rlm.config.lms import build_lm, vendor_of

        model = self.delegate_lm_model or self.lm_model
        if not model:
            return None
        key, base, model_type = self.delegate_lm_api_key, self.delegate_lm_api_base, self.delegate_lm_model_type
        # The planner's key goes only to the service that it is for.
        same_vendor = not self.lm_model or vendor_of(model) == vendor_of(self.lm_model)
        if base == self.lm_api_base is not None or (base is None and same_vendor):
            key, base = key or self.lm_api_key, self.lm_api_base
            if same_vendor:
                model_type = model_type or self.lm_model_type
        options = self._lm_options(self.delegate_lm_max_tokens or self.lm_max_tokens)
        return build_lm("DSPY_DELEGATE_LM", model, key, base, model_type, variables, **options)


def get_planner_lm_from_env() -> "dspy.LM | None":
    """The model of `DSPY_LM_*`, or `None` if `DSPY_LM_MODEL` is not set."""
    return PlannerSettings.load().planner_lm()


def get_delegate_lm_from_env() -> "dspy.LM | None":
    """The model of `DSPY_DELEGATE_LM_*`, else the planner's, else `None`."""
    return ModelSettings.load().delegate_lm()


def configure_planner_from_env() -> bool:
    """Make the planner DSPy's default model. With no model set, change nothing and return `False`."""
    import dspy

    if lm := get_planner_lm_from_env():
        dspy.configure(lm=lm)  # type: ignore[no-untyped-call, unused-ignore]
    return lm is not None
