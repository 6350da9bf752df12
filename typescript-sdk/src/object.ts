/** Kubernetes' objects, as far as every kind is alike. */

/** A field that the SDK's types do not list. Give a method a type of your own to have it checked. */
// biome-ignore lint/suspicious/noExplicitAny: with `unknown`, every step into an object would need a cast
export type Untyped = any;

export interface ObjectMeta {
  name?: string;
  namespace?: string;
  labels?: Record<string, string>;
  annotations?: Record<string, string>;
  [field: string]: Untyped;
}

export interface KubernetesObject {
  apiVersion: string;
  kind: string;
  metadata: ObjectMeta;
  [field: string]: Untyped;
}

/** The parts of an object's `metadata` that guests use most. What is absent is empty. */
export interface Metadata {
  readonly name: string;
  readonly namespace: string;
  readonly labels: Readonly<Record<string, string>>;
  readonly annotations: Readonly<Record<string, string>>;
}

export function metadataOf({ metadata }: KubernetesObject): Metadata {
  // With a prototype, every object would seem to have the label `constructor`.
  const map = (entries?: Record<string, string>) => Object.assign(Object.create(null), entries);
  return {
    name: metadata?.name ?? "",
    namespace: metadata?.namespace ?? "",
    labels: map(metadata?.labels),
    annotations: map(metadata?.annotations),
  };
}
