/** The JSON Patch (RFC 6902) that turns one value into another. */

import { isRecord } from "./json.ts";

export type PatchOperation =
  | { op: "add" | "replace" | "test"; path: string; value: unknown }
  | { op: "remove"; path: string }
  | { op: "move" | "copy"; from: string; path: string };

/** A field that is `undefined` is absent. The patch names only what differs. */
export function diff(before: unknown, after: unknown): PatchOperation[] {
  const patch: PatchOperation[] = [];
  compare(before, after, "", patch);
  return patch;
}

export function isEqual(one: unknown, other: unknown): boolean {
  return diff(one, other).length === 0;
}

function compare(before: unknown, after: unknown, path: string, patch: PatchOperation[]): void {
  if (Array.isArray(before) && Array.isArray(after)) compareItems(before, after, path, patch);
  else if (isRecord(before) && isRecord(after)) compareFields(before, after, path, patch);
  else if (before !== after) patch.push({ op: "replace", path, value: after });
}

type Fields = Record<string, unknown>;

function compareFields(before: Fields, after: Fields, path: string, patch: PatchOperation[]): void {
  const below = (key: string) => `${path}/${key.replaceAll("~", "~0").replaceAll("/", "~1")}`;
  const own = (fields: Fields, key: string) => (Object.hasOwn(fields, key) ? fields[key] : undefined);
  for (const key of Object.keys(before)) {
    const [old, value] = [before[key], own(after, key)];
    if (old === value || old === undefined) continue;
    if (value === undefined) patch.push({ op: "remove", path: below(key) });
    else compare(old, value, below(key), patch);
  }
  for (const key of Object.keys(after)) {
    const value = after[key];
    if (value !== undefined && own(before, key) === undefined) patch.push({ op: "add", path: below(key), value });
  }
}

function compareItems(before: unknown[], after: unknown[], path: string, patch: PatchOperation[]): void {
  let [oldEnd, end] = [before.length, after.length];
  // The items behind an insertion or a removal only move, and need no operation.
  while (oldEnd !== end && oldEnd > 0 && end > 0 && isEqual(before[oldEnd - 1], after[end - 1])) {
    oldEnd--;
    end--;
  }
  for (let index = oldEnd - 1; index >= end; index--) patch.push({ op: "remove", path: `${path}/${index}` });
  for (let index = 0; index < end; index++) {
    const value = after[index];
    if (value === undefined) throw new TypeError(`${path}/${index} is undefined; remove an item with splice or filter`);
    if (index < oldEnd) compare(before[index], value, `${path}/${index}`, patch);
    else patch.push({ op: "add", path: `${path}/${index}`, value });
  }
}
