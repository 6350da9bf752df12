import { type About, type ParametersOf, type Request, Verdict, WORKLOADS } from "#witgate";

export const about = {
  summary: "Images avoid the forbidden tags",
  kinds: WORKLOADS,
  // witgate checks `spec.parameters` against this when the policy is applied.
  parameters: {
    type: "object",
    properties: { forbiddenTags: { type: "array", items: { type: "string" } } },
    additionalProperties: false,
  },
} as const satisfies About;

export function review(request: Request, { forbiddenTags = ["latest"] }: ParametersOf<typeof about>): Verdict {
  const messages: string[] = [];
  for (const { name, image } of request.containers()) {
    // An image with neither a tag nor a digest has the tag `latest`.
    const tag = image.match(/:([^/]*)$/)?.[1] ?? "latest";
    if (forbiddenTags.includes(tag)) messages.push(`container ${name} may not use the tag ${tag}`);
  }
  return Verdict.from(messages);
}
