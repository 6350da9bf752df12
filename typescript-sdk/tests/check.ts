/** The unit tests run inside a component, on the engine that runs the SDK. So they cannot use Node.js's test runner. */

import { print } from "../src/json.ts";

export type Tests = Record<string, (seed: number) => void>;

export function equal(actual: unknown, expected: unknown): void {
  const [is, should] = [actual, expected].map((value) => print(sorted(value)));
  if (is !== should) throw new Error(`got ${is}, expected ${should}`);
}

export function fails(run: () => unknown, expected: string): void {
  try {
    run();
  } catch (error) {
    if (String(error).includes(expected)) return;
    throw new Error(`failed with "${error}", expected "${expected}"`);
  }
  throw new Error(`did not fail with "${expected}"`);
}

function sorted(value: unknown): unknown {
  if (Array.isArray(value)) return value.map(sorted);
  if (typeof value !== "object" || value === null) return value;
  const fields = Object.entries(value).sort(([one], [other]) => (one < other ? -1 : 1));
  return Object.fromEntries(fields.map(([key, field]) => [key, sorted(field)]));
}
