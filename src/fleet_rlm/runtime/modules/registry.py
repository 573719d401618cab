"""The one list of ready-made modules, from which their tools and their Python interface are made."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import dspy
from pydantic import BaseModel, ConfigDict, ValidationError, create_model
from pydantic.alias_generators import to_snake
from pydantic_core import to_jsonable_python

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.runtime.modules import signatures


@dataclass(frozen=True)
class ReadyModule:
    """A signature for a common job."""

    signature: type[dspy.Signature]

    @property
    def name(self) -> str:
        """What its tool and `run_module` call it."""
        return to_snake(self.signature.__name__)

    @property
    def description(self) -> str:
        """The first line of its instructions."""
        return str(self.signature.instructions).partition("\n")[0]

    @property
    def reads_files(self) -> bool:
        """Then it is an RLM over its `paths`, in a sandbox. Any other is one model call."""
        return "paths" in self.signature.input_fields

    @property
    def inputs(self) -> type[BaseModel]:
        """Its arguments. `paths` can be left out wherever something is loaded already."""
        fields: dict[str, Any] = {
            name: (field.annotation, [] if name == "paths" else field.default)
            for name, field in self.signature.input_fields.items()
        }
        return create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)

    @property
    def result(self) -> type[BaseModel]:
        """Its outputs, as one type."""
        fields: dict[str, Any] = {name: (field.annotation, ...) for name, field in self.signature.output_fields.items()}
        return create_model("Outputs", **fields)

    def check(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs, with their defaults."""
        try:
            return self.inputs(**inputs).model_dump()
        except ValidationError as error:
            problems = "; ".join(f"{item['loc'][0]}: {item['msg']}" for item in error.errors())
            takes = ", ".join(self.inputs.model_fields)
            raise ConfigurationError(f"{self.name} takes {takes}. {problems}.") from None

    def outputs(self, prediction: dspy.Prediction) -> dict[str, Any]:
        """As JSON data."""
        return {name: to_jsonable_python(prediction[name]) for name in self.signature.output_fields}


MODULES: Mapping[str, ReadyModule] = {
    module.name: module
    for module in map(
        ReadyModule,
        (
            signatures.SummarizeLongDocument,
            signatures.ExtractFromLogs,
            signatures.GroundedAnswer,
            signatures.TriageIncidentLogs,
            signatures.PlanCodeChange,
            signatures.ClarificationQuestions,
            signatures.ProposeCoreMemoryUpdate,
            signatures.MemoryActionIntent,
        ),
    )
}
