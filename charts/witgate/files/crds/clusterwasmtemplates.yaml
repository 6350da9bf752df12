# Generated from host/api by: make generate
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  name: clusterwasmtemplates.witgate.dev
spec:
  group: witgate.dev
  names:
    categories:
    - witgate
    kind: ClusterWasmTemplate
    plural: clusterwasmtemplates
    singular: clusterwasmtemplate
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.subjects
      name: Subjects
      type: integer
    - jsonPath: .status.objects
      name: Objects
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Keeps generated objects in place across the cluster.
        properties:
          spec:
            description: A template for the whole cluster.
            properties:
              adopt:
                description: >-
                  Lets the template manage objects that already exist. Without it, witgate
                  reports them and does not change them.
                type: boolean
              allowDeletionOf:
                description: |-
                  By default, witgate deletes no Namespace, PersistentVolume, PersistentVolumeClaim or CustomResourceDefinition.
                  List here the kinds among these that it may delete.
                items:
                  type: string
                type: array
              allowOtherNamespaces:
                description: >-
                  Lets a cluster template generate objects that are cluster-scoped or outside the
                  subject's namespace.
                type: boolean
              deleteAdopted:
                description: >-
                  Lets witgate delete an adopted object, like one that it created. By default,
                  witgate only stops managing it.
                type: boolean
              deletionPolicy:
                description: |-
                  What happens to an object that is no longer generated, or whose template is deleted. Delete, the default,
                  deletes it. Orphan keeps it.
                enum:
                - Delete
                - Orphan
                - null
                nullable: true
                type: string
              forEach:
                description: |-
                  Selects the subjects. The template runs once for each subject. A WasmTemplate can select only its own Namespace and
                  the objects in it.
                nullable: true
                properties:
                  annotationSelector:
                    description: Selects by the subject's annotations.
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
                  apiVersion:
                    description: The subjects' API version. The default is v1.
                    nullable: true
                    type: string
                  kind:
                    description: The subjects' kind. The default is Namespace.
                    nullable: true
                    type: string
                  labelSelector:
                    description: Selects by the subject's labels.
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
                type: object
                x-kubernetes-preserve-unknown-fields: true
              ignore:
                description: Fields that are never written or repaired.
                items:
                  description: A field of the generated objects.
                  properties:
                    kind:
                      description: Only in objects of this kind.
                      nullable: true
                      type: string
                    name:
                      description: Only in objects of this name.
                      nullable: true
                      type: string
                    path:
                      description: |-
                        The path of the field, such as `spec.replicas`, `spec.containers[name=web].image`, `spec.ports[*].nodePort` or
                        `metadata.labels["example.com/tier"]`.
                      type: string
                  required:
                  - path
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              ownership:
                description: |-
                  What the template manages. Objects, the default: it creates, repairs and deletes whole objects. Fields: it sets
                  and removes some fields of existing objects. Once: it creates an object, and then does not change it.
                enum:
                - Objects
                - Fields
                - Once
                - null
                nullable: true
                type: string
              parameters:
                description: |-
                  Values that the template's code gets with every subject. Jinja reads them as `parameters`, and a Go template as
                  `.Parameters`.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              pruneLimit:
                description: |-
                  How many objects witgate may delete within a minute. Further deletions wait until you acknowledge them, as the
                  status then explains. The default is 100. It is 10 when the deletions cover most of the template's objects and
                  several subjects.
                format: uint32
                minimum: 0.0
                nullable: true
                type: integer
              recreateFor:
                description: >-
                  Immutable fields. When one of them must change, witgate deletes the object and
                  creates it again.
                items:
                  description: A field of the generated objects.
                  properties:
                    kind:
                      description: Only in objects of this kind.
                      nullable: true
                      type: string
                    name:
                      description: Only in objects of this name.
                      nullable: true
                      type: string
                    path:
                      description: |-
                        The path of the field, such as `spec.replicas`, `spec.containers[name=web].image`, `spec.ports[*].nodePort` or
                        `metadata.labels["example.com/tier"]`.
                      type: string
                  required:
                  - path
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              required:
                description: |-
                  Rejects Pods in each new namespace that the template selects, until the template's objects have been in place
                  there once. Only for a cluster template whose subjects are Namespaces.
                type: boolean
              serviceAccountName:
                description: |-
                  The ServiceAccount that reads subjects, makes lookups and writes the objects. A user who changes the template or
                  its module must be allowed to impersonate it. For a cluster template it is in witgate's namespace, and the
                  default is witgate-writer.
                nullable: true
                type: string
              setOnce:
                description: >-
                  Fields that are written when the object is created, and are not repaired
                  afterwards.
                items:
                  description: A field of the generated objects.
                  properties:
                    kind:
                      description: Only in objects of this kind.
                      nullable: true
                      type: string
                    name:
                      description: Only in objects of this name.
                      nullable: true
                      type: string
                    path:
                      description: |-
                        The path of the field, such as `spec.replicas`, `spec.containers[name=web].image`, `spec.ports[*].nodePort` or
                        `metadata.labels["example.com/tier"]`.
                      type: string
                  required:
                  - path
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              source:
                description: >-
                  The template's code. Set exactly one of `library`, `module`, `oci`, `jinja`,
                  `goTemplate` and `file`.
                properties:
                  file:
                    description: |-
                      The path of a component, a project or a source file, relative to this manifest. It works only in commands that
                      read files, such as `witgate render`, and not in a cluster.
                    nullable: true
                    type: string
                  goTemplate:
                    description: |-
                      A Go template that prints YAML documents. It reads the subject as `.`, such as `.Name` and `.Labels`, and the
                      parameters as `.Parameters`.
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
                  jinja:
                    description: Jinja that prints YAML documents, from `subject` and `parameters`.
                    nullable: true
                    type: string
                  library:
                    description: |-
                      The name of a module of witgate's built-in library, which `witgate inspect` lists. An upgrade of witgate upgrades
                      the module.
                    nullable: true
                    type: string
                  module:
                    description: >-
                      The name of a WasmModule in the same namespace. For a cluster template, the
                      name of a ClusterWasmModule.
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
                type: object
                x-kubernetes-preserve-unknown-fields: true
            required:
            - source
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: The state of the template.
            nullable: true
            properties:
              active:
                description: The revision in force. After a broken update, this is the last good revision.
                nullable: true
                properties:
                  digest:
                    description: The SHA-256 of the component or of the source text.
                    type: string
                  generation:
                    description: The template's generation at that revision.
                    format: int64
                    type: integer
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
                required:
                - digest
                - generation
                type: object
              conditions:
                description: "`Ready` is true when every object of the current spec is in place."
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
              hasReadSecrets:
                description: >-
                  Whether a WasmTemplate's objects may hold values from a Secret. If so, `witgate
                  diff` hides their values.
                type: boolean
              objects:
                default: 0
                description: How many generated objects the inventory lists.
                format: uint32
                minimum: 0.0
                type: integer
              problems:
                description: The first few problems.
                items:
                  description: One problem.
                  properties:
                    message:
                      description: The cause and the fix.
                      type: string
                    reason:
                      description: One word, such as Forbidden.
                      type: string
                  required:
                  - message
                  - reason
                  type: object
                type: array
              required:
                description: Which namespaces wait for the objects of a required template.
                nullable: true
                properties:
                  existing:
                    description: >-
                      The UIDs of the existing namespaces that were created in the same second as
                      `since`.
                    items:
                      type: string
                    type: array
                  forEach:
                    description: |-
                      Selects the subjects. The template runs once for each subject. A WasmTemplate can select only its own Namespace and
                      the objects in it.
                    properties:
                      annotationSelector:
                        description: Selects by the subject's annotations.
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
                      apiVersion:
                        description: The subjects' API version. The default is v1.
                        nullable: true
                        type: string
                      kind:
                        description: The subjects' kind. The default is Namespace.
                        nullable: true
                        type: string
                      labelSelector:
                        description: Selects by the subject's labels.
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
                    type: object
                  since:
                    description: The creation time of the newest namespace that already existed.
                    format: date-time
                    type: string
                required:
                - existing
                - forEach
                - since
                type: object
              subjects:
                default: 0
                description: How many subjects are selected.
                format: uint32
                minimum: 0.0
                type: integer
            type: object
        required:
        - spec
        title: ClusterWasmTemplate
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
    subresources:
      status: {}
