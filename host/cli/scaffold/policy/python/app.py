"""Images avoid the forbidden tags."""

# Import everything here: the component holds only the modules that were loaded when it was built.
import json
from typing import Any

import wit_world
from wit_world.imports import types

# witgate checks `spec.parameters` against this when the policy is applied.
PARAMETERS = {
    "type": "object",
    "properties": {"forbiddenTags": {"type": "array", "items": {"type": "string"}}},
    "additionalProperties": False,
}


class WitWorld(wit_world.WitWorld):
    def describe(self) -> types.Description:
        return types.Description(
            summary="Images avoid the forbidden tags",
            kinds=[types.GroupKind(group="", kind="Pod")],
            parameters_schema=json.dumps(PARAMETERS),
            mutates=False,
            reads=[],
        )

    def review(
        self, request: str, parameters: str, answers: list[types.Answer]
    ) -> types.ReviewStep:
        forbidden = json.loads(parameters).get("forbiddenTags", ["latest"])
        violations = [
            types.Violation(f"container {it['name']} may not use the tag {tag}", None)
            for it in containers(json.loads(request)["object"])
            if (tag := tag_of(it["image"])) in forbidden
        ]
        return types.ReviewStep_Done(types.Verdict(violations, patch=None))


def containers(pod: dict[str, Any]) -> list[dict[str, Any]]:
    lists = ("containers", "initContainers", "ephemeralContainers")
    return [container for name in lists for container in pod["spec"].get(name) or []]


def tag_of(image: str) -> str:
    """An image with neither a tag nor a digest has the tag `latest`."""
    return image.rpartition("/")[2].partition(":")[2] or "latest"
