/** Fits QuickJS's globals to the sandbox, before any of the project's code runs. */

/// <reference path="./imports.d.ts" />

import { getStderr } from "wasi:cli/stderr@0.2.0";
import { getRandomU64 } from "wasi:random/random@0.2.0";
import { abort } from "./failure.ts";
import { print } from "./json.ts";

declare global {
  /** Each method writes a line to the guest's log, which `witgate decisions` shows. */
  var console: Record<"log" | "debug" | "info" | "warn" | "error", (...values: unknown[]) => void>;
}

/** The most that WASI takes in one blocking write. */
const CHUNK = 4096;

function log(...values: unknown[]): void {
  // QuickJS has no TextEncoder. This leaves a character for each byte of UTF-8.
  const line = unescape(encodeURIComponent(`${values.map(show).join(" ")}\n`.toWellFormed()));
  using stderr = getStderr();
  for (let start = 0; start < line.length; start += CHUNK) {
    stderr.blockingWriteAndFlush(Uint8Array.from(line.slice(start, start + CHUNK), (byte) => byte.charCodeAt(0)));
  }
}

function show(value: unknown): string {
  if (value instanceof Error) return `${value}\n${value.stack}`.trimEnd();
  if (typeof value !== "object") return String(value);
  try {
    return print(value instanceof Map || value instanceof Set ? [...value] : value);
  } catch {
    return Object.prototype.toString.call(value);
  }
}

// Nothing would wait for asynchronous code, so a check inside it would be skipped.
const refuse = () => abort("a guest cannot use async functions or promises; lookups return their answer directly");

Object.assign(globalThis, {
  console: { log, debug: log, info: log, warn: log, error: log },
  Promise: new Proxy(Promise, { construct: refuse }),
  queueMicrotask: refuse,
});
Object.assign(Array, { fromAsync: refuse });

// QuickJS seeds its own when the component is built, so every call would draw the same numbers.
Math.random = () => Number(getRandomU64() >> 11n) / 2 ** 53;

interface CallSite {
  getLineNumber(): number;
  getColumnNumber(): number;
}

Object.assign(Error, {
  prepareStackTrace: (_: Error, sites: CallSite[]) =>
    sites
      .map((site) => placeOf(site.getLineNumber(), site.getColumnNumber()))
      .map((place) => (place ? `    at ${place}\n` : ""))
      .join(""),
});

function placeOf(line: number, column: number): string | undefined {
  let [low, high] = [0, WITGATE_PLACES.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    const [startLine = 0, startColumn = 0] = WITGATE_PLACES[middle] ?? [];
    if (startLine < line || (startLine === line && startColumn <= column)) low = middle + 1;
    else high = middle;
  }
  return WITGATE_PLACES[low - 1]?.[2];
}
