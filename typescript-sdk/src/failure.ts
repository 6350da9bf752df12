/** Failures of a run, including those that the guest's own `catch` must not hide. */

import { sortOf } from "./json.ts";

let unrecoverable: Error | undefined;

/** Throws, and fails the run whatever becomes of the error. */
export function abort(message: string): never {
  const error = new Error(message);
  unrecoverable ??= error;
  throw error;
}

/** Calls the guest. A failure is given as text, with the line of the project that caused it. */
export function attempt<T>(run: () => T): { value: T } | { failure: string } {
  unrecoverable = undefined;
  try {
    const value = run();
    if (unrecoverable) throw unrecoverable;
    return { value };
  } catch (thrown) {
    return { failure: explain(unrecoverable ?? thrown).toWellFormed() };
  } finally {
    unrecoverable = undefined;
  }
}

function explain(thrown: unknown): string {
  if (!(thrown instanceof Error)) return typeof thrown === "string" ? thrown : `${sortOf(thrown)} was thrown`;
  const place = thrown.stack?.match(/at (.+)/)?.[1];
  return (thrown.name === "Error" ? thrown.message : `${thrown}`) + (place ? ` (${place})` : "");
}
