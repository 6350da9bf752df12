# Generated from host/api by: make generate
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  name: clusterwasmpolicies.witgate.dev
spec:
  group: witgate.dev
  names:
    categories:
    - witgate
    kind: ClusterWasmPolicy
    plural: clusterwasmpolicies
    singular: clusterwasmpolicy
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.action
      name: Action
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.audit.violations
      name: Violations
      type: integer
    - jsonPath: .status.audit.errors
      name: Errors
      type: integer
    - jsonPath: .status.audit.waived
      name: Waived
      priority: 1
      type: integer
    - jsonPath: .status.active.digest
      name: Digest
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Checks, and may patch, objects anywhere in the cluster.
        properties:
          spec:
            description: A policy for the whole cluster.
            properties:
              action:
                default: deny
                description: |-
                  What a violation or a failure of the policy causes: `deny` rejects the request, `warn` warns the client, and
                  `dryrun` only records it. A `dryrun` policy's patch is not applied.
                enum:
                - deny
                - dryrun
                - warn
                type: string
              actionOverrides:
                description: >-
                  Other actions for some namespaces. The first entry that selects a namespace
                  replaces `action` there.
                items:
                  properties:
                    action:
                      description: |-
                        What a violation or a failure of the policy causes: `deny` rejects the request, `warn` warns the client, and
                        `dryrun` only records it. A `dryrun` policy's patch is not applied.
                      enum:
                      - deny
                      - dryrun
                      - warn
                      type: string
                    namespaceSelector:
                      description: Selects by the labels of the object's Namespace.
                      properties:
                        matchExpressions:
                          description: >-
                            matchExpressions is a list of label selector requirements. The requirements are
                            ANDed.
                          items:
                            description: >-
                              A label selector requirement is a selector that contains values, a key, and an
                              operator that relates the key and values.
                            properties:
                              key:
                                description: key is the label key that the selector applies to.
                                type: string
                              operator:
                                description: >-
                                  operator represents a key's relationship to a set of values. Valid operators
                                  are In, NotIn, Exists and DoesNotExist.
                                type: string
                              values:
                                description: >-
                                  values is an array of string values. If the operator is In or NotIn, the values
                                  array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                  array must be empty. This array is replaced during a strategic merge patch.
                                items:
                                  type: string
                                type: array
                            required:
                            - key
                            - operator
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        matchLabels:
                          additionalProperties:
                            type: string
                          description: >-
                            matchLabels is a map of {key,value} pairs. A single {key,value} in the
                            matchLabels map is equivalent to an element of matchExpressions, whose key field is
                            "key", the operator is "In", and the values array contains only "value". The
                            requirements are ANDed.
                          type: object
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - action
                  - namespaceSelector
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                maxItems: 32
                type: array
              denyFrom:
                description: >-
                  Until this time, such as 2030-01-31T00:00:00Z, `deny` only warns. That holds
                  for the overrides too.
                format: date-time
                nullable: true
                type: string
              existingViolations:
                description: |-
                  With `Allow`, an update may keep the violations of the stored object, and a workload's new Pods may keep those that
                  it had when the policy began to deny. They become warnings. The default is `Deny`.
                enum:
                - Deny
                - Allow
                type: string
              match:
                description: |-
                  The requests that a policy checks. Every field that is set must match. It is enough for the new or the old object to
                  match. Names may start or end with `*`.
                nullable: true
                properties:
                  excludedNamespaces:
                    description: Excludes objects in these namespaces, and the Namespaces themselves.
                    items:
                      type: string
                    type: array
                  kinds:
                    description: Matches any of these kinds. The default is the kinds that the module declares.
                    items:
                      description: Kinds in API groups, in any version. An empty list or `*` means any.
                      properties:
                        apiGroups:
                          description: API groups, such as apps. The core group is the empty string.
                          items:
                            type: string
                          type: array
                        kinds:
                          description: Kinds, such as Pod.
                          items:
                            type: string
                          type: array
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  labelSelector:
                    description: Selects by the object's labels.
                    nullable: true
                    properties:
                      matchExpressions:
                        description: >-
                          matchExpressions is a list of label selector requirements. The requirements are
                          ANDed.
                        items:
                          description: >-
                            A label selector requirement is a selector that contains values, a key, and an
                            operator that relates the key and values.
                          properties:
                            key:
                              description: key is the label key that the selector applies to.
                              type: string
                            operator:
                              description: >-
                                operator represents a key's relationship to a set of values. Valid operators
                                are In, NotIn, Exists and DoesNotExist.
                              type: string
                            values:
                              description: >-
                                values is an array of string values. If the operator is In or NotIn, the values
                                array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                array must be empty. This array is replaced during a strategic merge patch.
                              items:
                                type: string
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      matchLabels:
                        additionalProperties:
                          type: string
                        description: >-
                          matchLabels is a map of {key,value} pairs. A single {key,value} in the
                          matchLabels map is equivalent to an element of matchExpressions, whose key field is
                          "key", the operator is "In", and the values array contains only "value". The
                          requirements are ANDed.
                        type: object
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  name:
                    description: The object's name or generateName.
                    nullable: true
                    type: string
                  namespaceSelector:
                    description: Selects by the labels of the object's Namespace.
                    nullable: true
                    properties:
                      matchExpressions:
                        description: >-
                          matchExpressions is a list of label selector requirements. The requirements are
                          ANDed.
                        items:
                          description: >-
                            A label selector requirement is a selector that contains values, a key, and an
                            operator that relates the key and values.
                          properties:
                            key:
                              description: key is the label key that the selector applies to.
                              type: string
                            operator:
                              description: >-
                                operator represents a key's relationship to a set of values. Valid operators
                                are In, NotIn, Exists and DoesNotExist.
                              type: string
                            values:
                              description: >-
                                values is an array of string values. If the operator is In or NotIn, the values
                                array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                array must be empty. This array is replaced during a strategic merge patch.
                              items:
                                type: string
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      matchLabels:
                        additionalProperties:
                          type: string
                        description: >-
                          matchLabels is a map of {key,value} pairs. A single {key,value} in the
                          matchLabels map is equivalent to an element of matchExpressions, whose key field is
                          "key", the operator is "In", and the values array contains only "value". The
                          requirements are ANDed.
                        type: object
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  namespaces:
                    description: >-
                      Matches objects in these namespaces, and the Namespaces themselves. Other
                      cluster-scoped objects always match.
                    items:
                      type: string
                    type: array
                  operations:
                    description: Matches any of these operations. The default is CREATE and UPDATE.
                    items:
                      enum:
                      - CREATE
                      - UPDATE
                      - DELETE
                      - CONNECT
                      - "*"
                      type: string
                    type: array
                  scope:
                    description: Matches only cluster-scoped objects, or only namespaced objects.
                    enum:
                    - Cluster
                    - Namespaced
                    - "*"
                    - null
                    nullable: true
                    type: string
                  source:
                    description: |-
                      Matches only objects as they were submitted (Original), or only objects that an ExpansionTemplate makes from a
                      workload (Generated).
                    enum:
                    - All
                    - Original
                    - Generated
                    - null
                    nullable: true
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              parameters:
                description: >-
                  Values that the policy's code gets with every request. Rego reads them as
                  `input.parameters`.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              serviceAccountName:
                description: |-
                  The ServiceAccount whose permissions the policy uses to read cluster objects. A user who changes the policy or
                  its module must be allowed to impersonate it.
                nullable: true
                type: string
              source:
                description: >-
                  The policy's code. Set exactly one of `library`, `module`, `oci`, `rego`, `cel`
                  and `file`.
                properties:
                  cel:
                    description: |-
                      CEL, as in a ValidatingAdmissionPolicy or a MutatingAdmissionPolicy. Expressions read `object`, `oldObject`,
                      `request`, `namespaceObject`, `params` and `variables`.
                    nullable: true
                    properties:
                      claims:
                        description: >-
                          The keys that an object holds, such as host names. An object whose key clashes
                          with another's is a violation.
                        items:
                          properties:
                            expression:
                              description: |-
                                An expression that gives a key, a map with `key` and optionally `parent`, `sharedBy` and `noun`, or a list of
                                those. It reads only `object`, `params` and `variables`.
                              type: string
                            noun:
                              description: What messages call these keys, such as `host`.
                              nullable: true
                              type: string
                          required:
                          - expression
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      failurePolicy:
                        description: >-
                          Whether an expression that cannot be evaluated is a violation (Fail, the
                          default) or is ignored (Ignore).
                        enum:
                        - Fail
                        - Ignore
                        - null
                        nullable: true
                        type: string
                      matchConditions:
                        description: >-
                          If any of these expressions is false, the validations and the mutations are
                          skipped.
                        items:
                          properties:
                            expression:
                              description: The expression, in CEL.
                              type: string
                            name:
                              description: A name that is unique in its list.
                              type: string
                          required:
                          - expression
                          - name
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      mutations:
                        description: >-
                          Changes to the object, in order. Each sees the object that the one before has
                          left.
                        items:
                          properties:
                            applyConfiguration:
                              description: Gives an `Object{…}`, which is merged into the object as by server-side apply.
                              nullable: true
                              properties:
                                expression:
                                  description: The expression, in CEL.
                                  type: string
                              required:
                              - expression
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            jsonPatch:
                              description: Gives a list of `JSONPatch{op, path, from, value}`.
                              nullable: true
                              properties:
                                expression:
                                  description: The expression, in CEL.
                                  type: string
                              required:
                              - expression
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            patchType:
                              description: Which of the other two fields is set.
                              enum:
                              - ApplyConfiguration
                              - JSONPatch
                              type: string
                          required:
                          - patchType
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      validations:
                        description: |-
                          The checks. Each expression that is false is one violation. Only a policy with `mutations` or `claims` may have
                          none.
                        items:
                          properties:
                            expression:
                              description: An expression that is true for an allowed object.
                              type: string
                            message:
                              description: The violation's text.
                              nullable: true
                              type: string
                            messageExpression:
                              description: An expression that gives the violation's text. It replaces `message`.
                              nullable: true
                              type: string
                            reason:
                              description: |-
                                Has no effect: the reason of a denial is always Forbidden. It lets you paste a ValidatingAdmissionPolicy's
                                validations.
                              nullable: true
                              type: string
                          required:
                          - expression
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      variables:
                        description: >-
                          Named expressions, which other expressions read as `variables.NAME`. Each may
                          read the earlier ones.
                        items:
                          properties:
                            expression:
                              description: The expression, in CEL.
                              type: string
                            name:
                              description: A name that is unique in its list.
                              type: string
                          required:
                          - expression
                          - name
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  file:
                    description: |-
                      The path of a component, a project or a source file, relative to this manifest. It works only in commands that
                      read files, such as `witgate test`, and not in a cluster.
                    nullable: true
                    type: string
                  identities:
                    description: |-
                      With `oci`: who may sign without a key. One of them, or one of the keys in `publicKey`, must have signed the
                      digest. The cluster's administrator must have set `trustedRoots`.
                    items:
                      properties:
                        issuer:
                          description: >-
                            The OIDC issuer that vouched for the signer, such as
                            `https://token.actions.githubusercontent.com`.
                          type: string
                        subject:
                          description: The signer's email address or URI. It may start or end with `*`.
                          type: string
                      required:
                      - issuer
                      - subject
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    nullable: true
                    type: array
                  library:
                    description: |-
                      The name of a module of witgate's built-in library, which `witgate inspect` lists. An upgrade of witgate upgrades
                      the module.
                    nullable: true
                    type: string
                  libs:
                    description: |-
                      With `rego`: libraries, each the text of one Rego file whose package is below `lib`. They count towards the
                      `source-size` limit.
                    items:
                      type: string
                    type: array
                  module:
                    description: |-
                      The name of a WasmModule in the same namespace. For a cluster policy, the name of a ClusterWasmModule. Append
                      `@sha256:…` to run one fixed revision.
                    nullable: true
                    type: string
                  oci:
                    description: |-
                      A component in a registry, as `HOST/PATH@sha256:…`. The cluster's administrator must allow the registry. The
                      digest is required, and a tag before it is ignored.
                    nullable: true
                    type: string
                  publicKey:
                    description: |-
                      With `oci`: one or more cosign public keys, in PEM. One of the keys, or one of `identities`, must have
                      signed the digest.
                    nullable: true
                    type: string
                  pullSecret:
                    description: |-
                      With `oci`: the name of a Secret of type kubernetes.io/dockerconfigjson. It is in the same namespace, or in
                      witgate's namespace for a cluster policy or template. The ServiceAccount in `spec.serviceAccountName` must be
                      allowed to get it.
                    nullable: true
                    type: string
                  rego:
                    description: >-
                      Rego in v0 or v1 syntax that defines `violation`, `patch` or both, from
                      `input.review` and `input.parameters`.
                    nullable: true
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
            required:
            - source
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: The state of the policy.
            nullable: true
            properties:
              action:
                description: What the revision in force does now, with its overrides and its date.
                nullable: true
                type: string
              active:
                description: The revision in force. After a broken update, this is the last good revision.
                nullable: true
                properties:
                  digest:
                    description: The SHA-256 of the component or of the source text.
                    type: string
                  generation:
                    description: The policy's generation at that revision.
                    format: int64
                    type: integer
                  kinds:
                    description: The kinds that the policy checks.
                    items:
                      description: Kinds in API groups, in any version. An empty list or `*` means any.
                      properties:
                        apiGroups:
                          description: API groups, such as apps. The core group is the empty string.
                          items:
                            type: string
                          type: array
                        kinds:
                          description: Kinds, such as Pod.
                          items:
                            type: string
                          type: array
                      type: object
                    type: array
                  library:
                    description: >-
                      The module of the library, if the source is one. `digest` is that of the lease
                      holder's version.
                    nullable: true
                    type: string
                  module:
                    description: >-
                      The component, if the source is a module or in a registry. witgate keeps its
                      chunks while it is named here.
                    nullable: true
                    properties:
                      chunks:
                        description: The names of the chunks that hold the compressed component, in order.
                        items:
                          pattern: ^sha256-[0-9a-f]{64}-[1-9][0-9]{0,6}$
                          type: string
                        maxItems: 4096
                        minItems: 1
                        type: array
                      compression:
                        description: How the component was compressed before it was cut into chunks.
                        enum:
                        - zstd
                        type: string
                      digest:
                        description: The SHA-256 of the component, as `sha256:` and 64 hexadecimal digits.
                        pattern: ^sha256:[0-9a-f]{64}$
                        type: string
                      size:
                        description: The component's length in bytes.
                        format: int64
                        minimum: 0.0
                        type: integer
                    required:
                    - chunks
                    - compression
                    - digest
                    - size
                    type: object
                  mutates:
                    description: Whether the policy may patch objects.
                    type: boolean
                  only_mutates:
                    description: Whether the policy patches objects and checks none, so that audit skips it.
                    type: boolean
                  operations:
                    description: The operations that the policy checks, if its module has chosen them.
                    items:
                      enum:
                      - CREATE
                      - UPDATE
                      - DELETE
                      - CONNECT
                      - "*"
                      type: string
                    type: array
                  receipt:
                    description: |-
                      For a component from a registry: a hash of the reference, pull secret and keys that it was pulled with. While
                      those stay the same, witgate does not pull it again.
                    nullable: true
                    type: string
                  spec:
                    description: >-
                      The policy's spec at that revision, as JSON. A large spec is compressed and in
                      base64.
                    type: string
                required:
                - digest
                - generation
                - spec
                type: object
              audit:
                description: |-
                  What audit has found with the revision in force. It is absent until audit has checked every object, and if audit
                  is off or skips the policy. `witgate report` lists the objects.
                nullable: true
                properties:
                  errors:
                    description: The objects that the policy failed on, and the kinds that audit cannot read.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  violations:
                    description: The violations that no waiver covers, under any action.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  waived:
                    description: The violations and errors that a waiver covers.
                    format: uint32
                    minimum: 0.0
                    type: integer
                required:
                - errors
                - violations
                - waived
                type: object
              baselineGeneration:
                description: "With `existingViolations: Allow`, the latest generation for which the workloads' violations were recorded."
                format: int64
                nullable: true
                type: integer
              conditions:
                description: "`Ready` is true when the current spec is in force."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              hasWarnings:
                description: >-
                  Whether the policy is in force with an exception or a warning, which the
                  message of `Ready` gives.
                type: boolean
              lastFailure:
                description: >-
                  The latest failure of the policy on a request, such as a crash, an exceeded
                  limit or a forbidden lookup.
                nullable: true
                properties:
                  digest:
                    description: The digest of the revision that failed.
                    type: string
                  generation:
                    description: The policy's generation at that revision.
                    format: int64
                    type: integer
                  message:
                    description: The cause. `witgate decisions` lists the requests.
                    type: string
                  time:
                    description: When it failed. A failure that repeats is not written again.
                    format: date-time
                    type: string
                required:
                - digest
                - generation
                - message
                - time
                type: object
            type: object
        required:
        - spec
        title: ClusterWasmPolicy
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
    subresources:
      status: {}
