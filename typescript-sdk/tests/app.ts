/** The `app.ts` of a test's project, which has this folder in its SDK. An object's name says what the policy does. */

import { type About, type Claim, type Claimant, IMAGES, type ParametersOf, type Request, Verdict } from "#witgate";
import { guests } from "./witgate/typescript-sdk/tests/guests.ts";
import { patches } from "./witgate/typescript-sdk/tests/patches.ts";

export const about = {
  summary: "Tests the SDK",
  kinds: [{ group: "example.com", kind: "Act" }],
  parameters: { type: "object", properties: { seed: { type: "integer" } } },
  mutates: true,
  reads: [{ group: "", kind: "ConfigMap" }, IMAGES],
} as const satisfies About;

function unitTests(seed: number): Verdict {
  const results = Object.entries({ ...patches, ...guests }).map(([name, test]) => {
    try {
      test(seed);
      return `passed: ${name}`;
    } catch (error) {
      return `FAILED: ${name}: ${error}`;
    }
  });
  return Verdict.from(results);
}

function depth(): number {
  return depth() + 1;
}

export function review(request: Request, { seed = 1 }: ParametersOf<typeof about>): Verdict {
  const held: Uint8Array[] = [];
  const lookUp = (kind: string) => {
    try {
      return request.cluster.get("v1", kind, "settings")?.data.message ?? "absent";
    } catch {
      return "caught";
    }
  };
  switch (request.name) {
    case "units":
      return unitTests(seed);
    case "throws":
      return Verdict.deny(request.object().missing.field); // The test looks for this line.
    case "awaits":
      void (async () => {})();
      break;
    case "looks-up":
      return Verdict.deny(lookUp("ConfigMap"));
    case "oversteps":
      return Verdict.deny(lookUp("Secret"));
    case "verifies": {
      const { digest, config } = request.cluster.image("example.com/app:1");
      const { signatures } = request.cluster.signatures(`example.com/app@${digest}`, { publicKeys: ["ours"] });
      return Verdict.deny(`${config.os}, signed by ${signatures.map(({ publicKey }) => publicKey)}`);
    }
    case "edits":
      return request.edit((object) => {
        object.spec.ids.reverse();
        delete object.spec["a/b"];
      });
    case "logs":
      console.log("é😀", { count: 1n }, new Set([2]));
      return Verdict.deny(`half of ${"😀".slice(0, 1)}`);
    case "draws":
      return Verdict.deny(`${Math.random()} ${Math.random()} ${Date.now()}`);
    case "spins":
      for (;;);
    case "grows":
      for (;;) held.push(new Uint8Array(16 << 20));
    case "recurses":
      return Verdict.deny(`${depth()}`);
    case "floods":
      for (;;) console.log("x".repeat(5000));
  }
  return Verdict.allow();
}

export function claims(claimant: Claimant): Claim[] {
  const { alias } = claimant.metadata().labels;
  return alias === undefined ? [] : [{ key: alias, noun: "alias" }];
}
