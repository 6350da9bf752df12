"""A PodDisruptionBudget for each Deployment."""

# Import everything here: the component holds only the modules that were loaded when it was built.
import json

import wit_world
from wit_world.imports import types

# witgate checks `spec.parameters` against this when the template is applied.
PARAMETERS = {
    "type": "object",
    "properties": {"maxUnavailable": {"type": "integer", "minimum": 0}},
    "additionalProperties": False,
}


class WitWorld(wit_world.WitWorld):
    def describe(self) -> types.Description:
        return types.Description(
            summary="A PodDisruptionBudget for each Deployment",
            kinds=[types.GroupKind(group="apps", kind="Deployment")],
            parameters_schema=json.dumps(PARAMETERS),
            mutates=False,
            reads=[],
        )

    def render(
        self, subject: str, parameters: str, answers: list[types.Answer]
    ) -> types.RenderStep:
        """Objects land in the subject's namespace. Those no longer returned are deleted."""
        deployment = json.loads(subject)
        budget = {
            "apiVersion": "policy/v1",
            "kind": "PodDisruptionBudget",
            "metadata": {"name": deployment["metadata"]["name"]},
            "spec": {
                "maxUnavailable": json.loads(parameters).get("maxUnavailable", 1),
                "selector": deployment["spec"]["selector"],
            },
        }
        return types.RenderStep_Done([json.dumps(budget)])
