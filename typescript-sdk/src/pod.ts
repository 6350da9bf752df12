/** The Pod spec inside any workload. */

import { isRecord } from "./json.ts";
import type { KubernetesObject, ObjectMeta, Untyped } from "./object.ts";

export interface Container {
  name: string;
  /** A workload's template may lack it. */
  image?: string;
  imagePullPolicy?: string;
  [field: string]: Untyped;
}

export interface PodSpec {
  containers?: Container[];
  initContainers?: Container[];
  ephemeralContainers?: Container[];
  serviceAccountName?: string;
  hostNetwork?: boolean;
  hostPID?: boolean;
  hostIPC?: boolean;
  [field: string]: Untyped;
}

export interface PodTemplate {
  metadata?: ObjectMeta;
  spec?: PodSpec;
}

/** Regular, init and ephemeral containers. A check that leaves one sort out can be dodged. */
export function allContainers(spec: PodSpec): Container[] {
  const all = [spec.containers, spec.initContainers, spec.ephemeralContainers].map((list) => list ?? []);
  const isValid = isRecord(spec) && all.every((list) => Array.isArray(list) && list.every(isRecord));
  if (!isValid) throw new TypeError("cannot read the Pod spec: its containers are not lists of objects");
  return all.flat();
}

/** A Pod itself, or another kind's Pod template. */
export function templateOf(kind: string, object: KubernetesObject): PodTemplate | undefined {
  if (kind === "Pod") return object;
  const places = [object.spec?.template, object.spec?.jobTemplate?.spec?.template, object.template];
  return places.find((template) => template?.spec !== undefined && template.spec !== null);
}
