/** Reading the cluster. */

import { IMAGES } from "./about.ts";
import { abort } from "./failure.ts";
import type { ImageDetails, ImageLookup, SignatureLookup, Signatures } from "./images.ts";
import { parse, print, sortOf } from "./json.ts";
import type { KubernetesObject } from "./object.ts";

export interface Query {
  apiVersion: string;
  kind: string;
  namespace: string | null;
  name: string | null;
  labelSelector: string | null;
}

export interface Answer {
  query: Query;
  objects: string[];
}

export interface Lookup {
  /**
   * Without this, a tenant's guest reads its own namespace. A cluster's guest then gets from the namespace of its
   * request or subject, and lists all namespaces.
   */
  namespace?: string;
  /** Narrows a list, in `kubectl --selector` syntax. */
  selector?: string;
}

class Unanswered extends Error {}

/** The lookups of one run of a guest. */
export class Round {
  readonly #answers: Map<string, string[]>;
  readonly #unanswered = new Map<string, Query>();

  constructor(answers: Answer[]) {
    this.#answers = new Map(answers.map(({ query, objects }) => [keyOf(query), objects]));
  }

  read<T>(query: Query): T[] {
    const objects = this.#answers.get(keyOf(query));
    if (objects) return objects.map((object) => parse<T>(object));
    this.#unanswered.set(keyOf(query), query);
    throw new Unanswered("the lookup has not been fetched yet");
  }

  needs(): Query[] {
    return [...this.#unanswered.values()];
  }
}

/**
 * The cluster, as the guest's ServiceAccount may read it. Declare each kind in `about.reads`.
 *
 * A lookup that has not been fetched yet throws. witgate then fetches it and runs the guest again. The result of the
 * first run is dropped, even if the guest catches the error. A read that is forbidden or fails ends the guest.
 */
export class Cluster {
  readonly #round: Round;

  constructor(round: Round) {
    this.#round = round;
  }

  /** `undefined` if it does not exist. */
  get<T = KubernetesObject>(
    apiVersion: string,
    kind: string,
    name: string,
    { namespace }: Pick<Lookup, "namespace"> = {},
  ): T | undefined {
    return this.#read<T>(apiVersion, kind, text("name", name), namespace)[0];
  }

  list<T = KubernetesObject>(apiVersion: string, kind: string, { namespace, selector }: Lookup = {}): T[] {
    return this.#read(apiVersion, kind, null, namespace, selector);
  }

  /** What a registry holds under a reference such as `nginx:1`. Declare `IMAGES` in `about.reads`. */
  image(image: string, lookup: ImageLookup = {}): ImageDetails {
    return this.#askRegistry("Image", image, lookup);
  }

  /** The signatures and attestations of an image that verify. Declare `IMAGES` in `about.reads`. */
  signatures(image: string, lookup: SignatureLookup = {}): Signatures {
    return this.#askRegistry("Signatures", image, lookup);
  }

  /** As `items.map(look)`, but the lookups of all items are fetched in one round. */
  map<Item, T>(items: readonly Item[], look: (item: Item) => T): T[] {
    let unanswered: Unanswered | undefined;
    const found = items.flatMap((item) => {
      try {
        return [look(item)];
      } catch (error) {
        if (!(error instanceof Unanswered)) throw error;
        unanswered = error;
        return [];
      }
    });
    if (unanswered) throw unanswered;
    return found;
  }

  #askRegistry<T>(kind: string, image: string, lookup: object): T {
    const argument = print({ ...lookup, image: text("image", image) });
    const [answer] = this.#read<T>(`${IMAGES.group}/v1`, kind, null, undefined, argument);
    return answer ?? abort("the answer about an image is empty");
  }

  #read<T>(apiVersion: string, kind: string, name: string | null, namespace?: string, selector?: string): T[] {
    return this.#round.read({
      apiVersion: text("apiVersion", apiVersion),
      kind: text("kind", kind),
      namespace: namespace === undefined ? null : text("namespace", namespace),
      name,
      labelSelector: selector === undefined ? null : text("selector", selector),
    });
  }
}

/** A name that is missing would otherwise ask for a list. */
function text(what: string, value: unknown): string {
  return typeof value === "string"
    ? value.toWellFormed()
    : abort(`a lookup's ${what} is ${sortOf(value)}, not a string`);
}

function keyOf({ apiVersion, kind, namespace, name, labelSelector }: Query): string {
  return JSON.stringify([apiVersion, kind, namespace, name, labelSelector]);
}
