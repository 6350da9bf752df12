import type { Answer, Query } from "../src/cluster.ts";
import { exportsOf } from "../src/guest.ts";
import { allContainers, type Request, Verdict } from "../src/index.ts";
import { print } from "../src/json.ts";
import type { Untyped } from "../src/object.ts";
import { equal, fails, type Tests } from "./check.ts";

const about = { summary: "A test" };
const SPEC = {
  containers: [{ name: "a", image: "x" }],
  initContainers: [{ name: "b" }],
  ephemeralContainers: [{ name: "c" }],
};
const POD = { apiVersion: "v1", kind: "Pod", metadata: { name: "web" }, spec: SPEC };

function run(
  review: (request: Request) => Untyped,
  request: object = { object: POD },
  answers: Answer[] = [],
): Untyped {
  return exportsOf({ about, review }).review(print(request), "null", answers);
}

/** What `read` makes of a request. */
function seen(request: object, read: (request: Request) => unknown, answers: Answer[] = []): unknown {
  const step = run((request) => Verdict.deny({ message: "", details: [read(request) ?? null] }), request, answers);
  return JSON.parse(step.val.violations[0].details)[0];
}

function query(name: string | null, rest: Partial<Query> = {}): Query {
  return { apiVersion: "v1", kind: "ConfigMap", namespace: null, name, labelSelector: null, ...rest };
}

export const guests: Tests = {
  "a guest without a schema takes no parameters"() {
    const parametersSchema = '{"type":"object","additionalProperties":false}';
    equal(exportsOf({ about }).describe(), { ...about, kinds: [], parametersSchema, mutates: false, reads: [] });
  },

  "what a request lacks is empty"() {
    const fields = (it: Request) => [it.operation, it.group, it.name, it.subresource, it.user, it.metadata().labels];
    equal(seen({ object: POD, userInfo: null }, fields), ["CREATE", "", "", "", { username: "", groups: [] }, {}]);
    equal(
      seen({ object: POD }, (it) => "constructor" in it.metadata().labels),
      false,
    );
    fails(() => seen({ object: null }, (it) => it.containers()), "the request has no object");
  },

  "every sort of container is found in every workload"() {
    const images = (it: Request) => it.containers().map(({ name, image }) => `${name}=${image}`);
    const template = { spec: SPEC };
    const workloads = [{ spec: { template } }, { spec: { jobTemplate: { spec: { template } } } }, { template }];
    for (const object of [POD, ...workloads]) equal(seen({ object }, images), ["a=x", "b=", "c="]);
    equal(seen({ object: { kind: "Service", spec: SPEC } }, images), []);
    fails(() => seen({ object: { ...POD, spec: { containers: {} } } }, images), "cannot read the Pod spec");
  },

  "only a new spec or new labels change Pods"() {
    const old = { kind: "Deployment", metadata: {}, spec: { replicas: 1, template: { spec: SPEC } } };
    const changes = (operation: string, change: object) =>
      seen({ operation, oldObject: old, object: { ...old, ...change } }, (it) => it.changesPods());
    equal([changes("CREATE", {}), changes("DELETE", {})], [true, false]);
    equal(changes("UPDATE", { spec: { ...old.spec, replicas: 0 } }), false);
    equal(changes("UPDATE", { spec: { template: { spec: {} } } }), true);
    equal(changes("UPDATE", { metadata: { labels: { a: "b" } } }), true);
  },

  "a patch has only what the edit changed"() {
    const review = (request: Request) => {
      request.object().metadata.name = "outside the edit";
      const verdict = request.editPodSpec((spec) => {
        for (const container of allContainers(spec)) container.image &&= "y";
      });
      verdict.extend(["and denied"]);
      return verdict;
    };
    equal(run(review, { object: { kind: "Job", metadata: {}, spec: { template: { spec: SPEC } } } }).val, {
      violations: [{ message: "and denied", details: null }],
      patch: '[{"op":"replace","path":"/spec/template/spec/containers/0/image","value":"y"}]',
    });
    equal(run((request) => request.edit(() => {})).val.patch, null);
    fails(() => run((request) => request.edit((object): Untyped => ({ ...object }))), "an edit returned an object");
  },

  "an answer is found by its whole query"() {
    const answers = [
      { query: query("a"), objects: [] },
      { query: query("a", { namespace: "n" }), objects: ['{"n":1}'] },
      { query: query(null, { labelSelector: "x=y" }), objects: ['{"n":2}', '{"n":3}'] },
    ];
    const read = ({ cluster }: Request) => ({
      absent: cluster.get("v1", "ConfigMap", "a"),
      one: cluster.get("v1", "ConfigMap", "a", { namespace: "n" }),
      all: cluster.list("v1", "ConfigMap", { selector: "x=y" }),
    });
    equal(seen({}, read, answers), { one: { n: 1 }, all: [{ n: 2 }, { n: 3 }] });
  },

  "the lookups of a map take one round"() {
    const review = ({ cluster }: Request) =>
      cluster.map(["a", "b", "a"], (name) => cluster.get("v1", "ConfigMap", name));
    equal(run(review), { tag: "needs", val: [query("a"), query("b")] });
  },

  "a catch hides neither a pending lookup, nor an invalid one, nor asynchronous code"() {
    const caught = (act: (request: Request) => unknown) =>
      run((request) => {
        try {
          act(request);
        } catch {}
        return Verdict.allow();
      });
    equal(
      caught((it) => it.cluster.get("v1", "ConfigMap", "a")),
      { tag: "needs", val: [query("a")] },
    );
    fails(() => caught((it) => it.cluster.get("v1", "ConfigMap", it.object().missing)), "name is undefined");
    const later = [
      async () => {},
      () => Promise.resolve(),
      () => (async function* () {})().next(),
      () => Array.fromAsync([]),
    ];
    for (const act of later) fails(() => caught(act), "cannot use async functions");
    equal(
      caught(() => {}),
      { tag: "done", val: { violations: [], patch: null } },
    );
  },

  "only a Verdict decides"() {
    for (const value of [undefined, null, true, [], { violations: [], patch: [] }])
      fails(() => run(() => value), "not a Verdict");
    fails(() => run(() => Verdict.from("" as Untyped)), "not an array");
    fails(() => run(() => Verdict.deny(undefined as Untyped)), "a violation is undefined");
    fails(
      () =>
        run(() => {
          throw undefined;
        }),
      "undefined was thrown",
    );
  },

  "a template that returns no list of objects fails"() {
    const render = (value: Untyped) => exportsOf({ about, render: () => value }).render(print(POD), "{}", []);
    equal(render([{ a: 1, b: undefined }]), { tag: "done", val: ['{"a":1}'] });
    fails(() => render(undefined), "render returned undefined, not an array");
    fails(() => render([{}, null]), "null among its objects");
  },

  "a policy may do nothing but claim keys"() {
    const claiming = (claims: Untyped) => exportsOf({ about, claims: () => claims });
    const rest = { parent: null, sharedBy: null, noun: null };
    equal(claiming(["a", { key: "b", noun: "host" }]).claims("{}", "{}"), [
      { ...rest, key: "a" },
      { ...rest, key: "b", noun: "host" },
    ]);
    equal(claiming([]).review("{}", "{}", []), { tag: "done", val: { violations: [], patch: null } });
    for (const claim of [undefined, { key: null }, { key: "a", parent: 1 }])
      fails(() => claiming([claim]).claims("{}", "{}"), "in place of a string");
  },
};
