/** What a guest says about itself. */

/** The core group is `""`, and `*` stands for any group or kind. */
export interface GroupKind {
  readonly group: string;
  readonly kind: string;
}

/** Pods and every built-in kind that makes them. */
export const WORKLOADS: readonly GroupKind[] = [
  { group: "", kind: "Pod" },
  { group: "", kind: "ReplicationController" },
  { group: "apps", kind: "DaemonSet" },
  { group: "apps", kind: "Deployment" },
  { group: "apps", kind: "ReplicaSet" },
  { group: "apps", kind: "StatefulSet" },
  { group: "batch", kind: "CronJob" },
  { group: "batch", kind: "Job" },
];

/** Among `reads`, this lets a guest look up images and their signatures. */
export const IMAGES: GroupKind = { group: "images.witgate.dev", kind: "*" };

/** A JSON Schema. */
export interface Schema {
  readonly type?: string | readonly string[];
  readonly properties?: Readonly<Record<string, Schema>>;
  readonly required?: readonly string[];
  readonly additionalProperties?: boolean | Schema;
  readonly items?: Schema;
  readonly enum?: readonly unknown[];
  readonly [keyword: string]: unknown;
}

/** Export one from `app.ts`: `export const about = { … } as const satisfies About`. */
export interface About {
  /** One line for people. */
  readonly summary: string;
  /** The kinds that it judges or renders for, unless its resource says otherwise. The default is every kind. */
  readonly kinds?: readonly GroupKind[];
  /** What `spec.parameters` must satisfy. Without it, the guest takes no parameters. */
  readonly parameters?: Schema;
  /** Lets a policy return a patch. */
  readonly mutates?: boolean;
  /** The kinds that it may look up. */
  readonly reads?: readonly GroupKind[];
}

/** The type of the parameters that `typeof about` describes. */
export type ParametersOf<A extends About> = A extends { parameters: infer S } ? ValueOf<S> : Record<never, never>;

type Scalars = { string: string; integer: number; number: number; boolean: boolean };

type ValueOf<S> = S extends { enum: readonly (infer Choice)[] }
  ? Choice
  : S extends { type: infer Name extends keyof Scalars }
    ? Scalars[Name]
    : S extends { type: "array"; items: infer Item }
      ? ValueOf<Item>[]
      : S extends { type: "object"; properties: infer Fields }
        ? FieldsOf<Fields, S extends { required: readonly (infer Name)[] } ? Name : never>
        : S extends { type: "object"; additionalProperties: infer Value }
          ? Record<string, ValueOf<Value>>
          : unknown;

type FieldsOf<Fields, Required> = { [Name in keyof Fields]?: ValueOf<Fields[Name]> } & {
  [Name in keyof Fields & Required]: ValueOf<Fields[Name]>;
};
