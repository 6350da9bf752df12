/** The lookups of images. An image that does not exist, or a registry that does not answer, fails the guest. */

import type { Untyped } from "./object.ts";

interface RegistryLookup {
  /** Secrets in the namespace of the guest's owner, which are tried after those of the Pod. */
  pullSecrets?: readonly string[];
}

export interface ImageLookup extends RegistryLookup {
  /** Which manifest of an index to read, such as `linux/arm64`. */
  platform?: string;
}

export interface SignatureLookup extends RegistryLookup {
  /** The keys to try, in PEM. Keyless signatures need none. */
  publicKeys?: readonly string[];
  /** Lists the attestations of these predicate types. */
  attestations?: readonly string[];
  /** Gives those attestations their predicates, which can be large. */
  predicates?: boolean;
}

interface Resolved {
  /** In full, with its host. */
  repository: string;
  /** What the answer is about. A tag may stand for another digest a moment later. */
  digest: string;
}

/** What a registry holds under a reference. */
export interface ImageDetails extends Resolved {
  /** Only if `digest` is that of an index. The manifest and the config are then those of one platform. */
  index?: Untyped;
  manifest: Untyped;
  config: Untyped;
}

/** What has verified for an image. The guest decides which of the signers it accepts. */
export interface Signatures extends Resolved {
  signatures: Signature[];
  attestations: Signature[];
  /** Why others did not verify. */
  rejected: string[];
  /** Why the registry may hold more than is listed. */
  incomplete?: string;
}

/** A signature or an attestation. It has either a `publicKey`, or an `issuer` and a `subject`. */
export interface Signature {
  /** One of the lookup's keys, as it was given. */
  publicKey?: string;
  issuer?: string;
  subject?: string;
  /** What else the signer's certificate says, such as `sourceRepositoryURI`. */
  claims?: Record<string, string>;
  /** When a keyless one was made, in RFC 3339. */
  time?: string;
  predicateType?: string;
  /** Only if the lookup asks for `predicates`. */
  predicate?: Untyped;
}
