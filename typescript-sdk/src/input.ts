/** What a guest is called with. A method with a type parameter only casts: nothing is checked against that type. */

import type { Cluster } from "./cluster.ts";
import { parse, sortOf } from "./json.ts";
import { type KubernetesObject, type Metadata, metadataOf, type Untyped } from "./object.ts";
import { diff, isEqual } from "./patch.ts";
import { allContainers, type Container, type PodSpec, type PodTemplate, templateOf } from "./pod.ts";
import { Verdict } from "./verdict.ts";

/** An object is judged under `CREATE` when there is no request, as in an audit. */
export type Operation = "CREATE" | "UPDATE" | "DELETE" | "CONNECT";

/** Who made a request. */
export interface User {
  readonly username: string;
  readonly groups: readonly string[];
}

/** The object whose keys are asked for. It may be a stored one, so there is no request and no lookup. */
export class Claimant {
  readonly #object: KubernetesObject | undefined;
  readonly #kind: string;

  constructor(object: KubernetesObject | undefined, kind?: string) {
    this.#object = object;
    this.#kind = kind || (object?.kind ?? "");
  }

  /** In a request, the object as it would be stored, or the one that is being deleted. */
  object<T = Readonly<KubernetesObject>>(): T {
    if (!this.#object) throw new Error("the request has no object");
    return this.#object as T;
  }

  metadata(): Metadata {
    return metadataOf(this.object());
  }

  /** What holds `podSpec()` as `spec`, beside the Pods' `metadata`: a Pod itself, or a workload's template. */
  podTemplate<T = Readonly<PodTemplate>>(): T | undefined {
    return templateOf(this.#kind, this.object()) as T | undefined;
  }

  /** The spec of a Pod, or of the Pod template in any workload, custom ones included. */
  podSpec<T = Readonly<PodSpec>>(): T | undefined {
    return (this.podTemplate()?.spec ?? undefined) as T | undefined;
  }

  /** Every regular, init and ephemeral container of `podSpec()`. A missing name or image is empty. */
  containers(): Readonly<Container & { image: string }>[] {
    return allContainers(this.podSpec() ?? {}).map((it) => ({ ...it, name: it.name ?? "", image: it.image ?? "" }));
  }
}

/** The object that a template renders for, such as a Namespace. */
export class Subject extends Claimant {
  readonly name: string;
  readonly cluster: Cluster;

  constructor(text: string, cluster: Cluster) {
    super(parse(text));
    this.name = this.metadata().name;
    this.cluster = cluster;
  }
}

/** An admission request. */
export class Request extends Claimant {
  readonly operation: Operation;
  /** The object's API group, which is empty for the core group. */
  readonly group: string;
  readonly kind: string;
  /** Empty while the API server has yet to generate it. */
  readonly name: string;
  /** Empty for a cluster-scoped object. */
  readonly namespace: string;
  /** Such as `status`, or empty. */
  readonly subresource: string;
  readonly user: User;
  readonly cluster: Cluster;
  readonly #text: string;
  readonly #fields: Untyped;

  constructor(text: string, cluster: Cluster) {
    const fields = parse<Untyped>(text);
    super(fields.object, fields.kind?.kind);
    this.operation = fields.operation || "CREATE";
    this.group = fields.kind?.group ?? "";
    this.kind = fields.kind?.kind || (fields.object?.kind ?? "");
    this.name = fields.name ?? "";
    this.namespace = fields.namespace ?? "";
    this.subresource = fields.subResource ?? "";
    this.user = { username: fields.userInfo?.username ?? "", groups: fields.userInfo?.groups ?? [] };
    this.cluster = cluster;
    this.#text = text;
    this.#fields = fields;
  }

  /** The object before an update or deletion. */
  oldObject<T = Readonly<KubernetesObject>>(): T | undefined {
    return this.#fields.oldObject ?? undefined;
  }

  /** The Namespace that the object is in. */
  namespaceObject<T = Readonly<KubernetesObject>>(): T | undefined {
    return this.#fields.namespaceObject ?? undefined;
  }

  /** The whole AdmissionRequest. */
  whole<T = Untyped>(): T {
    return this.#fields;
  }

  /**
   * False for a deletion, and for an update that keeps the object's labels and its Pod spec or templates.
   *
   * Allow those, so that a workload that is older than the policy can still be scaled down, replaced and finalised.
   * Labels count because they can bring an object into the policy's match.
   */
  changesPods(): boolean {
    const old = this.oldObject();
    if (this.operation !== "UPDATE" || !old) return this.operation !== "DELETE";
    const parts = (object: KubernetesObject) => ({
      pods: this.kind === "Pod" ? object.spec : templateOf(this.kind, object),
      jobs: this.kind === "CronJob" ? object.spec?.jobTemplate?.metadata : undefined,
      labels: object.metadata?.labels,
    });
    return !isEqual(parts(old), parts(this.object()));
  }

  /** Allows the request with a patch of whatever `edit` changes in a copy of the object. Declare `about.mutates`. */
  edit<T = KubernetesObject>(edit: (object: T) => undefined): Verdict {
    // Both are read anew, since the guest may have changed `object()`, as by sorting a list.
    const read = () => new Claimant(parse<Untyped>(this.#text).object).object<T>();
    const edited = read();
    const returned = edit(edited);
    if (returned !== undefined)
      throw new TypeError(`an edit returned ${sortOf(returned)}; change its argument instead`);
    return Verdict.allow().withPatch(diff(read(), edited));
  }

  /** As `edit`, on `podSpec()`. An object without one is allowed unchanged. */
  editPodSpec<T = PodSpec>(edit: (spec: T) => undefined): Verdict {
    return this.edit((object) => {
      const spec = templateOf(this.kind, object)?.spec;
      return spec ? edit(spec as T) : undefined;
    });
  }
}
