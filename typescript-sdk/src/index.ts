/** Write witgate policies and templates in TypeScript. A project imports this as `#witgate`. */

export { type About, type GroupKind, IMAGES, type ParametersOf, type Schema, WORKLOADS } from "./about.ts";
export type { Cluster } from "./cluster.ts";
export type { Claim } from "./guest.ts";
export type { ImageDetails, Signature, Signatures } from "./images.ts";
export type { Claimant, Operation, Request, Subject, User } from "./input.ts";
export type { KubernetesObject, Metadata } from "./object.ts";
export type { PatchOperation } from "./patch.ts";
export { allContainers, type Container, type PodSpec, type PodTemplate } from "./pod.ts";
export { Verdict, type Violation } from "./verdict.ts";
