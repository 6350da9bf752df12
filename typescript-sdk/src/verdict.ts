/** A policy's output. */

import { sortOf } from "./json.ts";
import type { PatchOperation } from "./patch.ts";

/** One reason to refuse a request. `details` is data for programs that read the results. */
export type Violation = string | { readonly message: string; readonly details?: unknown };

/** A policy's decision. One without violations allows the request. */
export class Verdict {
  readonly violations: { message: string; details?: unknown }[] = [];
  patch: readonly PatchOperation[] = [];

  static allow(): Verdict {
    return new Verdict();
  }

  static deny(violation: Violation): Verdict {
    return Verdict.from([violation]);
  }

  static from(violations: readonly Violation[]): Verdict {
    return new Verdict().extend(violations);
  }

  /** Adds violations to this verdict. */
  extend(violations: readonly Violation[]): this {
    if (!Array.isArray(violations)) throw new TypeError(`the violations are ${sortOf(violations)}, not an array`);
    for (const given of violations) {
      const violation = typeof given === "string" ? { message: given } : given;
      if (typeof violation?.message !== "string")
        throw new TypeError(`a violation is ${sortOf(given)} with no message`);
      this.violations.push(violation);
    }
    return this;
  }

  /** Sets this verdict's JSON Patch by hand. `Request.edit` computes one. */
  withPatch(patch: readonly PatchOperation[]): this {
    if (!Array.isArray(patch)) throw new TypeError(`the patch is ${sortOf(patch)}, not an array`);
    this.patch = patch;
    return this;
  }
}
