import type { About, KubernetesObject, ParametersOf, Subject } from "#witgate";

export const about = {
  summary: "A PodDisruptionBudget for each Deployment",
  kinds: [{ group: "apps", kind: "Deployment" }],
  // witgate checks `spec.parameters` against this when the template is applied.
  parameters: {
    type: "object",
    properties: { maxUnavailable: { type: "integer", minimum: 0 } },
    additionalProperties: false,
  },
} as const satisfies About;

/** The objects land in the subject's namespace. Those that are no longer returned are deleted. */
export function render(subject: Subject, { maxUnavailable = 1 }: ParametersOf<typeof about>): KubernetesObject[] {
  return [
    {
      apiVersion: "policy/v1",
      kind: "PodDisruptionBudget",
      metadata: { name: subject.name },
      spec: { maxUnavailable, selector: subject.object().spec.selector },
    },
  ];
}
