/** Turns the exports of `app.ts` into those of its world in `guest.wit`. A string that is thrown is a failure. */

import type { About, ParametersOf } from "./about.ts";
import { type Answer, Cluster, type Query, Round } from "./cluster.ts";
import { attempt } from "./failure.ts";
import { Claimant, Request, Subject } from "./input.ts";
import { isRecord, parse, print, sortOf } from "./json.ts";
import { Verdict } from "./verdict.ts";

/** A key that an object holds, such as a host name. */
export type Claim =
  | string
  | {
      readonly key: string;
      /**
       * A wider key that covers this one, as a wildcard covers a host. The claim then clashes with a claim of that key
       * too, but not with other claims that only have the same parent.
       */
      readonly parent?: string;
      /** Claims with the same value here, such as a namespace's name, never clash with each other. */
      readonly sharedBy?: string;
      /** What messages call the key, such as `host`. */
      readonly noun?: string;
    };

export interface App<A extends About> {
  about: A;
  review?: (request: Request, parameters: ParametersOf<A>) => Verdict;
  claims?: (claimant: Claimant, parameters: ParametersOf<A>) => readonly Claim[];
  render?: (subject: Subject, parameters: ParametersOf<A>) => readonly object[];
}

export type Step<T> = { tag: "done"; val: T } | { tag: "needs"; val: Query[] };

const NO_PARAMETERS = { type: "object", additionalProperties: false };

export function exportsOf<A extends About>(app: App<A>) {
  const { summary, kinds = [], parameters: schema = NO_PARAMETERS, mutates = false, reads = [] } = app.about;
  const description = { summary, kinds, parametersSchema: print(schema), mutates, reads };
  const read = (parameters: string) => (parse(parameters) ?? {}) as ParametersOf<A>;
  const review = "review" in app ? app.review : Verdict.allow;
  return {
    describe: () => description,

    review: (request: string, parameters: string, answers: Answer[]) =>
      step(answers, (cluster) => lowerVerdict(review?.(new Request(request, cluster), read(parameters)))),

    claims: (object: string, parameters: string) =>
      unwrap(
        attempt(() => listed("claims", app.claims?.(new Claimant(parse(object)), read(parameters))).map(lowerClaim)),
      ),

    render: (subject: string, parameters: string, answers: Answer[]) =>
      step(answers, (cluster) =>
        listed("render", app.render?.(new Subject(subject, cluster), read(parameters))).map(lowerObject),
      ),
  };
}

function step<T>(answers: Answer[], run: (cluster: Cluster) => T): Step<T> {
  const round = new Round(answers);
  const outcome = attempt(() => run(new Cluster(round)));
  // Whatever the guest made of a missing answer is dropped, so catching that error cannot change a result.
  const needs = round.needs();
  return needs.length > 0 ? { tag: "needs", val: needs } : { tag: "done", val: unwrap(outcome) };
}

function unwrap<T>(outcome: { value: T } | { failure: string }): T {
  if ("failure" in outcome) throw outcome.failure;
  return outcome.value;
}

function listed<T>(name: string, returned: readonly T[] | undefined): T[] {
  if (!Array.isArray(returned)) throw new Error(`${name} returned ${sortOf(returned)}, not an array`);
  return Array.from(returned);
}

function lowerVerdict(verdict: unknown) {
  if (!(verdict instanceof Verdict)) throw new Error(`review returned ${sortOf(verdict)}, not a Verdict`);
  return {
    violations: verdict.violations.map(({ message, details }) => ({
      // Cutting a string can leave half of a character, which cannot cross to the host.
      message: message.toWellFormed(),
      details: details === undefined ? null : print(details),
    })),
    patch: verdict.patch.length > 0 ? print(verdict.patch) : null,
  };
}

function lowerClaim(claim: Claim) {
  const { key, parent = null, sharedBy = null, noun = null } = typeof claim === "object" ? claim : { key: claim };
  const wrong = [key ?? undefined, parent, sharedBy, noun].filter((text) => text !== null && typeof text !== "string");
  if (wrong.length > 0) throw new Error(`a claim has ${sortOf(wrong[0])} in place of a string`);
  return { key, parent, sharedBy, noun };
}

function lowerObject(object: unknown): string {
  if (!isRecord(object)) throw new Error(`render returned ${sortOf(object)} among its objects`);
  return print(object);
}
