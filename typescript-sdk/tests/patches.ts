import { parse, print } from "../src/json.ts";
import type { Untyped } from "../src/object.ts";
import { diff, type PatchOperation } from "../src/patch.ts";
import { equal, fails, type Tests } from "./check.ts";

const KEYS = ["a", "b", "name", "", "/", "~", "~1", "a/b~0", "0", "-", "__proto__", "constructor", "é😀"];
const SCALARS = [
  null,
  true,
  false,
  0,
  1,
  -1.5,
  1e21,
  "",
  "1",
  '":12345678901234567',
  2n ** 53n,
  2n ** 53n + 1n,
  -(2n ** 63n),
];

/** An assignment to `__proto__` would set the prototype. */
function set(object: object, key: string, value: unknown): void {
  Object.defineProperty(object, key, { value, enumerable: true, writable: true, configurable: true });
}

/** As strict as RFC 6902, for the operations that a diff has. */
function apply(whole: unknown, patch: PatchOperation[]): unknown {
  const root = { whole };
  for (const operation of patch) {
    const keys = `whole${operation.path}`.split("/").map((key) => key.replaceAll("~1", "/").replaceAll("~0", "~"));
    const last = keys.pop() ?? "";
    const parent: Untyped = keys.reduce((value: Untyped, key) => (Object.hasOwn(value, key) ? value[key] : null), root);
    const appends = Array.isArray(parent) && last === `${parent.length}`;
    const values = "value" in operation ? [operation.value] : [];
    equal(Object.hasOwn(parent, last) || (operation.op === "add" && (appends || !Array.isArray(parent))), true);
    if (Array.isArray(parent)) parent.splice(Number(last), operation.op === "add" ? 0 : 1, ...values);
    else if (operation.op === "remove") delete parent[last];
    else set(parent, last, values[0]);
  }
  return root.whole;
}

class Generator {
  #state: number;

  constructor(seed: number) {
    this.#state = seed;
  }

  below(bound: number): number {
    this.#state = (Math.imul(this.#state, 1664525) + 1013904223) >>> 0;
    return Math.floor((this.#state / 2 ** 32) * bound);
  }

  pick<T>(choices: T[]): T {
    return choices[this.below(choices.length)] as T;
  }

  value(depth: number): unknown {
    const sort = depth > 0 ? this.below(5) : 0;
    if (sort === 0) return this.pick(SCALARS);
    const values = Array.from({ length: this.below(5) }, () => this.value(depth - 1));
    return sort < 3 ? values : Object.fromEntries(values.map((value) => [this.pick(KEYS), value]));
  }

  /** Makes one change somewhere in a list or an object. */
  edit(value: Untyped): void {
    const inner = Object.values(value).filter((field) => typeof field === "object" && field !== null);
    if (inner.length > 0 && this.below(4) > 0) this.edit(this.pick(inner));
    else if (!Array.isArray(value)) set(value, this.pick(KEYS), this.below(3) > 0 ? this.value(2) : undefined);
    else if (this.below(5) === 0) value.reverse();
    else value.splice(this.below(value.length + 1), this.below(3), ...[this.value(1)].slice(this.below(2)));
  }
}

export const patches: Tests = {
  "any edit becomes a patch that gives the edited value"(seed) {
    const random = new Generator(seed);
    const CASES = 1000;
    let changed = 0;
    for (let count = 0; count < CASES; count++) {
      const text = print({ spec: random.value(3) });
      const edited = parse(text);
      equal(print(edited), text);
      equal(diff(parse(text), edited), []);
      for (let edits = random.below(4); edits >= 0; edits--) random.edit(edited);
      const patch = parse<PatchOperation[]>(print(diff(parse(text), edited)));
      equal({ from: text, to: apply(parse(text), patch) }, { from: text, to: edited });
      changed += Number(patch.length > 0);
    }
    equal(changed > CASES / 2, true);
  },

  "keys are escaped, and an undefined field is absent"() {
    equal(diff({ "a/b": 1, "~": 2, same: 3 }, { "a/b": undefined, "~": null, same: 3, none: undefined, "~/": {} }), [
      { op: "remove", path: "/a~1b" },
      { op: "replace", path: "/~0", value: null },
      { op: "add", path: "/~0~1", value: {} },
    ]);
  },

  "items that only move are not written again"() {
    const [a, b, c] = [{ name: "a" }, { name: "b" }, { name: "c" }];
    equal(diff([b, c], [a, b, c]), [{ op: "add", path: "/0", value: a }]);
    equal(diff([a, b, c], [a, c]), [{ op: "remove", path: "/1" }]);
  },

  "large integers keep every digit, also when they move"() {
    const text = '{"ids": [9007199254740993, 9007199254740992], "safe": 9007199254740991, "real": 12345678901234567.5}';
    const edited = parse<{ ids: bigint[]; safe: number; real: number }>(text);
    equal([typeof edited.safe, typeof edited.real], ["number", "number"]);
    edited.ids.reverse();
    equal(print(diff(parse(text), edited)).match(/\d{16}/g), ["9007199254740992", "9007199254740993"]);
  },

  "what JSON cannot hold is refused"() {
    fails(() => print({ replicas: Number("x") }), "replicas is NaN");
    fails(() => print({ labels: new Map() }), "labels is a Map");
    fails(() => print({ run() {} }), "run is a function");
    fails(() => print([undefined]), "item 0 is undefined");
    fails(() => diff({ list: [1] }, { list: new Array(1) }), "/list/0 is undefined");
    equal(print({ at: new Date(0) }), '{"at":"1970-01-01T00:00:00.000Z"}');
  },
};
