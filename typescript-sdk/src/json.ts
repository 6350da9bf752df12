/** JSON that loses nothing. An integer that a `number` cannot hold exactly is a `bigint`. */

// QuickJS has these, and TypeScript's library does not yet.
const exact = JSON as unknown as {
  parse(text: string, revive: (key: string, value: unknown, context: { source: string }) => unknown): unknown;
  rawJSON(text: string): unknown;
};

/** The shortest such integer has 16 digits. Most texts have none, and are read without a call for each value. */
const LONG_NUMBER = /[:,[]\s*-?\d{16}/;

export function parse<T>(text: string): T {
  if (!LONG_NUMBER.test(text)) return JSON.parse(text);
  return exact.parse(text, (_, value, context) => {
    const isRounded = typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context.source);
    return isRounded ? BigInt(context.source) : value;
  }) as T;
}

/** Leaves out fields that are `undefined`, and refuses what `JSON.stringify` would turn into something else. */
export function print(whole: unknown): string {
  return JSON.stringify(whole, function (this: unknown, key: string, value: unknown) {
    if (typeof value === "bigint") return exact.rawJSON(String(value));
    const isScalar =
      value === null || typeof value === "string" || typeof value === "boolean" || Number.isFinite(value);
    const isAbsent = value === undefined && !Array.isArray(this);
    if (isScalar || isAbsent || Array.isArray(value) || isRecord(value)) return value;
    throw new TypeError(
      `${Array.isArray(this) ? `item ${key}` : key || "the value"} is ${sortOf(value)}, which is not JSON`,
    );
  });
}

/** A plain object, such as JSON has. */
export function isRecord(value: unknown): value is Record<string, unknown> {
  if (typeof value !== "object" || value === null) return false;
  const prototype = Object.getPrototypeOf(value);
  return prototype === Object.prototype || prototype === null;
}

/** Names a value for an error, without its content, which may be a Secret's. */
export function sortOf(value: unknown): string {
  if (value === undefined || value === null || (typeof value === "number" && !Number.isFinite(value)))
    return `${value}`;
  const name = typeof value === "object" && !isRecord(value) ? value.constructor?.name : typeof value;
  return `${/^[aeiou]/i.test(name) ? "an" : "a"} ${name}`;
}
